"""Streamed pieces of any tokens join to the library's text, with either kind of tokenizer."""

import random
from types import SimpleNamespace

import pytest
import tiny
import transformers
from episodes import agents
from tokenizers import Tokenizer, decoders, models, normalizers

from qarl.data.chat_template import ChatTemplate
from qarl.episodes.tool_calls import ToolCallParser
from qarl.model.folder import ModelFolder
from qarl.records import Rollout
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.runner import Token
from qarl.sample.sampling import Sampling
from qarl.serve.reader import ChoiceReader
from qarl.serve.vocabulary import Vocabulary
from qarl.serve.worker import Choice

FRAGMENTS = ["a", "b", "ab", " a", " ", "\n", "é", "日", "🙂", "\ufffd", "<|pause|>"]


def sentencepiece():
    """As Llama 2's: a leading space is dropped, and other characters fall back to tokens of single bytes."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "ab", "▁a"]
    core = Tokenizer(
        models.BPE({name: id for id, name in enumerate(names)}, [("a", "b"), ("▁", "a")], byte_fallback=True)
    )
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.fixture(params=[tiny.make_tokenizer, sentencepiece], ids=["byte-level", "sentencepiece"])
def folder(request):
    tokenizer = request.param()
    tokenizer.add_tokens(["<|pause|>"], special_tokens=True)
    special_tokens = {token.content: id for id, token in tokenizer.added_tokens_decoder.items()}
    return SimpleNamespace(tokenizer=tokenizer, special_tokens=special_tokens, end_tokens={tokenizer.eos_token_id})


def stream(folder, ids, sampling, parser=None, continues_prompt=False):
    """The pieces that a reader gets while the tokens come one by one, and the library's text."""
    detokenizer, choice = Detokenizer(folder), Choice([0], sampling, 0)
    reader = ChoiceReader(choice, Vocabulary(folder), parser, continues_prompt)
    pieces = []
    for length, id in enumerate(ids, 1):
        choice.tokens.append(Token(id, 0.0, 0.0))
        pieces.append(reader.read())
        if detokenizer.has_ended(ids[:length], sampling):
            break
    ids = ids[:length]
    text, raw_text = detokenizer.text(ids, sampling), detokenizer.raw_text(ids, sampling)
    choice.rollout = Rollout([0], ids, None, text, finished=True, raw_text=raw_text)
    return [*pieces, reader.read()], text


def test_pieces_join_to_the_librarys_text(folder):
    """Among them are split characters, stray bytes, ids that the tokenizer lacks, and stops that overlap."""
    rng = random.Random(0)
    spellings = [folder.tokenizer.encode(text, add_special_tokens=False) for text in FRAGMENTS]
    spellings += [spelling[:1] for spelling in spellings] + [spelling[-1:] for spelling in spellings] + [[999]]
    for _ in range(400):
        ids = [id for spelling in rng.choices(spellings, k=12) for id in spelling]
        stops = ["".join(rng.choices(FRAGMENTS[:-1], k=rng.randint(1, 3))) for _ in range(rng.randint(0, 3))]
        pieces, text = stream(folder, ids, Sampling(stop=stops))
        assert "".join(piece.text for piece in pieces) == text, (ids, stops)


def test_only_what_may_still_change_is_held_back(folder):
    ids = [id for text in "b日ba b" for id in folder.tokenizer.encode(text, add_special_tokens=False)]
    pieces, _ = stream(folder, ids, Sampling(stop=["a a"]))
    sent = [piece.text for piece in pieces]
    assert (sent[:3], "".join(sent[3:5]), sent[5:]) == (["b", "", ""], "日b", ["", "", "a b", ""])


def test_a_special_token_that_opens_a_call_ends_the_streamed_text(folder):
    function = {"name": "f", "arguments": {}}
    parser = SimpleNamespace(
        openings=("<|pause|>",), parse=lambda text: {"content": "", "tool_calls": [{"function": function}]}
    )
    pieces, _ = stream(folder, folder.tokenizer.encode("bé\n<|pause|>aaa"), Sampling(), parser)
    assert ("".join(piece.text for piece in pieces), pieces[-1].calls) == ("bé", [function])


def test_the_bytes_of_tokens_spell_their_text(folder):
    text = " ab 日\n🙂<|pause|>"
    assert b"".join(map(Vocabulary(folder).bytes_of, [*folder.tokenizer.encode(text), 999])) == text.encode()


@pytest.mark.parametrize("text", [" a b", "a b", "  a", " 日", "<|pause|> a"])
def test_a_continuation_joins_its_prompt_as_the_tokenizer_would_write_them(folder, text):
    prompt, ids = (folder.tokenizer.encode(each, add_special_tokens=False) for each in ("b", text))
    pieces, _ = stream(folder, ids, Sampling(), continues_prompt=True)
    whole = folder.tokenizer.decode(prompt + ids, skip_special_tokens=True)
    assert "b" + "".join(piece.text for piece in pieces) == whole


@pytest.mark.parametrize("thinking", ["Hm.", "I write <tool_call> tags, then stop.", "<tool_call>"])
def test_thinking_that_mentions_a_call_stays_in_the_content(tmp_path, thinking):
    folder = ModelFolder(agents.save(tmp_path))
    tools = [{"type": "function", "function": {"name": "double", "parameters": {}}}]
    parser = ToolCallParser(folder, ChatTemplate(folder.tokenizer, {"tools": tools}, now=None), tools)
    content = f"<think>\n{thinking}\n</think>\n\nLet me check."
    ids = folder.tokenizer.encode(f"{content}\n{agents.call('double', n=1)}")
    pieces, _ = stream(folder, ids, Sampling(), parser)
    assert "".join(piece.text for piece in pieces) == content
    assert pieces[-1].calls == [{"name": "double", "arguments": {"n": 1}}]

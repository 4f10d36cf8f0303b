"""A model's tokenizer, end tokens and chat template, in the keys from which llama.cpp makes its own."""

import json
import logging
from typing import Any

from gguf import GGUFWriter, TokenType

from qarl.data.chat_template import ChatTemplate
from qarl.errors import QarlError
from qarl.export.gguf.splitting import SPACE, byte_level_name, is_sentencepiece
from qarl.model.folder import ModelFolder

logger = logging.getLogger(__name__)

_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def add_vocabulary(writer: GGUFWriter, source: ModelFolder) -> None:
    backend = getattr(source.tokenizer, "backend_tokenizer", None)
    description = json.loads(backend.to_str()) if backend else {}
    if not description or not _is_plain_bpe(description["model"]):
        raise _refusal(source, "is not a plain BPE of the tokenizers library")
    tokens, types = _tokens(description, source.config.vocab_size)
    merges = description["model"]["merges"]

    if name := byte_level_name(description):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        # llama.cpp refuses a file without merges. No merge makes the parts of this one, so it never applies.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["<none> <none>"])
    elif is_sentencepiece(description) and _BYTES.issubset(tokens):
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(tokens, merges))
        writer.add_add_space_prefix(_adds_space(source.tokenizer))
    else:
        raise _refusal(source, "splits text in a way that a GGUF export cannot name")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_name(writer, description["added_tokens"], tokens)
    _add_special_tokens(writer, source)
    _add_chat_template(writer, source.tokenizer.chat_template)


def _refusal(source: ModelFolder, cause: str) -> QarlError:
    return QarlError(f"the tokenizer of {source.name} {cause}. Use --format compressed-tensors.")


def _is_plain_bpe(model: dict[str, Any]) -> bool:
    return model["type"] == "BPE" and not model["continuing_subword_prefix"] and not model["end_of_word_suffix"]


def _tokens(description: dict[str, Any], vocab_size: int) -> tuple[list[str], list[TokenType]]:
    """A text and a type for each row of the embedding, which may have more or fewer than the tokenizer has tokens."""
    has_bytes = description["model"]["byte_fallback"]
    by_id = {}
    for text, id in description["model"]["vocab"].items():
        by_id[id] = text, TokenType.BYTE if has_bytes and text in _BYTES else TokenType.NORMAL
    for token in description["added_tokens"]:
        text = token["content"]
        if token["special"]:
            by_id[token["id"]] = text, TokenType.CONTROL
        # llama.cpp would print the marks of a user's token as they are, and Gemma adds runs of them for spaces.
        elif not (has_bytes and SPACE in text and token["id"] in by_id):
            by_id[token["id"]] = text, TokenType.USER_DEFINED
    rows = [by_id.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(vocab_size)]
    return [text for text, _ in rows], [type for _, type in rows]


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece first joins the pair whose result has the highest score, where BPE takes its earliest merge."""
    first_merge: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        first_merge.setdefault("".join(pair), rank)
    return [-float(first_merge.get(token, len(merges))) for token in tokens]


def _adds_space(tokenizer: Any) -> bool:
    """llama.cpp puts a space both at the start and after each special token, or at neither.

    Some tokenizers put it only at the start. A chat begins with a special token, so it then has none.
    """
    start = tokenizer.eos_token if tokenizer.chat_template and tokenizer.eos_token else ""
    return any(SPACE in token for token in tokenizer.tokenize(start + "a"))


def _add_name(writer: GGUFWriter, added_tokens: list[dict[str, Any]], tokens: list[str]) -> None:
    """Phi-3's added tokens take the spaces after them. llama.cpp does so for a model of that name alone."""
    is_phi3 = any(token["rstrip"] for token in added_tokens) and _PHI3_TOKENS.issubset(tokens)
    writer.add_name("phi3" if is_phi3 else "qarl")
    for token in added_tokens:
        if token["lstrip"] or (token["rstrip"] and not is_phi3):
            logger.warning(
                "this tokenizer drops the spaces beside tokens such as %.80r, and llama.cpp keeps them. "
                "A prompt that has such spaces gets other ids there.",
                token["content"],
            )
            return


def _add_special_tokens(writer: GGUFWriter, source: ModelFolder) -> None:
    tokenizer, ids = source.tokenizer, range(source.config.vocab_size)
    # The tokenizer's own goes first, since chat templates write it as `eos_token`.
    end_tokens = sorted(source.end_tokens, key=lambda id: (id != tokenizer.eos_token_id, id))
    end_tokens = [id for id in end_tokens if id in ids]
    if not end_tokens:
        raise _refusal(source, "has no end token, and llama.cpp would make one up")
    keys = [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    for add, id in zip(keys, end_tokens, strict=False):
        add(id)
    if left_out := end_tokens[len(keys) :]:
        logger.warning("GGUF holds three end tokens, so llama.cpp may not stop at the ids %s.", left_out)

    # Without a BOS token, llama.cpp would take an ordinary one for it.
    writer.add_bos_token_id(end_tokens[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    if tokenizer.pad_token_id is not None:
        writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_add_bos_token(_adds_bos(tokenizer))
    writer.add_add_eos_token(False)


def _adds_bos(tokenizer: Any) -> bool:
    """llama.cpp would add it to chats too, where we leave that to the template."""
    if tokenizer.encode("a")[:1] != [tokenizer.bos_token_id]:
        return False
    template = ChatTemplate(tokenizer, {}, now=None)
    return template.source is None or bool(template.with_one_bos(""))


def _add_chat_template(writer: GGUFWriter, template: str | dict[str, str] | None) -> None:
    if isinstance(template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)

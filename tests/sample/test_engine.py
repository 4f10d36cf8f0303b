"""The engine of requests: joining, mixing, continuing and releasing."""

import dataclasses
import shutil

import pytest
import torch
from backends import same_bits
from engines import folder_ending_at
from sample.test_replay import Replaying, build
from tiny import END, make_tokenizer, random_ids

from qarl.errors import QarlError
from qarl.model.folder import ModelFolder
from qarl.model.packing import response_logprobs
from qarl.model.transformer import Transformer
from qarl.records import Rollout, Sequence
from qarl.sample.detokenizer import Detokenizer
from qarl.sample.engine import Engine, Request
from qarl.sample.generate import generate
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings

PROMPT, FOLDER = random_ids(21), folder_ending_at([END])
SAMPLING = Sampling(max_new_tokens=10, ignore_eos=True)


@pytest.fixture
def model(tiny_model):
    """Its cache starts as NaN, and its decode steps are recorded and replayed."""
    return build(tiny_model(), Replaying())[0]


@pytest.fixture
def computed(model, monkeypatch):
    """Fills with the number of tokens in each forward. Switch replays off, or their padding counts too."""
    counts, forward = [], model.forward
    monkeypatch.setattr(
        model, "forward", lambda batch, *rest: counts.append(len(batch.tokens)) or forward(batch, *rest)
    )
    return counts


def new_engine(model, pages=64, **settings):
    return Engine(model, FOLDER, EngineSettings(**settings), pages)


def finish(engine, *requests):
    for request in requests:
        engine.submit(request)
    rollouts = {}
    while engine.has_unfinished:
        rollouts.update(engine.step())
    return rollouts


def next_turn(request, rollout, more, **changes):
    prompt_ids = rollout.prompt_ids + rollout.token_ids + more
    return dataclasses.replace(request, prompt_ids=prompt_ids, continues=request, **changes)


def assert_same(ours, theirs):
    assert same_bits(ours.logprobs, theirs.logprobs)
    assert dataclasses.replace(ours, logprobs=None) == dataclasses.replace(theirs, logprobs=None)


@pytest.mark.parametrize("settings", [{}, {"pages": 6}, {"rollout_batch": 3, "prefill_tokens": 9}], ids=str)
def test_a_request_gives_the_same_bits_whenever_it_joins_and_whatever_is_in_flight(model, settings):
    samplings = [
        Sampling(max_new_tokens=60, ignore_eos=True),
        Sampling(max_new_tokens=9, temperature=0),
        Sampling(max_new_tokens=20, temperature=0.6, seed=1),
        Sampling(max_new_tokens=1),
        Sampling(max_new_tokens=18, top_k=5),
        Sampling(max_new_tokens=40, top_p=0.7, stop=list("abcdefghijklm")),
        Sampling(max_new_tokens=40, temperature=0.6, ignore_eos=True),
    ]
    requests = [Request(PROMPT[: 21 - 5 * (n % 2)], each, sample_index=n) for n, each in enumerate(samplings)]
    engine, together = new_engine(model, **settings), {}
    for request in requests:
        engine.submit(request)
        together.update(engine.step() + engine.step())
    together |= finish(engine)
    assert model.kernels.replays
    assert (engine.scheduler.preemptions > 0) == ("pages" in settings)
    for request in requests:
        assert_same(together[request], finish(new_engine(model, cuda_graphs=False), request)[request])
    assert {rollout.finished for rollout in together.values()} == {True, False}


def test_a_continued_request_computes_no_history_again_and_is_exact(model, computed):
    engine, request = new_engine(model, cuda_graphs=False), Request(PROMPT, SAMPLING, hold=True)
    for turn in range(4):
        rollout = finish(engine, request)[request]
        assert sum(computed) == len(rollout.prompt_ids) + len(rollout.token_ids) - 1
        history = list(computed)
        with torch.no_grad():
            assert same_bits(response_logprobs(model, [rollout], 1.0)[0], rollout.logprobs)
        computed[:] = history
        request = next_turn(request, rollout, random_ids(7 * turn, seed=turn))


def test_a_response_that_is_cut_off_and_continued_equals_an_unbroken_one(model):
    engine, first = new_engine(model), Request(PROMPT, SAMPLING, hold=True)
    start = finish(engine, first)[first]
    [rest] = finish(engine, next_turn(first, start, [])).values()
    [whole] = finish(engine, Request(PROMPT, Sampling(max_new_tokens=20, ignore_eos=True))).values()
    assert start.token_ids + rest.token_ids == whole.token_ids


def test_decode_steps_are_scheduled_together_and_read_one_step_late(model):
    engine = new_engine(model)
    engine.submit(Request(PROMPT, Sampling(max_new_tokens=21, ignore_eos=True)))
    replays = []
    while engine.has_unfinished:
        engine.step()
        replays.append(model.kernels.replays)
    # The prefill, 16 steps, and the 4 that are left.
    assert replays == [0, *range(2, 17), 16, 18, 19, 20, 20]


@pytest.mark.parametrize("pages", [64, 9])
def test_turns_that_end_and_go_on_among_steps_scheduled_together_keep_their_bits(model, pages):
    sampling = Sampling(max_new_tokens=20, stop=list("abcdefghijklmnopqrstuvwxyz"))

    def conversations(**settings):
        engine, turns = new_engine(model, pages, **settings), {index: [] for index in range(4)}
        for index in turns:
            engine.submit(Request(PROMPT, sampling, sample_index=index, hold=True))
        while engine.has_unfinished:
            for request, rollout in engine.step():
                turns[request.sample_index].append(rollout)
                if len(turns[request.sample_index]) < 3:
                    engine.submit(next_turn(request, rollout, [5] * request.sample_index))
                else:
                    engine.release(request)
        assert len(engine.scheduler.free_pages) == pages
        return [rollout for rollouts in turns.values() for rollout in rollouts]

    replayed = conversations()
    assert any(rollout.finished and 1 < len(rollout.token_ids) < 16 for rollout in replayed)
    for ours, theirs in zip(replayed, conversations(cuda_graphs=False), strict=True):
        assert_same(ours, theirs)


def test_held_pages_are_given_up_under_pressure_and_no_bit_changes(model, computed):
    second_turns, costs = [], []
    for pages in (64, 5):
        engine, first = new_engine(model, pages, cuda_graphs=False), Request(PROMPT, SAMPLING, hold=True)
        rollout = finish(engine, first)[first]
        finish(engine, Request(random_ids(60, seed=1), SAMPLING))
        computed.clear()
        second_turns += finish(engine, next_turn(first, rollout, [5, 6])).values()
        costs.append(computed[0])
    assert_same(*second_turns)
    assert costs == [1 + 2, len(PROMPT) + 10 + 2]


@pytest.mark.parametrize("steps", [0, 1, 5, 40], ids=["waiting", "in prefill", "decoding", "held"])
def test_a_released_request_frees_its_pages_and_leaves_its_group_alone(model, steps):
    engine, rollouts = new_engine(model, prefill_tokens=8), {}
    released, kept = Request(PROMPT, SAMPLING, hold=True), Request(PROMPT, SAMPLING, sample_index=1)
    engine.submit(released)
    engine.submit(kept)
    for _ in range(steps):
        rollouts.update(engine.step())
    engine.release(released)
    engine.release(released)
    rollouts |= finish(engine)
    assert (released in rollouts) == (steps == 40)
    assert len(engine.scheduler.free_pages) == 64
    assert_same(rollouts[kept], finish(new_engine(model), kept)[kept])


def test_a_refused_request_changes_nothing(model):
    engine, first = new_engine(model, pages=5), Request(PROMPT, SAMPLING, hold=True)
    engine.submit(first)
    with pytest.raises(QarlError, match="only a held request"):
        engine.submit(Request(PROMPT, SAMPLING, continues=first))
    rollout = finish(engine)[first]
    for request, message in [
        (first, "submitted already"),
        (Request([], SAMPLING), "no tokens"),
        (Request(PROMPT, SAMPLING, continues=first), "must start with"),
        (next_turn(first, rollout, [10**6]), "token ids must be"),
        (next_turn(first, rollout, random_ids(40)), "--kv-cache-gib"),
    ]:
        with pytest.raises(QarlError, match=message):
            engine.submit(request)
    assert not engine.has_unfinished
    assert finish(engine, next_turn(first, rollout, [1], hold=False))
    with pytest.raises(QarlError, match="only once"):
        engine.submit(next_turn(first, rollout, [2]))
    assert len(engine.scheduler.free_pages) == 5


def test_a_rollout_knows_its_weights_settings_and_prompt_which_is_decoded_once(model):
    model = Transformer(dataclasses.replace(model.weights, version=7))
    prompt = make_tokenizer().encode("a<|endoftext|>b")
    sampling = Sampling(samples=2, max_new_tokens=3, temperature=0.5, ignore_eos=True)
    first, second = generate(model, FOLDER, EngineSettings(), [prompt], sampling)
    assert (first.version, first.temperature, first.max_new_tokens, first.mask) == (7, 0.5, 3, [True] * 3)
    assert first.prompt_text == "a<|endoftext|>b"
    assert second.prompt_text is first.prompt_text


@pytest.mark.parametrize(
    ("stop", "text", "raw_text"), [([], "ab c", "<think>a</think>b c"), ([" "], "ab", "<think>a</think>b")]
)
def test_raw_text_keeps_special_tokens_other_than_end_and_pad(tiny_model, tmp_path, stop, text, raw_text):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.save_pretrained(shutil.copytree(tiny_model(), tmp_path / "model"))
    detokenizer = Detokenizer(ModelFolder(tmp_path / "model"))
    token_ids = tokenizer.encode("<think>a<pad></think>b c<|endoftext|>")
    assert detokenizer.text(token_ids, Sampling(stop=stop)) == text
    assert detokenizer.raw_text(token_ids, Sampling(stop=stop)) == raw_text


def test_a_rollout_is_a_sequence_whose_tokens_are_all_trained_unless_it_says_otherwise():
    rollout = Rollout([1], [2, 3], torch.zeros(2), "text", True, 4, 0.5)
    assert isinstance(rollout, Sequence)
    assert (rollout.version, rollout.entropy, rollout.mask, rollout.raw_text) == (4, 0.5, [True, True], "text")
    assert Sequence([1], [2, 3], mask=[False, True]).mask == [False, True]

"""The engine on models whose past is more than a list of keys: a recurrent state, or a window that slides."""

import random

import pytest
import tiny
import torch
from backends import same_bits
from engines import folder_ending_at, generate_with_scheduler
from sample.test_engine import FOLDER, PROMPT, SAMPLING, assert_same, finish, next_turn
from sample.test_replay import Replaying, build
from tiny import random_ids

from qarl.errors import QarlError
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.delta import States
from qarl.model.packing import response_logprobs
from qarl.sample.engine import Engine, Request
from qarl.sample.sampling import Sampling
from qarl.sample.settings import EngineSettings

RECURRENT = "qwen3_5_text"
FAMILIES = [RECURRENT, "gemma3_text", pytest.param("qwen3_5_moe_text", marks=pytest.mark.slow)]
# Shorter than the convolution, one token past a page, and past the window.
PROMPTS = [[7], [7, 8], random_ids(17), PROMPT]


@pytest.fixture(autouse=True)
def states_start_as_nan(monkeypatch):
    new = States.new

    def spoiled(*arguments):
        states = new(*arguments)
        return States(states.recurrent.fill_(torch.nan), states.tails.fill_(torch.nan))

    monkeypatch.setattr(States, "new", spoiled)


def assert_exact(model, rollouts):
    with torch.no_grad():
        learned = response_logprobs(model, rollouts, 1.0)
    for logprobs, rollout in zip(learned, rollouts, strict=True):
        assert logprobs.isfinite().all() and same_bits(logprobs, rollout.logprobs)


def converse(engine, seed):
    """Conversations of three turns join at random times, and some are cancelled. Gives the turns that ended."""
    choose = random.Random(seed)
    sampling = Sampling(max_new_tokens=14, stop=list("abcdefghijklm"))
    unstarted = [Request(choose.choice(PROMPTS), sampling, sample_index=index, hold=True) for index in range(10)]
    in_flight, held, turns = [], [], {request.sample_index: [] for request in unstarted}
    while unstarted or in_flight or held:
        if (unstarted or held) and choose.random() < 0.4:
            in_flight.append((held if held and choose.random() < 0.5 else unstarted or held).pop(0))
            engine.submit(in_flight[-1])
        if in_flight and choose.random() < 0.02:
            engine.release(in_flight.pop(choose.randrange(len(in_flight))))
        for request, rollout in engine.step():
            in_flight.remove(request)
            turns[request.sample_index].append(rollout)
            if len(turns[request.sample_index]) == 3:
                engine.release(request)
            else:
                held.append(next_turn(request, rollout, random_ids(request.sample_index)))
    return [rollout for rollouts in turns.values() for rollout in rollouts]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize(("pages", "states", "prefill_tokens"), [(99, 20, 99), (8, 20, 5), (99, 3, 7)])
@pytest.mark.parametrize("family", FAMILIES)
def test_turns_are_exact_and_cancelled_ones_leave_nothing(tiny_model, family, pages, states, prefill_tokens, seed):
    model, _ = build(tiny_model(family), CpuKernels() if seed % 2 else Replaying())
    engine = Engine(model, FOLDER, EngineSettings(prefill_tokens=prefill_tokens), pages, states)
    rollouts = converse(engine, seed)
    assert 10 < len(rollouts) < 30
    assert_exact(model, rollouts)
    assert len(engine.scheduler.free_pages) == pages
    if model.config.is_recurrent:
        assert len(engine.scheduler.states.free) == states


@pytest.mark.parametrize("make_kernels", [Replaying, CpuKernels])
@pytest.mark.parametrize("family", FAMILIES)
def test_groups_keep_their_bits_when_replayed_chunked_and_preempted(tiny_model, family, make_kernels):
    model, _ = build(tiny_model(family), make_kernels())
    sampling = Sampling(samples=3, max_new_tokens=36)
    plain, _ = generate_with_scheduler(model, range(4), PROMPTS, sampling, cuda_graphs=False)
    assert_exact(model, plain)

    preemptions = []
    for pages, prefill_tokens in [(99, 99), (9, 6), (7, 6)]:
        engine = Engine(model, folder_ending_at(range(4)), EngineSettings(prefill_tokens=prefill_tokens), pages)
        requests = [Request(PROMPTS[n // 3], sampling, prompt_index=n // 3, sample_index=n % 3) for n in range(12)]
        rollouts = finish(engine, *requests)
        preemptions.append(engine.scheduler.preemptions)
        for request, expected in zip(requests, plain, strict=True):
            assert_same(rollouts[request], expected)
    assert preemptions[0] == 0 < sum(preemptions)


def test_a_group_runs_its_prompt_once_and_a_turn_runs_no_history(tiny_model, monkeypatch):
    model, _ = build(tiny_model(RECURRENT), CpuKernels())
    counts, forward = [], model.forward
    monkeypatch.setattr(
        model, "forward", lambda batch, *rest: counts.append(len(batch.tokens)) or forward(batch, *rest)
    )
    engine = Engine(model, FOLDER, EngineSettings(cuda_graphs=False), max_pages=99, max_states=4)
    requests = [Request(PROMPT, SAMPLING, sample_index=index, hold=True) for index in range(3)]
    first_turns = finish(engine, *requests)
    assert sum(counts) == len(PROMPT) - 1 + 3 * 10
    counts.clear()
    finish(engine, *(next_turn(request, rollout, [5, 6]) for request, rollout in first_turns.items()))
    assert sum(counts) == 3 * (2 + 10)


def test_a_model_with_no_attention_needs_room_only_for_states(tmp_path):
    model, _ = build(tiny.save(tmp_path, RECURRENT, layer_types=["linear_attention"] * 2), CpuKernels())
    state_gib = model.config.bytes_per_state / 2**30
    sampling = Sampling(samples=2, max_new_tokens=20)
    rollouts, scheduler = generate_with_scheduler(model, [], PROMPTS, sampling, kv_cache_gib=3.5 * state_gib)
    assert scheduler.states.num_states == 2
    assert_exact(model, rollouts)
    with pytest.raises(QarlError, match=r"GiB of recurrent states. Raise --kv-cache-gib"):
        generate_with_scheduler(model, [], PROMPTS, sampling, kv_cache_gib=2.5 * state_gib)

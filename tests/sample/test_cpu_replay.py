"""Decode steps that the CPU backend records and replays: the same bits, from few calls."""

import gc
import threading
import weakref
from collections import Counter

import pytest
import torch
from backends import same_bits
from engines import generate_with_scheduler

from qarl.kernels.cpu import recorder
from qarl.kernels.cpu.backend import CpuKernels
from qarl.model.folder import ModelFolder
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import QuantSettings
from qarl.sample.sampling import Sampling

PROMPTS = [list(range(20, 25)), list(range(30, 49))]


def build(path, kv_cache="bf16"):
    folder = ModelFolder(path)
    weights = Weights.quantize(folder.config, make_plan(folder.config, QuantSettings()), CpuKernels(), folder)
    return Transformer(weights, kv_cache=kv_cache)


def generate(model, end_tokens=(), sampling=None, **settings):
    sampling = Sampling(**{"samples": 2, "max_new_tokens": 24} | (sampling or {}))
    return generate_with_scheduler(model, end_tokens, PROMPTS, sampling, **settings)[0]


@pytest.fixture
def tapes(monkeypatch):
    """Every recording that is made."""
    made = []
    record = recorder._Tape.record
    monkeypatch.setattr(recorder._Tape, "record", lambda tape, step: made.append(tape) or record(tape, step))
    return made


@pytest.mark.parametrize(
    ("family", "kv_cache", "sampling"),
    [
        ("llama", "bf16", {}),
        ("llama", "int8", {"temperature": 0}),
        ("qwen2", "int8", {"top_k": 9, "top_p": 0.8}),
        ("qwen3_moe", "int8", {}),
        ("granitemoe", "bf16", {}),
    ],
    ids=str,
)
def test_replays_change_no_bit_while_the_batch_shrinks(tiny_model, tapes, family, kv_cache, sampling):
    model = build(tiny_model(family), kv_cache)
    unending = generate(model, (), sampling, cuda_graphs=False)
    end_tokens = [unending[0].token_ids[12]]
    plain = generate(model, end_tokens, sampling, cuda_graphs=False)
    assert not tapes
    replayed = generate(model, end_tokens, sampling)
    assert tapes
    for ours, theirs in zip(replayed, plain, strict=True):
        assert (ours.token_ids, ours.entropy) == (theirs.token_ids, theirs.entropy)
        assert same_bits(ours.logprobs, theirs.logprobs)


@pytest.mark.parametrize("kv_cache", ["bf16", "int8"])
def test_a_dense_decode_step_makes_two_native_calls(tiny_model, tapes, monkeypatch, kv_cache):
    """One runs all the layers, and the other the head and the sampling."""
    model = build(tiny_model(), kv_cache)
    forwards = []
    forward = model.forward
    monkeypatch.setattr(model, "forward", lambda *args: forwards.append(1) or forward(*args))
    generate(model)
    # Python runs the model for the prefill, the plain runs and the recording.
    assert len(forwards) == 2 + recorder.PLAIN_RUNS
    [tape] = tapes
    calls = Counter("torch" if getattr(call, "func", None) is recorder._repeat else "native" for call in tape.calls)
    assert calls["native"] == 2 and calls["torch"] <= 5


def test_a_recording_is_freed_when_its_call_returns(tiny_model, tapes):
    model = build(tiny_model())
    gc.disable()
    try:
        generate(model)
        tape = weakref.ref(tapes.pop())
        assert tape() is None
    finally:
        gc.enable()


def test_a_recording_owns_its_large_buffers_while_another_thread_records():
    kernels = CpuKernels()
    x, weight = torch.randn(512, 512), torch.ones(512)
    has_begun, may_end = threading.Event(), threading.Event()

    def other_step():
        has_begun.set()
        may_end.wait(10)

    other = threading.Thread(target=recorder._Tape(kernels._native).record, args=[other_step])
    other.start()
    has_begun.wait(10)

    def step():
        may_end.set()
        other.join()
        return kernels.rms_norm(x, weight, 1e-6).data_ptr()

    tape = recorder._Tape(kernels._native)
    written_to = tape.record(step)
    assert written_to in [buffer.data_ptr() for buffer in tape._free_buffers[2 * x.numel()]]

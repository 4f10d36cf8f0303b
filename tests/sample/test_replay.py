"""The recorded decode path, on the CPU, with a stand-in for CUDA graphs."""

import gc
import weakref

import pytest
import torch
from backends import same_bits
from engines import generate_with_scheduler

from qarl.errors import QarlError
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.protocol import Scores
from qarl.model.folder import ModelFolder
from qarl.model.masters import Masters
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.formats import BF16
from qarl.quant.settings import QuantSettings
from qarl.sample.replay import bucket
from qarl.sample.sampling import Sampling

PROMPTS = [list(range(3, 35)), [7], list(range(100, 117))]


class Replaying(CpuKernels):
    """As a graph does, a replay insists on the buffers that were recorded, and overwrites every step's result."""

    def __init__(self, free=None):
        super().__init__()
        self.free, self.recorded, self.replays, self.caches, self.read = free, [], 0, [], []

    def free_memory(self):
        return self.free

    def new_cache(self, pages, heads):
        cache = super().new_cache(pages, heads).fill_(torch.nan)
        self.caches.append((weakref.ref(cache), pages))
        return cache

    def attention(self, qkv, rope, batch, cache, heads):
        self.read += [(each.data_ptr(), each.shape) for each in (batch.tokens, batch.layout, batch.tables, cache)]
        return super().attention(qkv, rope, batch, cache, heads)

    def sample(self, logits, temperature, uniforms):
        self.read.append((uniforms.data_ptr(), uniforms.shape))
        return super().sample(logits, temperature, uniforms)

    def recorder(self):
        pool = []

        def record(step):
            self.read = recorded = []
            result = Scores(*(part.clone() for part in step()))
            pool.extend(result)
            self.read = []
            self.recorded.append(len(result.tokens))

            def replay():
                self.read, self.replays = [], self.replays + 1
                for part in pool:
                    part.fill_(-1)
                for part, value in zip(result, step(), strict=True):
                    part.copy_(value)
                assert self.read == recorded
                return result

            return replay

        return record


def build(path, kernels):
    folder = ModelFolder(path)
    masters = Masters(folder, kernels)
    return Transformer(
        Weights.quantize(folder.config, make_plan(folder.config, QuantSettings()), kernels, masters)
    ), masters


def generate(model, sampling=None, **settings):
    sampling = Sampling(**{"samples": 6, "max_new_tokens": 32} | (sampling or {}))
    return generate_with_scheduler(model, range(10), PROMPTS, sampling, **settings)


def assert_same(ours, theirs):
    assert [(each.token_ids, each.entropy) for each in ours] == [(each.token_ids, each.entropy) for each in theirs]
    assert all(same_bits(a.logprobs, b.logprobs) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"top_k": 9, "top_p": 0.8}, {"samples": 1}], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_replayed_steps_give_the_same_bits_and_each_bucket_is_recorded_once(tiny_model, family, sampling):
    model, _ = build(tiny_model(family), kernels := Replaying())
    plain, _ = generate(model, sampling, cuda_graphs=False)
    assert not kernels.recorded
    assert_same(generate(model, sampling)[0], plain)
    assert kernels.replays > len(kernels.recorded) == len(set(kernels.recorded)) > (sampling == {})


def test_padding_spoils_no_page_when_free_memory_is_short(tiny_model):
    model, _ = build(tiny_model(), kernels := Replaying())
    plain, _ = generate(model, cuda_graphs=False)
    kernels.free = 12 * model.config.bytes_per_page(BF16)
    rollouts, scheduler = generate(model, prefill_tokens=7)
    assert_same(rollouts, plain)
    assert scheduler.preemptions and kernels.replays and 6 < kernels.caches[-1][1] < 12

    kernels.free = 1000
    with pytest.raises(QarlError, match="one response needs"):
        generate(model)
    assert_same(generate(model, kv_cache_gib=1)[0], plain)


def test_nothing_recorded_outlives_its_call_or_its_weights(tiny_model):
    model, masters = build(tiny_model(), kernels := Replaying())
    gc.disable()
    try:
        generate(model)
        assert all(cache() is None for cache, _ in kernels.caches)
    finally:
        gc.enable()
    first = len(kernels.recorded)
    for parameter in masters.parameters.values():
        parameter.data *= 1.1
    model = Transformer(Weights.quantize(model.config, model.weights.plan, model.kernels, masters), masters)
    assert_same(generate(model)[0], generate(model, cuda_graphs=False)[0])
    assert len(kernels.recorded) > first


def test_buckets_are_few_and_pad_little():
    assert all(rows <= bucket(rows) < min(rows + 64, 2 * rows + 8) for rows in range(1, 2000))
    assert len({bucket(rows) for rows in range(1, 257)}) == 7

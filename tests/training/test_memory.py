"""The estimate of a run's memory, for layers that keep a state in place of pages."""

import pytest
import tiny
from learn.test_gradients import Memory
from model.test_layer_specs import QWEN3_5_4B
from test_exactness import build
from training.runs import PROBLEMS

from qarl.kernels.cpu.backend import CpuKernels
from qarl.model.families import read_config
from qarl.model.packing import response_states
from qarl.quant.formats import BF16
from qarl.records import Sequence
from qarl.sample.cache_size import CacheSize
from qarl.training import memory
from qarl.training.recipes import resolve

MIB, GIB = 2**20, 2**30
FULL_4B = QWEN3_5_4B | {"num_hidden_layers": 32, "layer_types": QWEN3_5_4B["layer_types"] * 8}


def settings_with(**changes):
    return resolve(None, {"model": "unused", "data": PROBLEMS, "out": "unused"} | changes)


def test_the_estimate_counts_the_pages_and_the_states_that_are_allocated(tiny_model):
    unpadded = {"head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    model, _ = build(tiny_model("qwen3_5_text", **unpadded), CpuKernels())
    settings = settings_with(prompts_per_step=2, samples_per_prompt=3, max_new_tokens=32, kv_cache="bf16")
    # Two prompts of one page and six responses of two. Each has a state, and slot 0 is nobody's.
    allocated = sum(cache.nbytes for cache in model.new_caches(2 + 6 * 2, 1 + 2 + 6))
    assert memory._cache_bytes(model.config, settings, 16, ranks=1) == allocated


@pytest.mark.parametrize(("max_pages", "num_states"), [(None, 19), (8 * 4 + 64 * 17, 34)], ids=["server", "step"])
def test_a_laptops_cache_holds_dozens_of_qwen3_5_4bs_responses(max_pages, num_states):
    size = CacheSize.within(2 * GIB, read_config(FULL_4B), BF16, max_pages, max_states=8 + 64)
    # 24 layers have 32 matrices of 128 by 128 in fp32 and 3 rows of 8,192 in bf16. The other 8 have pages.
    assert (size.state_bytes, size.page_bytes) == (24 * (2 * MIB + 48 * 1024), MIB // 2)
    assert size.num_states == num_states
    assert size.num_pages > 17 * num_states
    assert 2 * GIB - size.page_bytes < size.nbytes <= 2 * GIB


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "olmo2"])
def test_the_estimate_covers_what_a_forward_keeps(tiny_model, family):
    model, _ = build(tiny_model(family), CpuKernels(backward="float"))
    with Memory() as counted:
        hidden = response_states(model, [Sequence(tiny.random_ids(20), tiny.random_ids(300))])
    by_layer = [memory._activation_bytes(layer, model.config.hidden_size) for layer in model.config.layers]
    assert hidden.requires_grad and 0.5 < counted.now / (320 * sum(by_layer)) < 1.5


def test_the_estimate_of_a_scan_is_near_its_backwards_peak(tiny_model):
    model, _ = build(tiny_model("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128), CpuKernels())
    hidden = response_states(model, [Sequence([1, 2], tiny.random_ids(64, seed)) for seed in range(4)])
    with Memory() as counted:
        hidden.float().sum().backward()
    estimated = memory._scan_bytes(model.config.layers[0].mixer.heads, 254, 1)
    assert counted.peak == pytest.approx(estimated, rel=0.2)

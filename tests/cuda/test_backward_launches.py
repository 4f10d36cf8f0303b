"""What the Triton backward launches at real models' shapes. Its tensors hold no values, so it cannot wait for any."""

from collections import Counter
from dataclasses import replace

import pytest

triton = pytest.importorskip("triton", reason="Triton is not installed")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET is set, and the interpreter needs values", allow_module_level=True)

from benchmarks.gpu_dry_run import KERNELS, QWEN3_8B, QWEN3_30B_A3B, build  # noqa: E402
from benchmarks.gpu_launches import recording  # noqa: E402
from qarl.model.packing import response_states, response_tokens  # noqa: E402
from qarl.records import Sequence  # noqa: E402


def backward_launches(config, prompts=1, samples=2, length=8, lora_rank=0, kv_cache="bf16"):
    sequences = [Sequence([prompt] * 5, [0] * length) for prompt in range(prompts) for _ in range(samples)]
    with recording(90) as launches:
        model, _ = build(config, "w8a8", lora_rank, kv_cache)
        logprobs = model.logprobs(response_states(model, sequences), response_tokens(sequences, KERNELS.device), 1.0)
        launches.clear()
        logprobs.sum().backward()
    return launches


def counted(launches):
    return Counter(launch.name for launch in launches)


def with_experts(count):
    [layer] = QWEN3_30B_A3B.layers
    return replace(QWEN3_30B_A3B, layers=(replace(layer, mlp=replace(layer.mlp, num_experts=count)),))


@pytest.mark.parametrize(("lora_rank", "kv_cache"), [(0, "bf16"), (4, "int8")])
def test_launches_do_not_grow_with_the_responses_or_the_experts(lora_rank, kv_cache):
    few = counted(backward_launches(with_experts(8), 1, 2, lora_rank=lora_rank, kv_cache=kv_cache))
    many = counted(backward_launches(with_experts(64), 12, 16, lora_rank=lora_rank, kv_cache=kv_cache))
    assert few == many
    assert few.keys() >= {"_query_gradient", "_grouped_matmul", "_add_grouped_product", "mm"}


def test_the_head_is_differentiated_2048_rows_at_a_time():
    assert counted(backward_launches(QWEN3_8B, samples=4, length=1100))["_score_gradient"] == 3


def test_no_operator_adds_with_atomics():
    """`scatter_add` is left out: a token's experts differ, so routing's adds one value to each place."""
    names = counted(backward_launches(QWEN3_30B_A3B))
    assert not [name for name in names if name.startswith(("index_add", "embedding", "_scaled_dot_product"))]

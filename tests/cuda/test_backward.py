"""The Triton backward's values, on a GPU or under the interpreter, where the kernel suite's sizes are too small."""

from itertools import pairwise

import pytest
import torch
from backends import NAMES, same_bits
from learn.test_gradients import assert_matches_oracle, build, gradients, responses

from qarl.kernels import lm_head
from qarl.kernels.protocol import LoraBuffers
from qarl.quant.formats import UNQUANTIZED

pytestmark = pytest.mark.skipif(NAMES != ["triton"], reason="it needs QARL_KERNELS=triton")


def relative_error(ours, expected):
    return ((ours.cpu() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("lora_rank", [0, 3])
def test_both_products_of_experts_are_float64s_whatever_rows_each_has(kernels, lora_rank):
    torch.manual_seed(0)
    offsets, n, k = [0, 0, 1, 140, 140, 205], 150, 135
    halves = [slice(0, 11), slice(11, n)]
    weight, grad, x = torch.randn(5, n, k).bfloat16(), torch.randn(205, n).bfloat16(), torch.randn(205, k).bfloat16()
    exact_input = torch.empty(205, k, dtype=torch.float64)
    exact_weight = torch.empty(5, n, k, dtype=torch.float64)
    for expert, (start, end) in enumerate(pairwise(offsets)):
        exact_input[start:end] = grad[start:end].double() @ weight[expert].double()
        exact_weight[expert] = grad[start:end].double().T @ x[start:end].double()

    # Each buffer starts at 1, since gradients are added.
    buffers, expected = [], []
    for outputs in halves:
        exact = exact_weight[:, outputs]
        if lora_rank:
            a, b = torch.randn(5, lora_rank, k), torch.randn(5, exact.shape[1], lora_rank)
            buffer = LoraBuffers(*(each.to(kernels.device) for each in (a, b, torch.ones_like(a), torch.ones_like(b))))
            expected += [(buffer.a_grad, b.double().mT @ exact), (buffer.b_grad, exact @ a.double().mT)]
        else:
            buffer = torch.ones(exact.shape, device=kernels.device)
            expected.append((buffer, exact))
        buffers.append((outputs, buffer))

    weight, grad, x = (each.to(kernels.device) for each in (weight, grad, x))
    bounds = torch.tensor(offsets, dtype=torch.int32, device=kernels.device)
    products = kernels.gemm_backward(kernels.pack(kernels.quantize(weight, UNQUANTIZED)))
    products.add_weight_gradient(grad, x, bounds, buffers)
    assert relative_error(products.input_gradient(grad, bounds), exact_input) < 0.003
    for total, exact in expected:
        assert relative_error(total, exact + 1) < (0.005 if lora_rank else 1e-5)


def test_a_head_in_several_chunks_has_the_straight_through_gradient(kernels, tiny_model, monkeypatch):
    monkeypatch.setattr(lm_head, "TALL_CHUNK_ROWS", 3)
    assert_matches_oracle(*build(tiny_model("qwen3_moe", num_hidden_layers=1), kernels), responses((4, 1, 6)))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU could add in another order")
def test_a_backward_repeats_in_every_bit(kernels, tiny_model):
    built = build(tiny_model("qwen3_moe"), kernels)
    batch = responses((40, *range(20, 60)), (1, 5))
    first, second = gradients(*built, batch), gradients(*built, batch)
    assert all(same_bits(first[name], second[name]) for name in first)

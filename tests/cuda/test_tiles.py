"""Tiles, batches and the spreading of splits change no bit: on a GPU, or under the interpreter.

Splits are made short here, so that small cases have several.
"""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from backends import same_bits

pytest.importorskip("triton", reason="Triton is not installed")
if os.environ.get("QARL_KERNELS") != "triton":
    pytest.skip("QARL_KERNELS=triton is not set", allow_module_level=True)

from qarl.kernels.batch import TokenBatch
from qarl.kernels.cuda import attention, attention_gradient, tiling
from qarl.kernels.cuda.launch import INTERPRETED
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.reference import ReferenceKernels
from qarl.quant.formats import BF16, FP8, INT8, SCHEMES
from qarl.records import Segment, pages_for

N, K, ROWS = 70, 640, 35
CONTEXT = 150


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(tiling, "SHORTEST_GEMM_SPLIT", 200)
    monkeypatch.setattr(tiling, "ATTENTION_SPLIT", 64)


def distinct(tiles):
    """The interpreter ignores warps, stages and registers, so there one tile of each shape is enough."""
    if not INTERPRETED:
        return tiles
    return {(tile.rows, getattr(tile, "columns", None), tile.spread): tile for tile in tiles}.values()


def gemm_case(kernels, name):
    """Gives a function of which rows to multiply, and every row's result on the reference kernels."""
    if name == "fp8" and kernels.instruction_set in ("sm_80", "sm_86"):
        pytest.skip("this card has no FP8")
    scheme = replace(SCHEMES[name], group=128) if SCHEMES[name].grouped else SCHEMES[name]
    x, bias = torch.randn(ROWS, K).bfloat16(), torch.randn(N)
    # With groups of one size, fp32 would hold w4a8's sums exactly, and hide their order.
    weight = torch.randn(N, K) * torch.logspace(0, -4, K)
    reference = ReferenceKernels()
    quantized = reference.quantize(weight, scheme)
    expected = reference.gemm(x, reference.pack(quantized), bias=bias, dtype=torch.float32)
    packed = kernels.pack(kernels.quantize(weight.to(kernels.device), scheme))
    x, bias = x.to(kernels.device), bias.to(kernels.device)
    return lambda rows: kernels.gemm(x[rows], packed, bias=bias, dtype=torch.float32).cpu(), expected


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_gemm_tile_gives_the_same_bits(kernels, scheme):
    multiply, expected = gemm_case(kernels, scheme)
    assert tiling.gemm_splits((N, K)) == 3
    whole = multiply(slice(None))
    torch.testing.assert_close(whole, expected, rtol=0, atol=0.1 if SCHEMES[scheme].weights is FP8 else 1e-3)
    for tile in distinct(tiling.GEMM_TILES):
        # The last tile of 16 rows moves back, and taller tiles are not filled.
        rows = slice(16, None) if tile.rows == 16 else slice(30, 33)
        with tiling.forced(tile):
            assert same_bits(multiply(rows), whole[rows]), tile


@pytest.mark.parametrize("scheme", ["bf16", "w4a8"])
def test_a_split_of_k_that_moved_would_change_bits(kernels, scheme, monkeypatch):
    multiply, _ = gemm_case(kernels, scheme)
    before = multiply(slice(8))
    monkeypatch.setattr(tiling, "SHORTEST_GEMM_SPLIT", K)
    assert not same_bits(multiply(slice(8)), before)


@pytest.mark.skipif(not INTERPRETED, reason="a card runs only its own way")
def test_hoppers_way_to_multiply_4_bit_codes_gives_amperes_bits(kernels, monkeypatch):
    multiply, _ = gemm_case(kernels, "w4a16")
    results = []
    for is_hopper in (False, True):
        ask = mock.Mock(return_value=is_hopper)
        monkeypatch.setattr("qarl.kernels.cuda.gemm.cuda_capability_geq", ask)
        results.append(multiply(slice(2)))
        assert ask.called
    assert same_bits(*results)


def attention_case(kernels, cache_format, window):
    """Gives a function that attends from runs of one sequence's tokens, and the reference's result for all."""
    heads = AttentionHeads(2, 1, 32, 0.3, cache_format, window)
    qkv = torch.randn(CONTEXT, sum(heads.qkv_sizes)).bfloat16()
    rope = torch.rand(CONTEXT, heads.head_dim)
    pages = torch.randperm(pages_for(CONTEXT) + 1).tolist()
    own_cache = kernels.new_cache(len(pages), heads).fill_(torch.nan)

    def attend(runs, on=kernels, cache=own_cache):
        segments = [Segment([0] * (end - start), start, 21, pages) for start, end in runs]
        rows = torch.cat([qkv[start:end] for start, end in runs]).to(on.device)
        return on.attention(rows, rope.to(on.device), TokenBatch.of(segments, on.device), cache, heads).cpu()

    reference = ReferenceKernels()
    return attend, attend([(0, CONTEXT)], reference, reference.new_cache(len(pages), heads))


@pytest.mark.parametrize(
    ("cache_format", "window"),
    [(BF16, None), (INT8, None), (BF16, 30), (INT8, 100)],
    ids=["bf16", "int8", "bf16-window", "int8-window"],
)
def test_every_attention_tile_gives_the_same_bits(kernels, cache_format, window, monkeypatch):
    attend, expected = attention_case(kernels, cache_format, window)
    # The empty segment moves the later tiles, so that some lie across a split's end.
    whole = attend([(0, 5), (5, 5), (5, CONTEXT)])
    torch.testing.assert_close(whole, expected, rtol=2e-2, atol=2e-2)

    # A program of a decode step then takes two of the three splits.
    monkeypatch.setattr("qarl.kernels.cuda.attention._ENOUGH_PROGRAMS", 8)
    runs = [(149, 150), (63, 65), (127, 128)]
    for tile in distinct(tiling.ATTENTION_TILES):
        with tiling.forced(tile):
            assert same_bits(attend(runs), whole[[149, 63, 64, 127]]), tile

    monkeypatch.setattr(tiling, "ATTENTION_SPLIT", 128)
    assert not same_bits(attend([(70, 80)]), whole[70:80]), "a split that moved should change bits"


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter's products can be counted")
def test_a_window_bounds_the_products_for_a_token_whatever_its_context(kernels, monkeypatch):
    heads = AttentionHeads(1, 1, 16, 0.3, window=20, rotary_dim=0)
    dot = mock.Mock(side_effect=attention.dot)
    for module in (attention, attention_gradient):
        monkeypatch.setattr(module, "dot", dot)

    def products(prompt, responses):
        """Those of a decode step, and those of the backward."""
        pages, rope = [0] * pages_for(prompt + 1), torch.empty(prompt + 1, 0)
        segments = [Segment([0] * prompt, 0, prompt, pages)] + [Segment([0], prompt, prompt, pages)] * responses
        qkv = torch.randn(prompt + responses, 48).bfloat16()
        dot.reset_mock()
        step = TokenBatch.of(segments[-1:], kernels.device)
        kernels.attention(qkv[-1:], rope, step, kernels.new_cache(1, heads).zero_(), heads)
        decoding = dot.call_count
        batch = TokenBatch.of(segments, kernels.device, ((prompt, *[1] * responses),))
        kernels.gradients.attention(qkv[:, :16], qkv, qkv[:, :16], rope, batch, heads)
        return decoding, dot.call_count - decoding

    short, long = products(128, 1), products(384, 3)
    assert 0 < short[0] == long[0]
    assert short[1] < long[1] < 3.5 * short[1]

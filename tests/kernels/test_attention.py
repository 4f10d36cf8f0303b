"""Attention on every backend: accuracy against float64, and the same bits however the tokens are batched."""

import random

import psutil
import pytest
import torch
from backends import make, same_bits, slow_if_interpreted, threads

from qarl.errors import QarlError
from qarl.kernels.batch import TokenBatch
from qarl.kernels.cpu.backend import CpuKernels
from qarl.kernels.heads import AttentionHeads
from qarl.quant.formats import BF16, INT8
from qarl.records import Segment, pages_for

PAGES = 32


def name_of(heads):
    sizes = f"{heads.num_heads}-{heads.num_kv_heads}-{heads.head_dim}"
    return f"{sizes}-{heads.cache_format.name}-window-{heads.window}-rotary-{heads.rotated_size}"


shapes = pytest.mark.parametrize(
    "heads",
    [
        AttentionHeads(9, 3, 64, 0.125),
        AttentionHeads(7, 1, 24, 0.3),
        AttentionHeads(2, 2, 128, 0.09),
        AttentionHeads(4, 2, 6, 1.0),
        AttentionHeads(9, 3, 64, 0.125, INT8),
        AttentionHeads(5, 1, 22, 0.3, INT8),
        AttentionHeads(2, 1, 96, 0.1, INT8, window=21, rotary_dim=72),
        pytest.param(AttentionHeads(2, 2, 96, 0.1, window=32, rotary_dim=0), marks=slow_if_interpreted),
        pytest.param(AttentionHeads(4, 1, 256, 0.06, window=7, rotary_dim=64), marks=slow_if_interpreted),
        pytest.param(AttentionHeads(2, 1, 256, 0.06, INT8, rotary_dim=6), marks=slow_if_interpreted),
    ],
    ids=name_of,
)


def through_int8(x):
    """Each row as the int8 cache holds it, with the gradient of the row itself."""
    scale = (x.abs().amax(-1, keepdim=True) / 127).bfloat16()
    rounded = (x / scale).round().clamp(-127, 127) * scale
    return x + (rounded - x).detach()


class Group:
    """A prompt and its responses, with random queries, keys and values, on shuffled pages."""

    def __init__(self, heads, prompt, responses):
        torch.manual_seed(0)
        self.heads, self.lengths = heads, [prompt, *responses]
        self.qkv = [torch.randn(length, sum(heads.qkv_sizes)).bfloat16() for length in self.lengths]
        angles = torch.rand(prompt + max(responses), heads.rotated_size // 2) * 6
        self.rope = torch.cat([angles.cos(), angles.sin()], dim=1)

    def place(self, seed):
        free = random.Random(seed).sample(range(PAGES), PAGES)
        self.pages = [[free.pop() for _ in range(pages_for(length))] for length in self.lengths]

    def batch(self, pieces, device):
        prompt = self.lengths[0]
        segments = [
            Segment([0] * (end - start), start + prompt * bool(i), prompt, self.pages[0] + (self.pages[i] if i else []))
            for i, start, end in pieces
        ]
        return TokenBatch.of(segments, device, (tuple(self.lengths),))

    def run(self, kernels, cache, pieces):
        qkv = torch.cat([self.qkv[i][start:end] for i, start, end in pieces]).to(kernels.device)
        batch = self.batch(pieces, kernels.device)
        return kernels.attention(qkv, self.rope.to(kernels.device), batch, cache, self.heads).cpu()

    def whole(self):
        return [(i, 0, length) for i, length in enumerate(self.lengths)]

    def rotated(self, x):
        size = self.heads.rotated_size
        turn = torch.complex(*self.rope[: x.shape[1]].double().tensor_split(2, 1))
        turned = torch.complex(*x[..., :size].tensor_split(2, -1)) * turn
        return torch.cat([turned.real, turned.imag, x[..., size:]], -1)

    def in_float64(self, qkv):
        heads, (prompt, *responses) = self.heads, qkv.split(self.lengths)
        results = []
        for response in [prompt[:0], *responses]:
            rows = torch.cat([prompt, response])
            q, k, v = (
                part.unflatten(1, (-1, heads.head_dim)).transpose(0, 1) for part in rows.split(heads.qkv_sizes, 1)
            )
            q, k = self.rotated(q), self.rotated(k)
            q, k = (part + (part.bfloat16() - part).detach() for part in (q, k))
            if heads.cache_format is INT8:
                k, v = through_int8(k), through_int8(v)
            k, v = (part.repeat_interleave(heads.num_heads // heads.num_kv_heads, 0) for part in (k, v))
            hidden = torch.full((len(rows), len(rows)), -torch.inf)
            scores = q @ k.mT * heads.scale + hidden.triu(1) + hidden.tril(-(heads.window or len(rows)))
            results.append((scores.softmax(-1) @ v).transpose(0, 1).flatten(1)[len(prompt) if results else 0 :])
        return torch.cat(results)


def nan_cache(kernels, heads):
    return kernels.new_cache(PAGES, heads).fill_(torch.nan)


@shapes
@pytest.mark.parametrize("prompt", [1, 16, 37])
def test_attention_matches_float64(kernels, heads, prompt):
    group = Group(heads, prompt, [1, 35])
    group.place(0)
    result = group.run(kernels, nan_cache(kernels, heads), group.whole())
    torch.testing.assert_close(result.double(), group.in_float64(torch.cat(group.qkv).double()), rtol=8e-3, atol=8e-3)


@shapes
def test_vnni_without_bf16_gives_the_bits_of_avx2_both_ways(kernels, heads):
    if not kernels.instruction_set.endswith("vnni"):
        pytest.skip("only these sets promise it")
    group = Group(heads, 67, [70, 3])
    group.place(0)
    batch = group.batch(group.whole(), "cpu")
    grad = torch.randn(sum(group.lengths), heads.num_heads * heads.head_dim).bfloat16()
    results = []
    for each in (kernels, make("avx2")):
        attended = group.run(each, nan_cache(each, heads), group.whole())
        gradient = each.gradients.attention(grad, torch.cat(group.qkv), attended, group.rope, batch, heads)
        results.append(torch.cat([attended, gradient], 1))
    assert same_bits(*results)


@shapes
def test_decode_chunked_prefill_and_training_give_the_same_bits(kernels, heads):
    group = Group(heads, 67, [19, 3])
    group.place(0)
    prompt, first, second = group.run(kernels, nan_cache(kernels, heads), group.whole()).split(group.lengths)

    group.place(1)
    cache = nan_cache(kernels, heads)
    for count, start, end in [(1, 0, 5), (5, 5, 66), (2, 66, 67)]:
        with threads(count):
            assert same_bits(group.run(kernels, cache, [(0, start, end)]), prompt[start:end])
    for at in range(3):
        both = group.run(kernels, cache, [(2, at, at + 1), (1, at, at + 1)])
        assert same_bits(both, torch.stack([second[at], first[at]]))
    assert same_bits(group.run(kernels, cache, [(1, 3, 19)]), first[3:])


@shapes
def test_where_the_shared_prompt_ends_changes_no_bit(kernels, heads):
    shared, joined = Group(heads, 21, [50]), Group(heads, 70, [1])
    joined.qkv = torch.cat(shared.qkv).split([70, 1])
    results = []
    for group in (shared, joined):
        group.place(0)
        group.rope = shared.rope
        results.append(group.run(kernels, nan_cache(kernels, heads), group.whole()))
    assert same_bits(*results)


@shapes
@pytest.mark.parametrize(
    ("prompt", "responses"),
    [(9, [7]), pytest.param(21, [0, 270, 1, 30, *[2] * 8], marks=slow_if_interpreted)],
    ids=["one", "many"],
)
def test_the_gradient_matches_autograd_in_float64(kernels, heads, prompt, responses):
    assert_gradient_matches(kernels, Group(heads, prompt, responses))


@pytest.mark.parametrize("cache_format", [BF16, INT8], ids=lambda each: each.name)
@pytest.mark.parametrize("window", [27, *(pytest.param(size, marks=slow_if_interpreted) for size in (1, 16))])
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # Triton's interpreter meets NaN.
def test_no_key_before_the_window_is_read(kernels, cache_format, window):
    group = Group(AttentionHeads(2, 1, 8, 0.3, cache_format, window), 37, [45])
    group.place(0)
    expected = group.run(kernels, nan_cache(kernels, group.heads), group.whole())[37:]
    # The window starts within the prompt, at its end, and within the response. What lies before it stays NaN.
    for start in (window // 2, window - 1, 40):
        cache = nan_cache(kernels, group.heads)
        first_seen = start + 1 - window
        earlier = [(0, min(37 + first_seen, 37), 37), (1, max(first_seen, 0), start + 1)]
        group.run(kernels, cache, earlier)
        assert same_bits(group.run(kernels, cache, [(1, start, start + 1)]), expected[start : start + 1])
        assert same_bits(group.run(kernels, cache, [(1, start, start + 5)]), expected[start : start + 5])


def test_a_window_that_holds_the_whole_sequence_changes_no_bit(kernels):
    results = []
    for window in (None, 40):
        group = Group(AttentionHeads(2, 1, 8, 0.3, window=window), 21, [19])
        group.place(0)
        results.append(group.run(kernels, nan_cache(kernels, group.heads), group.whole()))
    assert same_bits(*results)


def test_the_gradient_passes_through_a_scaled_rope_table(kernels):
    """YaRN and LongRoPE scale the table, so that its transpose is no longer its inverse."""
    group = Group(AttentionHeads(2, 1, 16, 0.1, rotary_dim=12), 9, [7])
    group.rope *= 1.5
    assert_gradient_matches(kernels, group)


@pytest.mark.parametrize("wrong", [{"window": 0}, {"window": 2**31}, {"rotary_dim": 3}, {"rotary_dim": 10}])
def test_a_window_or_a_rotated_size_that_cannot_be_is_refused(wrong):
    with pytest.raises(QarlError, match=f"not {max(wrong.values())}"):
        AttentionHeads(1, 1, 8, 1.0, **wrong)


def test_the_forward_and_the_backward_see_the_int8_caches_rounded_keys_and_values(kernels):
    group = Group(AttentionHeads(2, 1, 16, 0.25, INT8), 21, [30])
    # One large channel makes the others' rounding coarse. No rotation mixes it with a query's other channels.
    group.rope[:, 0], group.rope[:, 8] = 1, 0
    for qkv in group.qkv:
        by_head = qkv.view(-1, 4, 16)
        by_head[:, :2, 0] = 0
        by_head[:, 2:, 0] = 63.5
    group.place(0)
    result = group.run(kernels, nan_cache(kernels, group.heads), group.whole())
    torch.testing.assert_close(result.double(), group.in_float64(torch.cat(group.qkv).double()), rtol=8e-3, atol=8e-3)
    assert_gradient_matches(kernels, group, compared=torch.arange(16) > 0)


def assert_gradient_matches(kernels, group, compared=None):
    """`compared` says which of each head's channels have a gradient that counts."""
    heads, device = group.heads, kernels.device
    compared = torch.ones(heads.head_dim) if compared is None else compared
    group.place(0)
    qkv = torch.cat(group.qkv)
    leaf = qkv.double().requires_grad_()
    result = group.in_float64(leaf)
    grad = (torch.randn(result.shape) * compared.repeat(heads.num_heads)).bfloat16()
    result.backward(grad.double())
    batch = group.batch(group.whole(), device)
    inputs = [each.to(device) for each in (grad, qkv, result.detach().bfloat16(), group.rope)]
    ours = kernels.gradients.attention(*inputs, batch, heads).cpu()
    for part, expected in zip(ours.split(heads.qkv_sizes, 1), leaf.grad.split(heads.qkv_sizes, 1), strict=True):
        counted = compared.repeat(part.shape[1] // heads.head_dim)
        assert ((part - expected) * counted).norm() < 0.015 * (expected * counted).norm()


def gradient_of_batch(kernels, groups):
    """Ours for the groups in one batch, and float64 autograd's for each alone."""
    segments, grads, results, expected = [], [], [], []
    for group in groups:
        group.rope = groups[0].rope
        group.place(0)
        prompt = group.lengths[0]
        for index, length in enumerate(group.lengths):
            segments.append(Segment([0] * length, prompt if index else 0, prompt, list(range(32))))
        leaf = torch.cat(group.qkv).double().requires_grad_()
        result = group.in_float64(leaf)
        grads.append(torch.randn(result.shape).bfloat16())
        results.append(result.detach().bfloat16())
        expected += torch.autograd.grad(result, leaf, grads[-1].double())
    batch = TokenBatch.of(segments, kernels.device, tuple(tuple(group.lengths) for group in groups))
    qkv = [part for group in groups for part in group.qkv]
    inputs = [torch.cat(parts).to(kernels.device) for parts in (grads, qkv, results, [groups[0].rope])]
    return kernels.gradients.attention(*inputs, batch, groups[0].heads), torch.cat(expected)


@pytest.mark.parametrize("window", [None, 40, *(pytest.param(size, marks=slow_if_interpreted) for size in (2, 140))])
@pytest.mark.parametrize(("on_hopper", "cache_format"), [(True, BF16), (False, INT8)], ids=["hopper", "ampere-int8"])
def test_every_token_of_several_long_groups_has_autograds_gradient(
    kernels, monkeypatch, on_hopper, cache_format, window
):
    if kernels.name == "triton":  # Its blocks' sizes depend on the card.
        monkeypatch.setattr("qarl.kernels.cuda.attention_gradient._is_hopper", lambda: on_hopper)
    heads = AttentionHeads(1, 1, 16, 0.25, cache_format, window)
    groups = [Group(heads, 150, [129, 0, 5]), Group(heads, 1, [3]), Group(heads, 64, [128])]
    ours, expected = gradient_of_batch(kernels, groups)
    for part, exact in zip(ours.cpu().split(heads.qkv_sizes, 1), expected.split(heads.qkv_sizes, 1), strict=True):
        sizes = exact.norm(dim=1)
        assert ((part - exact).norm(dim=1) < 0.03 * sizes + 0.01 * sizes.median()).all()


def test_large_scores_on_the_int8_cache_give_the_forwards_probabilities(kernels):
    """Qwen2.5's keys have a large bias. Rounding `code * scale` to bf16 would move its scores by whole units."""
    heads = AttentionHeads(1, 1, 16, 0.25, INT8)
    group = Group(heads, 9, [20])
    group.rope[:, :8], group.rope[:, 8:] = 1, 0
    for qkv in group.qkv:
        qkv[:, 0], qkv[:, 16] = 16, 200
        qkv[:, 17] = 210 + 8 * torch.rand(len(qkv))
    ours, expected = gradient_of_batch(kernels, [group])
    assert (ours.cpu() - expected)[:, 32:].norm() < 0.01 * expected[:, 32:].norm()


def test_the_gradient_does_not_hold_the_prompt_once_for_each_response():
    heads, prompt, responses = AttentionHeads(4, 4, 128, 0.1), 250, 300
    segments = [Segment([0] * prompt, 0, prompt, [0] * 17)] + [Segment([0], prompt, prompt, [0] * 17)] * responses
    batch = TokenBatch.of(segments, torch.device("cpu"), ((prompt, *[1] * responses),))
    qkv = torch.randn(prompt + responses, sum(heads.qkv_sizes)).bfloat16()
    grad = qkv[:, :512].contiguous()
    gradients, before = CpuKernels().gradients, psutil.Process().memory_info().vms
    with threads(1):
        gradients.attention(grad, qkv, grad, torch.ones(prompt + 1, 128), batch, heads)
    one_prompt = prompt * 2 * heads.qkv_sizes[1] * 4
    assert psutil.Process().memory_info().vms - before < responses * one_prompt / 3

"""What the forward's hot kernels compile to, in the steps that launch them. No GPU is needed."""

import os
import re
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET is set, so nothing is compiled", allow_module_level=True)

import triton.language as tl  # noqa: E402

from benchmarks.gpu_binaries import usage  # noqa: E402
from benchmarks.gpu_dry_run import KERNELS, MODELS, QWEN3_8B  # noqa: E402
from benchmarks.gpu_evidence import FIRST_4_BIT_LOOP, WORKLOADS  # noqa: E402
from benchmarks.gpu_launches import decode_step, recording, update  # noqa: E402
from qarl.kernels.batch import TokenBatch  # noqa: E402
from qarl.kernels.heads import AttentionHeads  # noqa: E402
from qarl.quant.formats import BF16, INT8, SCHEMES  # noqa: E402
from qarl.records import Segment  # noqa: E402

slow = pytest.mark.slow
OTHER_HEADS = {
    "Phi-3": AttentionHeads(32, 32, 96, 1, window=2047),
    "Mistral": AttentionHeads(32, 8, 128, 1, window=4096),
    "Gemma-3": AttentionHeads(8, 4, 256, 1, window=1024),
    "Qwen3.5": AttentionHeads(16, 2, 256, 1, rotary_dim=64),
}


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", os.environ.get("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp())))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def order_of_sums(binary):
    """What sets which products the tensor cores add at once: the instruction, its K, and how threads share that K."""
    instructions = re.findall(r"\b(wgmma|mma)\S*?\.m\d+n\d+(k\d+)(\S*)", binary.asm["ptx"])
    shares = re.findall(r"kWidth = (\d+)", binary.asm["ttgir"])
    assert instructions
    return frozenset(instructions), frozenset(shares)


def check(launches, card):
    """No kernel spills, and the binaries that one weight or one cache may meet have one order of sums."""
    orders = defaultdict(set)
    compiled = {launch.compile(card): launch for launch in launches if launch.again}
    for binary, launch in compiled.items():
        assert usage(binary).spilled_bytes == 0, (launch.name, launch.constants)
        if launch.name in ("_gemm", "_attend"):
            operation = (launch.name, launch.constants.get("N"), launch.constants.get("K"))
            orders[operation].add(order_of_sums(binary))
    assert orders and all(len(found) == 1 for found in orders.values()), orders


@slow
@pytest.mark.parametrize("card", [80, 90])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_kernel_of_a_step_spills_and_its_tiles_share_an_order_of_sums(scheme, model, card):
    if scheme == "fp8" and card == 80:
        pytest.skip("this card has no FP8")
    kv_cache = "bf16" if scheme == "bf16" else "int8"
    launches = []
    for workload in WORKLOADS.values():
        launches += workload(card, MODELS[model], scheme, kv_cache)
    check(launches, card)


def test_attention_does_not_spill_and_adds_alike_in_decoding_and_training():
    launches = decode_step(90, QWEN3_8B, "w8a8", "int8", 64, 4096) + update(90, QWEN3_8B, "w8a8", "int8", 2, 64)
    attention = [launch for launch in launches if launch.name == "_attend"]
    assert {launch.constants["SPREAD"] for launch in attention} == {True, False}
    check(attention, 90)


@slow
@pytest.mark.parametrize("card", [80, 90])
@pytest.mark.parametrize("cache_format", [BF16, INT8], ids=lambda each: each.name)
@pytest.mark.parametrize("model", OTHER_HEADS)
def test_attention_does_not_spill_with_windows_partial_rotary_and_other_head_sizes(model, cache_format, card):
    heads = replace(OTHER_HEADS[model], cache_format=cache_format)
    rope = meta(2, heads.rotated_size, dtype=torch.float32)
    with recording(card) as launches:
        for tokens in (1, 2):
            batch = TokenBatch.of([Segment([0] * tokens, 0, tokens, [0])], KERNELS.device, ((tokens,),))
            qkv = meta(tokens, sum(heads.qkv_sizes))
            attended = KERNELS.attention(qkv, rope, batch, KERNELS.new_cache(1, heads), heads)
        KERNELS.gradients.attention(attended, qkv, attended, rope, batch, heads)
    check(launches, card)


@slow
@pytest.mark.parametrize("card", [80, 90])
def test_gates_512_experts_and_a_vocabulary_of_262k_do_not_spill(card):
    x, gate_up = meta(3, 4096), meta(3, 8192)
    logits, rows = meta(3, 262208, dtype=torch.float32), meta(3, dtype=torch.float32)
    with recording(card) as launches:
        KERNELS.gradients.swiglu(KERNELS.swiglu(gate_up, "gelu_tanh"), gate_up, "gelu_tanh")
        for gate in (x, meta(3, 1)):
            KERNELS.gradients.sigmoid_gate(KERNELS.sigmoid_gate(x, gate), x, gate)
        KERNELS.route(meta(3, 512, dtype=torch.float32), 10, True)
        experts = KERNELS.pack(KERNELS.quantize(meta(512, 2048, 4096), SCHEMES["w8a8"]))
        KERNELS.gemm(x, experts, meta(513, dtype=torch.int32))
        tokens = KERNELS.sample(logits, 1.0, rows.double()).tokens
        KERNELS.gradients.score(rows, logits, 1.0, tokens)
    check(launches, card)


@pytest.mark.parametrize(
    ("card", "scheme"),
    [(90, "w4a16"), *(pytest.param(*case, marks=slow) for case in [(90, "w4a8"), (80, "w4a16"), (80, "w4a8")])],
)
def test_the_4_bit_inner_loop_has_a_quarter_of_its_first_instructions(card, scheme):
    """At the tile that the first loop had, 64 rows by 128 columns, so that an instruction does the same work."""
    with recording(card) as launches:
        weight = KERNELS.quantize(meta(24576, 4096), replace(SCHEMES[scheme], group=128))
        KERNELS.gemm(meta(64, 4096), KERNELS.pack(weight))
    [gemm] = [launch for launch in launches if launch.name == "_gemm"]
    assert (gemm.constants["ROWS"], gemm.constants["COLUMNS"]) == (64, 128)
    used = usage(gemm.compile(card))
    assert used.spilled_bytes == 0
    assert FIRST_4_BIT_LOOP[card, scheme] / used.per_tensor_instruction >= 4


def test_attention_in_training_takes_no_memory_for_splits():
    def bytes_of_attention(length):
        launches = update(90, QWEN3_8B, "bf16", "bf16", 1, length)
        return sum(launch.bytes for launch in launches if launch.name in ("_attend", "_merge_splits"))

    assert bytes_of_attention(4096) < 4.1 * bytes_of_attention(1024)


@triton.jit
def _hoarding(values, steps):
    at = values + tl.arange(0, 512 * 32)
    total = tl.load(at)
    for _ in range(steps):
        total = total * total + 1
    tl.store(at, total)


@slow
def test_a_spill_is_seen():
    with recording(90) as launches:
        _hoarding[(1,)](meta(1).float(), 3, num_warps=1)
    assert usage(launches[-1].compile(90)).spilled_bytes > 0

"""Every Triton kernel, compiled ahead of time for real cards at real models' shapes. No GPU is needed."""

import os
import re
from dataclasses import replace

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET is set, so nothing is compiled", allow_module_level=True)

import triton.language as tl  # noqa: E402

from benchmarks.gpu_binaries import usage  # noqa: E402
from benchmarks.gpu_dry_run import KERNELS, MODELS, QWEN3_30B_A3B, build, compiling  # noqa: E402
from benchmarks.gpu_launches import recording  # noqa: E402
from qarl.kernels.batch import TokenBatch  # noqa: E402
from qarl.kernels.heads import AttentionHeads  # noqa: E402
from qarl.model.packing import response_states  # noqa: E402
from qarl.quant.formats import INT8, SCHEMES  # noqa: E402
from qarl.records import Segment, Sequence, pages_for  # noqa: E402
from qarl.sample.sampling import Sampling, draw  # noqa: E402

# The most shared memory that one block can have. sm_86 has as little as sm_89.
SHARED_KIB = {80: 163, 89: 99, 90: 227}
OPERANDS = {"bf16": "bf16.bf16", "w8a8": "s8.s8", "w4a8": "s8.s8", "w4a16": "bf16.bf16", "fp8": "e4m3.e4m3"}
TARGETS = [(card, scheme) for card in SHARED_KIB for scheme in SCHEMES if scheme != "fp8" or card >= 89]
MOE = "Qwen3-30B-A3B"


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", os.environ.get("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp())))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@torch.no_grad()
def sample(model, tokens):
    batch = TokenBatch.of([Segment([0] * tokens, 0, tokens, list(range(pages_for(tokens))))], KERNELS.device)
    hidden = model.forward(batch, model.new_caches(pages_for(tokens)), meta(tokens, dtype=torch.int64))
    draw(model, model.logits(hidden), meta(tokens, dtype=torch.float64), Sampling())


def narrow_offsets(binary):
    """32-bit products that reach an address, and grow with a program's id, an argument or a loaded index."""
    ir = binary.asm["ttir"]
    unbounded, products, faults = set(re.findall(r"(%[\w-]+): i32", ir)), set(), []
    for result, operation, rest in re.findall(r"(%[\w-]+) = \"?([\w.]+)(.*?) loc\(", ir):
        operands = set(re.findall(r"%[\w-]+", rest))
        if operation in ("tt.addptr", "arith.extsi"):
            faults += operands & products
        if operation in ("tt.get_program_id", "tt.load") or operands & unbounded:
            unbounded.add(result)
            if operands & products or (operation in ("arith.muli", "arith.shli") and re.search(r"i32>?$", rest)):
                products.add(result)
    return faults


def check(binaries, card, scheme=None):
    for binary in binaries:
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_KIB[card] * 1024, binary.name
        assert not narrow_offsets(binary), binary.name
        assert not re.search(r"\b(atom|red)\.", binary.asm["ptx"]), binary.name
        if binary.name in ("_gemm", "_attend"):
            # The router and the head stay in bf16.
            assert tensor_cores(binary) in ({OPERANDS.get(scheme)}, {"bf16.bf16"})
    if scheme:
        assert {OPERANDS[scheme]} in [tensor_cores(binary) for binary in binaries if binary.name == "_gemm"]


def tensor_cores(binary):
    return set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S*?\.[fs]32\.(\w+\.\w+)", binary.asm["ptx"]))


@pytest.mark.parametrize(
    ("name", "card", "scheme"),
    [
        pytest.param(name, *target, marks=[] if (name, *target) == (MOE, 90, "w8a8") else [pytest.mark.slow])
        for name in MODELS
        for target in TARGETS
    ],
)
def test_every_kernel_of_a_model_compiles_and_fits_the_card(name, card, scheme):
    with compiling(card) as binaries:
        model, _ = build(MODELS[name], scheme)
        sample(model, 3)
        for layer in model.weights.linears.values():
            KERNELS.dequantize(KERNELS.unpack(layer.weight), torch.bfloat16)
    expected = {"_gemm", "_add_splits", "_rotate", "_attend", "_rms_norm", "_swiglu", "_draw", "_score"}
    expected |= {"_route", "_combine"} if name == MOE else set()
    expected |= {"_quantize", "_dequantize"} if scheme != "bf16" else set()
    expected |= {"_pack", "_unpack"} if scheme.startswith("w4") else set()
    assert {binary.name for binary in binaries} == expected
    check(set(binaries), card, scheme)


@pytest.mark.parametrize(
    ("card", "scheme"),
    [pytest.param(c, s, marks=[] if c == 90 else pytest.mark.slow) for c, s in TARGETS if c != 89 or s == "fp8"],
)
def test_the_experts_gemm_of_each_scheme_uses_its_tensor_cores(card, scheme):
    with compiling(card) as binaries:
        experts = build(QWEN3_30B_A3B, scheme)[0].layers[0].mlp.gate_up.weight
        KERNELS.gemm(meta(3, 2048), experts, meta(129, dtype=torch.int32))
    check(set(binaries), card, scheme)


def test_every_batch_size_runs_the_same_binaries_but_for_the_tiled_kernels():
    """test_resources.py holds the tiled kernels' binaries to one order of sums."""
    tiled = {"_gemm", "_add_splits", "_attend", "_merge_splits"}
    launched = []
    for tokens in (3, 1, 16, 240):
        with recording(90) as launches:
            sample(build(QWEN3_30B_A3B, "w8a8")[0], tokens)
        launched.append([launch.compile(90) for launch in launches if launch.again and launch.name not in tiled])
    assert launched[0]
    assert all(binaries == launched[0] for binaries in launched)


def test_rows_that_start_off_alignment_run_the_same_binary():
    x, weight = torch.empty(9, 50), torch.empty(50)
    with compiling(90) as binaries:
        KERNELS.rms_norm(x, weight, 1e-6)
        KERNELS.rms_norm(x[1:], weight, 1e-6)
    assert binaries[0] is binaries[1]


@pytest.mark.slow
@pytest.mark.parametrize("card", SHARED_KIB)
@pytest.mark.parametrize(
    "heads",
    [
        AttentionHeads(9, 3, 64, 1),
        AttentionHeads(7, 1, 24, 1),
        AttentionHeads(4, 2, 6, 1),
        AttentionHeads(8, 1, 256, 1),
        AttentionHeads(7, 1, 22, 1, INT8),
        AttentionHeads(8, 1, 256, 1, INT8),
        AttentionHeads(4, 4, 96, 1, INT8, window=100, rotary_dim=48),
        AttentionHeads(4, 1, 256, 1, window=1, rotary_dim=0),
    ],
)
def test_attention_compiles_for_other_heads(card, heads):
    check_attention(card, heads)


@pytest.mark.parametrize(
    "card", [pytest.param(80, marks=pytest.mark.slow), pytest.param(89, marks=pytest.mark.slow), 90]
)
def test_attention_compiles_with_the_int8_cache(card):
    check_attention(card, replace(QWEN3_30B_A3B.layers[0].mixer.heads, cache_format=INT8))


def check_attention(card, heads):
    batch = TokenBatch.of([Segment([0], 0, 1, [0])], KERNELS.device)
    prefill = TokenBatch.of([Segment([0, 0], 0, 2, [0])], KERNELS.device)
    qkv, rope = meta(1, sum(heads.qkv_sizes)), meta(1, heads.rotated_size, dtype=torch.float32)
    with compiling(card) as binaries:
        KERNELS.attention(qkv, rope, batch, KERNELS.new_cache(1, heads), heads)
        KERNELS.attention(meta(2, qkv.shape[1]), rope, prefill, KERNELS.new_cache(1, heads), heads)
    assert [binary.name for binary in binaries] == ["_rotate", "_attend", "_merge_splits", "_rotate", "_attend"]
    check(binaries, card)


@pytest.mark.slow
@pytest.mark.parametrize("card", [89, 90])
def test_awkward_sizes_compile(card):
    cases = [("w4a8", 72, 24), ("w4a16", 8, 8), ("w4a8", 1024, 512), *((s, 43, None) for s in ("bf16", "w8a8", "fp8"))]
    with compiling(card) as binaries:
        for scheme, k, group in cases:
            weight = KERNELS.quantize(meta(2, 5, k), replace(SCHEMES[scheme], group=group))
            KERNELS.gemm(meta(3, k), KERNELS.pack(weight), meta(3, dtype=torch.int32), meta(5, dtype=torch.float32))
            KERNELS.dequantize(weight, torch.float32)
        for width in (1, 7):
            rows = meta(3, width, dtype=torch.float32)
            KERNELS.rms_norm(rows, rows[0], 1e-6)
            KERNELS.swiglu(meta(3, 2 * width))
            KERNELS.combine(meta(3, width), *KERNELS.route(rows, 1, False), rows, 1.0)
            KERNELS.sample(rows, 1.0, meta(3, dtype=torch.float64))
    assert {"_gemm", "_rms_norm", "_swiglu", "_route", "_combine", "_draw"} <= {binary.name for binary in binaries}
    assert all(binary.metadata.shared <= SHARED_KIB[card] * 1024 for binary in binaries)


@pytest.mark.parametrize(
    ("config", "lora_rank", "kv_cache", "card"),
    [
        pytest.param(QWEN3_30B_A3B, 0, "int8", 90, id="moe-90", marks=pytest.mark.slow),
        pytest.param(QWEN3_30B_A3B, 16, "bf16", 90, id="lora-90", marks=pytest.mark.slow),
        pytest.param(MODELS["Qwen3-8B"], 0, "bf16", 90, id="dense-90", marks=pytest.mark.slow),
        pytest.param(QWEN3_30B_A3B, 0, "int8", 80, id="moe-80", marks=pytest.mark.slow),
        pytest.param(QWEN3_30B_A3B, 16, "bf16", 80, id="lora-80", marks=pytest.mark.slow),
        pytest.param(MODELS["Qwen3-8B"], 0, "bf16", 80, id="dense-80", marks=pytest.mark.slow),
        pytest.param(QWEN3_30B_A3B, 0, "int8", 89, id="moe-89", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_of_the_backward_fits_the_card_with_no_spills(config, lora_rank, kv_cache, card):
    products = {"_query_gradient", "_key_value_gradient"}
    rowwise = {"_rotate_again", "_rotate_back", "_rms_norm_gradient", "_swiglu_gradient", "_score_gradient"}
    if config is QWEN3_30B_A3B:
        products |= {"_grouped_matmul", "_add_grouped_product"}
        rowwise |= {"_combine_gradient"}
    with recording(card) as launches:
        model, _ = build(config, "bf16", lora_rank, kv_cache)
        hidden = response_states(model, [Sequence([0] * 5, [0] * 3)])
        model.logprobs(hidden, meta(3, dtype=torch.int64), 1.0).sum().backward()
    binaries = {launch.compile(card) for launch in launches if launch.name in products | rowwise}
    assert {binary.name for binary in binaries} == products | rowwise
    check(binaries, card)
    for binary in binaries:
        # The blocks are sized for sm_80 and sm_90. Ada is here for its small shared memory.
        assert card == 89 or usage(binary).spilled_bytes == 0, binary.name
        assert tensor_cores(binary) == ({"bf16.bf16"} if binary.name in products else set()), binary.name


@triton.jit
def _overflowing(values):
    tl.store(values + tl.program_id(0) * 151936 + tl.arange(0, 16), 0)


def test_an_offset_that_could_overflow_is_caught():
    with compiling(90) as binaries:
        _overflowing[(1,)](meta(16, dtype=torch.float32), enable_fp_fusion=False)
    assert narrow_offsets(binaries[0])

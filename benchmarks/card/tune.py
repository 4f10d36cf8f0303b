"""`card.sh tune`: the time of every tile of the GEMM and of attention, and a hash that shows it changed no bit."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
import triton.testing
import xxhash
from torch import Tensor

from benchmarks.card import device
from benchmarks.card.cases import Case, Queue, Result
from benchmarks.card.shapes import MODELS, Model, Sizes, fill_cache
from benchmarks.gpu_dry_run import KERNELS, compiling
from qarl.kernels.batch import TokenBatch
from qarl.kernels.cuda.tiling import ATTENTION_TILES, GEMM_TILES, forced
from qarl.kernels.protocol import Kernels
from qarl.kernels.select import select_kernels
from qarl.model.config import ModelConfig
from qarl.model.families import read_config
from qarl.model.plan import make_plan
from qarl.model.rope import rope_table
from qarl.model.specs import AttentionSpec, GemmSpec
from qarl.quant.formats import CACHE_FORMATS
from qarl.quant.settings import QuantSettings, SchemeName
from qarl.records import Segment, pages_for
from qarl.sample.replay import bucket

Calls = Iterator[tuple[str, Callable[[], Tensor]]]
"""A kernel's call at each size of batch, with a name for that size."""

_SCHEMES = ("w8a8", "w4a16", "bf16", "w4a8", "fp8")
_DRY_RUN_STRIDE = 7


@dataclass(frozen=True)
class Gemm:
    config: ModelConfig
    spec: GemmSpec
    scheme: SchemeName
    tiles = GEMM_TILES

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its matrices, fused."""
        *experts, _, num_inputs = self.spec.shapes[self.spec.name]
        num_outputs = sum(shape[-2] for shape in self.spec.shapes.values())
        return (*experts, num_outputs, num_inputs)

    def calls(self, kernels: Kernels, sizes: Sizes) -> Calls:
        plan = make_plan(self.config, QuantSettings(scheme=self.scheme))
        weight = torch.randn(self.shape, dtype=torch.bfloat16, device=kernels.device)
        packed = kernels.pack(kernels.quantize(weight, plan[self.spec.name]))
        has_experts = weight.ndim == 3
        token_counts = [3] if sizes.dry_run else [*map(bucket, sizes.batches), sizes.forward_tokens // 4]
        for tokens in token_counts:
            rows = tokens * self.config.layers[0].mlp.top_k if has_experts else tokens
            x = torch.randn(rows, self.shape[-1], dtype=torch.bfloat16, device=kernels.device)
            offsets = None
            if has_experts:
                experts = torch.randint(self.shape[0], (rows,)).sort().values
                offsets = torch.searchsorted(experts, torch.arange(self.shape[0] + 1)).to(kernels.device, torch.int32)
            yield f"{tokens} tokens", partial(kernels.gemm, x, packed, offsets)


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    kv_cache: str
    tiles = ATTENTION_TILES

    def calls(self, kernels: Kernels, sizes: Sizes) -> Calls:
        heads = replace(self.spec.heads, cache_format=CACHE_FORMATS[self.kv_cache])
        rope = rope_table(self.spec.rope, kernels.device)
        (one, some, many), (short, long) = sizes.batches, sizes.contexts
        for rows, tokens, context in [(one, 1, long), (some, 1, long), (many, 1, short), (one, long, long)]:
            width = pages_for(context)
            segments = []
            for row in range(rows):
                pages = list(range(row * width, (row + 1) * width))
                segments.append(Segment([0] * tokens, context - tokens, context, pages))
            batch = TokenBatch.of(segments, kernels.device)
            cache = fill_cache(kernels.new_cache(rows * width, heads), heads)
            qkv = torch.randn(rows * tokens, sum(heads.qkv_sizes), dtype=torch.bfloat16, device=kernels.device)
            name = f"decode {rows} x {context}" if tokens == 1 else f"prefill {tokens}"
            yield name, partial(kernels.attention, qkv, rope, batch, cache, heads)


def queues(sizes: Sizes) -> list[Queue]:
    workloads = {}
    for model in MODELS:
        workloads |= _workloads(model, read_config(sizes.config(model, num_layers=1)))
    cases = [Case(name, partial(try_tiles, workload, sizes)) for name, workload in workloads.items()]
    if sizes.dry_run:
        return [Queue(cases[::_DRY_RUN_STRIDE])]

    compiles = []
    for name, workload in workloads.items():
        compiles.append(Case(f"compile {name}", partial(compile_tiles, workload, sizes, device.capability())))
    return [Queue(cases), Queue(compiles, device.SIDE_WORKERS)]


def summary(results: list[Result], sizes: Sizes) -> list[str]:
    """PART.jsonl has every tile. This has the fastest beside the one that qarl chooses."""
    lines = ["| kernel | batch | chosen, us | fastest, us | fastest tile | hash |", "|---|---|---|---|---|---|"]
    for result in results:
        for batch, trials in result.get("batches", {}).items():
            chosen, *others = trials
            fastest = min(others, key=lambda trial: trial["microseconds"])
            hashes = " and ".join(sorted({trial["hash"] for trial in trials}))
            times = f"{chosen['microseconds']:.1f} | {fastest['microseconds']:.1f}"
            lines.append(f"| {result['name']} | {batch} | {times} | {fastest['tile']} | {hashes} |")
    return lines


@torch.inference_mode()
def try_tiles(workload: Gemm | Attention, sizes: Sizes) -> Result:
    device.reset_memory()
    torch.manual_seed(0)
    batches = {}
    too_large = []
    for batch, call in workload.calls(select_kernels(), sizes):
        batches[batch] = []
        for tile in (None, *workload.tiles):
            try:
                with forced(tile) if tile else nullcontext():
                    batches[batch].append({"tile": str(tile or "chosen"), **_measure(call, sizes)})
            except triton.OutOfResources:
                if tile is None:
                    raise
                too_large.append(f"{batch}: {tile}")

    result = {"batches": batches, "too_large": too_large}
    for batch, trials in batches.items():
        if len({trial["hash"] for trial in trials}) > 1:
            result |= {"status": "failed", "error": f"at {batch}, the tiles give different bits"}
    return result


def compile_tiles(workload: Gemm | Attention, sizes: Sizes, capability: int) -> Result:
    """Fill Triton's cache on disk ahead of the case that is timed. This does not use the card."""
    with compiling(capability):
        for _, call in workload.calls(KERNELS, sizes):
            call()
            for tile in workload.tiles:
                with forced(tile):
                    call()
    return {}


def _workloads(model: Model, config: ModelConfig) -> dict[str, Gemm | Attention]:
    [layer] = config.layers
    workloads: dict[str, Gemm | Attention] = {}
    for kv_cache in ("int8", "bf16"):
        workloads[f"{model.name} attention {kv_cache}"] = Attention(layer.mixer, kv_cache)
    for scheme in filter(device.runs, _SCHEMES):
        for spec in config.gemms:
            # The head is in bf16 under every scheme, and a router is too small to matter.
            if spec.is_projection or (spec.name == config.head and scheme == "bf16"):
                gemm = Gemm(config, spec, scheme)
                workloads[f"{model.name} {'x'.join(map(str, gemm.shape))} {scheme}"] = gemm
    return workloads


def _measure(call: Callable[[], Tensor], sizes: Sizes) -> Result:
    start = device.now()
    output = call()
    microseconds = 1e6 * (device.now() - start)
    if not sizes.dry_run:
        # A graph leaves out the host's time, and do_bench clears the L2 cache before each replay.
        replay = device.new_recorder()(call)
        microseconds = 1000 * triton.testing.do_bench(replay, warmup=2, rep=10, return_mode="median")
    return {"microseconds": microseconds, "hash": xxhash.xxh3_64_hexdigest(output.cpu().view(torch.uint8).numpy())}

"""The launches of a decode step and of an update, recorded from the real code on tensors that hold no values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.compiler import CompiledKernel

from benchmarks.gpu_dry_run import KERNELS, build, compiling, pretending
from qarl.kernels.batch import TokenBatch
from qarl.learn import optimizer
from qarl.learn.optimizer_settings import OptimizerSettings
from qarl.model.config import ModelConfig
from qarl.model.packing import response_states, response_tokens
from qarl.model.weights import Weights
from qarl.quant.settings import CacheName
from qarl.records import Segment, Sequence, pages_for
from qarl.sample.sampling import Sampling, draw

# These touch only some rows of a table or of the cache. For each, the place of an operand that they touch in whole.
_SPARSE = {"_rotate": 0, "index": -1, "index_select": -1, "index_add_": 2}
# Operators that launch nothing, beside views.
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}


@dataclass(frozen=True)
class Launch:
    name: str
    bytes: int
    """The size of its operands, as if each crossed the memory bus once."""
    constants: dict[str, Any]
    again: Callable[[], None] | None = None
    """Repeats the launch of a Triton kernel. None for an operator of torch's."""

    def compile(self, capability: int) -> CompiledKernel:
        with compiling(capability) as binaries:
            self.again()
        return binaries[0]


def decode_step(
    capability: int, config: ModelConfig, scheme: str, kv_cache: CacheName, rows: int, context: int
) -> list[Launch]:
    """One token for each of `rows` sequences, which share no pages."""
    pages = pages_for(context)
    segments = [Segment([0], context - 1, context, list(range(pages)))] * rows
    batch = TokenBatch.of(segments, KERNELS.device)
    every_row = torch.arange(rows, device=KERNELS.device)
    uniforms = torch.empty(rows, dtype=torch.float64, device=KERNELS.device)
    with recording(capability) as launches, torch.no_grad():
        model, _ = build(config, scheme, kv_cache=kv_cache)
        caches = model.new_caches(rows * pages)
        launches.clear()
        hidden = model.forward(batch, caches, every_row)
        draw(model, model.logits(hidden), uniforms, Sampling())
    return launches


def update(
    capability: int, config: ModelConfig, scheme: str, kv_cache: CacheName, responses: int, length: int
) -> list[Launch]:
    """The forward and backward of one prompt with its responses, all of `length` tokens, then AdamW and quantizing."""
    sequences = [Sequence([0] * length, [0] * length)] * responses
    # The optimizer reads the gradient's norm, which has no value here.
    with recording(capability) as launches, mock.patch.object(optimizer, "_total_norm", return_value=1.0):
        model, masters = build(config, scheme, kv_cache=kv_cache)
        adamw = optimizer.Optimizer(masters.parameters, masters.matrices, OptimizerSettings(optimizer="adamw"))
        launches.clear()
        hidden = response_states(model, sequences)
        logprobs = model.logprobs(hidden, response_tokens(sequences, KERNELS.device), 1.0)
        logprobs.sum().backward()
        adamw.step(1e-6)
        Weights.quantize(config, model.weights.plan, KERNELS, masters)
    return launches


@contextmanager
def recording(capability: int) -> Iterator[list[Launch]]:
    """Gives a list that grows by each Triton kernel and torch operator that is launched. Nothing is compiled."""
    launches = []

    def record(kernel: triton.JITFunction, *arguments: Any, grid: Any, warmup: bool, **constants: Any) -> None:
        name = kernel.__name__
        again = partial(kernel[grid], *arguments, **constants)
        launches.append(Launch(name, _bytes(name, (arguments, constants)), constants, again))

    with pretending(capability, record), _TorchOperators(launches):
        yield launches


class _TorchOperators(TorchDispatchMode):
    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        size = _bytes(name, (args, kwargs, result))
        if size and not operator.is_view and name not in _FREE:
            self.launches.append(Launch(name, size, {}))
        return result


def _bytes(name: str, operands: Any) -> int:
    sizes = [each.nbytes for each in tree_leaves(operands) if torch.is_tensor(each) and each.is_meta]
    if sizes and name in _SPARSE:
        touched = sizes[_SPARSE[name]]
        sizes = [min(size, touched) for size in sizes]
    return sum(sizes)

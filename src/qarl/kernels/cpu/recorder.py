"""Recording a decode step on the CPU, so that its kernels run from a few native calls and not one by one.

The native module lists the kernels that the step runs, with their buffers' addresses. The few torch operators among
them, such as the embedding's lookup, are noted too, and a replay repeats both in order.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from qarl.kernels.protocol import Scores, Step

# Recording costs about what a few replays save, and a batch may soon shrink. So a step first runs this often as it is.
PLAIN_RUNS = 3


class CpuRecorder:
    def __init__(self, native: ModuleType) -> None:
        self._native = native

    def __call__(self, step: Step) -> Step:
        return _Replay(self._native, step)


class _Replay:
    def __init__(self, native: ModuleType, step: Step) -> None:
        self._step = step  # It also keeps the weights and the cache alive.
        self._tape = _Tape(native)
        self._plain_runs_left = PLAIN_RUNS
        self._scores: Scores | None = None

    def __call__(self) -> Scores:
        if self._plain_runs_left:
            self._plain_runs_left -= 1
            return self._step()
        if self._scores is None:
            self._scores = self._tape.record(self._step)
        else:
            for call in self._tape.calls:
                call()
        return self._scores


class _Tape(TorchDispatchMode):
    """The calls that repeat a step, and the memory that they use."""

    def __init__(self, native: ModuleType) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self._native = native
        self._free_buffers: defaultdict[int, list[Tensor]] = defaultdict(list)
        """By their size in bytes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first recording imports torch's compiler, which takes seconds."""
        return False

    def record(self, step: Step) -> Scores:
        self.calls = []
        self._native.set_recording(True)
        try:
            with self:
                return step()
        finally:
            self._native.set_recording(False)
            self._add_native_calls()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.empty.memory_format:
            return self._empty(args[0], kwargs.get("dtype") or torch.get_default_dtype())
        if operator is torch.ops.aten.mul.Tensor and _are_rows_and_factors(*args):
            return self._scale_columns(*args)
        result = operator(*args, **kwargs)
        if operator._schema.is_mutable or not _is_view(result, args[0]):
            self._add_native_calls()
            self.calls.append(partial(_repeat, operator, args, kwargs, result))
        return result

    def _add_native_calls(self) -> None:
        if call := self._native.take_recorded_calls():
            self.calls.append(call)

    def _scale_columns(self, x: Tensor, factors: Tensor) -> Tensor:
        """The int8 cache balances its keys with this product. In torch, it would bring every layer back to Python."""
        out = self._empty(x.shape, x.dtype)
        self._native.scale_columns(x.data_ptr(), factors.data_ptr(), *x.shape, out.data_ptr())
        return out

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor in the tape's own memory. That is lent again once the step drops it, so layers share buffers."""
        size = math.prod(shape) * dtype.itemsize
        free = self._free_buffers[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        # The tensor and all its views hold on to `loan`, so it dies with the last of them.
        loan: np.ndarray = buffer.numpy()
        weakref.finalize(loan, free.append, buffer)
        return torch.from_numpy(loan).view(dtype).view(shape)


def _are_rows_and_factors(x: Tensor, factors: Any) -> bool:
    if not isinstance(factors, Tensor) or x.dim() != 2 or factors.shape != x.shape[1:]:
        return False
    return all(each.dtype is torch.bfloat16 and each.is_contiguous() for each in (x, factors))


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _is_view(result: Any, source: Any) -> bool:
    """An operator's name does not tell: `contiguous`, `flatten` and `to` copy only if they must."""
    if not isinstance(source, Tensor):
        return False
    return _tensors(result)[0].untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def _repeat(operator: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Run an operator again, and leave its results where the later calls read them."""
    for recorded, new in zip(_tensors(result), _tensors(operator(*args, **kwargs)), strict=True):
        recorded.copy_(new)

"""Nothing is left on the host, and a decode step never waits for the device.

Meta tensors stand in for a GPU's. They hold no values, so reading one raises.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

triton = pytest.importorskip("triton", reason="Triton is not installed")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET is set, and the interpreter needs values", allow_module_level=True)

from benchmarks.gpu_dry_run import MODELS, QWEN3_8B, build, skipping_launches  # noqa: E402
from qarl.learn import optimizer  # noqa: E402
from qarl.learn.optimizer_settings import OptimizerSettings  # noqa: E402
from qarl.model.packing import response_states  # noqa: E402
from qarl.model.weights import Weights  # noqa: E402
from qarl.records import Rollout, Segment  # noqa: E402
from qarl.sample import replay  # noqa: E402
from qarl.sample.sampling import Sampling  # noqa: E402


class Devices(TorchDispatchMode):
    """Notes the operators that touch the host, and those that mix it with the device as CUDA would not allow."""

    def __init__(self):
        super().__init__()
        self.host, self.mixed = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = {each.device.type for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and each.ndim}
        if "cpu" in given:
            self.host.add(str(operator))
        if len(given) > 1 and operator is not torch.ops.aten.copy_.default:
            self.mixed.add(str(operator))
        return result


@pytest.fixture(autouse=True)
def no_launches():
    with skipping_launches():
        yield


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kv_cache", ["bf16", "int8"])
def test_a_recorded_step_and_those_after_it_take_nothing_from_the_host(kv_cache, name, sampling, monkeypatch):
    model, devices = build(MODELS[name], "w4a8", kv_cache=kv_cache)[0], Devices()
    monkeypatch.setattr(replay, "_Download", lambda scores, rows: SimpleNamespace(wait=lambda: scores))

    def record(step):
        with devices:
            scores = step()
        return lambda: scores

    caches = model.new_caches(3)
    decoder = replay.ReplayedDecoder(model, caches, Sampling(**sampling), record, spare_page=2, table_width=2)
    steps = decoder.steps([Segment([5], 3, 3, [0, 1])], np.full((1, 5), 0.5))
    assert all(part.is_meta for part in next(steps))
    with devices:
        assert len(list(steps)) == 4
    assert not devices.host


@pytest.mark.parametrize(
    ("name", "lora_rank"), [("Qwen3-8B", 0), ("Qwen3-8B", 8), ("Qwen3-30B-A3B", 0), ("Qwen3-30B-A3B", 8)]
)
def test_an_update_mixes_no_devices(name, lora_rank, monkeypatch):
    # The one place where an update reads from the device.
    monkeypatch.setattr(optimizer, "_total_norm", lambda grads: 2.0)
    rollouts = [Rollout([1, 2, 3], tokens, torch.empty(0), "", True) for tokens in ([4, 5, 6], [7, 8])]
    model, masters = build(MODELS[name], "w8a8", lora_rank)
    with Devices() as devices:
        hidden = response_states(model, rollouts)
        model.logprobs(hidden, hidden.new_empty(5, dtype=torch.int64), 1.0).sum().backward()
        if MODELS[name] is QWEN3_8B:
            optimizer.Optimizer(masters.parameters, masters.matrices, OptimizerSettings(optimizer="muon")).step(1e-6)
        Weights.quantize(model.config, model.weights.plan, model.kernels, masters)
    assert not devices.mixed

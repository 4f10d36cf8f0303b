"""A version of the weights never changes, and is freed as soon as it is dropped."""

import gc
import weakref

import pytest
import torch

from qarl.kernels.reference import ReferenceKernels
from qarl.model.folder import ModelFolder
from qarl.model.masters import Masters
from qarl.model.packing import response_logprobs
from qarl.model.plan import make_plan
from qarl.model.transformer import Transformer
from qarl.model.weights import Weights
from qarl.quant.settings import QuantSettings
from qarl.records import Rollout

RESPONSE = Rollout([1, 2, 3], [4, 5], torch.empty(0), "", True)


class HeldInBf16:
    """A source whose tensors need no conversion, so that nothing copies them by accident."""

    def __init__(self, folder):
        self.tensors = {name: folder.value(name).bfloat16() for name in folder.config.shapes}

    def value(self, name):
        return self.tensors[name]


@pytest.mark.parametrize("scheme", ["bf16", "w8a8"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_changing_the_source_changes_only_later_versions(tiny_model, family, scheme):
    folder = ModelFolder(tiny_model(family))
    source, plan = HeldInBf16(folder), make_plan(folder.config, QuantSettings(scheme=scheme))
    first = Weights.quantize(folder.config, plan, ReferenceKernels(), source)
    [before] = response_logprobs(Transformer(first), [RESPONSE], 1.0)
    for tensor in source.tensors.values():
        tensor.add_(0.01)
    second = Weights.quantize(folder.config, plan, ReferenceKernels(), source, version=1)

    assert (first.version, second.version) == (0, 1)
    assert response_logprobs(Transformer(first), [RESPONSE], 1.0)[0].equal(before)
    assert not response_logprobs(Transformer(second), [RESPONSE], 1.0)[0].equal(before)
    assert second.flipped_since(first.codes()) > 0 == first.flipped_since(first.codes())


def test_dropped_weights_are_freed_without_the_collector(kernels, tiny_model):
    folder = ModelFolder(tiny_model("qwen3_moe"))
    masters = Masters(folder, kernels)
    gc.disable()
    try:
        weights = Weights.quantize(folder.config, make_plan(folder.config, QuantSettings()), kernels, masters)
        held = [weakref.ref(weights.embedding)]
        held += [weakref.ref(linear.weight.codes) for linear in weights.linears.values()]
        response_logprobs(Transformer(weights, masters), [RESPONSE], 1.0)[0].sum().backward()
        del weights
        assert all(reference() is None for reference in held)
    finally:
        gc.enable()

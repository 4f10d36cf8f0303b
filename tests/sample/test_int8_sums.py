"""The experiment behind the w8a8 gap in docs/gpu.md."""

import platform
import sys
from pathlib import Path

import pytest
from tiny import random_ids

from qarl.model.folder import ModelFolder

sys.path.insert(0, str(Path(__file__).parents[2]))

from experiments.int8_sums import Variant, measure, onednn_saturates

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it measures oneDNN on x86-64")


@pytest.mark.parametrize("onednn", [False, True])
def test_with_our_rounding_there_is_a_gap_only_if_sums_saturate(tiny_model, onednn):
    figures = measure(ModelFolder(tiny_model()), Variant(onednn, vllm_rounding=False), [random_ids(9)])
    saturates = onednn and onednn_saturates()
    assert (figures["wrong_sums"] > 0) == (figures["max_abs"] > 0) == saturates

"""What the gated DeltaNet launches and compiles to at real shapes. No GPU is needed."""

import os
from collections import Counter

import pytest

triton = pytest.importorskip("triton", reason="Triton is not installed")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET is set, so nothing is compiled", allow_module_level=True)

from benchmarks.gpu_binaries import usage  # noqa: E402
from benchmarks.gpu_dry_run import KERNELS  # noqa: E402
from benchmarks.gpu_launches import recording  # noqa: E402
from qarl.kernels.batch import TokenBatch  # noqa: E402
from qarl.kernels.delta import DeltaHeads, DeltaWeights  # noqa: E402
from qarl.records import Segment, pages_for  # noqa: E402
from tests.cuda.test_compiling import check, meta  # noqa: E402

REAL = DeltaHeads(16, 32, 128, 128, conv_size=4)
FORWARD = {"_delta_mix", "_save_tails", "_delta_scan", "_gated_norm"}
BACKWARD = {"_gated_norm_gradient", "_activation_gradient", "_convolution_gradient"}
BACKWARD |= {"_value_gradient", "_gradient_from_states", "_add_key_gradient"}


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", os.environ.get("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp())))


def launches_of(groups, heads=REAL, card=90, backward=False):
    """A prompt of length 0 is left out, so that its responses' segments are those of a decode step."""
    segments = []
    for slot, (prompt, *lengths) in enumerate(groups, 1):
        pages = [0] * (pages_for(prompt + max(lengths)) + 1)
        segments += [Segment([0] * prompt, 0, prompt, pages, -1, slot)] if prompt else []
        segments += [Segment([0] * length, prompt, prompt, pages, slot, 0) for length in lengths]
    batch = TokenBatch.of(segments, KERNELS.device, groups)
    tokens = len(batch.tokens)
    shapes = [(heads.conv_size, heads.qkv_size), *[(heads.num_value_heads,)] * 2, (heads.value_dim,)]
    weights = DeltaWeights("layer", *(meta(*shape).float() for shape in shapes), 1e-6)
    inputs = meta(tokens, heads.qkv_size + heads.value_size), meta(tokens, 2 * heads.num_value_heads).float()
    arguments = (*inputs, weights, batch, KERNELS.delta.new_states(1 + len(groups), heads), heads)
    with recording(card) as launches:
        result = KERNELS.delta.forward(*arguments)
        if backward:
            KERNELS.delta.backward(result, *arguments)
    return launches


def test_launches_do_not_grow_with_the_responses_or_their_length():
    few = Counter(launch.name for launch in launches_of(((5, 8, 8),), backward=True))
    many = Counter(launch.name for launch in launches_of(((50, *[200] * 16),) * 12, backward=True))
    assert few == many and few.keys() >= FORWARD | BACKWARD


def test_a_decode_step_has_four_launches():
    assert sorted(launch.name for launch in launches_of(((0, 1, 1, 1),))) == sorted(FORWARD)


@pytest.mark.parametrize("groups", [((8, 4000),), ((8, *[1] * 4000),)], ids=["long", "many"])
def test_the_backward_takes_no_state_for_each_token_or_response(groups):
    largest = max(launch.bytes for launch in launches_of(groups, backward=True))
    assert largest < 4008 * REAL.state_bytes / 8


@pytest.mark.slow
def test_decoding_and_training_run_the_same_binaries():
    binaries = []
    for groups in [((0, 1),), ((0, *[1] * 16),), ((5, 300, 7), (16, 16))]:
        binaries.append({launch.compile(90) for launch in launches_of(groups)})
    assert len(binaries[0]) == len(FORWARD) and binaries[0] == binaries[1] == binaries[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "heads"),
    [(80, REAL), (90, REAL), (90, DeltaHeads(16, 48, 128, 128, 4)), (90, DeltaHeads(2, 6, 10, 7, 2))],
    ids=["80", "90", "90-48-heads", "90-odd"],
)
def test_every_kernel_compiles_and_fits_the_card(card, heads):
    binaries = {launch.compile(card) for launch in launches_of(((5, 8, 8),), heads, card, True) if launch.again}
    assert {binary.name for binary in binaries} == FORWARD | BACKWARD
    check(binaries, card)
    for binary in binaries:
        assert usage(binary).spilled_bytes == 0, binary.name

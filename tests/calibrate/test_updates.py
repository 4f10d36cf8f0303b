"""Small updates reach the codes."""

from dataclasses import replace

import pytest
import torch

from qarl.distributed.ranks import Ranks
from qarl.model.calibration import Calibration
from qarl.model.folder import ModelFolder
from qarl.quant.dither import dither
from qarl.quant.formats import SCHEMES, dequantize, quantize, quantize_with_offsets


@pytest.mark.parametrize("distance", [1e-6, 1e-5, 1e-4])
@pytest.mark.parametrize("name", ["bf16", "w8a8", "fp8", "w4a16"])
def test_codes_move_as_far_as_the_masters_on_average(name, distance):
    torch.manual_seed(0)
    start = (0.02 * torch.randn(2048, 1024)).bfloat16()
    update = distance * torch.randn(start.shape).sign()
    scheme = SCHEMES[name]
    if scheme.grouped:
        scheme = replace(scheme, group=64)
        scales, offsets = quantize(start, scheme).scales, torch.randint(-8, 9, start.shape, dtype=torch.int8)

    def policy(masters):
        rounded = dither(masters, "weight")
        codes = quantize_with_offsets(rounded, scales, offsets, scheme) if scheme.grouped else quantize(rounded, scheme)
        return dequantize(codes)

    moved = policy(start + update) - policy(start.float())
    assert 0.75 < (moved * update).sum() / update.square().sum() < 1.25


def test_dithering_keeps_every_bf16_value_and_takes_any_other_to_a_neighbour():
    grid = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16).float()
    for signed in (grid, -grid):
        assert torch.equal(dither(signed, "weight"), signed)
        rounded = dither(signed[:-1] + signed.diff() / 2, "weight")
        assert ((rounded == signed[:-1]) | (rounded == signed[1:])).all()


def test_a_weight_is_rounded_alike_on_any_number_of_ranks(tiny_model):
    config, name = ModelFolder(tiny_model()).config, "model.embed_tokens.weight"
    masters = torch.randn(config.shapes[name], generator=torch.Generator().manual_seed(0))
    parts = []
    for rank in range(3):
        ranks = Ranks()
        ranks.rank, ranks.size = rank, 3
        parts.append(Calibration().bf16(name, masters[ranks.rows(len(masters))], config, ranks))
    assert torch.equal(torch.cat(parts), Calibration().bf16(name, masters, config))

    longer_than_the_noise = masters.flatten().repeat(100)
    tail = dither(longer_than_the_noise[1_500_000:], name, first_place=1_500_000)
    assert torch.equal(tail, dither(longer_than_the_noise, name)[1_500_000:])

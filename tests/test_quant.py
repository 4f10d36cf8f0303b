from dataclasses import replace
from typing import get_args

import pytest
import torch

from qarl.quant.formats import SCALE_RULES, SCHEMES, dequantize, quantize
from qarl.quant.settings import SchemeName


def test_the_flags_offer_every_scheme_and_no_other():
    assert list(get_args(SchemeName)) == list(SCHEMES)


def test_int8_rounds_halves_to_even():
    weight = quantize(torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5, -127]]), SCHEMES["w8a8"])
    assert weight.scales.item() == 1
    assert weight.codes.tolist() == [[127, 0, 2, 2, 0, -2, -127]]


def test_int4_adds_eight_and_puts_the_earlier_code_in_the_low_bits():
    weight = quantize(torch.tensor([[7.5, -7.5, 0.5, 1.5, 0, 1, -1, 2.5]]), SCHEMES["w4a16"])
    assert weight.unscaled().tolist() == [[7, -8, 0, 2, 0, 1, -1, 2]]
    assert weight.codes.tolist() == [[0x0F, 0xA8, 0x98, 0xA7]]


def test_fp8_saturates_at_448():
    unit_scale = replace(SCHEMES["fp8"], divisors=(1000.0,))
    assert quantize(torch.tensor([[1000.0, -1000.0, 1.0]]), unit_scale).unscaled().tolist() == [[448, -448, 1]]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_row_of_zeros_stays_exactly_zero(scheme):
    assert not dequantize(quantize(torch.zeros(2, 32), SCHEMES[scheme])).any()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_come_from_the_master_rounded_to_bf16(scheme):
    master = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    from_master, from_rounded = (dequantize(quantize(each, SCHEMES[scheme])) for each in (master, master.bfloat16()))
    assert torch.equal(from_master, from_rounded)


def test_the_scale_search_leaves_less_error_than_the_largest_weight_does():
    weight = torch.randn(200, 256, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    errors = {
        rule: (dequantize(quantize(weight, replace(SCHEMES["w4a16"], group=64, divisors=divisors))) - weight).norm()
        for rule, divisors in SCALE_RULES.items()
    }
    assert errors["search"] < 0.95 * errors["absmax"]

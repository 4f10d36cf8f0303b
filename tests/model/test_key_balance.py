"""The factors that even out the keys' channels for the int8 cache."""

import pytest
import torch

from qarl.kernels.heads import AttentionHeads
from qarl.model.key_balance import balancing_multipliers


@pytest.mark.parametrize(
    ("rotary_dim", "outlier", "balanced"), [(None, 1, [1, 7]), (4, 1, [1, 3]), (4, 5, [5]), (0, 1, [1])]
)
def test_only_channels_that_rope_mixes_share_a_factor(rotary_dim, outlier, balanced):
    probed = torch.ones(2, 3, 12)
    probed[0, 1, outlier] = -60
    heads = AttentionHeads(1, 1, 12, 1.0, rotary_dim=rotary_dim)
    queries, keys, values = balancing_multipliers(probed.flatten(1), heads).float().view(3, 12)
    assert queries.tolist() == [64 if channel in balanced else 1 for channel in range(12)]
    assert (queries * keys == 1).all() and (values == 1).all()

"""The table of each kind of RoPE against transformers', and how long a sequence each allows."""

import copy

import pytest
import torch
import transformers
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding
from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding

from qarl.errors import QarlError
from qarl.model.families import read_config
from qarl.model.rope import rope_table

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
QWEN2 = {"model_type": "qwen2", **SIZES, "max_position_embeddings": 2048, "rope_theta": 50000.0}
PHI3 = {"model_type": "phi3", **SIZES, "max_position_embeddings": 8192, "original_max_position_embeddings": 256}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
SHORT, LONG = [1 + pair / 8 for pair in range(32)], [2.0 + pair for pair in range(32)]
LONGROPE = {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}
PARTIAL = {"type": "longrope", "short_factor": SHORT[:24], "long_factor": LONG[:24]}

# Each has a config, and the positions that it allows.
CASES = {
    "yarn": (QWEN2 | {"rope_scaling": YARN}, 2048),
    "yarn in the new spelling": (QWEN2 | {"rope_parameters": {"rope_theta": 7000.0, **YARN}}, 2048),
    "yarn as Qwen switches it on": (QWEN2 | {"rope_scaling": YARN, "max_position_embeddings": 512}, 2048),
    "yarn with no original length": (QWEN2 | {"rope_scaling": {"rope_type": "yarn", "factor": 1.5}}, 3072),
    "yarn with no factor": (QWEN2 | {"rope_scaling": YARN | {"factor": None}}, 2048),
    "yarn with its own ramp": (QWEN2 | {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2}}, 2048),
    "yarn untruncated": (QWEN2 | {"rope_scaling": YARN | {"truncate": False, "attention_factor": 0.9}}, 2048),
    "yarn with mscale": (QWEN2 | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}, 2048),
    "partial": (PHI3 | {"partial_rotary_factor": 0.5, "max_position_embeddings": 256}, 256),
    "longrope": (PHI3 | {"rope_scaling": LONGROPE}, 256),
    "longrope under its first name": (PHI3 | {"rope_scaling": LONGROPE | {"type": "su"}}, 256),
    "longrope with its own factor": (PHI3 | {"rope_scaling": LONGROPE | {"factor": 3.0}}, 256),
    "longrope and partial": (PHI3 | {"rope_scaling": PARTIAL, "partial_rotary_factor": 0.75}, 256),
    "longrope with one set of factors": (PHI3 | {"rope_scaling": LONGROPE | {"short_factor": LONG}}, 8192),
}


@pytest.mark.parametrize(("raw", "positions"), CASES.values(), ids=CASES)
def test_the_table_is_that_of_transformers_at_every_position_that_is_allowed(raw, positions):
    config = read_config(raw)
    assert config.max_positions == positions

    oracle_class = Phi3RotaryEmbedding if raw["model_type"] == "phi3" else Qwen2RotaryEmbedding
    oracle = oracle_class(transformers.AutoConfig.for_model(**copy.deepcopy(raw)))
    # transformers holds each angle twice, and computes it in fp32.
    expected = [each[0].chunk(2, dim=1)[0] for each in oracle(torch.zeros(1), torch.arange(positions)[None])]
    table = rope_table(config.layers[0].mixer.rope, torch.device("cpu"))
    torch.testing.assert_close(table, torch.cat(expected, dim=1), atol=5e-4, rtol=0)


def test_a_sequence_that_would_switch_longrope_to_its_long_factors_is_refused():
    config = read_config(CASES["longrope"][0])
    config.check_tokens([1] * 200, more=56)
    with pytest.raises(QarlError, match="256 positions"):
        config.check_tokens([1] * 200, more=57)

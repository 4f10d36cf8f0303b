"""Tiny models with a few large channels, as real ones have, and ways to compare policies."""

import tiny
import torch

PROMPT, RESPONSE = tiny.random_ids(8), tiny.random_ids(120, seed=1)


def save_with_outliers(folder, family, **changes):
    """Every GEMM's input has channels 32 times as large as the rest. The weights that read them make up for it."""
    model = tiny.make_model(family, **changes)
    config = model.config
    heads_per_value = config.num_attention_heads // config.num_key_value_heads
    with torch.no_grad():
        for layer in model.model.layers:
            attention = layer.self_attn
            mlp = layer.block_sparse_moe if family == "granitemoe" else layer.mlp
            layer.input_layernorm.weight[3] *= 32
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
                projection.weight[:, 3] /= 32
            for value in attention.v_proj.parameters():
                value[5] *= 32
            attention.o_proj.weight[:, 5 : heads_per_value * attention.head_dim : attention.head_dim] /= 32

            layer.post_attention_layernorm.weight[7] *= 32
            for name, value in mlp.named_parameters():
                if name.endswith(("down_proj", "down_proj.weight")):
                    value[..., -1] /= 32
                elif value.ndim > 1:
                    value[..., 7] /= 32
                if name.endswith(("up_proj", "up_proj.weight")):
                    value[..., -1, :] *= 32
                if name.endswith("up_proj.bias"):
                    value[-1] *= 32
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def logprobs(policy):
    return policy.logprobs(PROMPT, RESPONSE)


def same_policy(first, second):
    return torch.equal(logprobs(first), logprobs(second))

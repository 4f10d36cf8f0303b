"""Tiny models with a few large channels, as real ones have, and ways to compare policies."""

import tiny
import torch

PROMPT, RESPONSE = tiny.random_ids(8), tiny.random_ids(120, seed=1)
MLP_NAMES = {"granitemoe": "block_sparse_moe", "granitemoehybrid": "shared_mlp"}


def save_with_outliers(folder, family, **changes):
    """Every GEMM's input has channels 32 times as large as the rest. The weights that read them make up for it.

    OLMo 2 has no norm before its projections, so there only the inputs of o_proj and down_proj have such channels.
    """
    model = tiny.make_model(family, **changes).requires_grad_(False)
    norm_offset = 1 if family.startswith(("gemma3", "qwen3_5")) else 0
    for layer in model.model.layers:
        mlp = getattr(layer, MLP_NAMES.get(family, "mlp"))
        if hasattr(layer, "linear_attn"):
            mixer = layer.linear_attn
            mixer.norm.weight[5] *= 32
            mixer.out_proj.weight[:, 5 :: mixer.head_v_dim] /= 32
        else:
            mixer = layer.self_attn
            is_fused = family == "phi3"
            for value in [mixer.qkv_proj.weight[-2 * mixer.head_dim :]] if is_fused else mixer.v_proj.parameters():
                value[5] *= 32
            mixer.o_proj.weight[:, 5 : mixer.num_key_value_groups * mixer.head_dim : mixer.head_dim] /= 32

        for name, value in mlp.named_parameters():
            if name.endswith(("down_proj", "down_proj.weight", "output_linear.weight")):
                value[..., -1] /= 32
            if name.endswith(("up_proj", "up_proj.weight", "input_linear.weight")):
                value[..., -1, :] *= 32
            if name.endswith("up_proj.bias"):
                value[-1] *= 32

        if family != "olmo2":
            enlarge_channel(layer.input_layernorm, norm_offset, mixer, 3)
            mlp_norm = getattr(layer, "pre_feedforward_layernorm", layer.post_attention_layernorm)
            enlarge_channel(mlp_norm, norm_offset, mlp, 7)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def enlarge_channel(norm, norm_offset, reader, channel):
    norm.weight[channel] = (32 * (norm_offset + norm.weight[channel]) - norm_offset).bfloat16()
    for name, value in reader.named_parameters():
        if value.ndim > 1 and not any(part in name for part in ("o_proj", "out_proj", "output", "down_proj", "conv1d")):
            value[..., channel] /= 32


def logprobs(policy):
    return policy.logprobs(PROMPT, RESPONSE)


def same_policy(first, second):
    return torch.equal(logprobs(first), logprobs(second))

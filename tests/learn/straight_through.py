"""An oracle for gradients: the model in plain torch, one sequence at a time, with autograd through every rounding."""

import torch
import torch.nn.functional as F

from qarl.model.rope import rope_table
from qarl.quant.formats import UNQUANTIZED, dequantize, quantize


def rounded(x, scheme=UNQUANTIZED):
    return dequantize(quantize(x.detach(), scheme)) + (x - x.detach())


def logprobs(config, plan, weights, prompt_ids, token_ids, temperature):
    mixer = config.layers[0].mixer
    ids, heads = torch.tensor(prompt_ids + token_ids[:-1]), mixer.heads
    cos, sin = rope_table(mixer.rope, torch.device("cpu"))[: len(ids)].chunk(2, dim=1)

    def linear(x, name, expert=slice(None)):
        scheme = plan.get(name, UNQUANTIZED)
        y = rounded(x, scheme.inputs) @ rounded(weights[f"{name}.weight"][expert], scheme).T
        return y + rounded(weights[f"{name}.bias"]) if f"{name}.bias" in weights else y

    def norm(x, name):
        return rounded(F.rms_norm(x, x.shape[-1:], rounded(weights[f"{name}.weight"]), config.rms_norm_eps))

    def by_head(x, name, part):
        x = rounded(linear(x, f"{name}.{part}_proj")).view(len(ids), -1, heads.head_dim).transpose(0, 1)
        if part == "v":
            return x
        a, b = (norm(x, f"{name}.{part}_norm") if mixer.qk_norm else x).chunk(2, dim=-1)
        return rounded(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))

    def attention(x, name):
        q, k, v = (by_head(x, name, part) for part in "qkv")
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=heads.scale, enable_gqa=True)
        return linear(mixed.transpose(0, 1).flatten(1), f"{name}.o_proj")

    def mlp(x, name, *expert):
        gate, up = (rounded(linear(x, f"{name}.{part}_proj", *expert)) for part in ("gate", "up"))
        return linear(F.silu(gate) * up, f"{name}.down_proj", *expert)

    def moe(x, name):
        spec = config.layers[int(name.split(".")[2])].mlp
        shares = linear(x, f"{name}.gate").softmax(1)
        shares = shares * (shares >= shares.topk(spec.top_k).values[:, -1:])
        shares = shares / shares.sum(1, keepdim=True) if spec.renormalize else shares
        return sum(shares[:, e, None] * rounded(mlp(x, f"{name}.experts", e)) for e in range(spec.num_experts))

    x = rounded(weights["model.embed_tokens.weight"][ids]) * config.embedding_multiplier
    for index in range(len(config.layers)):
        layer = f"model.layers.{index}"
        x = x + config.residual_multiplier * attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        block = moe if f"{layer}.mlp.gate.weight" in weights else mlp
        x = x + config.residual_multiplier * block(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    logits = linear(norm(x[len(prompt_ids) - 1 :], "model.norm"), config.head) / config.logits_divisor
    return (logits / temperature).log_softmax(1)[range(len(token_ids)), token_ids]

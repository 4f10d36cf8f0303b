"""Tiny random models of each family, made by transformers, with awkward sizes."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 256
_COMMON = {
    "vocab_size": 269,  # More than the tokenizer has.
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": None,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 128}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.5, 2.0, 3.0, 4.0], "long_factor": [8.0] * 6}
_GRANITE = {
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
}
FAMILIES = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": {**_LLAMA3, "rope_theta": 5000.0, "original_max_position_embeddings": 32},
    },
    "qwen2": {},
    "qwen3": {"head_dim": 48, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, "num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 64},
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 64,
        "mamba_n_heads": 2,
    },
    "olmo2": {},
    "gemma3_text": {
        "tie_word_embeddings": True,
        "head_dim": 32,
        "query_pre_attn_scalar": 48,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 11,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        },
    },
    "qwen3_5_text": {**_QWEN3_5, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {
        **_QWEN3_5,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "mistral": {"sliding_window": 11, "head_dim": 32},
    "smollm3": {"no_rope_layers": [0, 1], "tie_word_embeddings": True, "rope_parameters": _YARN},
    "phi3": {
        "sliding_window": 18,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 512,
        "rope_parameters": {**_LONGROPE, "partial_rotary_factor": 0.75},
    },
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def each_family_with(values, shift=0):
    """Parameters for every pair of a family and a value. One for each family is quick, and `shift` moves that."""
    values = list(values)
    pairs = []
    for row, family in enumerate(FAMILIES):
        quick = values[(row + shift) % len(values)]
        pairs += [pytest.param(family, value, marks=[] if value == quick else pytest.mark.slow) for value in values]
    return pairs


def each_family(quick):
    """Parameters for every family, of which only these are quick."""
    return [pytest.param(family, marks=[] if family in quick else pytest.mark.slow) for family in FAMILIES]


def make_model(family, tied_routers=False, **changes):
    """With `tied_routers`, experts 0 to 3 always tie. The first three win, so expert 3 never gets a token."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**_COMMON, **FAMILIES[family], **changes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, value in model.named_parameters():
            if value.ndim == 1:
                value += 0.2 * torch.randn_like(value)
            if name.endswith("A_log"):
                value -= 4  # At transformers' starting values, a state is forgotten within a token or two.
            if name.endswith("conv1d.weight"):
                value.normal_(0, 0.5)
            if name.endswith(("mlp.gate.weight", "router.weight")):
                value.normal_(0, 0.3)
                if tied_routers:
                    value[1:4] = value[0]
            value.copy_(value.bfloat16())
    return model.eval()


def make_tokenizer(template=TEMPLATE):
    """One token for each byte, and an end token that also pads."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def save(folder, family, **changes):
    make_model(family, **changes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def transformers_logprobs(model, prompt_ids, token_ids, temperature=1.0):
    logits = model(torch.tensor([prompt_ids + token_ids]), use_cache=False).logits[0, len(prompt_ids) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).gather(1, torch.tensor(token_ids)[:, None])[:, 0]


def parity(completions, **_):
    """A reward that a random model earns half the time."""
    return [float(sum(map(ord, str(completion))) % 2) for completion in completions]


def random_ids(count, seed=0):
    """Ordinary tokens: no end token among them."""
    return torch.randint(END, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def edit_json(path, without=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))

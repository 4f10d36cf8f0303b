"""What is compared with what. A command is `ours` or a script in peers/, with its arguments."""

from dataclasses import dataclass

MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass(frozen=True)
class Suite:
    columns: list[str]
    """Keys of the scripts' results. Ratios are of the first."""
    contenders: dict[str, str]
    ratios: list[tuple[str, str]]
    rounds: int | None = None


def _decode(batch: int) -> Suite:
    contenders = {
        "qarl w4a8, int8 head": f"ours rollout --scheme w4a8 --head-scheme w8a8 --batch {batch}",
        "llama.cpp Q4_0": f"llama_cpp_rollout --type q4_0 --batch {batch}",
    }
    return Suite(["decode_tokens_per_second"], contenders, [("qarl w4a8, int8 head", "llama.cpp Q4_0")])


_KV_CACHE = Suite(
    ["tokens_per_second", "peak_memory_gib"],
    {
        "bf16 cache": "ours rollout --kv-cache bf16",
        "int8 cache": "ours rollout --kv-cache int8",
        "bf16 cache, long": "ours rollout --kv-cache bf16 --batch 16 --group 8 --new-tokens 1024",
        "int8 cache, long": "ours rollout --kv-cache int8 --batch 16 --group 8 --new-tokens 1024",
    },
    [("int8 cache", "bf16 cache"), ("int8 cache, long", "bf16 cache, long")],
)

SUITES = {
    "rollout": Suite(
        ["tokens_per_second"],
        {
            "qarl w8a8": "ours rollout",
            "CTranslate2 int8": "ctranslate2_rollout",
            "qarl w8a8, int8 head": "ours rollout --head-scheme w8a8",
            "llama.cpp Q4_0": "llama_cpp_rollout --type q4_0",
            "qarl bf16": "ours rollout --scheme bf16",
            "llama.cpp BF16": "llama_cpp_rollout --type bf16",
        },
        [
            *(("qarl w8a8", peer) for peer in ("CTranslate2 int8", "llama.cpp Q4_0", "qarl bf16")),
            *(("qarl w8a8, int8 head", peer) for peer in ("CTranslate2 int8", "llama.cpp Q4_0", "qarl w8a8")),
            ("qarl bf16", "llama.cpp BF16"),
        ],
    ),
    "step": Suite(
        ["seconds_per_step", "rollout_seconds", "generated_tokens", "peak_memory_gib"],
        {"qarl w8a8": "ours step", "TRL": "trl_step", "qarl bf16": "ours step --scheme bf16"},
        [("qarl w8a8", "TRL"), ("qarl w8a8", "qarl bf16")],
    ),
    "decode-8": _decode(8),
    "decode-1": _decode(1),
    "kv-cache": _KV_CACHE,
    "moe": Suite(
        ["tokens_per_second"],
        {f"qarl {scheme}": f"ours rollout --model {MOE} --batch 16 --scheme {scheme}" for scheme in ("w4a8", "bf16")},
        [("qarl w4a8", "qarl bf16")],
    ),
    "profile": Suite(
        ["seconds_per_step"],
        {"adamw": "ours step --profile", "muon": "ours step --profile --optimizer muon"},
        [],
        rounds=1,
    ),
    "growth": Suite(
        ["seconds_per_step", "seconds_before_step", "generated_tokens", "peak_memory_gib"],
        {
            "1 prompt, 128 tokens": "ours step --ignore-eos --prompts 1",
            "1 prompt, 1,280 tokens": "ours step --ignore-eos --prompts 1 --new-tokens 1280",
            "8 prompts, 16 tokens, 7,473 rows": "ours step --ignore-eos --new-tokens 16 --rows 7473",
            "80 prompts, 16 tokens, 7,473 rows": "ours step --ignore-eos --new-tokens 16 --rows 7473 --prompts 80",
            "8 prompts, 16 tokens, 74,730 rows": "ours step --ignore-eos --new-tokens 16 --rows 74730",
        },
        [],
        rounds=1,
    ),
}

GPU_SUITES = {
    "rollout": Suite(
        ["tokens_per_second"],
        {
            "qarl w8a8": "ours rollout",
            "vLLM bf16": "vllm_rollout",
            "qarl bf16": "ours rollout --scheme bf16",
            "transformers bf16": "transformers_rollout",
        },
        [("qarl w8a8", peer) for peer in ("vLLM bf16", "transformers bf16", "qarl bf16")],
    ),
    "kv-cache": _KV_CACHE,
    # The first step compiles Triton's kernels, so both sides are timed after it.
    "step": Suite(
        SUITES["step"].columns,
        {"qarl w8a8": "ours step --warm-up 1", "TRL": "trl_step --device cuda --steps 3"},
        [("qarl w8a8", "TRL")],
    ),
}

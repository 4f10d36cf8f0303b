"""What is compared with what. A command is `ours`, `release` or a script in peers/, with its arguments."""

from dataclasses import dataclass

from benchmarks.peers.common import RELEASE

MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
STEP_COLUMNS = ["seconds_per_step", "rollout_seconds", "generated_tokens", "peak_memory_gib"]
LONG_STEP = "step --ignore-eos --prompts 2 --new-tokens 1024"
LONG_ROLLOUT = "rollout --batch 16 --group 8 --new-tokens 1024"


@dataclass(frozen=True)
class Suite:
    columns: list[str]
    """Keys of the scripts' results."""
    contenders: dict[str, str]
    ratios: list[tuple[str, str]]
    compared: int = 1
    """How many of the first columns the ratios are taken of."""
    rounds: int | None = None


def _against_release(columns: list[str], cases: dict[str, str], compared: int = 1) -> Suite:
    contenders = {}
    ratios = []
    for case, arguments in cases.items():
        contenders[f"qarl {case}"] = f"ours {arguments}"
        contenders[f"{RELEASE} {case}"] = f"release {arguments}"
        ratios.append((f"qarl {case}", f"{RELEASE} {case}"))
    return Suite(columns, contenders, ratios, compared)


def _decode(batch: int) -> Suite:
    arguments = f"rollout --scheme w4a8 --head-scheme w8a8 --batch {batch}"
    contenders = {
        "qarl w4a8": f"ours {arguments}",
        f"{RELEASE} w4a8": f"release {arguments}",
        "llama.cpp Q4_0": f"llama_cpp_rollout --type q4_0 --batch {batch}",
    }
    ratios = [("qarl w4a8", f"{RELEASE} w4a8"), ("qarl w4a8", "llama.cpp Q4_0")]
    return Suite(["decode_tokens_per_second"], contenders, ratios)


_KV_CACHE = Suite(
    ["tokens_per_second", "peak_memory_gib"],
    {
        "bf16 cache": "ours rollout --kv-cache bf16",
        "int8 cache": "ours rollout --kv-cache int8",
        "bf16 cache, long": f"ours {LONG_ROLLOUT} --kv-cache bf16",
        "int8 cache, long": f"ours {LONG_ROLLOUT} --kv-cache int8",
    },
    [("int8 cache", "bf16 cache"), ("int8 cache, long", "bf16 cache, long")],
)

SUITES = {
    "rollout": Suite(
        ["tokens_per_second"],
        {
            "CTranslate2 int8": "ctranslate2_rollout",
            f"{RELEASE} w8a8": "release rollout",
            "qarl w8a8": "ours rollout",
            "qarl w8a8, int8 head": "ours rollout --head-scheme w8a8",
            "qarl bf16": "ours rollout --scheme bf16",
            "llama.cpp Q4_0": "llama_cpp_rollout --type q4_0",
        },
        [
            ("qarl w8a8", f"{RELEASE} w8a8"),
            ("qarl w8a8", "qarl bf16"),
            ("qarl w8a8", "CTranslate2 int8"),
            ("qarl w8a8", "llama.cpp Q4_0"),
            ("qarl w8a8, int8 head", "qarl w8a8"),
        ],
    ),
    "step": Suite(
        STEP_COLUMNS,
        {
            f"{RELEASE} w8a8": "release step",
            "qarl w8a8": "ours step",
            "qarl bf16": "ours step --scheme bf16",
            "TRL": "trl_step",
        },
        [("qarl w8a8", f"{RELEASE} w8a8"), ("qarl w8a8", "qarl bf16"), ("qarl w8a8", "TRL")],
    ),
    "long": _against_release(STEP_COLUMNS, {"w8a8": LONG_STEP}, compared=2),
    # A quarter of the step's workload, at full length so that both sides have the same tokens.
    "others": _against_release(
        STEP_COLUMNS,
        {
            "bf16": "step --ignore-eos --prompts 2 --scheme bf16",
            "w4a16": "step --ignore-eos --prompts 2 --scheme w4a16",
            "w4a8": "step --ignore-eos --prompts 2 --scheme w4a8",
            "360M": f"step --ignore-eos --prompts 2 --model {LARGER}",
        },
        compared=2,
    ),
    "decode-8": _decode(8),
    "decode-1": _decode(1),
    "kv-cache": _KV_CACHE,
    "moe": _against_release(["tokens_per_second"], {"w8a8": f"rollout --model {MOE} --batch 16"}),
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
        STEP_COLUMNS,
        {"qarl w8a8": "ours step --warm-up 1", "TRL": "trl_step --device cuda --steps 3"},
        [("qarl w8a8", "TRL")],
    ),
}

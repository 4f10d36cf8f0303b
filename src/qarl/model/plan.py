"""Which scheme each matrix gets."""

import math
from dataclasses import replace
from fnmatch import fnmatchcase

from qarl.errors import QarlError
from qarl.model.config import ModelConfig
from qarl.quant.formats import SCALE_RULES, SCHEMES, UNQUANTIZED, Scheme
from qarl.quant.settings import QuantSettings

Plan = dict[str, Scheme]
"""The scheme of each projection and of the head, by name."""

# Projections that run as one GEMM, here and in serving engines.
_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def make_plan(config: ModelConfig, settings: QuantSettings) -> Plan:
    skipped = _unquantized(config, settings.unquantized)
    plan = {name: UNQUANTIZED if name in skipped else SCHEMES[settings.scheme] for name in config.projections}
    plan[config.head] = SCHEMES[settings.head_scheme]
    if "lm_head" in settings.unquantized and plan[config.head] is not UNQUANTIZED:
        raise QarlError(f"--unquantized lm_head contradicts --head-scheme {settings.head_scheme}. Leave one out.")
    widths = {name: config.shapes[f"{name}.weight"][-1] for name, scheme in plan.items() if scheme.grouped}
    if widths:
        group, divisors = _group_size(widths, settings.group_size), SCALE_RULES[settings.scale_rule]
        plan |= {name: replace(plan[name], group=group, divisors=divisors) for name in widths}
    return plan


def bf16_plan(config: ModelConfig) -> Plan:
    return dict.fromkeys([*config.projections, config.head], UNQUANTIZED)


def _unquantized(config: ModelConfig, patterns: list[str]) -> set[str]:
    skipped = set()
    for pattern in patterns:
        matches = {name for name in config.projections if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        if not matches and pattern not in ("lm_head", "embed_tokens", "gate", "mlp.gate"):
            example = list(config.projections)[-1]
            raise QarlError(f"--unquantized {pattern} matches no layer. Give a run of parts of a name like {example}.")
        skipped |= matches
    for name in config.projections:
        block, _, kind = name.rpartition(".")
        if kind in _FUSED and (name in skipped) != (f"{block}.{_FUSED[kind]}" in skipped):
            together = "gate_proj and up_proj" if kind == "up_proj" else "q_proj, k_proj and v_proj"
            raise QarlError(f"{together} of {block} run as one GEMM. Give --unquantized all of them or none.")
    return skipped


def _group_size(widths: dict[str, int], chosen: int | None) -> int:
    common = math.gcd(*widths.values())
    for size in [chosen] if chosen else [128, 64, 32]:
        if common % size == 0:
            return size
    name = next(name for name, width in widths.items() if width % size)
    fitting = [size for size in range(128, 0, -8) if common % size == 0]
    fitting.sort(key=lambda size: size.bit_count() > 1)
    advice = f"Use --group-size {fitting[0]}." if fitting else "No group size fits this model: use an 8-bit scheme."
    raise QarlError(f"groups of {size} do not divide the {widths[name]} inputs of {name}. {advice}")

"""Which scheme each matrix gets."""

import math
from dataclasses import replace
from fnmatch import fnmatchcase

from qarl.errors import QarlError
from qarl.model.config import LM_HEAD, ModelConfig
from qarl.model.specs import GemmSpec
from qarl.quant.formats import SCALE_RULES, SCHEMES, UNQUANTIZED, Scheme
from qarl.quant.settings import QuantSettings

Plan = dict[str, Scheme]
"""The scheme of each projection and of the head, by name."""

# Other tools' lists of layers to ignore hold these, so --unquantized accepts them, though they are no projections.
_NEVER_QUANTIZED = (LM_HEAD, "embed_tokens", "gate", "mlp.gate", "shared_expert_gate", "in_proj_a", "in_proj_b")
_DEFAULT_GROUP_SIZES = [128, 64, 32]


def make_plan(config: ModelConfig, settings: QuantSettings) -> Plan:
    unquantized = _matching_projections(config, settings.unquantized)
    for gemm in config.gemms:
        _refuse_split_gemm(gemm, unquantized)
    plan = {}
    for name in config.projections:
        plan[name] = UNQUANTIZED if name in unquantized else SCHEMES[settings.scheme]
    plan[config.head] = SCHEMES[settings.head_scheme]
    if LM_HEAD in settings.unquantized and plan[config.head] is not UNQUANTIZED:
        raise QarlError(f"--unquantized lm_head contradicts --head-scheme {settings.head_scheme}. Leave one out.")

    grouped = [name for name, scheme in plan.items() if scheme.grouped]
    if grouped:
        input_sizes = {name: config.shapes[f"{name}.weight"][-1] for name in grouped}
        group_size = _group_size(input_sizes, settings.group_size)
        for name in grouped:
            plan[name] = replace(plan[name], group=group_size, divisors=SCALE_RULES[settings.scale_rule])
    return plan


def bf16_plan(config: ModelConfig) -> Plan:
    return dict.fromkeys([*config.projections, config.head], UNQUANTIZED)


def _matching_projections(config: ModelConfig, patterns: list[str]) -> set[str]:
    """A pattern matches any run of whole parts of a dotted name."""
    found = set()
    for pattern in patterns:
        wildcard = f"*.{pattern.strip('.')}.*"
        matches = {name for name in config.projections if fnmatchcase(f".{name}.", wildcard)}
        if not matches and pattern not in _NEVER_QUANTIZED:
            example = list(config.projections)[-1]
            raise QarlError(f"--unquantized {pattern} matches no layer. Give a run of parts of a name like {example}.")
        found |= matches
    return found


def _refuse_split_gemm(gemm: GemmSpec, unquantized: set[str]) -> None:
    chosen = unquantized & gemm.shapes.keys()
    if chosen and chosen != gemm.shapes.keys():
        module = gemm.name.rpartition(".")[0]
        *others, last = [name.removeprefix(f"{module}.") for name in gemm.shapes]
        together = f"{', '.join(others)} and {last}"
        raise QarlError(f"{together} of {module} run as one GEMM. Give --unquantized all of them or none.")


def _group_size(input_sizes: dict[str, int], chosen: int | None) -> int:
    """The chosen size, or else the largest default, provided that it divides every matrix's number of inputs."""
    common_divisor = math.gcd(*input_sizes.values())
    candidates = [chosen] if chosen else _DEFAULT_GROUP_SIZES
    for size in candidates:
        if common_divisor % size == 0:
            return size

    size = candidates[-1]
    name = next(name for name, input_size in input_sizes.items() if input_size % size)
    fitting = [size for size in range(128, 0, -8) if common_divisor % size == 0]
    powers_of_two = [size for size in fitting if size.bit_count() == 1]
    if fitting:
        advice = f"Use --group-size {max(powers_of_two or fitting)}."
    else:
        advice = "No group size fits this model: use an 8-bit scheme."
    raise QarlError(f"groups of {size} do not divide the {input_sizes[name]} inputs of {name}. {advice}")

"""`qarl mismatch`: what each scheme costs a model."""

import argparse
import json
from collections.abc import Iterator
from typing import Any, get_args

from qarl.cli.flags import add_flags, given
from qarl.cli.tables import show, table
from qarl.evaluate.scheme_costs import CostSettings, measure_costs
from qarl.quant.settings import SchemeName
from qarl.sample.policy_settings import PolicySettings, inherited

_POLICY = [name for name in PolicySettings.fields() if name not in ("scheme", "device")]
_OWN = ["prompt_column", "max_problems", "samples_per_prompt", "max_new_tokens", "temperature", "stop", "seed"]
_HEADINGS = [
    ["KL from", "aligned learner", "", "bf16 learner", ""],
    ["bf16", "largest gap", "KL", "largest gap", "KL"],
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "qarl mismatch MODEL [flags]"
    parser.add_argument("model", metavar="MODEL", help="a hub name, a model folder or a run folder")
    several: dict[str, Any] = {"action": "extend", "nargs": "+", "default": argparse.SUPPRESS}
    parser.add_argument(
        "--scheme", dest="schemes", choices=get_args(SchemeName), help="Default: all that the device runs.", **several
    )
    parser.add_argument("--data", metavar="D", help="Prompts to sample from. Default: a few bundled ones.", **several)
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_flags(parser, CostSettings.fields(), only=[*_OWN, *_POLICY, "device"])


def run(args: argparse.Namespace) -> None:
    values = inherited(args.model, [*_POLICY, "temperature", "stop"], given(args, CostSettings.fields()))
    result = measure_costs(args.model, CostSettings.parse(values))
    if args.json:
        print(json.dumps(result))
    else:
        show(*_describe(result))


def _describe(result: dict[str, Any]) -> Iterator[str]:
    schemes = result["schemes"]
    yield (
        f"{result['model']}: {result['prompts'] * result['samples_per_prompt']} responses for each scheme at "
        f"temperature {result['temperature']:g}, {result['bf16_tokens']:,} tokens in bf16. KL is in nats per token."
    )
    rows = [[name, f"{row['weight_bytes'] / 2**20:,.1f}", *_figures(row)] for name, row in schemes.items()]
    yield table([["", "weights", *_HEADINGS[0]], ["scheme", "MiB", *_HEADINGS[1]], *rows])
    if result["calibration"] == "auto":
        rows = []
        for name, row in schemes.items():
            rows.append([name, f"{row['kl_from_bf16']:.3g}", f"{row['kl_without_calibration']:.3g}"])
        yield "KL from bf16:\n" + table([["scheme", "calibrated", "--calibration none"], *rows])
    yield _by_position(schemes)
    if any(row["routed_differently"] for row in schemes.values()):
        yield "Routed differently by a bf16 learner:\n" + _routing(schemes)


def _by_position(schemes: dict[str, Any]) -> str:
    rows = [["", "position in", *_HEADINGS[0]], ["scheme", "response", *_HEADINGS[1]]]
    for name, row in schemes.items():
        for span in row["by_position"]:
            rows.append([name, f"{span['first']}-{span['last']}", *_figures(span)])
    return table(rows)


def _routing(schemes: dict[str, Any]) -> str:
    rows = [["scheme", "tokens", "token-layer pairs"]]
    for name, row in schemes.items():
        if shares := row["routed_differently"]:
            rows.append([name, f"{shares['tokens']:.1%}", f"{shares['token_layer_pairs']:.1%}"])
    return table(rows)


def _figures(row: dict[str, Any]) -> list[str]:
    values = [row["kl_from_bf16"]]
    for learner in ("aligned_learner", "bf16_learner"):
        gap = row[learner] or {}
        values += [gap.get("max_abs"), gap.get("kl")]
    return ["-" if value is None else f"{value:.3g}" for value in values]

"""`qarl export`: write a run's model for serving."""

import argparse
import json
from pathlib import Path

from qarl.cli.flags import add_flags, given
from qarl.cli.tables import show
from qarl.export.folder import FORMATS, export
from qarl.quant.settings import QuantSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "qarl export RUN --out DIR --format FORMAT [flags]"
    parser.add_argument("model", metavar="RUN", help="a run folder; or a model folder or hub name, with --scheme")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="A new or empty folder.")
    parser.add_argument(
        "--format",
        choices=FORMATS,
        default="hf",
        help="hf (default): the weights in bf16. compressed-tensors, or gguf for llama.cpp: the codes that were "
        "trained. peft: a LoRA run's adapter.",
    )
    parser.add_argument(
        "--checkpoint",
        metavar="STEP",
        help="Export a checkpoint and not the final model: best (by evaluation), last, or a step's number.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    group = parser.add_argument_group("For compressed-tensors and gguf", "A run's own settings replace these defaults.")
    add_flags(group, QuantSettings.model_fields)
    group.add_argument(
        "--plain-experts",
        action="store_true",
        help="In compressed-tensors, store experts like any other layer, even where transformers cannot load them.",
    )


def run(args: argparse.Namespace) -> None:
    result = export(
        args.model, args.out, args.format, given(args, QuantSettings.model_fields), args.plain_experts, args.checkpoint
    )
    if args.json:
        print(json.dumps(result))
    else:
        scheme = f", {result['scheme']}" if result["scheme"] else ""
        show(f"Wrote {result['out']} ({result['format']}{scheme}, {result['bytes'] / 2**20:,.1f} MiB)")

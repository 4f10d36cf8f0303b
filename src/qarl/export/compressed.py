"""The compressed-tensors format: our own codes and scales, never the library's quantization of our weights."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import __version__ as library_version
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig
from torch import Tensor

from qarl.kernels.select import select_kernels
from qarl.model.config import ModelConfig
from qarl.model.folder import ModelFolder
from qarl.model.layouts import Piece, pieces
from qarl.model.plan import Plan
from qarl.model.saving import published, write_folder
from qarl.quant.formats import BF16, FP8, INT4, Format, QuantizedWeight, Scheme, dequantize

logger = logging.getLogger(__name__)

_PACKED = "pack-quantized"
_HEAD = "lm_head"


class Compressed:
    """One model's names, formats and config, whether its weights come from a folder or from a live `Transformer`."""

    def __init__(self, config: ModelConfig, plan: Plan, plain_experts: bool) -> None:
        """`plain_experts` stores each expert like any other layer, even where transformers then cannot load it."""
        self.config = config
        quantized = {name: scheme for name, scheme in plan.items() if scheme.weights is not BF16}
        experts = {name for name, shape in config.projections.items() if len(shape) == 3 and quantized}
        self.head = quantized.pop(config.head, None)
        self.apart, adapted = (experts, set[str]()) if plain_experts else (set[str](), experts)
        # transformers reads the codes of experts only from a checkpoint that stores each apart, and only fp8 or packed.
        granite = config.family == "granitemoe"
        self.rounded = adapted & quantized.keys() if granite else set()
        self.stacked = set() if granite else {f"{name}.weight" for name in adapted - quantized.keys()}
        self.coded = {
            name: (scheme, _PACKED if name in adapted and scheme.weights is not FP8 else _usual_format(scheme))
            for name, scheme in quantized.items()
            if name not in self.rounded
        }
        self.changes: dict[str, Any] = {"dtype": "bfloat16"}
        """What config.json gains."""
        if quantized or self.head:
            self.changes["tie_word_embeddings"] = config.tied and not self.head
            self.changes["quantization_config"] = self._quantization_config(set(quantized.values()))

    def tensors(
        self, value: Callable[[str], Tensor], codes: Callable[[str], QuantizedWeight]
    ) -> Iterator[tuple[str, Tensor]]:
        """`value` gives a weight by its name, and `codes` a projection or the head by its layer's."""
        later = [name for name in self.config.projections if name in self.coded or name in self.apart]
        left_out = {*later, *([_HEAD] if self.head else [])}

        def plain(name: str) -> Tensor:
            layer = name.removesuffix(".weight")
            if layer in left_out:
                return torch.empty(self.config.shapes[name], device="meta")
            return dequantize(codes(layer), torch.bfloat16) if layer in self.rounded else value(name).bfloat16()

        yield from (pair for pair in published(self.config, plain, self.stacked) if not pair[1].is_meta)
        for layer in later:
            weight, format = codes(layer), self.coded[layer][1] if layer in self.coded else None
            for piece in self._pieces(layer):
                yield from _parts(piece.stored, select(weight, piece.part), format)
        if self.head:
            yield from _parts(f"{_HEAD}.weight", codes(self.config.head), _usual_format(self.head))

    def _pieces(self, layer: str) -> list[Piece]:
        if layer not in self.apart or self.config.family != "granitemoe":
            return pieces(self.config, f"{layer}.weight")
        # Granite is published with its experts stacked, under names that have no place for scales in vLLM.
        apart = pieces(replace(self.config, family="qwen3_moe"), f"{layer}.weight")
        return [piece._replace(stored=piece.stored.replace(".mlp.", ".block_sparse_moe.")) for piece in apart]

    def _quantization_config(self, schemes: set[Scheme]) -> dict[str, Any]:
        groups = [_group("Linear", scheme, _usual_format(scheme)) for scheme in schemes]
        unusual = {(scheme, format) for scheme, format in self.coded.values() if format != _usual_format(scheme)}
        groups += [_group(r"re:.*\.experts\..*", *how) for how in unusual]
        groups += [_group(f"re:.*{_HEAD}$", self.head, _usual_format(self.head))] if self.head else []
        formats = {group["format"] for group in groups}
        checked = QuantizationConfig.model_validate(
            {
                "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
                "format": formats.pop() if len(formats) == 1 else "mixed-precision",
                "quantization_status": "compressed",
                "ignore": self._ignored() + ([] if self.head else [_HEAD]),
            }
        )
        return checked.model_dump(mode="json") | {"version": library_version}

    def _ignored(self) -> list[str]:
        """Routers and unquantized projections, by their names in the checkpoint."""
        routers = [name.removesuffix(".weight") for name in self.config.shapes if name.endswith(".mlp.gate.weight")]
        names = [*routers, *(name for name in self.config.projections if name not in self.coded)]
        return [piece.stored.removesuffix(".weight") for name in names for piece in self._pieces(name)]


def write_compressed(out: Path, source: ModelFolder, plan: Plan, plain_experts: bool) -> None:
    layout, kernels = Compressed(source.config, plan, plain_experts), select_kernels()
    if layout.rounded:
        logger.warning(
            "transformers cannot load Granite's experts as codes, so they are written as their dequantized values "
            "in bf16, which saves no memory. --plain-experts writes their codes."
        )
    if layout.apart and source.config.family == "granitemoe":
        logger.warning("do not open this export with transformers: it does not find Granite's experts in it.")

    def codes(layer: str) -> QuantizedWeight:
        return kernels.quantize(source.value(f"{layer}.weight").to(kernels.device, torch.bfloat16), plan[layer])

    tensors = ((name, tensor.cpu()) for name, tensor in layout.tensors(source.value, codes))
    write_folder(out, source, tensors, layout.changes)


def select(weight: QuantizedWeight, index: Any) -> QuantizedWeight:
    """Some experts or some rows, in memory of their own. Scales belong to rows, so no code changes."""
    scales = None if weight.scales is None else weight.scales[index].clone()
    return QuantizedWeight(weight.codes[index].clone(), scales, weight.scheme)


def _usual_format(scheme: Scheme) -> str:
    if scheme.weights is FP8:
        return "float-quantized"
    return _PACKED if scheme.activations is BF16 else "int-quantized"


def _parts(name: str, weight: QuantizedWeight, format: str | None) -> Iterator[tuple[str, Tensor]]:
    codes = weight.unscaled().to(torch.int8) if weight.scheme.weights is INT4 else weight.codes
    if format == _PACKED:
        yield f"{name}_packed", pack_to_int32(codes, weight.scheme.weights.bits)
        yield f"{name}_shape", torch.tensor(codes.shape, device=codes.device)
    else:
        yield name, codes
    if weight.scales is not None:
        yield f"{name}_scale", weight.scales


def _group(target: str, scheme: Scheme, format: str) -> dict[str, Any]:
    def numbers(kind: Format) -> dict[str, Any]:
        return {"num_bits": kind.bits, "type": "float" if kind is FP8 else "int", "symmetric": True}

    scales = {"strategy": "group", "group_size": scheme.group} if scheme.grouped else {"strategy": "channel"}
    per_token = numbers(scheme.activations) | {"strategy": "token", "dynamic": True}
    return {
        "targets": [target],
        "format": format,
        "weights": numbers(scheme.weights) | scales,
        "input_activations": None if scheme.activations is BF16 else per_token,
    }

"""The compressed-tensors format: our own codes and scales, never the library's quantization of our weights."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import __version__ as library_version
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig
from torch import Tensor

from qarl.model.brought_settings import CACHE_KEY
from qarl.model.config import LM_HEAD, ModelConfig
from qarl.model.folder import ModelFolder
from qarl.model.layouts import Layout, Piece, pieces, stacked_with
from qarl.model.plan import Plan
from qarl.model.saving import stored_tensors, write_folder
from qarl.model.weights import Rounder
from qarl.quant.formats import BF16, FP8, INT4, Format, QuantizedWeight, Scheme, concatenate, dequantize
from qarl.quant.settings import CacheName

logger = logging.getLogger(__name__)

_PACKED = "pack-quantized"


class Compressed:
    """One model's names, formats and config, whether its weights come from a folder or from live `Weights`."""

    def __init__(self, config: ModelConfig, plan: Plan, plain_experts: bool) -> None:
        """`plain_experts` stores each expert like any other layer, even where transformers then cannot load it."""
        self.config = config
        quantized = {name: scheme for name, scheme in plan.items() if scheme.weights is not BF16}
        experts = {name for name, shape in config.projections.items() if len(shape) == 3} if quantized else set()
        self.head_scheme = quantized.pop(config.head, None)

        self.formats = {name: _usual_format(scheme) for name, scheme in quantized.items()}
        """The projections that are written as codes, and the format of each."""
        self.plain_experts: set[str] = set()
        """Stacks of experts that are written one expert at a time, whatever the family's published layout."""
        self.dequantized: set[str] = set()
        """Quantized projections that are written as the bf16 values of their codes."""
        self.in_memory_layout: set[str] = set()
        """Weights that are written as transformers holds them, and not as the family is published."""

        # transformers reads experts' codes only in a family that publishes each expert apart, and only fp8 or packed.
        # It dequantizes them as it loads, and does not quantize their activations.
        if plain_experts:
            self.plain_experts = experts
        elif config.layouts.per_expert is not None:
            self.dequantized = experts & quantized.keys()
            for name in self.dequantized:
                del self.formats[name]
        else:
            for name in experts:
                if name not in quantized:
                    self.in_memory_layout.add(f"{name}.weight")
                elif quantized[name].weights is not FP8:
                    self.formats[name] = _PACKED

        self.changes: dict[str, Any] = {"dtype": "bfloat16"}
        """What config.json gains."""
        if quantized or self.head_scheme:
            self.changes["tie_word_embeddings"] = config.tie_word_embeddings and not self.head_scheme
            self.changes["quantization_config"] = self._quantization_config(quantized)

    def tensors(
        self, value: Callable[[str], Tensor], codes: Callable[[str], QuantizedWeight]
    ) -> Iterator[tuple[str, Tensor]]:
        """`value` gives any weight by its name. `codes` gives a projection or the head, by its name without .weight."""
        as_codes = [name for name in self.config.projections if name in self.formats or name in self.plain_experts]
        left_out = {f"{name}.weight" for name in as_codes}
        if self.head_scheme:
            left_out.add(f"{LM_HEAD}.weight")

        def in_bf16(name: str) -> Tensor:
            projection = name.removesuffix(".weight")
            if projection in self.dequantized:
                return dequantize(codes(projection), torch.bfloat16)
            return value(name).bfloat16()

        yield from stored_tensors(self.config, in_bf16, self.in_memory_layout, left_out)
        for name in as_codes:
            stacked = stacked_with(f"{name}.weight", self._layout(name))
            # Matrices that share a tensor are written with the first of them.
            if stacked[0] != f"{name}.weight":
                continue
            weight = concatenate([codes(each.removesuffix(".weight")) for each in stacked])
            for piece in self._pieces(name):
                yield from _code_tensors(piece.stored, select(weight, piece.part), self.formats.get(name))
        if self.head_scheme:
            head = codes(self.config.head)
            yield from _code_tensors(f"{LM_HEAD}.weight", head, _usual_format(self.head_scheme))

    def _layout(self, name: str) -> Layout:
        layouts = self.config.layouts
        if name in self.plain_experts and layouts.per_expert is not None:
            return layouts.per_expert
        return layouts.published

    def _pieces(self, name: str) -> list[Piece]:
        return pieces(f"{name}.weight", self.config.shapes, self._layout(name))

    def _quantization_config(self, quantized: dict[str, Scheme]) -> dict[str, Any]:
        groups = []
        for scheme in set(quantized.values()):
            groups.append(_group("Linear", scheme, _usual_format(scheme)))
            in_use = {format for name, format in self.formats.items() if quantized[name] == scheme}
            for format in in_use - {_usual_format(scheme)}:
                groups.append(_group(r"re:.*\.experts\..*", scheme, format))
        ignored = self._ignored()
        if self.head_scheme:
            groups.append(_group(f"re:.*{LM_HEAD}$", self.head_scheme, _usual_format(self.head_scheme)))
        else:
            ignored.append(LM_HEAD)

        formats = {group["format"] for group in groups}
        checked = QuantizationConfig.model_validate(
            {
                "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
                "format": formats.pop() if len(formats) == 1 else "mixed-precision",
                "quantization_status": "compressed",
                "ignore": ignored,
            }
        )
        return checked.model_dump(mode="json") | {"version": library_version}

    def _ignored(self) -> list[str]:
        """Routers and gates, and the projections that are not written as codes, by their names in the checkpoint."""
        *in_layers, _head = self.config.gemms
        gates = [name for gemm in in_layers if not gemm.is_projection for name in gemm.shapes]
        uncoded = [name for name in self.config.projections if name not in self.formats]
        ignored = []
        for name in gates + uncoded:
            ignored += [piece.stored.removesuffix(".weight") for piece in self._pieces(name)]
        return list(dict.fromkeys(ignored))


def write_compressed(
    out: Path, source: ModelFolder, plan: Plan, rounder: Rounder, plain_experts: bool, kv_cache: CacheName
) -> None:
    config = source.config
    layout = Compressed(config, plan, plain_experts)
    layout.changes[CACHE_KEY] = kv_cache
    if layout.dequantized:
        logger.warning(
            "transformers cannot load the experts of a %s model as codes, so they are written as their dequantized "
            "values in bf16, which saves no memory. --plain-experts writes their codes.",
            config.model_type,
        )
    if layout.plain_experts and config.layouts.per_expert is not None:
        logger.warning("do not open this export with transformers: it does not find the experts in it.")

    def codes(name: str) -> QuantizedWeight:
        return rounder.quantized(f"{name}.weight", plan[name])

    tensors = ((name, tensor.cpu()) for name, tensor in layout.tensors(rounder.bf16, codes))
    write_folder(out, source, tensors, layout.changes)


def select(weight: QuantizedWeight, index: Any) -> QuantizedWeight:
    """Some experts or some rows, in memory of their own. Scales belong to rows, so no code changes."""
    scales = None if weight.scales is None else weight.scales[index].clone()
    return QuantizedWeight(weight.codes[index].clone(), scales, weight.scheme)


def _usual_format(scheme: Scheme) -> str:
    if scheme.weights is FP8:
        return "float-quantized"
    return _PACKED if scheme.activations is BF16 else "int-quantized"


def _code_tensors(name: str, weight: QuantizedWeight, format: str | None) -> Iterator[tuple[str, Tensor]]:
    """The tensors that stand for one matrix in a format."""
    codes = weight.unscaled().to(torch.int8) if weight.scheme.weights is INT4 else weight.codes
    if format == _PACKED:
        yield f"{name}_packed", pack_to_int32(codes, weight.scheme.weights.bits)
        yield f"{name}_shape", torch.tensor(codes.shape, device=codes.device)
    else:
        yield name, codes
    if weight.scales is not None:
        yield f"{name}_scale", weight.scales


def _group(target: str, scheme: Scheme, format: str) -> dict[str, Any]:
    """One entry of `config_groups`."""
    weights = _number_type(scheme.weights)
    if scheme.grouped:
        weights |= {"strategy": "group", "group_size": scheme.group}
    else:
        weights |= {"strategy": "channel"}
    activations = None
    if scheme.activations is not BF16:
        activations = _number_type(scheme.activations) | {"strategy": "token", "dynamic": True}
    return {"targets": [target], "format": format, "weights": weights, "input_activations": activations}


def _number_type(format: Format) -> dict[str, Any]:
    return {"num_bits": format.bits, "type": "float" if format is FP8 else "int", "symmetric": True}

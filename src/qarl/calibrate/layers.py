"""Calibrating a model on text. Only one layer's weights and activations are in memory at a time."""

import logging
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from qarl.calibrate.feedback import round_with_feedback
from qarl.calibrate.smoothing import exact_exponents, smoothing_factors
from qarl.kernels.autograd import Linear, Ops
from qarl.kernels.batch import TokenBatch
from qarl.kernels.heads import AttentionHeads
from qarl.kernels.protocol import Kernels
from qarl.model.calibration import INPUT_FACTORS, OFFSETS, OUTPUT_FACTORS, SCALES, SHIFTS, Calibration
from qarl.model.config import EMBEDDING, layer_name
from qarl.model.folder import ModelFolder
from qarl.model.layers import Layer
from qarl.model.plan import Plan
from qarl.model.specs import AttentionSpec, GemmSpec, LayerSpec
from qarl.model.weights import Weights
from qarl.quant.formats import BF16, INT4, INT8, UNQUANTIZED, Scheme
from qarl.records import Segment, pages_for

logger = logging.getLogger(__name__)

# The last eighth of a GEMM's inputs is not calibrated on. It shows whether calibration helps.
_HELD_OUT_SHARE = 1 / 8
# Error feedback takes as many experts at once as have about this many weights.
_WEIGHTS_AT_ONCE = 1 << 24
_SECONDS_BETWEEN_NOTES = 5


def is_smoothed(scheme: Scheme) -> bool:
    """Floats do not gain, since their precision does not depend on their size."""
    return scheme.activations is INT8


def takes_feedback(scheme: Scheme) -> bool:
    return scheme.weights is INT4


@torch.no_grad()
def calibrate(folder: ModelFolder, plan: Plan, kernels: Kernels, texts: list[list[int]]) -> dict[str, Tensor]:
    """The tensors of a `Calibration`, on the CPU."""
    config = folder.config
    batch, num_pages = _batch_of(texts, kernels.device)
    hidden = folder.value(f"{EMBEDDING}.weight")[batch.tokens.cpu()].to(kernels.device, torch.float32)
    hidden = hidden * config.embedding_multiplier

    tensors = {}
    last_note = time.monotonic()
    for index, spec in enumerate(config.layers):
        name = layer_name(index)
        recorder = _Recorder(kernels)
        layer = Layer(spec, name, Weights.of_layer(config, kernels, folder, index), recorder, BF16)
        hidden = layer.forward(hidden, batch, layer.new_cache(num_pages, num_states=1))
        for key, tensor in _LayerCalibrator(folder, plan, kernels, recorder.inputs).run(spec, name).items():
            tensors[key] = tensor.contiguous().to("cpu", copy=True)
        if time.monotonic() > last_note + _SECONDS_BETWEEN_NOTES:
            logger.info("Calibrated %d of %d layers.", index + 1, len(config.layers))
            last_note = time.monotonic()
    return tensors


def _batch_of(texts: list[list[int]], device: torch.device) -> tuple[TokenBatch, int]:
    """All texts as one batch, and the number of cache pages that it needs."""
    segments = []
    num_pages = 0
    for text in texts:
        pages = list(range(num_pages, num_pages + pages_for(len(text))))
        segments.append(Segment(text, 0, len(text), pages))
        num_pages += len(pages)
    return TokenBatch.of(segments, device), num_pages


class _Recorder(Ops):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels, None)
        self.inputs: dict[str, list[Tensor]] = {}
        """The rows that each GEMM was given, expert by expert. A dense one counts as one expert."""

    def linear(self, x: Tensor, layer: Linear, offsets: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        gemm = next(iter(layer.outputs))
        self.inputs[gemm] = [x] if offsets is None else list(x.split(offsets.diff().tolist()))
        return super().linear(x, layer, offsets, *args, **kwargs)


@dataclass
class _LayerCalibrator:
    folder: ModelFolder
    plan: Plan
    kernels: Kernels
    inputs: dict[str, list[Tensor]]

    def run(self, spec: LayerSpec, layer: str) -> dict[str, Tensor]:
        hidden_size = self.folder.config.hidden_size
        mixer_gemms = spec.mixer.gemms(layer, hidden_size)
        mlp_gemms = spec.mlp.gemms(layer, hidden_size)
        *_, qkv, output = mixer_gemms

        self.tensors: dict[str, Tensor] = {}
        # Without a norm before it, a GEMM reads the residual stream, which has no weight to take the factors.
        if spec.norm_before_mixer:
            self._smooth_after_norm(mixer_gemms, f"{layer}.{spec.norm_before_mixer}.weight")
        if isinstance(spec.mixer, AttentionSpec):
            self._smooth_after_attention(output, qkv, spec.mixer.heads)
        else:
            self._smooth_after_head_norm(output, f"{layer}.linear_attn.norm.weight")
        if spec.norm_before_mlp:
            self._smooth_after_norm(mlp_gemms, f"{layer}.{spec.norm_before_mlp}.weight")
        for gate_up, down in pairwise(mlp_gemms):
            if down.is_output:
                self._smooth_after_swiglu(down, gate_up)

        # Feedback comes last, since it must round the weights as smoothing leaves them.
        for gemm in mixer_gemms + mlp_gemms:
            if takes_feedback(self._scheme(gemm)):
                self._feed_back(gemm)
        return self.tensors

    def _smooth_after_norm(self, gemms: list[GemmSpec], norm: str) -> None:
        """All that read one norm share factors: experts, their router and a shared expert, for example."""
        readers = [gemm for gemm in gemms if not gemm.is_output]
        smoothed = [gemm for gemm in readers if is_smoothed(self._scheme(gemm))]
        if not smoothed:
            return
        weight = torch.cat([self._weight(gemm).flatten(0, 1) for gemm in smoothed])
        # The first reader is never a stack of experts, so it has seen every token.
        [inputs] = self.inputs[readers[0].name]
        offset = self.folder.config.norm_offset
        allowed = exact_exponents(self._value(norm), offset) if offset else None
        factors = self._factors(smoothed[0], weight, inputs, allowed=allowed)
        for reader in readers:
            self._multiply_inputs(reader, factors[None])
        self.tensors[norm + OUTPUT_FACTORS] = 1 / factors
        if offset:
            self.tensors[norm + SHIFTS] = offset / factors - offset

    def _smooth_after_head_norm(self, gemm: GemmSpec, norm: str) -> None:
        """DeltaNet's heads share one norm, and so share factors."""
        if not is_smoothed(self._scheme(gemm)):
            return
        weight = self._weight(gemm)[0]
        [head_dim] = self.folder.config.shapes[norm]
        ties = torch.arange(weight.shape[1], device=weight.device) % head_dim
        factors = self._factors(gemm, weight, self.inputs[gemm.name][0], ties)
        self._multiply_inputs(gemm, factors[None])
        self.tensors[norm + OUTPUT_FACTORS] = 1 / factors[:head_dim]

    def _smooth_after_attention(self, gemm: GemmSpec, qkv: GemmSpec, heads: AttentionHeads) -> None:
        """Query heads that share a value head share factors."""
        if not is_smoothed(self._scheme(gemm)):
            return
        value_channels = torch.arange(heads.num_kv_heads * heads.head_dim, device=self.kernels.device)
        by_head = value_channels.view(heads.num_kv_heads, 1, heads.head_dim)
        ties = by_head.expand(-1, heads.num_heads // heads.num_kv_heads, -1).flatten()
        factors = self._factors(gemm, self._weight(gemm)[0], self.inputs[gemm.name][0], ties)
        self._multiply_inputs(gemm, factors[None])
        self._divide_last_outputs(qkv, factors.view(heads.num_kv_heads, -1, heads.head_dim)[:, 0].flatten())

    def _smooth_after_swiglu(self, gemm: GemmSpec, gate_up: GemmSpec) -> None:
        """Each expert has factors of its own."""
        if not is_smoothed(self._scheme(gemm)):
            return
        by_expert = []
        for weight, inputs in zip(self._weight(gemm), self.inputs[gemm.name], strict=True):
            by_expert.append(self._factors(gemm, weight, inputs))
        *experts, _, num_inputs = gemm.shapes[gemm.name]
        factors = torch.stack(by_expert).view(*experts, num_inputs)
        self._multiply_inputs(gemm, factors.unsqueeze(-2))
        self._divide_last_outputs(gate_up, factors)

    def _scheme(self, gemm: GemmSpec) -> Scheme:
        return self.plan.get(gemm.name, UNQUANTIZED)

    def _factors(
        self, gemm: GemmSpec, weight: Tensor, inputs: Tensor, ties: Tensor | None = None, allowed: Tensor | None = None
    ) -> Tensor:
        if ties is None:
            ties = torch.arange(weight.shape[1], device=weight.device)
        return smoothing_factors(weight.float(), *_split(inputs), self._scheme(gemm), ties, allowed).bfloat16()

    def _multiply_inputs(self, gemm: GemmSpec, factors: Tensor) -> None:
        for matrix in gemm.shapes:
            self.tensors[f"{matrix}.weight{INPUT_FACTORS}"] = factors

    def _divide_last_outputs(self, gemm: GemmSpec, factors: Tensor) -> None:
        """The last matrix of the GEMM is v_proj or up_proj."""
        *_, matrix = gemm.shapes
        self.tensors[f"{matrix}.weight{OUTPUT_FACTORS}"] = 1 / factors.unsqueeze(-1)
        if gemm.bias:
            self.tensors[f"{matrix}.bias{OUTPUT_FACTORS}"] = 1 / factors

    def _feed_back(self, gemm: GemmSpec) -> None:
        weight = self._weight(gemm)
        num_experts, _, num_inputs = weight.shape
        factors = self.tensors.get(f"{gemm.name}.weight{INPUT_FACTORS}", weight.new_ones(num_inputs))
        factors = factors.expand(num_experts, 1, num_inputs)

        results = []
        at_once = max(1, _WEIGHTS_AT_ONCE // weight[0].numel())
        for first in range(0, num_experts, at_once):
            experts = slice(first, first + at_once)
            inputs, held_out = [], []
            for rows, own_factors in zip(self.inputs[gemm.name][experts], factors[experts], strict=True):
                most, rest = _split(rows.float().div_(own_factors))
                inputs.append(most)
                held_out.append(rest)
            plain = self.kernels.quantize(weight[experts], self._scheme(gemm))
            results.append(round_with_feedback(weight[experts], plain, inputs, held_out))
        scales = torch.cat([scales for scales, _ in results])
        offsets = torch.cat([offsets for _, offsets in results])

        for matrix, outputs in gemm.outputs.items():
            *rows_shape, _ = gemm.shapes[matrix]
            self.tensors[f"{matrix}.weight{SCALES}"] = scales[:, outputs].reshape(*rows_shape, -1)
            self.tensors[f"{matrix}.weight{OFFSETS}"] = offsets[:, outputs].reshape(*rows_shape, -1)

    def _value(self, name: str) -> Tensor:
        """A weight in bf16, with the factors that have been found so far."""
        stored = self.folder.value(name).to(self.kernels.device)
        return Calibration(self.tensors).bf16(name, stored, self.folder.config)

    def _weight(self, gemm: GemmSpec) -> Tensor:
        """bf16 [experts, N, K]."""
        matrices = [self._value(f"{matrix}.weight") for matrix in gemm.shapes]
        stacked = torch.cat(matrices, dim=-2)
        return stacked.view(-1, *stacked.shape[-2:])


def _split(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to calibrate on, and those that are held out."""
    num_used = len(inputs) - int(len(inputs) * _HELD_OUT_SHARE)
    return inputs[:num_used], inputs[num_used:]

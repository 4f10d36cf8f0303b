"""Calibrating a model on text. Only one layer's weights and activations are in memory at a time."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qarl.calibrate.feedback import round_with_feedback
from qarl.calibrate.smoothing import smoothing_factors
from qarl.kernels.autograd import Linear, Ops
from qarl.kernels.batch import TokenBatch
from qarl.kernels.protocol import Kernels
from qarl.model.calibration import INPUT_FACTORS, OFFSETS, OUTPUT_FACTORS, SCALES, Calibration
from qarl.model.config import EMBEDDING, layer_name
from qarl.model.folder import ModelFolder
from qarl.model.layers import Layer
from qarl.model.plan import Plan
from qarl.model.specs import GemmSpec, LayerSpec
from qarl.model.weights import Weights
from qarl.quant.formats import BF16, INT4, INT8, Scheme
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
        hidden = layer.forward(hidden, batch, layer.mixer.new_cache(num_pages))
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
        qkv, output = spec.mixer.gemms(layer, hidden_size)
        *routers, gate_up, down = spec.mlp.gemms(layer, hidden_size)

        self.tensors: dict[str, Tensor] = {}
        self._smooth_after_norm(qkv, f"{layer}.{spec.norm_before_mixer}", [])
        self._smooth_after_attention(output, qkv, spec)
        self._smooth_after_norm(gate_up, f"{layer}.{spec.norm_before_mlp}", routers)
        self._smooth_after_swiglu(down, gate_up)
        # Feedback comes last, since it must round the weights as smoothing leaves them.
        for gemm in (qkv, output, gate_up, down):
            if takes_feedback(self.plan[gemm.name]):
                self._feed_back(gemm)
        return self.tensors

    def _smooth_after_norm(self, gemm: GemmSpec, norm: str, other_readers: list[GemmSpec]) -> None:
        """All experts read the same norm, so they and their router share factors."""
        if not is_smoothed(self.plan[gemm.name]):
            return
        all_inputs = self.inputs[other_readers[0].name if other_readers else gemm.name][0]
        factors = self._factors(gemm, self._weight(gemm).flatten(0, 1), all_inputs)
        for reader in [gemm, *other_readers]:
            self._multiply_inputs(reader, factors[None])
        self.tensors[f"{norm}.weight{OUTPUT_FACTORS}"] = 1 / factors

    def _smooth_after_attention(self, gemm: GemmSpec, qkv: GemmSpec, spec: LayerSpec) -> None:
        """Query heads that share a value head share factors."""
        if not is_smoothed(self.plan[gemm.name]):
            return
        heads = spec.mixer.heads
        value_channels = torch.arange(heads.num_kv_heads * heads.head_dim, device=self.kernels.device)
        by_head = value_channels.view(heads.num_kv_heads, 1, heads.head_dim)
        ties = by_head.expand(-1, heads.num_heads // heads.num_kv_heads, -1).flatten()
        factors = self._factors(gemm, self._weight(gemm)[0], self.inputs[gemm.name][0], ties)
        self._multiply_inputs(gemm, factors[None])
        self._divide_last_outputs(qkv, factors.view(heads.num_kv_heads, -1, heads.head_dim)[:, 0].flatten())

    def _smooth_after_swiglu(self, gemm: GemmSpec, gate_up: GemmSpec) -> None:
        """Each expert has factors of its own."""
        if not is_smoothed(self.plan[gemm.name]):
            return
        by_expert = []
        for weight, inputs in zip(self._weight(gemm), self.inputs[gemm.name], strict=True):
            by_expert.append(self._factors(gemm, weight, inputs))
        *experts, _, num_inputs = gemm.shapes[gemm.name]
        factors = torch.stack(by_expert).view(*experts, num_inputs)
        self._multiply_inputs(gemm, factors.unsqueeze(-2))
        self._divide_last_outputs(gate_up, factors)

    def _factors(self, gemm: GemmSpec, weight: Tensor, inputs: Tensor, ties: Tensor | None = None) -> Tensor:
        if ties is None:
            ties = torch.arange(weight.shape[1], device=weight.device)
        return smoothing_factors(weight.float(), *_split(inputs), self.plan[gemm.name], ties).bfloat16()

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
            plain = self.kernels.quantize(weight[experts], self.plan[gemm.name])
            results.append(round_with_feedback(weight[experts], plain, inputs, held_out))
        scales = torch.cat([scales for scales, _ in results])
        offsets = torch.cat([offsets for _, offsets in results])

        for matrix, outputs in gemm.outputs.items():
            *rows_shape, _ = gemm.shapes[matrix]
            self.tensors[f"{matrix}.weight{SCALES}"] = scales[:, outputs].reshape(*rows_shape, -1)
            self.tensors[f"{matrix}.weight{OFFSETS}"] = offsets[:, outputs].reshape(*rows_shape, -1)

    def _weight(self, gemm: GemmSpec) -> Tensor:
        """bf16 [experts, N, K], with the factors that have been found so far."""
        so_far = Calibration(self.tensors)
        matrices = []
        for matrix in gemm.shapes:
            stored = self.folder.value(f"{matrix}.weight").to(self.kernels.device)
            matrices.append(so_far.bf16(f"{matrix}.weight", stored, self.folder.config))
        stacked = torch.cat(matrices, dim=-2)
        return stacked.view(-1, *stacked.shape[-2:])


def _split(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to calibrate on, and those that are held out."""
    num_used = len(inputs) - int(len(inputs) * _HELD_OUT_SHARE)
    return inputs[:num_used], inputs[num_used:]

"""The codes and scales of a compressed-tensors checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from qarl.errors import QarlError
from qarl.model.config import LM_HEAD
from qarl.model.stored_scheme import StoredScheme
from qarl.model.tensor_files import FLOAT_TYPES, Header
from qarl.quant.formats import BF16, FP8, INT4, SCHEMES, Format, QuantizedWeight

logger = logging.getLogger(__name__)

Read = Callable[[Header], Tensor]


@dataclass(frozen=True)
class StoredCodes:
    """One quantized matrix."""

    codes_header: Header
    scales_header: Header
    format: Format

    @property
    def is_packed(self) -> bool:
        """Packed codes are made unsigned and lie in int32 words, the earlier in the low bits."""
        return self.codes_header.dtype == "I32"

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, stored_per_row = self.codes_header.shape
        codes_per_stored = 32 // self.format.bits if self.is_packed else 1
        return (*rows, stored_per_row * codes_per_stored)

    def scales(self, read: Read) -> Tensor:
        """In bf16, as the kernels take them."""
        return read(self.scales_header).bfloat16()

    def values(self, read: Read) -> Tensor:
        """`code * scale`, which fp32 holds exactly."""
        scales = self.scales(read)
        groups = self._unpack(read(self.codes_header)).unflatten(-1, (scales.shape[-1], -1))
        return (groups * scales.unsqueeze(-1)).flatten(-2)

    def _unpack(self, codes: Tensor) -> Tensor:
        if not self.is_packed:
            return codes.float()
        if self.format is INT4:
            return QuantizedWeight(codes.view(torch.uint8), None, SCHEMES["w4a16"]).unscaled()
        return codes.view(torch.uint8).float() - 128


def take_codes(headers: dict[str, Header], scheme: StoredScheme) -> dict[str, StoredCodes]:
    """Remove the tensors of each quantized matrix from `headers`, and give them under the name of its weight."""
    matrices = {}
    for name in [name.removesuffix("_scale") for name in headers if name.endswith(".weight_scale")]:
        scales = headers.pop(f"{name}_scale")
        headers.pop(f"{name}_shape", None)
        codes = headers.pop(f"{name}_packed", None) or headers.pop(name, None)
        format = SCHEMES[scheme.head_scheme if name == f"{LM_HEAD}.weight" else scheme.scheme].weights
        matrix = codes and StoredCodes(codes, scales, format)
        if not matrix or not _fits(matrix, scheme.group_size):
            raise QarlError(
                f"the codes and scales of {name} in {scales.file.parent} are not what quantization_config describes. "
                "Check that they belong together."
            )
        matrices[name] = matrix
    if any(matrix.scales_header.dtype != "BF16" for matrix in matrices.values()):
        logger.warning("the checkpoint's scales are rounded to bf16, by at most 0.4%. Its codes are kept.")
    return matrices


def _fits(matrix: StoredCodes, group_size: int | None) -> bool:
    code_types = ("F8_E4M3",) if matrix.format is FP8 else ("I8", "I32")
    if matrix.format is BF16 or matrix.codes_header.dtype not in code_types or not matrix.codes_header.shape:
        return False
    *rows, num_inputs = matrix.shape
    num_groups = num_inputs / group_size if matrix.format is INT4 and group_size else 1
    return matrix.scales_header.dtype in FLOAT_TYPES and matrix.scales_header.shape == (*rows, num_groups)

"""What a compiled kernel uses, read from its machine code with the cuobjdump that comes with Triton."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

# Opcodes by their job. Those not listed are integer arithmetic, moves and control.
_KINDS = {
    "tensor": ("HMMA", "IMMA", "QMMA", "HGMMA", "IGMMA", "QGMMA"),
    "float": ("FADD", "FMUL", "FFMA", "FMNMX", "FSEL", "FSETP", "HADD2", "HMUL2", "HFMA2", "MUFU"),
    "convert": ("I2F", "I2FP", "F2I", "F2F", "F2FP"),
    "bits": ("LOP3", "SHF", "PRMT"),
    "global": ("LDG", "STG", "LDGSTS"),
    "shared": ("LDS", "LDSM", "STS", "STSM", "SHFL"),
    "wait": ("BAR", "DEPBAR", "LDGDEPBAR", "WARPGROUP"),
}
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?(\w+)([^;]*);")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str

    @property
    def kind(self) -> str:
        for kind, opcodes in _KINDS.items():
            if self.opcode in opcodes:
                return kind
        return "other"


@dataclass(frozen=True)
class Usage:
    registers: int
    """Of one thread."""
    spilled_bytes: int
    """One thread's stack, which holds what did not fit in registers."""
    shared_bytes: int
    inner_loop: Counter[str]
    """How many instructions of each kind a warp issues in one turn. Empty if the kernel has no loop."""

    @property
    def per_tensor_instruction(self) -> float | None:
        """The inner loop's instructions for each one that runs on the tensor cores."""
        if not self.inner_loop["tensor"]:
            return None
        return self.inner_loop.total() / self.inner_loop["tensor"]


def usage(binary: CompiledKernel) -> Usage:
    listing = disassemble(binary)
    [(registers, stack)] = re.findall(r"REG:(\d+) STACK:(\d+)", listing)
    mix = Counter(instruction.kind for instruction in inner_loop(listing))
    return Usage(int(registers), int(stack), binary.metadata.shared, mix)


def disassemble(binary: CompiledKernel) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def inner_loop(listing: str) -> list[Instruction]:
    """Of the loops that hold no other loop, the one with the most tensor-core instructions, or else the longest."""
    code = [Instruction(int(address, 16), *rest) for address, *rest in _INSTRUCTION.findall(listing)]
    # A loop ends with a branch back to its start.
    loops = []
    for instruction in code:
        if instruction.opcode == "BRA":
            target = int(instruction.operands.split()[-1], 16)
            if target < instruction.address:
                loops.append((target, instruction.address))

    bodies = []
    for start, end in loops:
        if not any(start <= other_start and other_end < end for other_start, other_end in loops):
            bodies.append([instruction for instruction in code if start <= instruction.address <= end])
    return max(bodies, key=_importance, default=[])


def _importance(body: list[Instruction]) -> tuple[int, int]:
    return sum(instruction.kind == "tensor" for instruction in body), len(body)

"""The assembly that widens codes, which the interpreter replaces. Here it is compiled, and run as PTX defines it."""

import re

import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton is not installed")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET is set, so nothing is compiled", allow_module_level=True)

import triton.language as tl  # noqa: E402

from benchmarks.gpu_dry_run import compiling  # noqa: E402
from qarl.kernels.cuda.widening import BF16_UNIT, INT8_UNIT, widen_byte, widen_nibbles  # noqa: E402


@triton.jit
def _widen(lanes, out, BITS: tl.constexpr, INDEX: tl.constexpr):
    at = tl.arange(0, 512)
    loaded = tl.load(lanes + at)
    tl.store(out + at, widen_byte(loaded, INDEX) if BITS == 8 else widen_nibbles(loaded, INDEX, 1))


def lop3(a, b, c, tables):
    """A table's bit 4a + 2b + c is the result for those bits of the operands."""
    result = torch.zeros_like(a)
    for bit in range(8):
        if tables[0] >> bit & 1:
            result |= (a if bit & 4 else ~a) & (b if bit & 2 else ~b) & (c if bit & 1 else ~c)
    return result


def fma_bf16x2(*registers):
    a, b, c = (register.view(torch.bfloat16).double() for register in registers)
    return (a * b + c).bfloat16().view(torch.int32)


OPERATIONS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "shl.b32": lambda a, b: a << b,
    "shr.b32": lambda a, b: ((a.long() & 0xFFFFFFFF) >> b).int(),
    "lop3.b32": lop3,
    "fma.rn.bf16x2": fma_bf16x2,
}


def run_assembly(assembly, words):
    registers = {"$1": words}

    def read(operand):
        return registers[operand] if operand in registers else torch.full(words.shape, int(operand, 0)).int()

    for statement in assembly.replace(r"\0A", " ").strip("{} ").split(";")[:-1]:
        operation, result, *operands = statement.replace(",", " ").split()
        if operation != ".reg":
            registers[result] = OPERATIONS[operation](*map(read, operands))
    return registers["$0"]


@pytest.mark.parametrize(("lane", "bits"), [(torch.int8, 4), (torch.int16, 4), (torch.int16, 8)], ids=str)
def test_the_assembly_gives_every_code_whatever_lies_beside_it(lane, bits, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    operand, unit = (torch.int8, INT8_UNIT) if lane is torch.int8 else (torch.bfloat16, BF16_UNIT)
    # Every 16 bits come in each half of a register.
    halves = torch.randperm(2**16, generator=torch.Generator().manual_seed(0)).short()
    lanes = torch.cat([halves, halves.flip(0)]).view(lane)
    for index in range(8 * lane.itemsize // bits):
        with compiling(90) as binaries:
            _widen[(1,)](lanes, lanes.view(operand), bits, index, enable_fp_fusion=False)
        [assembly] = re.findall(r'inline_asm "(.*?)"', binaries[0].asm["ttir"])
        widened = run_assembly(assembly, lanes.view(torch.int32)).view(operand)

        unsigned = (lanes.long() >> bits * index) % 2**bits
        codes = torch.where(unsigned < 2 ** (bits - 1), unsigned, unsigned - 2**bits)
        assert torch.equal(widened.double() * unit.value, codes.double()), index

"""Reads PTX and AMD assembly: fp64 instructions, lossy ones by source line, registers and spills."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton

from fkverify.emulation.ir import ptx
from fkverify.hooks.compiler import cuobjdump
from fkverify.records.results import Lossy

_HALF = r"b?f16(?:x2)?"
_LOSSY = {
    "TF32": r"^(wgmma|mma|tcgen05\.mma|cvt).*tf32|^v_mfma.*xf32",
    "16-bit accumulator": r"^(wgmma|mma)\..*k\d+(\.row\.col)?\.f16\.",
    # Hopper sums fp8 products with about 14 bits, whatever the accumulator's type.
    "short fp8 accumulator": r"^wgmma\..*\.e(4m3|5m2)",
    "approximation": r"\.approx|^div\.full|^v_(exp|log|rcp|rsq|sqrt|sin|cos)_f(32|16)",
    "flush to zero": r"\.ftz",
    "16-bit arithmetic": rf"^(add|sub|mul|fma|ex2|tanh|atom|red)\..*{_HALF}$|^v_(pk_)?(add|sub|mul|fma|fmac)_b?f16",
}
# tcgen05.mma has its accumulator's type in bits 4 and 5 of its instruction descriptor, where 0 is fp16.
_DESCRIBED_PRODUCT = re.compile(r"tcgen05\.mma\..*kind::(f16|f8f6f4)(?!.*block_scale)")
_ACCUMULATOR_BITS = 0b11_0000
_NOT_ARITHMETIC = re.compile(r"^(cvt|ld|st|mov|selp|setp)\.|^v_(cvt|cmp)_")
_TRITON_HOME = str(Path(triton.__file__).parent)


def users_line(frames: Sequence[tuple[str, int]]) -> str:
    """The first line of a call chain, from the innermost on, that is not in Triton's own library."""
    own = [frame for frame in frames if not frame[0].startswith(_TRITON_HOME)] or frames
    return f"{short_path(own[0][0])}:{own[0][1]}" if own else "an unknown line"


def short_path(path: str) -> str:
    """The same on every machine, where that is possible."""
    if re.search(r"/c[a-z0-9]{51}\.py$", path):
        return "<Inductor's output>"
    if "site-packages/" in path:
        return path.rpartition("site-packages/")[2]
    real, here = Path(path).resolve(), Path.cwd()
    return str(real.relative_to(here)) if real.is_relative_to(here) else path


class _Instruction(NamedTuple):
    opcode: str
    operands: Sequence[str]
    frames: ptx.Frames


def _instructions(text: str) -> Iterator[_Instruction]:
    if ".amdgcn" not in text:
        for function in ptx.parse(text).functions.values():
            yield from (_Instruction(each.opcode, each.operands, each.frames) for each in function.statements)
        return
    lines = ptx.SourceLines(text)
    for line in text.splitlines():
        lines.read(line)
        if vector := re.match(r"\s*(v_\w+)\s", line):
            yield _Instruction(vector[1], (), lines.frames)


@cache
def _losses(opcode: str) -> tuple[str, ...]:
    return tuple(kind for kind, pattern in _LOSSY.items() if re.search(pattern, opcode))


def _lossy(instructions: list[_Instruction]) -> list[Lossy]:
    uses, moved = Counter[tuple[str, str, str]](), dict[str, str]()
    for opcode, operands, frames in instructions:
        kinds = _losses(opcode)
        if opcode.startswith("mov.") and len(operands) == 2:
            moved[operands[0]] = moved.get(operands[1], operands[1])
        elif _DESCRIBED_PRODUCT.match(opcode) and len(operands) > 3:  # the operands are D, A, B and the descriptor
            descriptor = moved.get(operands[3], operands[3])
            if descriptor.removeprefix("-").isdecimal() and not int(descriptor) & _ACCUMULATOR_BITS:
                kinds = ("16-bit accumulator",)
        if kinds:
            uses[users_line(frames), ", ".join(kinds), opcode] += 1
    return [Lossy(*key, count) for key, count in uses.items()]


def _resources(cubin: bytes) -> tuple[int | None, int | None]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [cuobjdump(), "-res-usage", file.name]
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.run(command, capture_output=True, text=True).stdout)
    return (int(found[1]), int(found[2])) if found else (None, None)


@dataclass
class Assembly:
    f64: int  # all instructions on fp64 values
    f64_arithmetic: int  # without conversions, moves and comparisons
    lossy: list[Lossy]
    registers: int | None
    spill_bytes: int | None

    @staticmethod
    def read(text: str, cubin: bytes | None = None) -> Assembly:
        instructions = list(_instructions(text))
        wide = [each.opcode for each in instructions if re.search(r"[._]f64", each.opcode)]
        amd = [re.search(rf"\.{name}:\s+(\d+)", text) for name in ("vgpr_count", "private_segment_fixed_size")]
        registers, spills = _resources(cubin) if cubin else (int(found[1]) if found else None for found in amd)
        arithmetic = sum(not _NOT_ARITHMETIC.match(opcode) for opcode in wide)
        return Assembly(len(wide), arithmetic, _lossy(instructions), registers, spills)

    @staticmethod
    def of(compiled: Any) -> Assembly:
        return Assembly.read(compiled.asm.get("ptx") or compiled.asm["amdgcn"], compiled.asm.get("cubin"))

"""Reads PTX and AMD assembly: fp64 instructions, lossy ones by source line, registers and spills."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

from fkverify.runs import Lossy

_INSTRUCTION = re.compile(r"(?:^|[{;])\s*(?:@!?%?\w+\s+)?([a-z][a-z0-9]*\.[\w.:]+|v_\w+)(?=\s)")
_HALF = r"b?f16(?:x2)?"
_LOSSY = {
    "TF32": r"^(wgmma|mma|tcgen05\.mma|cvt).*tf32|^v_mfma.*xf32",
    "16-bit accumulator": r"^(wgmma|mma)\..*k\d+(\.row\.col)?\.f16\.",
    "approximation": r"\.approx|^div\.full|^v_(exp|log|rcp|rsq|sqrt|sin|cos)_f(32|16)",
    "flush to zero": r"\.ftz",
    "16-bit arithmetic": rf"^(add|sub|mul|fma|ex2|tanh|atom|red)\..*{_HALF}$|^v_(pk_)?(add|sub|mul|fma|fmac)_b?f16",
}
_NOT_ARITHMETIC = re.compile(r"^(cvt|ld|st|mov|selp|setp)\.|^v_(cvt|cmp)_")
_TRITON_HOME = str(Path(triton.__file__).parent)


def users_line(frames: list[tuple[str, int]]) -> str:
    """Of a call chain, innermost first, the first line that is not in Triton's own library."""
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


def _instructions(text: str) -> Iterator[tuple[str, list[tuple[str, int]]]]:
    """Each instruction with its call chain."""
    declared = re.findall(r'\.file\s+(\d+)\s+((?:"[^"]*"[ \t]*)+)', text)
    files = {number: os.path.join(*re.findall(r'"([^"]*)"', parts)) for number, parts in declared}
    by_name = {os.path.basename(path): path for path in files.values()}
    frames: list[tuple[str, int]] = []
    for line in text.splitlines():
        if position := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line):
            callers = re.findall(r"@\[ (\S+):(\d+):\d+", line)
            if position[2] != "0":
                frames = [(files.get(position[1], ""), int(position[2]))]
                frames += [(by_name.get(os.path.basename(path), path), int(number)) for path, number in callers]
        else:
            yield from ((opcode, frames) for opcode in _INSTRUCTION.findall(line.partition("//")[0]))


def _resources(cubin: bytes) -> tuple[int | None, int | None]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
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
        wide = [opcode for opcode, _ in instructions if re.search(r"[._]f64", opcode)]
        kinds = {
            opcode: [k for k, pattern in _LOSSY.items() if re.search(pattern, opcode)] for opcode in dict(instructions)
        }
        uses = Counter(
            (users_line(frames), ", ".join(kinds[opcode]), opcode) for opcode, frames in instructions if kinds[opcode]
        )
        amd = [re.search(rf"\.{name}:\s+(\d+)", text) for name in ("vgpr_count", "private_segment_fixed_size")]
        registers, spills = _resources(cubin) if cubin else (int(found[1]) if found else None for found in amd)
        arithmetic = sum(not _NOT_ARITHMETIC.match(opcode) for opcode in wide)
        return Assembly(len(wide), arithmetic, [Lossy(*key, count) for key, count in uses.items()], registers, spills)

    @staticmethod
    def of(compiled: Any) -> Assembly:
        return Assembly.read(compiled.asm.get("ptx") or compiled.asm["amdgcn"], compiled.asm.get("cubin"))

"""Runs inline PTX that is straight-line fp32 arithmetic."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from fkverify.emulation import functions
from fkverify.emulation.formats import Array, flush, fma, to_tf32
from fkverify.errors import EmulationUnsupported

_REGISTER_BYTES = 4  # only 32-bit registers are emulated, and each is held as fp32
# By opcode: the function that it approximates.
_APPROXIMATE = {"ex2": "exp2", "lg2": "log2"} | {name: name for name in ("rcp", "rsqrt", "sqrt", "tanh", "sin", "cos")}
# Spelled without `.ftz`, which `run` applies, and without `.rn`, which is the only rounding here.
_INSTRUCTIONS: dict[str, functions.Function] = {
    **{f"{opcode}.approx.f32": partial(functions.rounded, name) for opcode, name in _APPROXIMATE.items()},
    "add.f32": np.add,
    "sub.f32": np.subtract,
    "mul.f32": np.multiply,
    "fma.f32": fma,
    "div.f32": np.divide,
    "div.full.f32": functions.divide,
    "div.approx.f32": lambda a, b: a * flush(np.reciprocal(b)),
    "rcp.f32": np.reciprocal,
    "sqrt.f32": np.sqrt,
    "neg.f32": np.negative,
    "abs.f32": np.abs,
    "max.f32": np.fmax,
    "min.f32": np.fmin,
    "max.NaN.f32": np.maximum,
    "min.NaN.f32": np.minimum,
    "mov.f32": lambda x: x,
    "mov.b32": lambda x: x,
    "cvt.rna.tf32.f32": partial(to_tf32, nearest=True),
}


def _operand(text: str, registers: dict[str, Array]) -> Array:
    if text in registers:
        return registers[text]
    if re.fullmatch(r"0[fFx][0-9a-fA-F]{8}", text):  # the bits of an fp32 value
        return np.array([int(text[2:], 16)], np.uint32).view(np.float32)
    if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text):
        return np.array([text], np.float32)
    raise EmulationUnsupported(f"emulation lacks the PTX operand `{text}`")


def run(source: str, outputs: int, inputs: list[Array]) -> list[Array]:
    """The values of `$0` and up, as fp32 bits."""
    if any(value.itemsize != _REGISTER_BYTES for value in inputs):
        raise EmulationUnsupported(f"emulation runs inline PTX on 32-bit values only: `{source.strip()}`")
    registers = {f"${outputs + index}": value.view(np.float32) for index, value in enumerate(inputs)}
    for statement in re.sub(r"//.*", "", source).split(";"):
        words = statement.strip("{} \t\n").replace(",", " ").split()
        if not words or words[0] == ".reg":
            continue
        opcode = words[0]
        instruction = _INSTRUCTIONS.get(re.sub(r"\.(ftz|rn)\b", "", opcode))
        if instruction is None:
            raise EmulationUnsupported(f"emulation lacks the PTX instruction `{opcode}`")
        destination, *sources = words[1:]
        operands = [_operand(text, registers) for text in sources]
        if ".ftz" in opcode:
            registers[destination] = flush(instruction(*map(flush, operands)))
        else:
            registers[destination] = instruction(*operands)
    return [registers[f"${index}"] for index in range(outputs)]

"""An opcode taken apart, and PTX's types."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from fkverify.errors import EmulationUnsupported


class FloatType(NamedTuple):
    format: str  # as `records.dtypes`, or else ml_dtypes, names it
    bits: int  # that it takes in a register
    exponent_bits: int
    fraction_bits: int
    largest: float
    has_infinity: bool = True
    has_nan: bool = True

    @property
    def least_exponent(self) -> int:
        """The least exponent of a normal value."""
        return 2 - 2 ** (self.exponent_bits - 1)


FLOATS = {
    "f64": FloatType("fp64", 64, 11, 52, (2 - 2.0**-52) * 2.0**1023),
    "f32": FloatType("fp32", 32, 8, 23, (2 - 2.0**-23) * 2.0**127),
    "tf32": FloatType("fp32", 32, 8, 10, (2 - 2.0**-10) * 2.0**127),
    "bf16": FloatType("bf16", 16, 8, 7, (2 - 2.0**-7) * 2.0**127),
    "f16": FloatType("fp16", 16, 5, 10, 65504.0),
    "e5m2": FloatType("float8_e5m2", 8, 5, 2, 57344.0),
    "e4m3": FloatType("float8_e4m3fn", 8, 4, 3, 448.0, has_infinity=False),
    "e3m2": FloatType("float6_e3m2fn", 8, 3, 2, 28.0, has_infinity=False, has_nan=False),
    "e2m3": FloatType("float6_e2m3fn", 8, 2, 3, 7.5, has_infinity=False, has_nan=False),
    "e2m1": FloatType("float4_e2m1fn", 4, 2, 1, 6.0, has_infinity=False, has_nan=False),
    "ue8m0": FloatType("float8_e8m0fnu", 8, 8, 0, 2.0**127, has_infinity=False),
    "ue4m3": FloatType("float8_e4m3fn", 8, 4, 3, 448.0, has_infinity=False),
}
_TYPE = re.compile(rf"pred|(?:{'|'.join(FLOATS)}|[bsu](?:1|2|4|8|16|32|64|128))(?:x2)?")
# Hints to the caches, which change no result.
_HINT = re.compile(r"L[12]::(?!cache_hint).*")


def element_of(kind: str) -> str:
    """The type of each half of a pair. Any other type is its own."""
    return kind.removesuffix("x2")


def is_pair(kind: str) -> bool:
    return kind.endswith("x2")


def is_float(kind: str) -> bool:
    return element_of(kind) in FLOATS


@cache
def bits_of(kind: str) -> int:
    if is_pair(kind):
        return 2 * bits_of(element_of(kind))
    return 1 if kind == "pred" else FLOATS[kind].bits if kind in FLOATS else int(kind[1:])


class Lacking(EmulationUnsupported):
    """An instruction, or a form of one, that the machine does not have. The assembler adds its line."""


class Opcode:
    """What follows an instruction's name. A modifier that nobody asks about makes the form an unknown one."""

    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        words = text.removeprefix(name).split(".")[1:]
        self.types = [word for word in words if _TYPE.fullmatch(word)]
        self._modifiers = [word for word in words if not (_TYPE.fullmatch(word) or _HINT.fullmatch(word))]
        self._unasked = set(self._modifiers)

    @property
    def type(self) -> str:
        self.require(bool(self.types))
        return self.types[-1]

    def which(self, *words: str, default: str = "") -> str:
        """The first of its modifiers that is among `words`."""
        self._unasked.difference_update(words)
        return next((word for word in self._modifiers if word in words), default)

    def has(self, *words: str) -> bool:
        return bool(self.which(*words))

    def numbers(self, pattern: str) -> tuple[int, ...]:
        """The groups of the modifier that matches, such as `m(\\d+)n(\\d+)k(\\d+)`. Empty if none does."""
        match = next(filter(None, (re.fullmatch(pattern, word) for word in self._modifiers)), None)
        return tuple(map(int, match.groups())) if match and self.has(match[0]) else ()

    def require(self, is_known: object) -> None:
        if not is_known:
            raise Lacking(f"emulation lacks the PTX instruction `{self.text}`")

    def require_all_asked(self) -> None:
        self.require(not self._unasked)

"""An operation on floats and where it was written, whatever the kernel's language."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fkverify.emulation.core.formulas import Formula
from fkverify.records.dtypes import Format


class SourceLine(NamedTuple):
    """A line of a source file. With line 0, `file` only describes a place that has no source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


def described(lines: Iterable[SourceLine]) -> str:
    """A call stack in a message. The innermost call comes first."""
    return ", called from ".join(map(str, lines))


@dataclass(frozen=True, eq=False, kw_only=True)
class Site:
    """One operation on floats in one kernel. A machine makes each once: sites are told apart by identity."""

    kernel: str
    lines: tuple[SourceLine, ...]  # the innermost call first, without the lines of the compiler's own library
    format: Format  # of the result
    operand_format: Format  # of the first operand
    formula: Formula | None = None  # None if it only reinterprets bits
    instruction: str = ""  # the name to show where the formula's will not do, such as "fast_expf"
    precision: str = "ieee"  # to which it cuts fp32 operands: "tf32", or for a dot also "tf32x3", "bf16x3", "bf16x6"
    is_carried: bool = False  # whether its result goes round a loop, if need be by way of casts
    is_atomic: bool = False
    is_in_reduction: bool = False  # whether it combines the elements of a reduction or a scan

    @property
    def is_widening(self) -> bool:
        """Whether it is a cast to a wider float, which loses nothing."""
        is_cast = self.formula is not None and self.formula.name == "cast"
        return is_cast and self.operand_format.bits < self.format.bits and self.precision == "ieee"

    @property
    def has_fp64(self) -> bool:
        return "fp64" in (self.format.name, self.operand_format.name)

    def where(self) -> str:
        return described(self.lines) or f"the kernel {self.kernel}"

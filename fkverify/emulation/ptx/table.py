"""The one table of instructions. A row is a function that a decorator files under the names that it serves.

- `@computes`: it takes the `Opcode`, and gives a `Semantics`.
- `@lowers`: it takes the `Assembler`, the `Opcode` and the operands, and emits steps.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from fkverify.emulation.ptx.opcodes import Lacking, Opcode
from fkverify.emulation.ptx.registers.semantics import Semantics

Row = TypeVar("Row", bound=Callable[..., Any])
_MODULES = (
    *(f"registers.{name}" for name in ("integers", "floats", "conversions", "comparisons", "votes")),
    *(f"lowering.{name}" for name in ("control", "memory", "warps")),
    *(f"units.{name}" for name in ("system", "mma", "mbarriers", "clusters", "bulk", "wgmma", "tcgen05")),
)
_computing: dict[str, list[Callable[[Opcode], Semantics | None]]] = {}
_lowering: dict[str, Callable[..., None]] = {}


def computes(*names: str) -> Callable[[Row], Row]:
    """Several rows may share a name. Each gives None for the types that are not its own."""

    def file(row: Row) -> Row:
        for name in names:
            _computing.setdefault(name, []).append(row)
        return row

    return file


def lowers(*names: str) -> Callable[[Row], Row]:
    def file(row: Row) -> Row:
        _lowering.update(dict.fromkeys(names, row))
        return row

    return file


@cache
def names() -> frozenset[str]:
    """The names of all instructions."""
    for module in _MODULES:
        importlib.import_module(f"fkverify.emulation.ptx.{module}")
    return frozenset({*_computing, *_lowering})


@cache
def name_of(text: str) -> str:
    """The longest start of an opcode that the table has."""
    name = text
    while name not in names():
        name, dot, _ = name.rpartition(".")
        if not dot:
            raise Lacking(f"emulation lacks the PTX instruction `{text}`")
    return name


def lowering_of(text: str) -> Callable[..., None] | None:
    return _lowering.get(name_of(text))


@cache
def semantics_of(text: str) -> Semantics:
    opcode = Opcode(text, name_of(text))
    semantics = next(filter(None, (row(opcode) for row in _computing.get(opcode.name, ()))), None)
    opcode.require(semantics)
    opcode.require_all_asked()
    assert semantics
    return semantics

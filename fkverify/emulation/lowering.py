"""What the compiler decides after Triton's first IR, as far as it changes a result's bits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fkverify.hooks import lowering
from fkverify.hooks.launches import Specialised
from fkverify.ir import layouts
from fkverify.ir.ttir import Module, Operation, walk

_ROUNDING = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.fma")
_FIRST_WITH_TREES = (3, 7)  # before this Triton, a thread reduced its registers one after another


class Layout(NamedTuple):
    """Along the axis of a reduction or scan, as in `layouts.Owners`."""

    registers: tuple[int, ...]  # in the order in which a thread reduces them
    lanes: tuple[int, ...]
    warps: tuple[int, ...]
    folds_in_turn: bool  # whether it does that one register after another, and not as a tree


@dataclass(frozen=True)
class Lowering:
    fuses: bool = True  # Triton's `enable_fp_fusion`
    warps: int = 4
    layouts: Mapping[int, Layout] = field(default_factory=dict)  # by a reduction's or scan's place among the kernel's


USUAL = Lowering()


def _order_matters(op: Operation) -> bool:
    """Two elements have only one order."""
    rounds = any(inner.name in _ROUNDING for inner in walk(op.regions[0]))
    return rounds and op.types[0].shape[int(op.attribute("axis"))] > 2


def _adds_pairs(op: Operation, kernel: Specialised) -> bool:
    """Whether an instruction takes two of its elements at once, which makes neighbours the last to meet."""
    element, is_plain = op.types[0].element, len(list(walk(op.regions[0]))) == 2
    return is_plain and (element in ("f16", "bf16") or (element == "f32" and kernel.target.arch == 100))


def _layout(op: Operation, kernel: Specialised, compiled_type: str, ttgir: str) -> Layout | None:
    """None if the compiler has reshaped the operation."""
    axis, shape, (sizes, _, encoding) = int(op.attribute("axis")), op.types[0].shape, compiled_type.partition(", ")
    if tuple(map(int, sizes.split("x")[:-1])) != shape or not (
        owners := layouts.owners(encoding, axis, shape[axis], ttgir)
    ):
        return None
    registers, lanes, warps = owners
    folds_in_turn = lowering.VERSION < _FIRST_WITH_TREES
    if not folds_in_turn and _adds_pairs(op, kernel):
        registers = registers[1:] + registers[:1]
    return Layout(registers, lanes, warps, folds_in_turn)


class Lowerings:
    """Of one kernel with its constants. Its layouts depend on how a launch's arguments are aligned."""

    def __init__(self, ttir: str, module: Module) -> None:
        self._ttir = ttir
        self._ordered = {place: op for place, op in enumerate(module.collectives()) if _order_matters(op)}
        self._by_alignment: dict[tuple[int, ...], Lowering] = {}

    def of(self, kernel: Specialised) -> Lowering:
        aligned = lowering.alignments(kernel) if self._ordered else ()
        if aligned not in self._by_alignment:
            types, ttgir = lowering.collectives(kernel, self._ttir, aligned) if self._ordered else ({}, "")
            found = {
                place: layout
                for place, op in self._ordered.items()
                if place in types and (layout := _layout(op, kernel, types[place], ttgir))
            }
            self._by_alignment[aligned] = Lowering(kernel.options.enable_fp_fusion, kernel.options.num_warps, found)
        return self._by_alignment[aligned]

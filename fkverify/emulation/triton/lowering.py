"""What the compiler decides after Triton's first IR, as far as it changes a result's bits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fkverify.emulation.arithmetic.formats import stored
from fkverify.emulation.ir import layouts
from fkverify.emulation.ir.ttir import Module, Operation, walk
from fkverify.hooks import lowering
from fkverify.hooks.launches import Specialised

_ROUNDING = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.fma")
_FIRST_WITH_PAIRS = {"f16": 90, "bf16": 90, "f32": 100}  # NVIDIA's architectures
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
    runs: Mapping[str, int] = field(default_factory=dict)  # by a product's text: as in `hooks.lowering.Decisions`
    keeps_least_scale: bool = False  # whether a scale of 2**-127 is widened to a subnormal number, and not to 0


USUAL = Lowering()


def _order_matters(op: Operation) -> bool:
    """Two elements have only one order."""
    rounds = any(inner.name in _ROUNDING for inner in walk(op.regions[0]))
    return rounds and op.types[0].shape[int(op.attribute("axis"))] > 2


def _adds_pairs(op: Operation, kernel: Specialised) -> bool:
    """Whether an instruction takes two of its elements at once, which makes neighbours the last to meet."""
    element, is_plain = op.types[0].element, len(list(walk(op.regions[0]))) == 2
    if kernel.target.backend != "cuda":
        return is_plain and element in ("f16", "bf16")
    return is_plain and element in _FIRST_WITH_PAIRS and kernel.target.arch >= _FIRST_WITH_PAIRS[element]


def _may_be_widened(op: Operation, module: Module) -> bool:
    """Whether a product's operand may be loaded in a narrower type, of which a thread then takes a longer run."""
    if op.name == "tt.dot_scaled" or op.types[0].element.startswith("f8"):
        return True
    if (op.types[0].element, op.attribute("inputPrecision", "ieee")) == ("f32", "ieee"):  # it takes no tensor core
        return False
    sizes = [stored(str(load.types[0].pointee)).itemsize for load in module.operations() if load.name == "tt.load"]
    return any(size < stored(op.types[0].element).itemsize for size in sizes)


def _shape_and_encoding(compiled_type: str) -> tuple[tuple[int, ...], str]:
    sizes, _, encoding = compiled_type.partition(", ")
    return tuple(map(int, sizes.split("x")[:-1])), encoding


def _layout(op: Operation, kernel: Specialised, place: int, decisions: lowering.Decisions) -> Layout | None:
    """The layout of a reduction or scan, or None if the compiler has dropped or reshaped it."""
    axis, (shape, encoding) = int(op.attribute("axis")), _shape_and_encoding(decisions.operands.get(place, ""))
    if shape != op.types[0].shape:
        return None
    owners = layouts.owners(encoding, axis, shape[axis], decisions.ttgir)
    if len(shape) == 1 and place in decisions.flattened:
        shape, encoding = _shape_and_encoding(decisions.flattened[place])
        owners = layouts.owners_when_flat(encoding, shape, decisions.ttgir) or owners
    if not owners:
        return None
    registers, lanes, warps = owners
    folds_in_turn = lowering.VERSION < _FIRST_WITH_TREES
    are_neighbours = (
        len(op.types[0].shape) == 1 or layouts.first_register_axis(encoding, shape, decisions.ttgir) == axis
    )
    if not folds_in_turn and are_neighbours and _adds_pairs(op, kernel):
        registers = registers[1:] + registers[:1]
    return Layout(registers, lanes, warps, folds_in_turn)


class Lowerings:
    """The compiler's decisions for one kernel with its constants.

    Its layouts depend on how a launch's arguments are aligned.
    """

    def __init__(self, ttir: str, module: Module) -> None:
        self._ttir = ttir
        self._ordered = {place: op for place, op in enumerate(module.collectives()) if _order_matters(op)}
        products = enumerate(op for op in module.operations() if op.name in ("tt.dot", "tt.dot_scaled"))
        self._widened = {place: op for place, op in products if _may_be_widened(op, module)}
        self._by_alignment: dict[tuple[int, ...], Lowering] = {}

    def of(self, kernel: Specialised) -> Lowering:
        plain = Lowering(fuses=kernel.options.enable_fp_fusion, warps=kernel.options.num_warps)
        if not (self._ordered or self._widened):
            return plain
        if (aligned := lowering.alignments(kernel)) not in self._by_alignment:
            decisions = lowering.decisions(kernel, self._ttir, aligned)
            found = {place: _layout(op, kernel, place, decisions) for place, op in self._ordered.items()}
            self._by_alignment[aligned] = replace(
                plain,
                layouts={place: layout for place, layout in found.items() if layout},
                runs={op.text: decisions.runs[place] for place, op in self._widened.items() if place in decisions.runs},
                keeps_least_scale="arith.maxui" in decisions.ttgir,
            )
        return self._by_alignment[aligned]

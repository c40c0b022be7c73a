"""A machine whose floats are wider than their types. What it does with them is for a `Follower` to say."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, expand, format_of, held, is_float, round_to, stored
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.ir.ttir import Module, Operation
from fkverify.emulation.triton.machine import Frame, Machine, Values
from fkverify.emulation.unrounded import formulas
from fkverify.emulation.unrounded.formulas import Formula
from fkverify.emulation.unrounded.memory import ShadowedMemory
from fkverify.hooks.following import unwatched
from fkverify.records.architectures import HardwareModel

# These move values and compute nothing, so they take wide ones as they are.
_MOVES = frozenset(
    {"arith.select", "tt.splat", "tt.unsplat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans"}
    | {"tt.join", "tt.split", "tt.cat", "tt.gather"}
)
_SUMS = ("add", "sub", "fma", "fms", "fnma")
_TO_INTEGERS: dict[str, formulas.Function] = {
    **dict.fromkeys(("arith.fptosi", "arith.fptoui", "float2int_rz", "float2uint_rz", "float2ll_rz"), np.trunc),
    **dict.fromkeys(("float2int_rn", "float2uint_rn", "float2ll_rn", "llrintf", "llrint"), np.rint),
    **dict.fromkeys(("llroundf", "llround"), formulas.FUNCTIONS["round"]),
    "float2int_rd": np.floor,
    "float2int_ru": np.ceil,
}
_BITCASTS = ("tt.bitcast", "arith.bitcast", "float_as_int", "float_as_uint", "int_as_float", "uint_as_float")

Step = Callable[[Frame, Values], Any]


@dataclass(frozen=True, eq=False)
class Site:
    """An operation on floats, in its kernel."""

    op: Operation
    module: Module
    element: str  # of its result
    formula: Formula | None = None
    within: Operation | None = None  # the reduction or scan that it combines for

    def where(self) -> str:
        return self.module.where(self.op)


class Follower(Protocol):
    """Wide values are real, or complex with the value in the real part."""

    def widen(self, x: Array) -> Array:
        """Of values that are exact as they are."""

    def lose(self, what: str) -> None: ...

    def compute(self, site: Site, args: Values, as_on_a_gpu: Callable[[Values], Array]) -> Array:
        """`as_on_a_gpu` takes wide values, and gives the operation's rounded result."""

    def read_bits(self, site: Site, x: Array) -> None: ...

    def from_bits(self, site: Site, x: Array) -> Array: ...

    def constant(self, x: Array, format: str, where: Callable[[], str]) -> Array: ...


def _is_magic(value: float) -> bool:
    """Adding such an fp32 constant leaves no bit, or few, for a fraction. That rounding is the purpose of the sum."""
    fraction, exponent = math.frexp(abs(value))
    return exponent in (24, 25) or (16 <= exponent < 24 and fraction in (0.5, 0.75))


def _magic_constants(module: Module) -> set[str]:
    names = set()
    for op in module.operations():
        if op.name == "arith.constant" and op.types and op.types[-1].element == "f32":
            text = op.keyword.removeprefix("dense<").removesuffix(">")
            bits = text.startswith("0x") and np.array(int(text, 16), np.uint32).view(np.float32)
            if _is_magic(float(bits if text.startswith("0x") else text)):
                names.add(op.results[0])
    return names


def _is_wide(x: Array) -> bool:
    return x.dtype.kind in "fc"


def _rounded_operands(op: Operation, args: Values) -> Values:
    """In the dtypes in which the usual machine holds them."""
    each_has_a_type = len(op.types) > len(args)
    elements = [op.types[at if each_has_a_type else 0].element for at in range(len(args))]
    dtypes = [np.float64 if element == "f64" else np.float32 for element in elements]
    return [
        x.real.astype(dtype, order="C", copy=False) if _is_wide(x) else x for x, dtype in zip(args, dtypes, strict=True)
    ]


class FollowedMemory(ShadowedMemory):
    """Machines outlive a run, so a launch brings its follower with its memory."""

    follower: Follower


class WideMachine(Machine):
    def __init__(self, module: Module, hardware: HardwareModel) -> None:
        super().__init__(module, hardware)
        self._steps: dict[int, Step] = {}  # by the operation's id, built when it first runs
        self._magic = _magic_constants(module)
        reductions = (op for op in module.operations() if op.name in ("tt.reduce", "tt.scan"))
        self._within = {
            id(inner): op for op in reductions for block in op.regions[0].values() for inner in block.operations
        }

    def launch(self, grid: tuple[int, int, int], arguments: Values, memory: Memory, order: np.random.Generator) -> None:
        assert isinstance(memory, FollowedMemory)
        self._followed, self._follower = memory, memory.follower
        try:
            with unwatched():
                super().launch(grid, arguments, memory, order)
        finally:
            del self._followed, self._follower, self._memory  # or a kept machine would keep the shadows

    def _execute(self, op: Operation, frame: Frame, args: Values) -> Any:
        if id(op) not in self._steps:
            self._steps[id(op)] = self._step(op)
        return self._steps[id(op)](frame, args)

    def _step(self, op: Operation) -> Step:
        usual: Step = partial(super()._execute, op)
        if not any(kind.element.startswith(("f", "bf")) for kind in op.types):
            return usual
        site = Site(op, self.module, op.types[-1].element, formulas.of(op), self._within.get(id(op)))
        name = formulas.symbol_of(op) or op.name
        if name in ("tt.atomic_rmw", "tt.atomic_cas"):
            return partial(self._update, replace(site, formula=Formula("add", np.add)))
        if name in self._stateful or name in _MOVES:
            return usual
        if name in ("arith.constant", "ub.poison"):
            return partial(self._constant, site, usual)
        if name == "arith.cmpf":
            return lambda frame, args: usual(frame, [x.real for x in args])
        if name in formulas.PREDICATES:
            return lambda frame, args: formulas.PREDICATES[name](args[0].real).astype(held(site.element))
        if name in _TO_INTEGERS:
            return lambda frame, args: usual(frame, _rounded_operands(op, [_TO_INTEGERS[name](args[0].real)]))
        if name in _BITCASTS:
            return partial(self._bitcast, site, usual)
        if site.formula is None or not is_float(site.element):
            return partial(self._unknown, site, usual)

        def as_on_a_gpu(frame: Frame, args: Values) -> Array:
            result = usual(frame, _rounded_operands(op, args))
            return result[0] if isinstance(result, list) else result

        if site.formula.name in _SUMS and site.element == "f32" and self._adds_magic(op):
            return lambda frame, args: self._follower.widen(as_on_a_gpu(frame, args))
        return lambda frame, args: self._follower.compute(site, args, partial(as_on_a_gpu, frame))

    def _adds_magic(self, op: Operation) -> bool:
        return not self._magic.isdisjoint(op.operands if len(op.operands) == 2 else op.operands[2:])

    def _constant(self, site: Site, usual: Step, frame: Frame, args: Values) -> Array:
        format = format_of(site.element).name
        return self._follower.constant(usual(frame, args), format, lambda: f"the kernel {self.module.kernel}")

    def _bitcast(self, site: Site, usual: Step, frame: Frame, args: Values) -> Array:
        (x,) = args
        if _is_wide(x):
            self._follower.read_bits(site, x)
            x = round_to(np.ascontiguousarray(x.real), site.op.types[0].element)
        result = usual(frame, [x])
        return self._follower.from_bits(site, result) if _is_wide(result) else result

    def _unknown(self, site: Site, usual: Step, frame: Frame, args: Values) -> Values:
        results = usual(frame, _rounded_operands(site.op, args))
        what = "inline assembly" if site.op.name == "tt.elementwise_inline_asm" else formulas.symbol_of(site.op)
        self._follower.lose(f"{what or site.op.name} at {site.where()}")
        results = results if isinstance(results, list) else [results]
        return [self._follower.widen(x) if _is_wide(x) else x for x in results]

    def _update(self, site: Site, frame: Frame, args: Values) -> Array:
        """An atomic operation on floats."""
        op, element = site.op, site.element
        kind = "cas" if op.name == "tt.atomic_cas" else op.keyword
        pointers, *operands = (
            np.broadcast_to(expand(x, op.types[-1]), (frame.size, *op.types[-1].shape)) for x in args
        )
        mask = operands[1] if kind != "cas" and len(operands) > 1 else np.ones(pointers.shape, np.bool_)

        def as_on_a_gpu(terms: Values) -> Array:
            return round_to(terms[0].real + terms[1].real, element)

        def new(old: Array, lanes: Array) -> Array:
            given = operands[0].flat[lanes]
            if kind == "cas":
                is_expected = old.real.astype(stored(element)) == given.real.astype(stored(element))
                return np.where(is_expected, operands[1].flat[lanes], old)
            if kind in ("max", "min"):
                return np.where((given.real > old.real) == (kind == "max"), given, old)
            return given if kind == "exch" else self._follower.compute(site, [old, given], as_on_a_gpu)

        return self._followed.update(element, pointers, mask, new)

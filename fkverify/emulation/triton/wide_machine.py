"""A machine whose floats are wider than their types. What it does with them is for the `WideMode` to say."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, Function, expand, held, is_float, round_to, stored
from fkverify.emulation.core import mode as modes
from fkverify.emulation.core.formulas import FUNCTIONS, SUMS
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.core.sites import Site
from fkverify.emulation.ir.ttir import Module, Operation
from fkverify.emulation.triton import sites
from fkverify.emulation.triton.machine import Frame, Machine, Values
from fkverify.emulation.triton.operations import MOVES
from fkverify.emulation.unrounded.memory import ShadowedMemory
from fkverify.emulation.unrounded.wide_mode import WideMode, is_magic
from fkverify.hooks.following import unwatched
from fkverify.records.architectures import HardwareModel

_TO_INTEGERS: dict[str, Function] = {
    **dict.fromkeys(("arith.fptosi", "arith.fptoui", "float2int_rz", "float2uint_rz", "float2ll_rz"), np.trunc),
    **dict.fromkeys(("float2int_rn", "float2uint_rn", "float2ll_rn", "llrintf", "llrint"), np.rint),
    **dict.fromkeys(("llroundf", "llround"), FUNCTIONS["round"]),
    "float2int_rd": np.floor,
    "float2int_ru": np.ceil,
}
_BITCASTS = ("tt.bitcast", "arith.bitcast", "float_as_int", "float_as_uint", "int_as_float", "uint_as_float")

Step = Callable[[Frame, Values], Any]


def _magic_constants(module: Module) -> set[str]:
    names = set()
    for op in module.operations():
        if op.name == "arith.constant" and op.types and op.types[-1].element == "f32":
            text = op.keyword.removeprefix("dense<").removesuffix(">")
            bits = text.startswith("0x") and np.array(int(text, 16), np.uint32).view(np.float32)
            if is_magic(float(bits if text.startswith("0x") else text)):
                names.add(op.results[0])
    return names


def _is_wide(x: Array) -> bool:
    return x.dtype.kind in "fc"


def _rounded_operands(op: Operation, args: Values) -> Values:
    """The operands, in the dtypes in which the usual machine holds them."""
    dtypes = [np.float64 if kind.element == "f64" else np.float32 for kind in op.operand_types()]
    return [
        x.real.astype(dtype, order="C", copy=False) if _is_wide(x) else x for x, dtype in zip(args, dtypes, strict=True)
    ]


def _factors_in_full(dot: Operation, args: Values) -> Values:
    a, b, accumulator = args
    return [expand(a, dot.types[0]), expand(b, dot.types[1]), accumulator]


class WideMachine(Machine):
    """Runs a module in a `WideMode`: whichever one is current at the launch."""

    def __init__(self, module: Module, hardware: HardwareModel) -> None:
        super().__init__(module, hardware)
        self._steps: dict[int, Step] = {}  # by the operation's id, built when it first runs
        self._magic = _magic_constants(module)
        self._tries_hints = False  # a trial could not be undone in the shadows
        self._sites = sites.SiteReader(module)

    def launch(self, grid: tuple[int, int, int], arguments: Values, memory: Memory, order: np.random.Generator) -> None:
        mode = modes.current()
        assert isinstance(memory, ShadowedMemory) and isinstance(mode, WideMode)
        self._shadowed, self._mode = memory, mode
        try:
            with unwatched():
                super().launch(grid, arguments, memory, order)
        finally:
            del self._shadowed, self._mode, self._memory  # or a kept machine would keep the shadows

    def _execute(self, op: Operation, frame: Frame, args: Values) -> Any:
        if id(op) not in self._steps:
            self._steps[id(op)] = self._step(op)
        return self._steps[id(op)](frame, args)

    def _step(self, op: Operation) -> Step:
        usual: Step = partial(super()._execute, op)
        if op.name == "tt.store" and is_float(str(op.types[0].pointee)):
            return partial(self._noted_store, self._sites.site(op), usual)
        if not any(kind.element.startswith(("f", "bf")) for kind in op.types):
            return usual
        name = sites.symbol_of(op) or op.name
        if name in ("tt.atomic_rmw", "tt.atomic_cas"):
            return partial(self._update, op, self._sites.site(op))
        if name in self._stateful or name in MOVES:
            return usual
        site = self._sites.site(op)
        if name in ("arith.constant", "ub.poison"):
            return partial(self._constant, site, usual)
        if name == "arith.cmpf":
            return lambda frame, args: usual(frame, [x.real for x in args])
        if name in sites.PREDICATES:
            return lambda frame, args: sites.PREDICATES[name](args[0].real).astype(held(site.format.ir_name))
        if name in _TO_INTEGERS:
            return lambda frame, args: usual(frame, _rounded_operands(op, [_TO_INTEGERS[name](args[0].real)]))
        if name in _BITCASTS:
            return partial(self._bitcast, site, usual)
        if site.formula is None or not site.format.is_float:
            return partial(self._unknown, op, site, usual)

        def as_on_a_gpu(frame: Frame, args: Values) -> Array:
            result = usual(frame, _rounded_operands(op, args))
            return result[0] if isinstance(result, list) else result

        if site.formula.name == "dot":
            return lambda frame, args: self._mode.compute(site, _factors_in_full(op, args), partial(as_on_a_gpu, frame))
        if site.formula.name in SUMS and site.format.name == "fp32" and self._adds_magic(op):
            return lambda frame, args: self._mode.widen(as_on_a_gpu(frame, args))
        return lambda frame, args: self._mode.compute(site, args, partial(as_on_a_gpu, frame))

    def _noted_store(self, site: Site, usual: Step, frame: Frame, args: Values) -> None:
        self._mode.note_store(site, args[1])
        usual(frame, args)

    def _adds_magic(self, op: Operation) -> bool:
        return not self._magic.isdisjoint(op.operands if len(op.operands) == 2 else op.operands[2:])

    def _constant(self, site: Site, usual: Step, frame: Frame, args: Values) -> Array:
        return self._mode.constant(usual(frame, args), site.format.name, lambda: f"the kernel {self.module.kernel}")

    def _bitcast(self, site: Site, usual: Step, frame: Frame, args: Values) -> Array:
        (x,) = args
        if _is_wide(x):
            self._mode.read_bits(site, x)
            x = round_to(np.ascontiguousarray(x.real), site.operand_format.ir_name)
        result = usual(frame, [x])
        return self._mode.from_bits(site, result) if _is_wide(result) else result

    def _unknown(self, op: Operation, site: Site, usual: Step, frame: Frame, args: Values) -> Values:
        results = usual(frame, _rounded_operands(op, args))
        what = "inline assembly" if op.name == "tt.elementwise_inline_asm" else sites.symbol_of(op)
        self._mode.lose(f"{what or op.name} at {site.where()}")
        results = results if isinstance(results, list) else [results]
        return [self._mode.widen(x) if _is_wide(x) else x for x in results]

    def _update(self, op: Operation, site: Site, frame: Frame, args: Values) -> Array:
        """An atomic operation on floats."""
        element = site.format.ir_name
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
            return given if kind == "exch" else self._mode.compute(site, [old, given], as_on_a_gpu)

        return self._shadowed.update(element, pointers, mask, new)

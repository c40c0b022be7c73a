"""Runs a target as a GPU would, and writes down every operation on floats."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.analysis.explaining import numbered, origins
from fkverify.analysis.explaining.origins import Origin
from fkverify.analysis.explaining.steps import Dot, Elementwise, TapedOperand, TapeStep, TorchOp, finite
from fkverify.emulation.arithmetic.formats import Array, format_of, held, is_float
from fkverify.emulation.core.formulas import formula
from fkverify.emulation.core.sites import Site, SourceLine
from fkverify.emulation.unrounded import bits
from fkverify.emulation.unrounded.shadows import float_format
from fkverify.emulation.unrounded.torch_ops import TorchCall
from fkverify.emulation.unrounded.wide_mode import Values, WideMode
from fkverify.errors import EmulationUnsupported
from fkverify.hooks import following

MOST_ELEMENTS = 1 << 27  # of all steps together. Each takes 8 to 16 bytes.
_FEW = 256  # floats whose bits a kernel may keep in memory, as a record of a row
_CAST = formula("cast")
_TIMES_A_SIGN = formula("mul")
_origins = weakref.WeakKeyDictionary[Site, Origin]()


class TapeTooLong(EmulationUnsupported):
    """The tape would not fit in memory."""


def _origin(site: Site) -> Origin:
    if site not in _origins:
        _origins[site] = origins.of_site(site)
    return _origins[site]


def _difference(rounded: Array, exact: Array) -> Array | None:
    """What a rounding lost, or None if nothing. In fp32 if that holds it well: the tape's size is most of its cost."""
    lost = finite(np.asarray(rounded - exact))
    largest = max(lost.max(initial=0.0), -lost.min(initial=0.0))
    if not largest:
        return None
    return lost.astype(np.float32) if 2.0**-64 < largest < 2.0**127 else lost


class Tape(WideMode):
    """The mode that records each operation as a step, and gives its results `numbered`.

    `root` is the frame that calls the target.
    """

    wide = numbered.DTYPE

    def __init__(self, root: FrameType | None, most_elements: int = MOST_ELEMENTS) -> None:
        super().__init__()
        self.steps: list[TapeStep] = []
        self.size = 1
        self._results: dict[int, tuple[weakref.ref[Array], TapeStep]] = {}  # by their ids
        self._root, self._most_elements = root, most_elements
        self._forward_places: dict[int, tuple[SourceLine, ...]] = {}  # by autograd's number for a node
        self._last_read: Array = np.empty(0)  # the floats whose bits a kernel read last
        self._numbers_by_value: dict[float, int] = {}  # of floats that were taken for integers

    def step_of(self, number: int) -> TapeStep:
        return self.steps[bisect.bisect_right(self.steps, number, key=lambda step: step.start) - 1]

    def _operand(self, x: Array, is_double: bool) -> TapedOperand:
        if not numbered.has_numbers(x):
            return TapedOperand(x, None)
        result, step = self._results.get(id(x), (None, None))
        if result and step and result() is x:
            return TapedOperand(step.result, step)
        values, numbers = numbered.values(x).astype(np.float64 if is_double else np.float32), numbered.numbers(x)
        return TapedOperand(values, numbers if numbers.any() else None)

    def _add(
        self,
        kind: type[TapeStep],
        origin: Origin,
        rounded: Array,
        exact: Array,
        operands: list[TapedOperand],
        *rest: Any,
    ) -> Array:
        """Records a step, and returns its result with its numbers. An exact one of inputs alone needs none."""
        lost = _difference(rounded, exact)
        if lost is None and all(operand.source is None for operand in operands):
            return self.widen(rounded)
        start, self.size = self.size, self.size + rounded.size
        if self.size > self._most_elements:
            raise TapeTooLong(f"this call computes over {self._most_elements:,} floats: explain it on smaller tensors")
        self.steps.append(step := kind(origin, start, rounded, lost, operands, *rest))
        result = numbered.of(rounded, np.arange(start, self.size, dtype=np.int32).reshape(rounded.shape))
        self._results[id(result)] = weakref.ref(result), step
        return result

    def scalar(self, value: Any, element: str) -> Array:
        """A float argument's rounding is charged to the launch."""
        wide = super().scalar(value, element)
        if not is_float(element):
            return wide
        origin = origins.of_argument(origins.calling_places(self._root), value, format_of(element))
        rounded, exact = numbered.values(wide).astype(held(element)), np.array([value], np.float64)
        return self._add(Elementwise, origin, rounded, exact, [], _CAST)

    def compute(self, site: Site, args: Values, as_on_a_gpu: Callable[[Values], Array]) -> Array:
        assert site.formula
        if site.is_widening:
            return args[0]
        operands = [self._operand(x, site.has_fp64) for x in args]
        values = [operand.values for operand in operands]
        rounded = as_on_a_gpu(values)
        exact = site.formula.function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in values))
        if rounded.shape != exact.shape:
            rounded, exact = np.broadcast_arrays(rounded, exact)
        if site.formula.name == "dot":
            return self._add(Dot, _origin(site), rounded, exact, operands)
        return self._add(Elementwise, _origin(site), rounded, exact, operands, site.formula)

    def read_bits(self, site: Site, x: Array) -> None:
        self._last_read = x
        if x.size <= _FEW:
            computed = x[numbered.is_computed(x)]
            self._numbers_by_value.update(zip(numbered.values(computed), numbered.numbers(computed), strict=True))

    def from_bits(self, site: Site, x: Array) -> Array:
        """A float that comes back from its bits as it was, or with another sign, still has its errors."""
        before = numbered.values(self._last_read)
        if before.shape == x.shape and (np.abs(before) == np.abs(x)).all():
            operands = [self._operand(self._last_read, site.has_fp64), TapedOperand(np.where(before == x, 1, -1), None)]
            return self._add(Elementwise, _origin(site), x, x, operands, _TIMES_A_SIGN)
        if before.shape == x.shape and bits.is_rounding(before, x):
            signs, origin = np.where(np.signbit(before) == np.signbit(x), 1, -1), origins.of_rounding_by_bits(site)
            operands = [self._operand(self._last_read, site.has_fp64), TapedOperand(signs, None)]
            return self._add(Elementwise, origin, x, before * signs, operands, _TIMES_A_SIGN)
        if not self._numbers_by_value or x.size > _FEW:
            return self.widen(x)
        numbers = np.array([self._numbers_by_value.get(value, 0) for value in x.ravel().tolist()]).reshape(x.shape)
        is_power_of_two = np.frexp(x)[0] == 0.5  # such a one is made of an exponent, and is equal by chance
        return numbered.of(x, np.where(is_power_of_two, 0, numbers))

    def _torch_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not following.running_node() and (node := following.last_node()) not in self._forward_places:
            self._forward_places[node] = origins.calling_places(self._root)
        return super()._torch_op(op, args, kwargs)

    def _torch_places(self) -> tuple[tuple[SourceLine, ...], str]:
        """An op of autograd's own is charged to the line of its forward op. With it comes the name of its node."""
        places, running = origins.calling_places(self._root), following.running_node()
        if running and not places:
            name, number = running
            return self._forward_places.get(number, ()), name
        return places, ""

    def settle(self, call: TorchCall, args: Values, exact: list[Any], returned: Any) -> Any:
        (places, node), kept = self._torch_places(), call.detached()
        source = float_format(call.floats[-1].dtype) if call.floats else None
        operands = [self._operand(x, tensor.element_size() > 4) for x, tensor in zip(args, call.floats, strict=True)]
        for position, (result, wide) in enumerate(zip(call.results(returned), exact, strict=True)):
            if not isinstance(result, Tensor):
                continue
            if format := float_format(result.dtype):
                origin = origins.of_torch_op(call.name, places, source, format, node)
                rounded = result.to(torch.float64 if format.bits > 32 else torch.float32, copy=True).numpy()
                with np.errstate(all="ignore"):
                    values = self._add(TorchOp, origin, rounded, wide.numpy(), operands, kept, position)
                self.shadows.write(result, values)
            else:
                self.shadows.note_write(result.untyped_storage(), None)
        return returned

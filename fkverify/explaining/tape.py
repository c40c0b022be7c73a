"""Runs a target as a GPU would, and writes down every operation on floats."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from fkverify.emulation.formats import Array
from fkverify.emulation.machine import Values
from fkverify.emulation.operations import expand
from fkverify.emulation.unrounded.follower import Follower
from fkverify.emulation.unrounded.formulas import FUNCTIONS, Formula
from fkverify.emulation.unrounded.machine import Site
from fkverify.emulation.unrounded.shadows import float_format
from fkverify.emulation.unrounded.torch_ops import TorchCall
from fkverify.errors import EmulationUnsupported
from fkverify.explaining import origins
from fkverify.explaining.origins import Origin, Place
from fkverify.explaining.steps import Dot, Elementwise, Step, TorchOp
from fkverify.hooks import following

MOST_ELEMENTS = 1 << 27  # of all steps together. Each takes about 32 bytes, so 4 GiB.
_FEW = 256  # floats whose bits a kernel may keep in memory, as a record of a row
_TIMES_A_SIGN = Formula("mul", FUNCTIONS["mul"])
_origins: dict[Site, Origin] = {}  # sites live as long as their machines, which are kept


class TooLarge(EmulationUnsupported):
    """The tape would not fit in memory."""


def _origin(site: Site) -> Origin:
    if site not in _origins:
        _origins[site] = origins.of_site(site)
    return _origins[site]


def _difference(rounded: Array, exact: Array) -> Array | None:
    lost = rounded - exact
    if not lost.any():
        return None
    return lost if np.isfinite(lost.sum()) else np.where(np.isfinite(lost), lost, 0.0)


class Tape(Follower):
    """`root` is the frame that calls the target."""

    wide = np.complex128

    def __init__(self, root: FrameType | None, most_elements: int = MOST_ELEMENTS) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.size = 1
        self.made_by: dict[int, Step] = {}  # by the id of a result
        self._root, self._most_elements = root, most_elements
        self._forward_places: dict[int, tuple[Place, ...]] = {}  # by autograd's number for a node
        self._last_read: Array = np.empty(0)  # the floats whose bits a kernel read last
        self._by_value: dict[float, complex] = {}  # of floats that were taken for integers

    def step_of(self, number: int) -> Step:
        return self.steps[bisect.bisect_right(self.steps, number, key=lambda step: step.start) - 1]

    def _add(self, kind: type[Step], origin: Origin, rounded: Array, exact: Array, args: Values, *rest: Any) -> Array:
        """The result with its numbers. One that is exact and comes of inputs alone needs none."""
        lost = _difference(rounded, exact)
        traced = [at for at, x in enumerate(args) if id(x) in self.made_by or (x.dtype.kind == "c" and x.imag.any())]
        if lost is None and not traced:
            return self.widen(rounded)
        shape = rounded.shape if lost is None else lost.shape
        result = np.empty(shape, self.wide)
        result.real, result.imag = rounded, np.arange(self.size, self.size + result.size, dtype=float).reshape(shape)
        self.steps.append(step := kind(origin, self.size, result, lost, args, traced, *rest))
        self.made_by[id(result)] = step
        self.size += result.size
        if self.size > self._most_elements:
            raise TooLarge(f"to explain this call takes more than {self._most_elements:,} results: give smaller tensors")
        return result

    def compute(self, site: Site, args: Values, as_on_a_gpu: Callable[[Values], Array]) -> Array:
        assert site.formula
        if site.op.name == "arith.extf":
            return args[0]
        rounded, exact = as_on_a_gpu(args), site.formula.function(*(x.real for x in args))
        if rounded.shape != exact.shape:
            rounded, exact = np.broadcast_arrays(rounded, exact)
        if site.formula.name == "dot":
            whole = [expand(args[0], site.op.types[0]), expand(args[1], site.op.types[1]), args[2]]
            return self._add(Dot, _origin(site), rounded, exact, whole)
        return self._add(Elementwise, _origin(site), rounded, exact, args, site.formula)

    def read_bits(self, site: Site, x: Array) -> None:
        self._last_read = x
        if x.size <= _FEW:
            self._by_value.update((value.real, value) for value in x[x.imag != 0].tolist())

    def from_bits(self, site: Site, x: Array) -> Array:
        """A float that comes back from its bits as it was, or with another sign, still has its errors."""
        before = self._last_read
        if before.shape == x.shape and (np.abs(before.real) == np.abs(x)).all():
            signs = self.widen(np.where(before.real == x, 1.0, -1.0))
            return self._add(Elementwise, _origin(site), x, before.real * signs.real, [before, signs], _TIMES_A_SIGN)
        if not self._by_value or x.size > _FEW:
            return self.widen(x)
        is_a_power = (np.frexp(x)[0] == 0.5).ravel()  # such a one is made of an exponent, and is equal by chance
        values = zip(x.ravel().tolist(), is_a_power, strict=True)
        found = [value if is_power else self._by_value.get(value, value) for value, is_power in values]
        return np.array(found, self.wide).reshape(x.shape)

    def _torch_places(self) -> tuple[tuple[Place, ...], str]:
        """An op of autograd's own is charged to the line of its forward op. With it comes the name of its node."""
        places, running = origins.calling_places(self._root), following.running_node()
        if running is None:
            self._forward_places.setdefault(following.last_node(), places)
        elif not places:
            name, number = running
            return self._forward_places.get(number, ()), name
        return places, ""

    def settle(self, call: TorchCall, args: Values, exact: list[Any], returned: Any) -> Any:
        (places, node), kept = self._torch_places(), call.detached()
        source = float_format(call.floats[-1].dtype) if call.floats else None
        for position, (result, wide) in enumerate(zip(call.results(returned), exact, strict=True)):
            if not isinstance(result, Tensor):
                continue
            if format := float_format(result.dtype):
                origin = origins.of_torch_op(call.name, places, source, format, node)
                with np.errstate(all="ignore"):
                    values = self._add(TorchOp, origin, result.double().numpy(), wide.numpy(), args, kept, position)
                self.shadows.write(result, values)
            else:
                self.shadows.note_write(result.untyped_storage(), None)
        return returned

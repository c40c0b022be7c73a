"""Tests a kernel's promises to the compiler: `tl.multiple_of`, `tl.max_contiguous` and `tl.max_constancy`.

Kernels often break them in lanes whose results are discarded, as at the ragged edge of a matrix. So a promise that is
false is a fault only if it matters: if the launch stores other bits when those lanes get other values, as a compiler
that believes the promise may give them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, expand, stored
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.core.sites import described
from fkverify.emulation.ir.ttir import Module, Operation, Type
from fkverify.emulation.triton.sites import authors_lines
from fkverify.errors import FalseHint, KernelFault

_CALLS = {"contiguity": "tl.max_contiguous", "constancy": "tl.max_constancy"}
_MOST_BYTES = 1 << 26  # of a storage, which is copied. A larger one's launch runs as it is


def _result_type(op: Operation) -> Type:
    if op.name == "tt.load":
        return Type(str(op.types[0].pointee), op.types[0].shape)
    return op.types[0] if op.name == "tt.addptr" else op.types[-1]


def _follows_its_neighbour(x: Array, axis: int, step: int) -> Array:
    follows = np.zeros(x.shape, np.bool_)
    np.moveaxis(follows, axis, -1)[..., 1:] = np.moveaxis(np.diff(x, axis=axis) == step, axis, -1)
    return follows


def _starts_of_runs(x: Array, step: int, multiples: tuple[int, ...]) -> tuple[Array, int]:
    """The first element of each one's run of consecutive values, and what that is promised to be a multiple of."""
    follows = {axis: _follows_its_neighbour(x, axis, step) for axis in range(1, x.ndim)}
    axis = max(follows, key=lambda axis: int(follows[axis].sum()), default=0)
    if not axis or not follows[axis].any():
        return x, max(multiples)
    places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    first = np.maximum.accumulate(np.where(follows[axis], 0, places), axis)
    return np.take_along_axis(x, first, axis), multiples[axis - 1]


class HintTrial:
    """One launch of a module whose operations have hints."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._is_believing = True
        self._breaches: dict[int, str] = {}  # by the operation's id

    def _note(self, op: Operation, breach: str) -> None:
        where = described(authors_lines(self._module, op))
        self._breaches.setdefault(id(op), f"{breach} (kernel {self._module.kernel}, {where})")

    def _in_groups(self, op: Operation, x: Array, hint: str, step: int) -> Array:
        """A lane that does not follow the first of its group by `step` gets that one's value."""
        for axis, promised in enumerate(op.hints.get(hint, ()) if x.ndim > 1 else (), start=1):
            length = int(np.gcd(promised, x.shape[axis]))
            along = np.moveaxis(x, axis, -1)
            groups = along.reshape(-1, length)
            is_kept = groups == groups[:, :1] + np.arange(length, dtype=x.dtype) * step
            if not is_kept.all():
                group, lane = np.argwhere(~is_kept)[0]
                jump = (int(groups[group, lane]) - int(groups[group, lane - 1])) // max(step, 1)
                self._note(op, f"`{_CALLS[hint]}` promises runs of {promised}, and lane {lane} of one steps by {jump}")
                x = np.moveaxis(np.where(is_kept, groups, groups[:, :1]).reshape(along.shape), -1, axis)
        return x

    def _as_multiples(self, op: Operation, x: Array, step: int, is_pointer: bool) -> Array:
        starts, multiple = _starts_of_runs(x, step, op.hints["divisibility"])
        excess = (starts.astype(np.int64) % multiple).astype(x.dtype)
        if excess.any():
            at = np.flatnonzero(excess)[0]
            value = (
                f"the address is {excess.flat[at]} bytes past one" if is_pointer else f"the value is {starts.flat[at]}"
            )
            self._note(op, f"`tl.multiple_of` promises a multiple of {multiple}, and {value}")
        return x - excess

    def as_promised(self, op: Operation, result: Any) -> Any:
        """The operation's result, with other values in the lanes that break its hints."""
        if isinstance(result, list):
            return [self.as_promised(op, result[0])] if len(result) == 1 else result
        if not self._is_believing or result.dtype.kind != "i":
            return result
        kind = _result_type(op) if result.ndim > 1 or not op.regions else Type("i32")
        step = stored(kind.pointee).itemsize if kind.pointee else 1
        x = self._in_groups(op, expand(result, kind), "contiguity", step)
        x = self._in_groups(op, x, "constancy", 0)
        return self._as_multiples(op, x, step, bool(kind.pointee)) if "divisibility" in op.hints else x

    def launch(self, memory: Memory, run: Callable[[], None]) -> None:
        """Runs it believing the hints. If one was false, runs it again as it is written, and compares."""
        self._is_believing = memory.largest_storage() <= _MOST_BYTES
        if not self._is_believing:
            return run()
        memory.start_recording()
        try:
            run()
        except KernelFault:
            if not self._breaches:
                raise
            believed = None
        else:
            if not self._breaches:
                return None
            believed = memory.recorded_changes()
        memory.undo_recorded()
        self._is_believing = False
        run()
        if believed != memory.recorded_changes():
            raise FalseHint("; ".join(self._breaches.values()))
        return None

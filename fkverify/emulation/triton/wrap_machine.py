"""Runs a few programs of a vast launch, and finds the 32-bit integers that overflow on their way to an address.

A 32-bit value that has overflowed is held in 64 bits, as what it should have been. It stays so through the arithmetic
of offsets, and wraps where anything else reads it, so a hash that wraps on purpose leaves no trace. Where it is widened
or added to a pointer it becomes a wild offset, and the checked memory says whether a lane that is not masked uses it.
"""

from __future__ import annotations

import bisect
import contextlib
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core import mode as modes
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.core.wraps import Wrap, WrapSearch
from fkverify.emulation.ir.ttir import Operation, entry, walk
from fkverify.emulation.triton import passes, sites
from fkverify.emulation.triton.machine import Frame, Machine, Values
from fkverify.emulation.triton.operations import MOVES
from fkverify.errors import EmulationUnsupported, KernelFault, OutOfBounds
from fkverify.records.architectures import HardwareModel

_MAY_OVERFLOW = ("arith.addi", "arith.subi", "arith.muli", "arith.shli")
_WRONG_WITH_AN_OPERAND = ("arith.divsi", "arith.ceildivsi", "arith.maxsi", "arith.minsi")
_ACCESSES = ("tt.load", "tt.store", "tt.atomic")  # the starts of their names
_WILD = -(1 << 44)  # an offset that leaves any tensor
_FIRST_ITERATIONS, _LAST_ITERATIONS = 3, 2  # of a loop. Those between them are skipped
_MOST_ITERATIONS = 1 << 32
_MOST_OPERATIONS = 10_000  # of one program: not every `while` loop can be shortened


def _overflowed(x: Array, is_unsigned: bool = False) -> Array:
    x = x.astype(np.int64, copy=False)
    return (x < -(2**31)) | (x >= 2 ** (32 if is_unsigned else 31))


def _operands(op: Operation, args: Values) -> Values:
    """What an operation that cannot overflow is given. A mask is computed as its author meant it."""
    is_signed_comparison = op.name == "arith.cmpi" and op.keyword.startswith("s")
    if op.name in MOVES or op.name.startswith("scf.") or is_signed_comparison or not op.types:
        return args
    return [
        x.astype(np.int32) if kind.element == "i32" else x for x, kind in zip(args, op.operand_types(), strict=True)
    ]


def _widens_32_bits(op: Operation) -> bool:
    if op.name == "tt.addptr":
        return op.types[-1].element == "i32"
    return op.name in ("arith.extsi", "arith.extui") and op.types[0].element == "i32"


def _extrapolated(history: list[Values], iterations: int) -> Values:
    """What a loop carries after so many more iterations. Integers and pointers that rise evenly go on so."""

    def further(first: Array, second: Array, third: Array) -> Array:
        if third.dtype.kind != "i" or third.itemsize < 4:
            return third
        step = third.astype(np.int64) - second
        return third + step * iterations if (second.astype(np.int64) - first == step).all() else third

    return [further(*values) for values in zip(*history[-3:], strict=True)]


class WrapMachine(Machine):
    """Runs a module in the mode `WrapSearch`, one program at a time."""

    def launch(self, grid: tuple[int, int, int], arguments: Values, memory: Memory, order: np.random.Generator) -> None:
        search = modes.current()
        assert isinstance(search, WrapSearch)
        self._memory, self._search, self._waiting, self._entered = memory, search, 0, set()
        sample, ended = search.sample(grid), 0
        for program in sample:
            self._causes: dict[str, Wrap] = {}  # by a value's name: the overflow that went into it
            self._operations = 0
            with np.errstate(all="ignore"), contextlib.suppress(KernelFault, EmulationUnsupported):
                self._run(self.module.functions[self.module.kernel], self._frame(np.array([program]), grid, arguments))
                ended += 1
        is_regular = ended == len(sample) > 0 and all(tensor.is_floating_point() for tensor in memory.tensors())
        is_regular &= all(op.name != "tt.get_num_programs" for op in self.module.operations())
        search.note_ends(self.module.kernel, grid, memory.ends_reached(search.written), is_regular)
        search.written |= {tensor.untyped_storage().data_ptr() for tensor, is_written in memory.uses() if is_written}

    def _execute(self, op: Operation, frame: Frame, args: Values) -> Any:
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise EmulationUnsupported("the program is too long")
        if op.name.startswith(_ACCESSES):
            return self._access(op, frame, args)
        if op.name.startswith("tt.dot"):  # no address comes of it
            return args[2] if op.name == "tt.dot" else args[-1]
        inherited = self._cause(op.operands)
        if op.name in _MAY_OVERFLOW and op.types[0].element == "i32":
            result = super()._execute(op, frame, [x.astype(np.int64) for x in args])
            return self._in_32_bits_if_it_fits(op, op.results[0], result, inherited)
        if op.name == "arith.trunci" and op.types[-1].element == "i32":
            return self._in_32_bits_if_it_fits(op, op.results[0], args[0], inherited)
        if op.name in _WRONG_WITH_AN_OPERAND and op.types[0].element == "i32":
            self._blame(op.results, inherited)
            a, b = args
            return np.where(_overflowed(a), a, np.where(_overflowed(b), b, super()._execute(op, frame, args)))
        if _widens_32_bits(op):
            return self._widen(op, frame, args)
        result = super()._execute(op, frame, _operands(op, args))
        if op.name.startswith("scf."):
            ends = (block.operations[-1] for region in op.regions for block in region.values() if block.operations)
            inherited = self._cause([*(name for end in ends for name in end.operands), *op.operands])
        elif op.results and op.types and op.types[-1].element == "i32" and op.name not in MOVES:
            inherited = None  # it has read the wrapped value, as a hash does
        self._blame(op.results, inherited)
        return result

    def _cause(self, names: list[str]) -> Wrap | None:
        return next((self._causes[name] for name in names if name in self._causes), None)

    def _blame(self, names: list[str], cause: Wrap | None) -> None:
        for name in names:
            if cause:
                self._causes[name] = cause
            else:
                self._causes.pop(name, None)

    def _pass_on(self, sources: list[str], names: list[str]) -> None:
        """Carries the causes of wraps into a loop's next iteration."""
        for name, cause in zip(names, [self._causes.get(source) for source in sources], strict=True):
            self._blame([name], cause)

    def _in_32_bits_if_it_fits(self, op: Operation, name: str, exact: Array, inherited: Wrap | None) -> Array:
        if not _overflowed(exact).any():
            self._blame([name], None)
            return exact.astype(np.int32)
        furthest = int(exact.flat[np.abs(exact).argmax()])
        self._blame([name], inherited or Wrap(self.module.kernel, sites.authors_lines(self.module, op), furthest))
        return exact

    def _widen(self, op: Operation, frame: Frame, args: Values) -> Array:
        *pointers, narrow = args
        is_wrong = _overflowed(narrow, is_unsigned=op.name == "arith.extui")
        self._blame(op.results, self._cause(op.operands if is_wrong.any() else op.operands[:-1]))
        wide = super()._execute(op, frame, [*pointers, narrow.astype(np.int32)])
        return np.where(is_wrong, wide + _WILD, wide)

    def _access(self, op: Operation, frame: Frame, args: Values) -> Any:
        self._blame(op.results, None)
        try:
            return super()._execute(op, frame, args)
        except OutOfBounds:
            if cause := self._cause(op.operands[:1]):
                self._search.wraps.append(cause)
            raise

    def _for(self, op: Operation, frame: Frame, args: Values) -> Values:
        """Runs the first iterations and the last."""
        (start, stop, step), carried = (int(x[0]) for x in args[:3]), args[3:]
        indices, history = range(start, stop, max(step, 1)), [carried]
        body, names = op.regions[0], op.bound[1:]
        self._blame(op.bound[:1], self._cause(op.operands[:1]))
        sources, number = op.operands[3:], 0
        while number < len(indices):
            self._pass_on(sources, names)
            if number == _FIRST_ITERATIONS and (skipped := len(indices) - _LAST_ITERATIONS - number) > 0:
                number, carried = number + skipped, self._skipping(op, names, history, skipped)
            fits = not _overflowed(np.array(indices[number]))
            index = np.array([indices[number]], args[0].dtype if fits else np.int64)
            carried = self._run(body, Frame(1, frame).bind(op.bound, [index, *carried]))
            history.append(carried)
            sources, number = entry(body).operations[-1].operands if names else [], number + 1
        return carried

    def _while(self, op: Operation, frame: Frame, args: Values) -> Values:
        """Runs the first iterations and, if its integers rise evenly to its end, the last."""
        test, body = op.regions
        sources, history = op.operands, [args]
        while True:
            self._pass_on(sources, op.bound)
            if len(history) == _FIRST_ITERATIONS + 1 and (skipped := self._iterations_left(op, frame, history)) > 0:
                args = self._skipping(op, op.bound, history, skipped)
            running, *passed = self._run(test, Frame(1, frame).bind(op.bound, args))
            if not running.any():
                return passed
            self._pass_on(entry(test).operations[-1].operands[1:], entry(body).parameters)
            args = self._run(body, Frame(1, frame).bind(entry(body).parameters, passed))
            sources = entry(body).operations[-1].operands
            history.append(args)

    def _iterations_left(self, loop: Operation, frame: Frame, history: list[Values]) -> int:
        """How many iterations of a `while` loop can be skipped, which is all but the last ones.

        It is found by bisection, and is 0 if no end is.
        """

        def has_ended(iterations: int) -> bool:
            carried = _extrapolated(history, iterations)
            return not self._run(loop.regions[0], Frame(1, frame).bind(loop.bound, carried))[0].any()

        if any(op.name.startswith(_ACCESSES) for op in walk(loop.regions[0])):  # it would read at made-up addresses
            return 0
        end = bisect.bisect_left(range(_MOST_ITERATIONS), True, key=has_ended)
        return end - _LAST_ITERATIONS if end < _MOST_ITERATIONS else 0

    def _skipping(self, loop: Operation, names: list[str], history: list[Values], iterations: int) -> Values:
        """The values that it carries, so many iterations on. An overflow meanwhile is charged to the value's step."""
        body, carried = entry(loop.regions[-1]).operations, _extrapolated(history, iterations)
        for at, name in enumerate(names):
            if history[-1][at].dtype == np.int32:
                step = next((op for op in body if body[-1].operands[at] in op.results), loop)
                carried[at] = self._in_32_bits_if_it_fits(step, name, carried[at], None)
        return carried


_machines: dict[tuple[str, str], WrapMachine] = {}  # by IR and GPU


def of(ttir: str, hardware: HardwareModel) -> WrapMachine:
    if (key := (ttir, hardware.name)) not in _machines:
        _machines[key] = WrapMachine(passes.parse(ttir), hardware)
    return _machines[key]

"""Runs a kernel's IR for a batch of programs at once. Where control flow diverges, the batch is split."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from fkverify.emulation import operations
from fkverify.emulation.formats import Array
from fkverify.emulation.memory import Memory
from fkverify.emulation.operations import expand
from fkverify.errors import DeviceAssertion, EmulationUnsupported, OutOfBounds
from fkverify.ir.ttir import Block, Module, Operation, Region, entry
from fkverify.records.architectures import HOPPER_MODEL, HardwareModel

_ELEMENTS_PER_BATCH = 1 << 16  # a few dozen live tensors of this size still fit a CPU's cache
_MOST_WHILE_ITERATIONS = 1 << 18  # a loop that runs longer is taken to wait for ever
_PROGRAMS_IN_STEP = 32  # so many neighbours can wait for each other
_PROGRAM_IDS = ("x", "y", "z")
_RETURNS = ("tt.return", "scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")
_WITHOUT_EFFECT = (
    "gpu.barrier",
    "ttg.barrier",
    "llvm.intr.assume",
    "tt.print",
    "tt.grid_dependency_wait",
    "tt.grid_dependency_launch_dependents",
)

Values = list[Array]


class Frame(dict[str, Array]):
    """The values of `size` programs, by name. A frame for part of a batch takes what it lacks from its parent.

    `members` picks its programs from the parent's. A value of length 1 is the same for all programs.
    """

    def __init__(self, size: int, parent: Frame | None = None, members: Any = slice(None)) -> None:
        self.size, self.parent, self.members = size, parent, members

    def __missing__(self, name: str) -> Array:
        if self.parent is None:
            raise KeyError(name)
        self[name] = self.narrow(self.parent[name])
        return self[name]

    def narrow(self, value: Array) -> Array:
        """A value of the parent's, for this frame's programs alone."""
        return value if len(value) == 1 else value[self.members]

    def bind(self, names: Iterable[str], values: Iterable[Array]) -> Frame:
        self.update(zip(names, values, strict=True))
        return self


def _diverge(frame: Frame, condition: Array, *arms: Callable[[Frame], Values]) -> Values:
    """Runs the first arm where the condition holds and the second elsewhere, and merges what they return."""
    if condition.all() or not condition.any():
        return arms[0 if condition[0] else 1](Frame(frame.size, frame))
    groups = np.flatnonzero(condition), np.flatnonzero(~condition)
    results = [arm(Frame(len(members), frame, members)) for arm, members in zip(arms, groups, strict=True)]
    merged = []
    for taken, other in zip(*results, strict=True):
        value = np.empty((frame.size, *np.broadcast_shapes(taken.shape[1:], other.shape[1:])), taken.dtype)
        value[groups[0]], value[groups[1]] = taken, other
        merged.append(value)
    return merged


def _batch_size(module: Module, atomics: set[str], may_wait: bool) -> int:
    """How many programs run at once."""
    if not atomics:
        return max(1, _ELEMENTS_PER_BATCH // module.largest_tensor())
    # Neighbours that count arrivals and wait for each other must run in step. Holders of a lock must not.
    return _PROGRAMS_IN_STEP if may_wait and atomics == {"add"} else 1


def _atomic_kind(op: Operation) -> str:
    return op.keyword if op.name == "tt.atomic_rmw" else "cas"


class Machine:
    """Runs one module, from `passes.parse`, with the arithmetic of one GPU."""

    def __init__(self, module: Module, hardware: HardwareModel = HOPPER_MODEL) -> None:
        self.module = module
        self.hardware = hardware
        self._pure: dict[int, Callable[..., Any]] = {}  # by the operation's id, built when it first runs
        # By name: the operations that need memory, control flow or the program's identity.
        self._stateful: dict[str, Callable[[Operation, Frame, Values], Any]] = {
            "scf.if": self._if,
            "scf.for": self._for,
            "scf.while": self._while,
            "tt.call": self._call,
            "tt.reduce": self._reduce,
            "tt.scan": self._scan,
            "tt.assert": self._assert,
            "tt.atomic_rmw": self._atomic,
            "tt.atomic_cas": self._atomic,
            "tt.load": lambda op, frame, args: self._memory.load(str(op.types[0].pointee), *args),
            "tt.store": lambda op, frame, args: self._memory.store(str(op.types[0].pointee), *args),
            "tt.get_program_id": lambda op, frame, args: frame[op.keyword],
            "tt.get_num_programs": lambda op, frame, args: frame[f"{op.keyword} count"],
            **{name: lambda op, frame, args: [] for name in _WITHOUT_EFFECT},
        }
        atomics = {_atomic_kind(op) for op in module.operations() if op.name.startswith("tt.atomic")}
        may_wait = any(op.name == "scf.while" for op in module.operations())
        self._batch = _batch_size(module, atomics, may_wait)
        self._shuffles = bool(atomics) and not may_wait  # a program that waits needs the earlier ones to have run

    def launch(self, grid: tuple[int, int, int], arguments: Values, memory: Memory, order: np.random.Generator) -> None:
        """Programs that use atomics run one at a time and, as on a GPU, in no fixed order."""
        self._memory = memory
        memory.where = lambda: self.module.where(self._running)
        count = math.prod(grid)
        programs = order.permutation(count) if self._shuffles else np.arange(count)
        body = self.module.functions[self.module.kernel]
        with np.errstate(all="ignore"):
            for start in range(0, count, self._batch):
                ids = np.unravel_index(programs[start : start + self._batch], grid, order="F")
                frame = Frame(len(ids[0])).bind(entry(body).parameters, arguments)
                for axis, size, values in zip(_PROGRAM_IDS, grid, ids, strict=True):
                    is_uniform = (values == values[0]).all()
                    frame[axis] = (values[:1] if is_uniform else values).astype(np.int32)
                    frame[f"{axis} count"] = np.array([size], np.int32)
                self._run(body, frame)

    def _run(self, region: Region, frame: Frame, block: Block | None = None) -> Values:
        for op in (block or entry(region)).operations:
            args = [frame[name] for name in op.operands]
            if op.name in _RETURNS:
                return args
            if op.name in ("cf.br", "cf.cond_br"):
                arms = [partial(self._jump, region, label, passed) for label, passed in op.successors]
                return arms[0](frame) if op.name == "cf.br" else _diverge(frame, args[0], *arms)
            results = self._execute(op, frame, args)
            if isinstance(results, list):
                frame.bind(op.results, results)
            elif op.results:
                frame[op.results[0]] = results
            for name in op.dead:
                del frame[name]
        return []

    def _execute(self, op: Operation, frame: Frame, args: Values) -> Any:
        try:
            if op.name in self._stateful:
                self._running = op
                return self._stateful[op.name](op, frame, args)
            if id(op) not in self._pure:
                self._pure[id(op)] = operations.build(op, self.hardware)
            return self._pure[id(op)](*args)
        except (OutOfBounds, EmulationUnsupported, DeviceAssertion) as error:
            if op.regions or op.name == "tt.call":  # the operation inside it has said where
                raise
            raise type(error)(f"{error} (kernel {self.module.kernel}, {self.module.where(op)})") from None

    def _jump(self, region: Region, label: str, operands: list[str], frame: Frame) -> Values:
        values = [frame[name] for name in operands]
        return self._run(region, frame.bind(region[label].parameters, values), region[label])

    def _call(self, op: Operation, frame: Frame, args: Values) -> Values:
        body = self.module.functions[op.callee]
        return self._run(body, Frame(frame.size, frame).bind(entry(body).parameters, args))

    def _if(self, op: Operation, frame: Frame, args: Values) -> Values:
        otherwise = op.regions[1] if len(op.regions) > 1 else {"": Block()}
        return _diverge(frame, args[0], partial(self._run, op.regions[0]), partial(self._run, otherwise))

    def _for(self, op: Operation, frame: Frame, args: Values) -> Values:
        """Programs may have bounds of their own. Those that have finished keep their values while others go on."""
        index, stop, step, *carried = args

        def iterate(inner: Frame) -> Values:
            return self._run(op.regions[0], inner.bind(op.bound, map(inner.narrow, [index, *carried])))

        def keep(inner: Frame) -> Values:
            return [inner.narrow(value) for value in carried]

        running = index < stop
        while running.any():
            carried = _diverge(frame, running, iterate, keep)
            following = index + step
            if (running & (following <= index)).any():
                raise OutOfBounds(f"a loop's counter wraps or stands still, so it never ends ({self.module.where(op)})")
            index = following
            running = running & (index < stop)
        return carried

    def _while(self, op: Operation, frame: Frame, args: Values) -> Values:
        test, body = op.regions
        for _ in range(_MOST_WHILE_ITERATIONS):
            running, *passed = self._run(test, Frame(frame.size, frame).bind(op.bound, args))

            def iterate(inner: Frame, passed: Values = passed) -> Values:
                return self._run(body, inner.bind(entry(body).parameters, map(inner.narrow, passed)))

            def keep(inner: Frame, args: Values = args) -> Values:
                return [inner.narrow(value) for value in args]

            if not running.any():
                return passed
            args = _diverge(frame, running, iterate, keep)
        raise EmulationUnsupported(f"a loop does not end; it may wait for another program ({self.module.where(op)})")

    def _combine(self, op: Operation, frame: Frame, left: Values, right: Values) -> Values:
        """Applies a reduction's scalar function to whole arrays, by treating each element as a program."""
        shape, region = left[0].shape, op.regions[0]
        flat = Frame(left[0].size, frame, slice(1))  # all that such a function takes from outside is constants
        flat.bind(entry(region).parameters, (value.ravel() for value in [*left, *right]))
        return [np.broadcast_to(value, flat.size).reshape(shape) for value in self._run(region, flat)]

    def _along_axis(self, op: Operation, args: Values) -> tuple[int, Values]:
        """The operation's axis, and its operands at full size with that axis moved next to the programs'."""
        axis = operations.axis_of(op)
        whole = np.broadcast_arrays(*(expand(x, op.types[0]) for x in args))
        return axis, [np.moveaxis(x, axis, 1) for x in whole]

    def _reduce(self, op: Operation, frame: Frame, args: Values) -> Values:
        """A balanced tree. A GPU's order depends on the layout that its compiler picks."""
        _, args = self._along_axis(op, args)
        while args[0].shape[1] > 1:
            args = self._combine(op, frame, [x[:, 0::2] for x in args], [x[:, 1::2] for x in args])
        return [x[:, 0] for x in args]

    def _scan(self, op: Operation, frame: Frame, args: Values) -> Values:
        """In each round an element is combined with the one `reach` before it, and `reach` doubles."""
        axis, args = self._along_axis(op, args)
        direction = -1 if op.attribute("reverse") == "true" else 1
        args, reach = [x[:, ::direction].copy() for x in args], 1
        while reach < args[0].shape[1]:
            combined = self._combine(op, frame, [x[:, :-reach] for x in args], [x[:, reach:] for x in args])
            for x, new in zip(args, combined, strict=True):
                x[:, reach:] = new
            reach *= 2
        return [np.moveaxis(x[:, ::direction], 1, axis) for x in args]

    def _assert(self, op: Operation, frame: Frame, args: Values) -> Values:
        if not args[0].all():
            raise DeviceAssertion(f"device-side assertion failed: {op.string}")
        return []

    def _atomic(self, op: Operation, frame: Frame, args: Values) -> Array:
        kind = op.types[-1]
        pointers, *operands = (np.broadcast_to(expand(x, kind), (frame.size, *kind.shape)) for x in args)
        if op.name == "tt.atomic_cas":
            expected, values = operands
            return self._memory.atomic("cas", kind.element, pointers, values, condition=expected)
        values, mask = operands if len(operands) > 1 else (operands[0], np.ones(pointers.shape, np.bool_))
        return self._memory.atomic(op.keyword, kind.element, pointers, values, condition=mask)

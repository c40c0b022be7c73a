"""Runs a kernel's IR for a batch of programs at once. Where control flow diverges, the batch is split."""

from __future__ import annotations

import contextlib
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fkverify import work
from fkverify.emulation.arithmetic.formats import Array, expand, fma, held
from fkverify.emulation.core import mode as modes
from fkverify.emulation.core.chosen_blocks import ChosenBlocks
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.ir.ttir import Block, Module, Operation, Region, entry
from fkverify.emulation.triton import collectives, operations
from fkverify.emulation.triton.hints import HintTrial
from fkverify.emulation.triton.lowering import USUAL, Layout
from fkverify.errors import DeviceAssertion, EmulationUnsupported, FalseHint, OutOfBounds
from fkverify.records.architectures import HOPPER_MODEL, HardwareModel

_ELEMENTS_PER_BATCH = 1 << 16  # a few dozen live tensors of this size still fit a CPU's cache
_MOST_WHILE_ITERATIONS = 1 << 18  # a loop that runs longer is taken to be endless
_PROGRAMS_IN_STEP = 32  # so many neighbours can wait for each other
_MOST_WAITING = 32  # batches at once: each keeps a dozen or more frames on Python's stack
_PROGRAM_IDS = ("x", "y", "z")
_RETURNS = (
    "tt.return",
    "scf.yield",
    "scf.condition",
    "tt.reduce.return",
    "tt.scan.return",
    "tt.map_elementwise.return",
)
_WITHOUT_EFFECT = (
    "gpu.barrier",
    "ttg.barrier",
    "tt.print",
    "tt.grid_dependency_wait",
    "tt.grid_dependency_launch_dependents",
)

_COMMUTATIVE = re.compile(r"arith\.(add|mul|max|min|x?or|and)\w+")

_STAGGERED = threading.Event()

Values = list[Array]


@contextlib.contextmanager
def staggered() -> Iterator[None]:
    """A batch of programs makes all its loads before its stores, which hides a race between them. In this block, a
    kernel that has been seen to work in place runs a random half of its programs to their end before the others."""
    _STAGGERED.set()
    try:
        yield
    finally:
        _STAGGERED.clear()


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
    return _PROGRAMS_IN_STEP if may_wait and atomics - {"load", "poll"} == {"add"} else 1


def _atomic_kind(op: Operation) -> str:
    return op.keyword if op.name == "tt.atomic_rmw" else op.name.removeprefix("tt.atomic_")


class Machine:
    """Runs one module, from `passes.parse`, with the arithmetic of one GPU."""

    def __init__(self, module: Module, hardware: HardwareModel = HOPPER_MODEL) -> None:
        self.module = module
        self.hardware = hardware
        self.lowering = USUAL  # the launcher sets it, and only its layouts change from launch to launch
        self._places = {id(op): place for place, op in enumerate(module.collectives())}
        self._pure: dict[int, Callable[..., Any]] = {}  # by the operation's id, built when it first runs
        # By name: the operations that need memory, control flow or the program's identity.
        self._stateful: dict[str, Callable[[Operation, Frame, Values], Any]] = {
            "scf.if": self._if,
            "scf.for": self._for,
            "scf.while": self._while,
            "tt.call": self._call,
            "tt.reduce": self._reduce,
            "tt.scan": self._scan,
            "tt.map_elementwise": self._map,
            "tt.assert": self._assert,
            "llvm.intr.assume": self._assume,
            "tt.atomic_rmw": self._atomic,
            "tt.atomic_cas": self._atomic,
            "tt.atomic_poll": self._poll,
            **dict.fromkeys(("tt.load", "tt.atomic_load"), self._load),
            **dict.fromkeys(("tt.store", "tt.atomic_store"), self._store),
            "tt.int_to_ptr": lambda op, frame, args: self._memory.resolved(args[0]),
            "tt.get_program_id": lambda op, frame, args: frame[op.keyword],
            "tt.get_num_programs": lambda op, frame, args: frame[f"{op.keyword} count"],
            **{name: lambda op, frame, args: [] for name in _WITHOUT_EFFECT},
        }
        atomics = {_atomic_kind(op) for op in module.operations() if op.name.startswith("tt.atomic")}
        may_wait = any(op.name in ("scf.while", "tt.atomic_poll") for op in module.operations())
        self._batch = _batch_size(module, atomics, may_wait)
        self._shuffles = bool(atomics) and not may_wait  # a program that waits needs the earlier ones to have run
        self._may_wait, self._has_atomics = may_wait, bool(atomics)
        self.follows_pointers = any(op.name == "tt.int_to_ptr" for op in module.operations())
        # Whether a launch has read what it also wrote. Each block of emulation has an `order`, and starts afresh.
        self._may_race, self._order = False, np.random.default_rng(0)
        self._runs = self.lowering.runs  # with which the products in `_pure` were built
        self._lines: dict[int, set[tuple[str, int]]] = {}  # of each block's own operations, by its id
        self._not_started: Iterator[Frame] = iter(())  # the batches of the running launch
        self._tries_hints = any(op.hints for op in module.operations())
        self._hints: HintTrial | None = None  # of the running launch
        self._operations_run = self._elements_made = 0  # that it has computed

    def launch(self, grid: tuple[int, int, int], arguments: Values, memory: Memory, order: np.random.Generator) -> None:
        if not isinstance(mode := modes.current(), ChosenBlocks):
            return self._launch(grid, arguments, memory, order, np.arange(math.prod(grid)))
        if self._may_wait and self._has_atomics:
            raise EmulationUnsupported("its blocks may wait for each other")
        run = partial(self._launch, grid, arguments, memory, order)
        return mode.launch(grid, memory.tensors(), run, self._has_atomics, self._batch)

    def _launch(
        self, grid: tuple[int, int, int], arguments: Values, memory: Memory, order: np.random.Generator, programs: Array
    ) -> None:
        """Programs that use atomics run one at a time and, as on a GPU, in no fixed order."""
        self._memory, self._entered = memory, set[int]()
        self._operations_run = self._elements_made = 0
        memory.where = lambda: self.module.where(self._running)
        self._forget_earlier_launches(order)
        count = len(programs)
        staggers = _STAGGERED.is_set() and self._may_race
        programs = order.permutation(programs) if self._shuffles or staggers else programs
        batch = min(self._batch, max(1, count // 2)) if staggers else self._batch

        def run() -> None:
            batches = (programs[at : at + batch] for at in range(0, count, batch))
            self._not_started, self._waiting = (self._frame(each, grid, arguments) for each in batches), 0
            with np.errstate(all="ignore"):
                while self._run_next():
                    pass

        if self._tries_hints:
            self._hints = HintTrial(self.module)
            self._hints.launch(memory, run)
        else:
            run()
        work.spend(self._operations_run * work.TILE_OPERATION + self._elements_made * work.TILE_ELEMENT)
        self._may_race = self._may_race or (not self._may_wait and memory.was_updated_in_place())

    def _forget_earlier_launches(self, order: np.random.Generator) -> None:
        """Machines are kept, and a result must not depend on what ran before."""
        if order is not self._order:
            self._may_race, self._order = False, order
        if self.lowering.runs != self._runs:
            self._pure, self._runs = {}, self.lowering.runs

    def _frame(self, programs: Array, grid: tuple[int, int, int], arguments: Values) -> Frame:
        frame = Frame(len(programs)).bind(entry(self.module.functions[self.module.kernel]).parameters, arguments)
        for axis, size, values in zip(_PROGRAM_IDS, grid, np.unravel_index(programs, grid, order="F"), strict=True):
            is_uniform = (values == values[0]).all()
            frame[axis] = (values[:1] if is_uniform else values).astype(np.int32)
            frame[f"{axis} count"] = np.array([size], np.int32)
        return frame

    def _run_next(self) -> bool:
        """Runs the next batch of programs, if there is one."""
        if (frame := next(self._not_started, None)) is not None:
            self._run(self.module.functions[self.module.kernel], frame)
        return frame is not None

    def _wait(self, op: Operation, for_ever: bool = True) -> bool:
        """A program that waits lets later ones run, from start to end. So those cannot wait for it in turn.

        Returns whether there was any to run.
        """
        where = self.module.where(op)
        if self._waiting == _MOST_WAITING:
            raise EmulationUnsupported(f"more than {_MOST_WAITING} programs wait at once ({where})")
        self._waiting += 1
        has_run = self._run_next()
        self._waiting -= 1
        if for_ever and not has_run:
            raise EmulationUnsupported(f"a program waits for ever, or for one that waits for it in turn ({where})")
        return has_run

    def _run(self, region: Region, frame: Frame, block: Block | None = None) -> Values:
        block = block or entry(region)
        self._note_lines(block)
        self._operations_run += len(block.operations)
        for op in block.operations:
            args = [frame[name] for name in op.operands]
            if op.name in _RETURNS:
                return args
            if op.name in ("cf.br", "cf.cond_br"):
                arms = [partial(self._jump, region, label, passed) for label, passed in op.successors]
                return arms[0](frame) if op.name == "cf.br" else _diverge(frame, args[0], *arms)
            results = self._execute(op, frame, args)
            if op.hints and self._hints:
                results = self._hints.as_promised(op, results)
            if isinstance(results, list):
                frame.bind(op.results, results)
            elif op.results:
                frame[op.results[0]] = results
                self._elements_made += results.size
            for name in op.dead:
                del frame[name]
        return []

    def _note_lines(self, block: Block) -> None:
        if id(block) not in self._entered and block.operations:
            self._entered.add(id(block))
            if id(block) not in self._lines:
                self._lines[id(block)] = {line for op in block.operations for line in self.module.source_lines(op)}
            self._memory.lines_run |= self._lines[id(block)]

    def _execute(self, op: Operation, frame: Frame, args: Values) -> Any:
        try:
            if op.name in self._stateful:
                self._running = op
                return self._stateful[op.name](op, frame, args)
            if id(op) not in self._pure:
                self._pure[id(op)] = operations.build(op, self.hardware, self.lowering)
            return self._pure[id(op)](*args)
        except (OutOfBounds, EmulationUnsupported, DeviceAssertion, FalseHint) as error:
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
            changes = self._memory.changes
            running, *passed = self._run(test, Frame(frame.size, frame).bind(op.bound, args))

            def iterate(inner: Frame, passed: Values = passed) -> Values:
                return self._run(body, inner.bind(entry(body).parameters, map(inner.narrow, passed)))

            def keep(inner: Frame, args: Values = args) -> Values:
                return [inner.narrow(value) for value in args]

            if not running.any():
                return passed
            before, args = args, _diverge(frame, running, iterate, keep)
            if changes == self._memory.changes and all(map(np.array_equal, before, args)):  # it spins
                self._wait(op)
        raise EmulationUnsupported(f"a loop does not end ({self.module.where(op)})")

    def _apply(self, op: Operation, frame: Frame, args: Values) -> Values:
        """Applies the operation's scalar function to arrays of one shape, by treating each element as a program."""
        shape, region = args[0].shape, op.regions[0]
        flat = Frame(args[0].size, frame, slice(1))  # all that such a function takes from outside is constants
        flat.bind(entry(region).parameters, (value.ravel() for value in args))
        return [np.broadcast_to(value, flat.size).reshape(shape) for value in self._run(region, flat)]

    def _map(self, op: Operation, frame: Frame, args: Values) -> Values:
        """The function takes `pack` neighbours of its first tensor, then of its second, and so on."""
        pack, whole = int(op.attribute("pack")), np.broadcast_arrays(*(expand(x, op.types[0]) for x in args))
        results = self._apply(op, frame, [x.reshape(-1, pack)[:, at] for x in whole for at in range(pack)])
        return [np.stack(results[at : at + pack], 1).reshape(whole[0].shape) for at in range(0, len(results), pack)]

    def _combiner(self, op: Operation, frame: Frame) -> collectives.Combine:
        first, *others = entry(op.regions[0]).operations
        if len(others) == 1 and _COMMUTATIVE.fullmatch(first.name):  # it needs no frame of its own
            return lambda left, right: [self._execute(first, frame, [*left, *right])]
        return lambda left, right: self._apply(op, frame, [*left, *right])

    def _along_axis(self, op: Operation, args: Values) -> tuple[Values, Layout]:
        """The operands at full size, as `collectives` takes them, and their layout along the operation's axis."""
        axis, kind = operations.axis_of(op), op.types[0]
        length, programs = kind.shape[axis - 1], max(map(len, args))
        whole = (x if x.shape == (programs, *kind.shape) else np.broadcast_to(x, (programs, *kind.shape)) for x in args)
        layout = self.lowering.layouts.get(self._places[id(op)]) or collectives.default_layout(length)
        return [x.reshape(programs * math.prod(kind.shape[: axis - 1]), length, -1) for x in whole], layout

    def _reduce(self, op: Operation, frame: Frame, args: Values) -> Values:
        """`passes` appends a summed product's factors to the operands."""
        args, layout = self._along_axis(op, args)
        count, element = len(op.results), op.types[0].element

        def fused(factors: Values, addend: Values) -> Values:
            return [fma(factors[0], factors[1], addend[0], element)]

        factors = args[count:] if args[0].dtype == held(element) else []  # or else the roundings are off
        totals = collectives.reduce(args[:count], layout, self._combiner(op, frame), factors, fused)
        return [x.reshape(-1, *op.types[-1].shape) for x in totals]

    def _scan(self, op: Operation, frame: Frame, args: Values) -> Values:
        args, layout = self._along_axis(op, args)
        direction = -1 if op.attribute("reverse") == "true" else 1
        scanned = collectives.scan([x[:, ::direction] for x in args], layout, self._combiner(op, frame))
        return [x[:, ::direction].reshape(-1, *op.types[0].shape) for x in scanned]

    def _load(self, op: Operation, frame: Frame, args: Values) -> Array:
        return self._memory.load(str(op.types[0].pointee), *args)

    def _store(self, op: Operation, frame: Frame, args: Values) -> None:
        self._memory.store(str(op.types[0].pointee), *args)

    def _poll(self, op: Operation, frame: Frame, args: Values) -> Array:
        """Waits until memory holds the expected values.

        With a timeout, time runs out once every other program has had its turn.
        """
        pointers, expected, *timeout = args
        while not (is_there := self._load(op, frame, [pointers]) == expected).all():
            if not self._wait(op, for_ever=not timeout):
                break
        return np.asarray(is_there)

    def _assert(self, op: Operation, frame: Frame, args: Values) -> Values:
        if not args[0].all():
            raise DeviceAssertion(f"device-side assertion failed: {op.string}")
        return []

    def _assume(self, op: Operation, frame: Frame, args: Values) -> Values:
        if not args[0].all():
            raise FalseHint("`tl.assume` is given a condition that is false")
        return []

    def _atomic(self, op: Operation, frame: Frame, args: Values) -> Array:
        kind = op.types[-1]
        pointers, *operands = (np.broadcast_to(expand(x, kind), (frame.size, *kind.shape)) for x in args)
        if op.name == "tt.atomic_cas":
            expected, values = operands
            return self._memory.atomic("cas", kind.element, pointers, values, condition=expected)
        values, mask = operands if len(operands) > 1 else (operands[0], np.ones(pointers.shape, np.bool_))
        flushes = (op.keyword, kind.element) == ("fadd", "f32") and not self.hardware.is_amd
        return self._memory.atomic(
            "flushing fadd" if flushes else op.keyword, kind.element, pointers, values, condition=mask
        )

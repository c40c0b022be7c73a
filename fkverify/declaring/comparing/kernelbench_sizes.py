"""A KernelBench problem's file, and the sizes at which it is run."""

from __future__ import annotations

import ast
import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fkverify.declaring.comparing import fitting
from fkverify.declaring.comparing.fitting import Fitter, Sizes
from fkverify.declaring.comparing.without_memory import ShapeRuns
from fkverify.declaring.costs import TooCostly
from fkverify.errors import CannotVerify, one_line

_MOST_OPERATIONS, _MOST_STEPS = 1 << 27, 1 << 11  # each takes about as long as `fitting.MOST_ELEMENTS`
_STEPS_OF_ONE_RUN = 1 << 13
_STEP_COST = 2  # a step's result may have so many times the elements of an input
_OPERATIONS_PER_WEIGHT = 64  # which take as long as widening it does
_TOO_MANY_FOR_A_BATCH = 1 << 32  # operations, from which a batch is cut to two samples
_LEAST_SIZE, _LEAST_BATCH = 4, 2  # a smaller size is more likely a stride or a padding
_ROOM_IN_A_NETWORK = 2  # in place of `fitting.ROOM`


class ProblemCost(NamedTuple):
    """What a problem takes at some sizes."""

    ends: list[int]  # the elements of each input and of the output
    weights: list[int]
    largest_step: int  # in elements
    steps: int
    operations: int

    @property
    def elements(self) -> list[int]:
        return [*self.ends, *self.weights]


class ProblemFile:
    """A problem, which can be loaded at other sizes. They are the whole numbers that are assigned at its top level."""

    def __init__(self, path: Path, most_steps: float = _STEPS_OF_ONE_RUN) -> None:
        self._path, self._most_steps = path, most_steps
        try:
            self._tree = ast.parse(path.read_bytes(), str(path))
        except (OSError, SyntaxError, ValueError) as error:
            raise CannotVerify(f"cannot read {path}: {one_line(error)}") from None
        self._numbers: dict[str, ast.Constant] = {}
        self._costs: dict[tuple[int, ...], ProblemCost] = {}
        self.shapes = ShapeRuns()
        for statement in self._tree.body:
            if isinstance(statement, ast.Assign):
                statement.value = self._noted(" = ".join(map(ast.unparse, statement.targets)), statement.value)
        self.sizes: Sizes = {name: int(str(node.value)) for name, node in self._numbers.items()}

    def _noted(self, name: str, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Tuple | ast.List):
            names = name.strip("()").split(", ") if "," in name else [f"{name}[{at}]" for at in range(len(node.elts))]
            node.elts = [self._noted(*named) for named in zip(names, node.elts, strict=False)]
        is_arithmetic = all(isinstance(part, ast.Constant | ast.BinOp | ast.operator) for part in ast.walk(node))
        if is_arithmetic and type(value := eval(ast.unparse(node))) is int:  # such as 1024 * 4
            self._numbers[name] = node = ast.copy_location(ast.Constant(value), node)
        return node

    def load(self, sizes: Sizes) -> dict[str, Any]:
        for name, node in self._numbers.items():
            node.value = sizes[name]
        names: dict[str, Any] = {"__name__": self._path.stem, "__file__": str(self._path)}
        exec(compile(self._tree, str(self._path), "exec"), names)
        if missing := [name for name in ("Model", "get_inputs", "get_init_inputs") if name not in names]:
            raise CannotVerify(f"{self._path} is not a KernelBench problem: it has no {missing[0]}")
        return names

    def cost(self, sizes: Sizes) -> ProblemCost:
        """No tensor is allocated. A long loop is followed only for the most steps."""
        if (key := tuple(sizes.values())) not in self._costs:
            with self.shapes.run():
                names = self.load(sizes)
                model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
            outputs = []
            # It may need the values, and then its inputs must do.
            with self.shapes.run(self._most_steps) as spent, contextlib.suppress(NotImplementedError, TooCostly):
                outputs.append(model(*inputs))
            ends = [tensor.numel() for tensor in (*inputs, *outputs) if isinstance(tensor, Tensor)]
            weights = [tensor.numel() for tensor in model.parameters()]
            self._costs[key] = ProblemCost(ends, weights, spent.largest, spent.steps, spent.operations)
        return self._costs[key]


def _batches(sizes: Sizes) -> list[str]:
    return [name for name in sizes if "batch" in name.lower()]


def _excess(problem: ProblemFile, least: ProblemCost | None = None) -> Callable[[Sizes], float]:
    """Says how many times too large some sizes are. What the problem takes at its `least` is no excess."""
    least = least or ProblemCost([0], [], 0, 0, 0)
    elements = max(fitting.MOST_ELEMENTS, *least.elements)
    largest_step = max(_STEP_COST * fitting.MOST_ELEMENTS, least.largest_step)
    steps = max(_MOST_STEPS, least.steps)
    operations = max(_MOST_OPERATIONS, least.operations, _OPERATIONS_PER_WEIGHT * sum(least.weights))

    def of(sizes: Sizes) -> float:
        if 0 in (cost := problem.cost(sizes)).ends:
            raise ValueError("an image is smaller than its window")
        shares = cost.largest_step / largest_step, cost.steps / steps, cost.operations / operations
        return max(max(cost.elements, default=0) / elements, *shares)

    return of


def _with_whole_groups(problem: ProblemFile, sizes: Sizes) -> Sizes:
    """Shrinks a count of groups or heads along with what it divides, since a norm over one channel hides its input."""
    own = problem.sizes
    for count, whole in ((count, whole) for count in own for whole in own if own[whole] > own[count] >= _LEAST_SIZE):
        each, rest = divmod(own[whole], own[count])
        if not rest and sizes[whole] < each * sizes[count] and re.search("group|head", count):
            fewer = sizes | {count: math.gcd(sizes[count], max(2, sizes[whole] // each))}
            with contextlib.suppress(Exception):  # the model rejects them
                sizes = fewer if problem.cost(fewer).elements == problem.cost(sizes).elements else sizes
    return sizes


def _with_short_loops(problem: ProblemFile, most_steps: int) -> Sizes:
    """The problem's sizes, but for the length of a recurrence, which shrinks before any other size has to."""
    sizes = problem.sizes
    for name in sorted(sizes, key=lambda name: "seq" not in name.lower()):
        with contextlib.suppress(Exception):  # the model rejects them
            while (steps := problem.cost(sizes).steps) > most_steps and sizes[name] >= 4 * _LEAST_SIZE:
                shorter, is_cut_off = sizes | {name: sizes[name] // 2}, steps > _STEPS_OF_ONE_RUN
                if not (is_cut_off and "seq" in name.lower()) and problem.cost(shorter).steps >= steps:
                    break
                sizes = shorter
    return sizes


def chosen(problem: ProblemFile) -> dict[int, Sizes]:
    """The sizes to run, by their numbers: some that fit, and then a few in which one keeps its own value.

    A network's weights and depth may not shrink. Its images then stay as large as costs no more than those do.
    """
    own, tiles = problem.sizes, (*fitting.TILES, 1)
    start = _with_short_loops(problem, _MOST_STEPS)
    fitter, room = Fitter(_excess(problem), own, _LEAST_SIZE), fitting.ROOM
    if fitter.excess(usual := fitter.fitted(start, tiles)) > 1:
        fitter, room = Fitter(_excess(problem, problem.cost(usual)), own, _LEAST_SIZE), _ROOM_IN_A_NETWORK
        usual = fitter.fitted(start, tiles)
    if problem.cost(usual).operations > _TOO_MANY_FOR_A_BATCH:
        return {1: usual | {name: min(usual[name], _LEAST_BATCH) for name in _batches(own)}}
    further = enumerate(fitter.at_own_sizes(start, [usual], fitting.TILES, room), fitting.FIRST_AT_OWN_SIZES)
    return {number: _with_whole_groups(problem, sizes) for number, sizes in [(1, usual), *further]}


def nearest(problem: ProblemFile, usual: Sizes) -> Sizes | None:
    """The sizes nearest to the problem's own that one run can afford. The batch is the first to shrink."""

    def excess(sizes: Sizes) -> float:
        if any(sizes[name] < usual[name] for name in sizes):  # it would not have the same whole tiles
            raise ValueError(sizes)
        cost = problem.cost(sizes)
        elements = max(*cost.ends, cost.largest_step) / fitting.ONCE_ELEMENTS
        weights, steps = sum(cost.weights) / (2 * fitting.ONCE_WEIGHTS), cost.steps / _STEPS_OF_ONE_RUN
        return max(elements, weights, steps, cost.operations / (2 * fitting.ONCE_PRODUCTS))

    own = _with_short_loops(problem, _STEPS_OF_ONE_RUN)
    if excess(own) <= 1:
        return own
    fitter, start = Fitter(excess, own, _LEAST_SIZE), own | {name: usual[name] for name in _batches(own)}
    with contextlib.suppress(Exception):  # the batch is tied to another size
        own = start if excess(start) < excess(own) else own
    return sizes if excess(sizes := fitter.fitted(own, fitting.TILES)) <= 1 else None


def as_first_chosen(problem: ProblemFile) -> dict[int, Sizes]:
    """What the numbers mean in a run that was stored before `chosen` kept whole tiles."""

    def excess(sizes: Sizes) -> float:
        cost = problem.cost(sizes)
        return max(max(cost.elements, default=0) / fitting.MOST_ELEMENTS, cost.operations / _MOST_OPERATIONS)

    return {1: Fitter(excess, problem.sizes, _LEAST_SIZE).fitted(problem.sizes, [1])}

"""A KernelBench problem and a solution to it: `Model` against `ModelNew`."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from fkverify.declaring.comparing.subject import Subject
from fkverify.errors import CannotVerify, one_line
from fkverify.hooks.dispatch import TorchDispatchMode
from fkverify.records.files import sources

_SEED = 42  # the benchmark's own. Each module is built right after it, and no parameter is copied.
# What emulation and a float64 reference take about a second over. A GPU gets the same, so that a run replays anywhere.
_MOST_ELEMENTS, _MOST_OPERATIONS = 1 << 18, 1 << 27
_LEAST_SIZE = 4  # a smaller number is more likely a stride or a padding
BUILDS_A_KERNEL = re.compile(r"load_inline|cpp_extension|cutlass|cupy|tilelang|numba|cuda\.tile|nvrtc|ctypes")
Sizes = dict[str, int]


class _WithoutMemory(TorchDispatchMode):
    """For a problem that names a device itself."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: torch.device("meta") if name == "device" else value for name, value in (kwargs or {}).items()}
        return op(*args, **named)


class _ProblemFile:
    """Its sizes are whole numbers that are assigned at its top level, alone or in a tuple."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._tree = ast.parse(path.read_bytes(), str(path))
        except (OSError, SyntaxError, ValueError) as error:
            raise CannotVerify(f"cannot read {path}: {one_line(error)}") from None
        self._numbers: dict[str, ast.Constant] = {}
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

    def excess(self, sizes: Sizes) -> float:
        """How many times too large it is. No tensor is allocated."""
        with torch.device("meta"), _WithoutMemory(), FlopCounterMode(display=False) as operations:
            names = self.load(sizes)
            model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
            tensors = [*inputs, *model.parameters()]
            with contextlib.suppress(NotImplementedError):  # it may need the values, and then its inputs must do
                tensors.append(model(*inputs))
        elements = max((tensor.numel() for tensor in tensors if isinstance(tensor, Tensor)), default=0)
        return max(elements / _MOST_ELEMENTS, operations.get_total_flops() / _MOST_OPERATIONS)


def _halved(sizes: Sizes) -> Iterator[Sizes]:
    """A batch first, and then the largest. Equal sizes may have to stay equal."""
    names = [name for name, size in sizes.items() if size >= 2 * _LEAST_SIZE]
    for name in sorted(names, key=lambda name: ("batch" not in name.lower(), -sizes[name])):
        yield sizes | {name: sizes[name] // 2}
        yield {other: size // 2 if size == sizes[name] else size for other, size in sizes.items()}


def _fitting(problem: _ProblemFile) -> Sizes:
    sizes = problem.sizes
    excess = problem.excess(sizes)
    while excess > 1:
        candidates = []
        for smaller in _halved(sizes):
            with contextlib.suppress(Exception):  # the model rejects them
                candidates.append((problem.excess(smaller), smaller))
                if candidates[-1][0] < excess:
                    break
        if not candidates:
            break
        excess, sizes = min(candidates, key=lambda candidate: candidate[0])
    return sizes


def subject(solution: Path, path: Path) -> Subject:
    problem, built = _ProblemFile(path), {}
    try:
        names = problem.load(sizes := _fitting(problem))
    except CannotVerify:
        raise
    except Exception as error:
        raise CannotVerify(f"cannot run the problem {path}: {one_line(error)}") from error
    for file, model in ((path, names["Model"]), (solution, sources.load(f"{solution}:ModelNew"))):
        try:
            with torch.random.fork_rng([]):
                torch.manual_seed(_SEED)
                arguments = names["get_init_inputs"]()
                torch.manual_seed(_SEED)
                built[model.__name__ if file is path else "new"] = model(*arguments)
        except Exception as error:
            raise CannotVerify(f"cannot build the model of {file}: {one_line(error)}") from error
    shrunk = [f"{name} {problem.sizes[name]} to {size}" for name, size in sizes.items() if size != problem.sizes[name]]
    return Subject(
        name=path.stem,
        kernel=built.pop("new"),
        reference=built.popitem()[1],
        make=lambda: (tuple(names["get_inputs"]()), {}),
        target=str(solution),
        kernel_source=str(solution),
        reference_source=str(path),
        shows_domain=False,
        may_be_empty=False,
        keeps_parameters=True,
        only_pytorch=not BUILDS_A_KERNEL.search(solution.read_text(errors="replace")),
        untried={"the problem's own sizes": f"they do not fit, and were shrunk: {', '.join(shrunk)}"} if shrunk else {},
    )

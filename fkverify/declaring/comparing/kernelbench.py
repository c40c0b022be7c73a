"""A KernelBench problem and a solution to it: `Model` against `ModelNew`."""

from __future__ import annotations

import ast
import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fkverify.declaring.arguments import Arguments, positional_names
from fkverify.declaring.comparing import fitting, initial_values
from fkverify.declaring.comparing.fitting import Fitter, Sizes
from fkverify.declaring.comparing.subject import Subject
from fkverify.errors import CannotVerify, one_line
from fkverify.hooks.dispatch import TorchDispatchMode, reads_a_number
from fkverify.records.files import sources

_SEED = 42  # the benchmark's own. Each module is built right after it, and no parameter is copied.
_MOST_OPERATIONS = 1 << 27  # which take about as long as `fitting.MOST_ELEMENTS`
_LEAST_SIZE = 4  # a smaller number is more likely a stride or a padding
BUILDS_A_KERNEL = re.compile(r"load_inline|cpp_extension|cutlass|cupy|tilelang|numba|cuda\.tile|nvrtc|ctypes")


class _WithoutMemory(TorchDispatchMode):
    """Keeps tensors on the meta device, also where a problem names another. A number that it reads from one is 0."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads_a_number(op) and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        named = {name: torch.device("meta") if name == "device" else value for name, value in (kwargs or {}).items()}
        return op(*args, **named)


class _ProblemFile:
    """A problem, which can be loaded at other sizes. They are the whole numbers that are assigned at its top level."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._tree = ast.parse(path.read_bytes(), str(path))
        except (OSError, SyntaxError, ValueError) as error:
            raise CannotVerify(f"cannot read {path}: {one_line(error)}") from None
        self._numbers: dict[str, ast.Constant] = {}
        self._costs: dict[tuple[int, ...], tuple[list[int], int]] = {}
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

    def _cost(self, sizes: Sizes) -> tuple[list[int], int]:
        """The elements of each input, parameter and output, and the operations. No tensor is allocated."""
        if (key := tuple(sizes.values())) not in self._costs:
            with torch.device("meta"), _WithoutMemory(), FlopCounterMode(display=False) as operations:
                names = self.load(sizes)
                model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
                tensors = [*inputs, *model.parameters()]
                with contextlib.suppress(NotImplementedError):  # it may need the values, and then its inputs must do
                    tensors.append(model(*inputs))
            elements = [tensor.numel() for tensor in tensors if isinstance(tensor, Tensor)]
            self._costs[key] = elements, operations.get_total_flops()
        return self._costs[key]

    def elements(self, sizes: Sizes) -> list[int]:
        return self._cost(sizes)[0]

    def excess(self, sizes: Sizes) -> float:
        """How many times too large it is."""
        elements, operations = self._cost(sizes)
        return max(max(elements, default=0) / fitting.MOST_ELEMENTS, operations / _MOST_OPERATIONS)


def _with_whole_groups(problem: _ProblemFile, sizes: Sizes) -> Sizes:
    """Shrinks a count of groups or heads along with what it divides, since a norm over one channel hides its input."""
    own = problem.sizes
    for count, whole in ((count, whole) for count in own for whole in own if own[whole] > own[count] >= _LEAST_SIZE):
        each, rest = divmod(own[whole], own[count])
        if not rest and sizes[whole] < each * sizes[count]:
            fewer = sizes | {count: math.gcd(sizes[count], max(2, sizes[whole] // each))}
            with contextlib.suppress(Exception):  # the model rejects them
                is_a_count = problem.elements(fewer) == problem.elements(sizes) and re.search("group|head", count)
                sizes = fewer if is_a_count else sizes
    return sizes


def _chosen_sizes(problem: _ProblemFile, is_plain: bool) -> dict[int, Sizes]:
    """The sizes to run, by their numbers: some that fit, and then a few in which one keeps its own value."""
    own = problem.sizes
    fitter = Fitter(problem.excess, own, _LEAST_SIZE)
    if is_plain:
        return {1: fitter.fitted(own, [1])}
    usual = fitter.fitted(own, (*fitting.TILES, 1))
    further = enumerate(fitter.at_own_sizes(own, [usual], fitting.TILES), fitting.FIRST_AT_OWN_SIZES)
    return {number: _with_whole_groups(problem, sizes) for number, sizes in [(1, usual), *further]}


class _AtEachSize(nn.Module):
    """One model for each choice of sizes, whose number is passed as text, which no case varies."""

    def __init__(self, models: dict[int, nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleDict({str(number): model for number, model in models.items()})

    def forward(self, *inputs: Any, number: str) -> Any:
        return self.models[number](*inputs)


def _built(file: Path, model: Callable[..., Any], names: dict[str, Any], starts: set[initial_values.Start]) -> Any:
    try:
        with torch.random.fork_rng([]), initial_values.moved_as_they_are_made(starts):
            torch.manual_seed(_SEED)
            arguments = names["get_init_inputs"]()
            torch.manual_seed(_SEED)
            initial_values.move_all(built := model(*arguments), starts)
    except CannotVerify:
        raise
    except Exception as error:
        raise CannotVerify(f"cannot build the model of {file}: {one_line(error)}") from error
    return built


def _require_no_randomness(path: Path, names: dict[str, Any]) -> None:
    """The benchmark leaves its models in training mode, and does not seed the solution as it did the reference."""
    with torch.random.fork_rng([]), torch.no_grad(), contextlib.suppress(RuntimeError):  # the cases will show that
        model, inputs = _built(path, names["Model"], names, set()), names["get_inputs"]()
        state, first = torch.random.get_rng_state(), model(*inputs)
        if not torch.equal(state, torch.random.get_rng_state()) and not torch.equal(first, model(*inputs)):
            raise CannotVerify(f"{path} draws random numbers, as dropout does, so no one result is right")


def _left_out(own: Sizes, chosen: dict[int, Sizes]) -> dict[str, str]:
    def shrunk(sizes: Sizes) -> str:
        return ", ".join(f"{name} {own[name]} to {size}" for name, size in sizes.items() if size != own[name])

    if own in chosen.values():
        return {}
    ran = "; ".join(f"in sizes {number}, {shrunk(sizes)}" for number, sizes in chosen.items())
    return {"the problem's own sizes, all at once": f"they do not fit, and were shrunk: {ran}"}


def subject(solution: Path, path: Path, is_plain: bool = False) -> Subject:
    """The solution against the problem at `path`. `is_plain` is for the cases of a run that lacks `AS_ITS_HARNESS`."""
    problem = _ProblemFile(path)
    try:
        chosen = _chosen_sizes(problem, is_plain)
        fitting.require_affordable(path.stem, sum(problem.elements(chosen[1])))
        loaded = {number: problem.load(sizes) for number, sizes in chosen.items()}
    except CannotVerify:
        raise
    except Exception as error:
        raise CannotVerify(f"cannot run the problem {path}: {one_line(error)}") from error
    _require_no_randomness(path, loaded[1])

    new_model, references, kernels = sources.load(f"{solution}:ModelNew"), {}, {}
    for number, names in loaded.items():
        starts = set() if is_plain else initial_values.starts_of(_built(path, names["Model"], names, set()))
        references[number] = _built(path, names["Model"], names, starts)
        kernels[number] = _built(solution, new_model, names, starts)

    def make(sizes: int) -> Arguments:
        return tuple(loaded[sizes]["get_inputs"]()), {"number": str(sizes)}

    with torch.device("meta"), _WithoutMemory():
        count = len(loaded[1]["get_inputs"]())
    return Subject(
        name=path.stem,
        kernel=_AtEachSize(kernels),
        reference=_AtEachSize(references),
        make=make,
        sizes={"sizes": list(chosen)},
        listed=("sizes",),
        target=str(solution),
        kernel_source=str(solution),
        reference_source=str(path),
        saved="" if is_plain else fitting.AS_ITS_HARNESS,
        names=tuple(positional_names([kernels[1], references[1]], count)),
        shows_domain=False,
        may_be_empty=False,
        keeps_parameters=True,
        only_pytorch=not BUILDS_A_KERNEL.search(solution.read_text(errors="replace")),
        untried=_left_out(problem.sizes, chosen),
    )

"""A definition and a solution to it, as SOL-ExecBench and FlashInfer-Bench store them and call them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fkverify.declaring.comparing import benchmark_values, constants, fitting, solutions, workloads
from fkverify.declaring.comparing.fitting import Sizes
from fkverify.declaring.comparing.subject import OwnSizes, Subject
from fkverify.declaring.comparing.without_memory import ShapeRuns
from fkverify.declaring.comparing.workloads import SizesAndInputs
from fkverify.declaring.costs import TooCostly
from fkverify.errors import CannotVerify, one_line
from fkverify.records.dtypes import torch_dtype
from fkverify.records.files import disk, sources

_FREE_SIZES = (7, 1, 67, 130)  # without a workload: for a few rows, one, and past one tile and two
_MOST_STEPS = 1 << 9  # of a reference, to see whether it takes some sizes
_DEVICE = "the device"  # a tensor that says no more, for a definition that takes none
_MOST_AT_OWN_CONSTANTS = 1 << 26  # elements of all tensors, with each free size at 1. Twice as many take minutes.
_COST_OF_AN_OUTPUT = 4  # inputs: its exact value, its draws and its errors are all kept


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise CannotVerify(f"{path} is not {kind}: the key {error} is missing") from None
    except (TypeError, AttributeError, ValueError, ArithmeticError, NameError, SyntaxError, OSError) as error:
        raise CannotVerify(f"cannot read {path} as {kind}: {one_line(error)}") from None


def _dtype(spec: dict[str, Any]) -> torch.dtype:
    return torch_dtype("float4_e2m1fn_x2" if spec["dtype"] == "float4_e2m1" else spec["dtype"])


class _ReferenceCode(NamedTuple):
    run: Callable[..., Any]
    make_inputs: Callable[..., dict[str, Any]] | None


class _BenchmarkDefinition:
    """A problem: its sizes, its inputs and outputs, and its reference."""

    def __init__(self, path: Path) -> None:
        data = disk.read_json(path)
        with _reading(path, "a definition"):
            self.name, self.axes = str(data["name"]), dict(data["axes"])
            self.inputs, self.outputs = dict(data["inputs"]), dict(data["outputs"])
            self.free = [name for name, axis in self.axes.items() if axis["type"] == "var"]
            self.own_constants = {name: axis["value"] for name, axis in self.axes.items() if axis["type"] == "const"}
            self.constants = self.own_constants
            self.has_constraints = bool(data.get("constraints"))
            self.is_sampling = data.get("op_type") == "sampling"
            self.files = {"reference.py": data["reference"]}
            self.shapes(dict.fromkeys(self.free, 1))
            self.custom, self._restates = data.get("custom_inputs_entrypoint"), False
            self.own_code = self.code = self._loaded(self.constants)
        self._tensors = [name for name, spec in self.inputs.items() if spec["shape"] is not None]
        self.has_tensors, self._shape_runs = bool(self._tensors), ShapeRuns()

    def _fixed_sizes(self, given: Sizes) -> Sizes:
        """The constants, and the expressions of constants alone."""
        one, other = (self.all_sizes(dict.fromkeys(self.free, size) | given) for size in (1, 1 << 12))
        return {name: size for name, size in one.items() if size == other[name]}

    def restated(self, files: Mapping[str, str], given: Sizes) -> Mapping[str, str]:
        if not self._restates:
            return files
        return constants.restated(files, self._fixed_sizes(self.own_constants), self._fixed_sizes(given))

    def _loaded(self, given: Sizes) -> _ReferenceCode:
        file = solutions.unpacked(self.restated(self.files, given)) / "reference.py"
        return _ReferenceCode(
            sources.load(f"{file}:run"), sources.load(f"{file}:{self.custom}") if self.custom else None
        )

    def code_for(self, workload: SizesAndInputs) -> _ReferenceCode:
        return self.own_code if self.own_constants.items() <= workload.sizes.items() else self.code

    def all_sizes(self, free: Sizes) -> Sizes:
        """The value of every axis. `free` may have constants too. Expressions are run, as the reference is."""
        sizes = self.constants | free
        for name, axis in self.axes.items():
            if axis["type"] == "expr":
                sizes[name] = int(eval(axis["expression"], {}, sizes))
        return sizes

    def shapes(self, free: Sizes) -> dict[str, list[int]]:
        """The shapes of the inputs and outputs that are tensors."""
        sizes = self.all_sizes(free)
        tensors = {name: spec for name, spec in (self.inputs | self.outputs).items() if spec["shape"] is not None}
        return {name: [int(sizes.get(axis, axis)) for axis in spec["shape"]] for name, spec in tensors.items()}

    def elements(self, free: Sizes) -> int:
        return sum(map(math.prod, self.shapes(free).values()))

    def is_too_large(self) -> bool:
        shapes = self.shapes(dict.fromkeys(self.free, 1)).items()
        costs = (math.prod(shape) * (_COST_OF_AN_OUTPUT if name in self.outputs else 1) for name, shape in shapes)
        return sum(costs) > _MOST_AT_OWN_CONSTANTS

    def rejects(self, workload: SizesAndInputs) -> bool:
        """Whether the reference raises for these sizes. One that needs the values of its inputs does so for all."""
        shapes, scalars = self.shapes(workload.sizes), workload.scalars
        try:
            run = (self._loaded(workload.sizes) if self._restates else self.code).run
            with contextlib.suppress(TooCostly), self._shape_runs.run(_MOST_STEPS):
                tensors = {name: torch.empty(shapes[name], dtype=_dtype(self.inputs[name])) for name in self._tensors}
                run(*(tensors.get(name, scalars.get(name, 1.0)) for name in self.inputs))
        except Exception:
            return True
        return False

    def within_its_constants(self, workload: SizesAndInputs) -> SizesAndInputs:
        """A size that no shape has may be a position, as in a cache. It stays in the first half of one that shrank."""
        sizes, shapes = dict(workload.sizes), self.shapes(workload.sizes)
        for name, size in workload.sizes.items():
            if self.shapes(workload.sizes | {name: 2 * size + 1}) == shapes:
                ends = (now for key, now in self.constants.items() if now // 2 < size < self.own_constants[key] != now)
                sizes[name] = min([size, *(end // 2 for end in ends)])
        return replace(workload, sizes=sizes)

    def shrink_constants(self, least: SizesAndInputs, files: Mapping[str, str]) -> None:
        """Keeps those that the reference, a solution's `files` or a workload's scalar names.

        If that leaves too much, those shrink too which the code only repeats under their own names.
        """

        def numbers(*programs: Mapping[str, str]) -> set[float]:
            return set(least.scalars.values()).union(*map(constants.numbers_in, programs))

        named = numbers(self.files, files)
        self.constants = self._shrunk(least, named, held=named)
        if self.is_too_large():
            self.constants, self._restates = self.own_constants, True
            own = self._fixed_sizes(self.own_constants)
            without = [constants.restated(each, own, dict.fromkeys(own, 0)) for each in (self.files, files)]
            self.constants = self._shrunk(least, named, held=numbers(*without))
            self.code = self._loaded(self.constants)

    def _shrunk(self, least: SizesAndInputs, named: set[float], held: set[float]) -> Sizes:
        ones = dict.fromkeys(self.free, 1)
        can_tell = not self.rejects(least)

        def all_sizes(given: Sizes) -> Sizes:
            if can_tell and self.rejects(replace(least, sizes=least.sizes | given)):
                raise ValueError("the reference rejects them")
            return self.all_sizes(ones | given)

        return constants.shrunk(self.own_constants, all_sizes, lambda given: self.elements(ones | given), named, held)

    def without_a_workload(self) -> list[SizesAndInputs]:
        inputs = {}
        for name, spec in self.inputs.items():
            if spec["shape"] is None or not (self.custom or spec["dtype"].startswith(("float", "bfloat"))):
                raise CannotVerify(f"{self.name} does not say which values `{name}` has: give --inputs workload.jsonl")
            inputs[name] = {"type": "custom" if self.custom else "random"}
        return [SizesAndInputs(dict.fromkeys(self.free, size), inputs) for size in _FREE_SIZES]


class _Harness:
    """Makes a definition's arguments, and takes its results, as the benchmark of the solution does."""

    def __init__(self, definition: _BenchmarkDefinition, is_sol: bool, folder: Path, is_plain: bool) -> None:
        self._definition, self._is_sol, self._folder, self._is_plain = definition, is_sol, folder, is_plain

    def _random(self, name: str, shape: list[int] | None) -> Any:
        dtype = _dtype(spec := self._definition.inputs[name])
        if shape is None:
            return benchmark_values.by_dtype([], dtype).item()
        if self._is_plain:
            return benchmark_values.plain(shape, dtype)
        named = benchmark_values.by_name(name, spec.get("description") or "", shape, dtype) if self._is_sol else None
        values = benchmark_values.by_dtype(shape, dtype) if named is None else named
        return values.softmax(-1) if self._definition.is_sampling and name == "probs" else values

    def arguments(self, workload: SizesAndInputs) -> tuple[Any, ...]:
        definition, made = self._definition, workload.scalars
        shapes = definition.shapes(workload.sizes)
        if make_inputs := definition.code_for(workload).make_inputs:
            axes = workload.other_axes | definition.all_sizes(workload.sizes)
            made = make_inputs(axes | made, torch.device("cpu")) | made

        def argument(name: str, how: dict[str, Any]) -> Any:
            if how["type"] == "safetensors":
                return workloads.stored_tensor(self._folder, how["path"], how["tensor_key"])
            if how["type"] == "random":
                return self._random(name, shapes.get(name))
            if name not in made:
                raise CannotVerify(f"{definition.name} has no way to make `{name}`, of the type {how['type']!r}")
            return made[name]

        given = tuple(argument(name, workload.inputs.get(name, {"type": "random"})) for name in definition.inputs)
        return given if definition.has_tensors else (*given, torch.zeros(1, dtype=torch.bool))

    def destinations(self, workload: SizesAndInputs, device: torch.device) -> list[Tensor]:
        """The outputs that a solution is given to fill. SOL-ExecBench zeroes them, so its solutions may add to them."""
        shapes, make = self._definition.shapes(workload.sizes), torch.zeros if self._is_sol else torch.empty
        outputs = self._definition.outputs.items()
        return [make(shapes.get(name, []), dtype=_dtype(spec), device=device) for name, spec in outputs]

    def in_order(self, returned: Any, device: torch.device) -> list[Any]:
        """Results as a list of tensors. A dict is matched by name, and its other entries do not count."""
        outputs = self._definition.outputs
        if isinstance(returned, Mapping):
            returned = [returned.get(name) for name in outputs]
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        for at, (result, spec) in enumerate(zip(results, outputs.values(), strict=False)):
            if isinstance(result, int | float):
                results[at] = torch.tensor(result, dtype=_dtype(spec), device=device)
        return results


def _device(arguments: tuple[Any, ...]) -> torch.device:
    return next(argument.device for argument in arguments if isinstance(argument, Tensor))


def _own_sizes(
    definition: _BenchmarkDefinition, chooser: workloads.Chooser, chosen: list[SizesAndInputs]
) -> tuple[OwnSizes, dict[int, SizesAndInputs]]:
    """The largest workload that one run can afford and the largest of all, with their numbers."""
    shrunk = fitting.changes(definition.own_constants, definition.constants)
    nearest, largest = None if shrunk else chooser.largest_for_one_run(), chooser.largest()
    further = {fitting.NEAREST: nearest} if nearest and nearest not in chosen else {}
    if shrunk or largest not in chosen:
        further[fitting.OWN] = replace(largest, sizes=largest.sizes | definition.own_constants)
    own_sizes = OwnSizes(
        nearest={"workload": fitting.NEAREST} if fitting.NEAREST in further else None,
        nearest_described=fitting.describe(nearest.sizes) if nearest else "",
        exact={"workload": fitting.OWN} if fitting.OWN in further else None,
        shrunk_constants=shrunk,
    )
    return own_sizes, further


def subject(path: Path, definition_path: Path, workload_path: Path | None, is_plain: bool = False) -> Subject:
    """A solution against its definition. `is_plain` is for the cases of a run that lacks `AS_ITS_HARNESS`."""
    data, definition = disk.read_json(path), _BenchmarkDefinition(definition_path)
    with _reading(path, "a solution"):
        solution = solutions.Solution(data)
    if solution.definition != definition.name:
        raise CannotVerify(f"{path} solves {solution.definition}, and {definition_path} is {definition.name}")

    workload_path = workload_path or (None if is_plain else workloads.beside(definition_path, definition.name))
    with _reading(workload_path or definition_path, f"workloads of {definition.name}, one JSON object to a line"):
        given = workloads.read(workload_path, definition.free) if workload_path else definition.without_a_workload()
        is_fixed = definition.has_constraints or any(one.is_stored for one in given)
        is_too_large = definition.is_too_large()
    if is_too_large and not (is_fixed or is_plain):
        with _reading(path, "a solution"):
            definition.shrink_constants(given[0], solution.files)
    with _reading(workload_path or definition_path, f"workloads of {definition.name}"):
        chooser = workloads.Chooser(given, definition.free, definition.shapes, is_fixed, definition.rejects)
        chosen = chooser.as_first_chosen() if is_plain else chooser.chosen()
        chosen = {number: definition.within_its_constants(one) for number, one in chosen.items()}
    fitting.require_affordable(definition.name, definition.elements(chosen[1].sizes))
    own_sizes, further = _own_sizes(definition, chooser, list(chosen.values()))
    numbered = chosen | further
    harness = _Harness(definition, solution.is_for_sol, (workload_path or definition_path).resolve().parent, is_plain)
    with _reading(path, "a solution"):
        run = own_run = solution.entry_point()
        if (files := definition.restated(solution.files, definition.constants)) != solution.files:
            run = solutions.Solution(data, files).entry_point()

    # The workload's number is passed as text, which no case varies.
    def kernel(*arguments: Any, number: str) -> list[Any]:
        given, device = arguments[: len(definition.inputs)], _device(arguments)
        call = own_run if int(number) == fitting.OWN else run
        with solutions.without_cudnns_tf32():
            if not solution.takes_destinations:
                return harness.in_order(call(*given), device)
            call(*given, *(outputs := harness.destinations(numbered[int(number)], device)))
        return outputs

    def reference(*arguments: Any, number: str) -> list[Any]:
        code = definition.code_for(numbered[int(number)])
        with solutions.without_cudnns_tf32():
            return harness.in_order(code.run(*arguments[: len(definition.inputs)]), _device(arguments))

    kernel.__wrapped__ = run  # type: ignore[attr-defined]
    return Subject(
        name=definition.name,
        kernel=kernel,
        reference=reference,
        make=lambda workload: (harness.arguments(numbered[workload]), {"number": str(workload)}),
        sizes={"workload": list(chosen)},
        listed=("workload",),
        target=solution.name,
        kernel_source=str(path),
        reference_source=str(definition_path),
        inputs_source=str(workload_path or ""),
        saved="" if is_plain else fitting.AS_ITS_HARNESS,
        names=tuple(definition.inputs) if definition.has_tensors else (*definition.inputs, _DEVICE),
        output_names=tuple(definition.outputs),
        only_pytorch=solution.languages <= {"python", "pytorch", "triton"},
        own_sizes=None if is_plain else own_sizes,
        may_be_empty=False,
        untried=chooser.left_out(chosen),
    )

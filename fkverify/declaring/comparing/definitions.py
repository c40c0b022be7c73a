"""A definition and a solution to it, as SOL-ExecBench and FlashInfer-Bench store them."""

from __future__ import annotations

import atexit
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch

from fkverify.declaring.arguments import Arguments
from fkverify.declaring.comparing.subject import Subject
from fkverify.errors import CannotVerify, one_line
from fkverify.records.dtypes import torch_dtype
from fkverify.records.files import disk, sources

_MOST_ELEMENTS = 1 << 18  # in a tensor that can be shrunk, as for KernelBench
_MOST_WORKLOADS = 8
_FREE_SIZES = (7, 1, 67, 130)  # without a workload: for a few rows, one, and past one tile and two
_WORKLOAD = "workload"
Json = dict[str, Any]


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise CannotVerify(f"{path} is not {kind}: the key {error} is missing") from None
    except (TypeError, AttributeError, ValueError, OverflowError, NameError, SyntaxError, OSError) as error:
        raise CannotVerify(f"cannot read {path} as {kind}: {one_line(error)}") from None


def _unpacked(files: dict[str, str]) -> Path:
    """Triton reads a kernel's source from its file."""
    folder = Path(tempfile.mkdtemp(prefix="fkverify-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, content in files.items():
        if not (path := (folder / name).resolve()).is_relative_to(folder):
            raise ValueError(f"the source {name!r} lies outside the solution")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    return folder


class _BenchmarkDefinition:
    def __init__(self, path: Path) -> None:
        data = disk.read_json(path)
        with _reading(path, "a definition"):
            self.name, self.axes = str(data["name"]), dict(data["axes"])
            self.inputs, self.outputs = dict(data["inputs"]), dict(data["outputs"])
            self.free = [name for name, axis in self.axes.items() if axis["type"] == "var"]
            self._constraints = data.get("constraints") or []
            file = _unpacked({"reference.py": data["reference"]}) / "reference.py"
            self.shapes(self.bound(dict.fromkeys(self.free, 1)))
        self.run = sources.load(f"{file}:run")
        custom = data.get("custom_inputs_entrypoint")
        self._custom = sources.load(f"{file}:{custom}") if custom else None

    def bound(self, free: dict[str, int]) -> dict[str, int]:
        """Every axis. Expressions are run, as the reference beside them is."""
        sizes = free | {name: axis["value"] for name, axis in self.axes.items() if axis["type"] == "const"}
        for name, axis in self.axes.items():
            if axis["type"] == "expr":
                sizes[name] = int(eval(axis["expression"], {}, sizes))
        return sizes

    def shapes(self, sizes: dict[str, int]) -> dict[str, list[int]]:
        tensors = {name: spec for name, spec in (self.inputs | self.outputs).items() if spec["shape"] is not None}
        return {name: [int(sizes.get(axis, axis)) for axis in spec["shape"]] for name, spec in tensors.items()}

    def shrunk(self, workload: Json) -> Json:
        """Halves the largest free size of a tensor that is too large, unless other data may depend on it."""
        if self._constraints or any(given["type"] == "safetensors" for given in workload["inputs"].values()):
            return workload

        def largest(free: dict[str, int]) -> int:
            shapes, least = self.shapes(self.bound(free)), self.shapes(self.bound(dict.fromkeys(free, 1)))
            return max((math.prod(shape) for name, shape in shapes.items() if shape != least[name]), default=0)

        free = {name: workload["axes"][name] for name in self.free}
        while largest(free) > _MOST_ELEMENTS and max(free.values()) > 2:
            name = max(free, key=free.__getitem__)
            free[name] = (free[name] + 1) // 2
        return workload | {"axes": free}

    def without_a_workload(self) -> list[Json]:
        inputs = {}
        for name, spec in self.inputs.items():
            if spec["shape"] is None or not (self._custom or spec["dtype"].startswith(("float", "bfloat"))):
                raise CannotVerify(f"{self.name} does not say which values `{name}` has: give --inputs workload.jsonl")
            inputs[name] = {"type": "custom" if self._custom else "random"}
        return [{"axes": dict.fromkeys(self.free, size), "inputs": inputs} for size in _FREE_SIZES]

    def arguments(self, workload: Json, folder: Path) -> Arguments:
        sizes, given = self.bound(workload["axes"]), workload["inputs"]
        shapes = self.shapes(sizes)
        scalars = {name: how["value"] for name, how in given.items() if how["type"] == "scalar"}
        custom = self._custom(sizes | scalars, torch.device("cpu")) if self._custom else {}

        def argument(name: str, how: Json) -> Any:
            if how["type"] == "safetensors":
                return _stored(folder, how["path"], how["tensor_key"])
            if how["type"] == "random":
                return _random(shapes[name], _dtype(self.inputs[name]))
            if name not in (values := scalars | custom):
                raise CannotVerify(f"{self.name} has no way to make `{name}`, of the type {how['type']!r}")
            return values[name]

        return tuple(argument(name, given.get(name, {"type": "random"})) for name in self.inputs), {}

    def destinations(self, arguments: tuple[Any, ...], workloads: list[Json]) -> list[torch.Tensor]:
        """Those of the workload that the arguments' shapes fit."""
        tensors = {name: given for name, given in zip(self.inputs, arguments, strict=True) if torch.is_tensor(given)}
        for workload in workloads:
            shapes = self.shapes(self.bound(workload["axes"]))
            if all(list(tensor.shape) == shapes[name] for name, tensor in tensors.items()):
                device = next(iter(tensors.values())).device
                return [
                    torch.empty(shapes[name], dtype=_dtype(spec), device=device) for name, spec in self.outputs.items()
                ]
        raise NotImplementedError("no workload has these shapes")


def _dtype(spec: Json) -> torch.dtype:
    return torch_dtype(
        spec["dtype"].replace("float4_e2m1fn_x2", "float4_e2m1").replace("float4_e2m1", "float4_e2m1fn_x2")
    )


def _random(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    if "float4" in str(dtype):
        return torch.randint(0, 256, shape, dtype=torch.uint8).view(dtype)
    return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(0, 2, shape).to(dtype)


def _stored(folder: Path, name: str, key: str) -> torch.Tensor:
    """Its path starts at the data set's root, which is at or above the workload's folder."""
    for root in (folder, *folder.parents):
        if (root / name).is_file():
            with safetensors.safe_open(root / name, "pt") as file:
                return file.get_tensor(key)
    raise CannotVerify(f"the workload names {name}, which is not in {folder} or above it")


def _workloads(path: Path) -> list[Json]:
    """FlashInfer-Bench keeps each inside a trace."""
    with _reading(path, "workloads, one JSON object to a line"):
        lines = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        workloads = [line.get(_WORKLOAD, line) for line in lines]
        if not workloads:
            raise ValueError("it is empty")
        return [{"axes": dict(one["axes"]), "inputs": dict(one["inputs"])} for one in workloads]


def _entry_point(path: Path, solution: Json) -> Callable[..., Any]:
    spec, folder = solution["spec"], _unpacked({source["path"]: source["content"] for source in solution["sources"]})
    file, _, name = spec["entry_point"].partition("::")
    if file.endswith(".py"):
        return sources.load(f"{folder / file}:{name}")
    if not torch.cuda.is_available() or spec.get("binding") == "tvm-ffi":
        raise CannotVerify(f"{path} is in C++, which needs a GPU and a torch binding; emulation runs Triton")
    from torch.utils import cpp_extension  # importing it warns where there is no CUDA

    options = spec.get("compile_options") or {}
    built = cpp_extension.load(
        folder.name.replace("-", "_"),
        [str(source) for source in folder.rglob("*") if source.suffix in (".cu", ".cpp", ".cc")],
        extra_cflags=options.get("cflags"),
        extra_cuda_cflags=options.get("cuda_cflags", ["-O3", "--use_fast_math"]),
        extra_ldflags=options.get("ld_flags"),
        build_directory=str(folder),
    )
    return getattr(built, name)


def subject(path: Path, definition_path: Path, workload_path: Path | None) -> Subject:
    solution, definition = disk.read_json(path), _BenchmarkDefinition(definition_path)
    given = _workloads(workload_path) if workload_path else definition.without_a_workload()
    with _reading(workload_path or definition_path, f"workloads of {definition.name}"):
        distinct = list({repr(small): small for small in map(definition.shrunk, given)}.values())
        distinct.sort(key=lambda one: sum(map(math.prod, definition.shapes(definition.bound(one["axes"])).values())))
    workloads = distinct[:_MOST_WORKLOADS]
    with _reading(path, "a solution"):
        if solution["definition"] != definition.name:
            raise CannotVerify(f"{path} solves {solution['definition']}, and {definition_path} is {definition.name}")
        run, name = _entry_point(path, solution), str(solution["name"])
        takes_destinations = solution["spec"].get("destination_passing_style", True)
        languages = solution["spec"].get("languages") or [solution["spec"]["language"]]

    def with_destinations(*arguments: Any) -> list[torch.Tensor]:
        run(*arguments, *(outputs := definition.destinations(arguments, workloads)))
        return outputs

    with_destinations.__wrapped__ = run  # type: ignore[attr-defined]
    untried = {}
    if left := [one for one in given if one not in workloads]:
        ran = "; ".join(", ".join(f"{axis}={size}" for axis, size in one["axes"].items()) for one in workloads)
        untried[f"{len(left)} of {len(given)} workloads"] = f"they do not fit, or were shrunk; these ran: {ran}"
    folder = (workload_path or definition_path).resolve().parent
    return Subject(
        name=definition.name,
        kernel=with_destinations if takes_destinations else run,
        reference=definition.run,
        make=lambda workload: definition.arguments(workloads[workload - 1], folder),
        sizes={_WORKLOAD: list(range(1, len(workloads) + 1))},
        target=name,
        kernel_source=str(path),
        reference_source=str(definition_path),
        inputs_source=str(workload_path or ""),
        names=tuple(definition.inputs),
        output_names=tuple(definition.outputs),
        only_pytorch=set(languages) <= {"python", "pytorch", "triton"},
        may_be_empty=False,
        untried=untried,
    )

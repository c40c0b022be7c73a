"""Makes cases of the calls in a capture, and gives their tensors back when they run.

Such a case holds no values: each recipe names an entry of the file, and the seed is those entries' checksum.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fkverify import targets
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify, unknown
from fkverify.generating.space import Space
from fkverify.records import capture_file, dtypes, profiles
from fkverify.records.cases import Case, Recipe

_CAPTURED = "captured "  # starts a recipe's `values`, before the entry's key
_MOST_KEYS_SHOWN = 12  # in a message


class _CapturedCall(NamedTuple):
    keys: dict[str, str]  # for each tensor argument, the entry that holds it
    options: dict[str, Any]


class _Made(NamedTuple):
    case: Case
    can_fail: bool  # whether it could show an error: any kernel turns a tensor of NaN into NaN


def _checksum(tensors: Iterable[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy(), checksum)  # type: ignore[arg-type]
    return checksum


def _has_a_number(tensor: Tensor) -> bool:
    return bool(tensor.float().isfinite().any())


def values(case: Case) -> dict[str, Tensor]:
    """The tensors of a case that `cases` made."""
    assert case.file is not None
    stored = capture_file.read(Path(case.file)).tensors
    keys = {name: recipe.values.removeprefix(_CAPTURED) for name, recipe in case.tensors.items()}
    if any(key not in stored for key in keys.values()) or _checksum(stored[key] for key in keys.values()) != case.seed:
        raise CannotVerify(f"{case.file} has changed since this case was made")
    return {
        name: stored[keys[name]].reshape(recipe.shape).to(dtypes.torch_dtype(recipe.dtype)).contiguous()
        for name, recipe in case.tensors.items()
    }


@dataclass(frozen=True, kw_only=True)
class _Capture:
    """A file's contents, read as calls of one op."""

    op: Op
    path: Path
    stored: dict[str, Tensor]
    options: dict[str, Any]  # of all calls
    target_options: tuple[str, ...]  # those that the target's signature names

    def entries_by_call(self) -> dict[str, dict[str, str]]:
        """The entry that holds each argument, for each call. An entry with no call in its name serves them all."""
        arguments = [*self.op.meaning.positional, *self.op.meaning.defaults]
        for key in self.stored:
            if (name := key.rpartition(".")[2]) not in arguments:
                raise CannotVerify(f"{self.path}: {unknown(f'argument of {self.op.name}', name, arguments)}")
        labels = {key.rpartition(".")[0] for key in self.stored} - {""}
        in_order = sorted(labels, key=lambda label: (len(label), label))  # 9 before 10
        # A call's own entry comes later than a shared one, and so wins.
        return {
            label: {name: key for name in arguments for key in (name, f"{label}.{name}") if key in self.stored}
            for label in in_order or [""]
        }

    def _scalar_option(self, name: str, key: str) -> Any:
        tensor, default = self.stored[key], self.op.meaning.defaults[name]
        value = capture_file.as_option(tensor)
        if isinstance(value, Tensor):
            raise CannotVerify(f"{self.path}: the option {key} must be one number, and has shape {list(tensor.shape)}")
        if isinstance(default, float) and tensor.is_floating_point() and value == tensor.new_tensor(default).item():
            return default  # which the tensor could hold no better, and the target need not name
        return value

    def call(self, label: str, entries: dict[str, str]) -> _CapturedCall:
        """Parts a call's entries into tensors and options, and checks that the op and the target can take them."""
        meaning, path, named = self.op.meaning, self.path, self.target_options
        keys = {name: entries[name] for name in (*meaning.positional, *meaning.optional_tensors) if name in entries}
        scalars = {name: self._scalar_option(name, key) for name, key in entries.items() if name not in keys}
        given = self.options | scalars
        options = {name: value for name, value in given.items() if value != meaning.defaults[name] or name in named}
        if missing := [f"{label}.{name}".lstrip(".") for name in meaning.positional if name not in keys]:
            present = ", ".join(list(self.stored)[:_MOST_KEYS_SHOWN]) or "none"
            raise CannotVerify(f"{path} has no tensor {missing[0]!r}, which {meaning.name} needs; it has {present}")
        if unnamed := [name for name in (*options, *keys) if name in meaning.defaults and name not in named]:
            raise CannotVerify(f"{path} sets {unnamed[0]}, which the target's signature does not name")
        if meaning.pairwise and len({self.stored[keys[name]].shape for name in meaning.positional}) > 1:
            raise CannotVerify(f"{path}: {' and '.join(keys.values())} must have one shape")
        return _CapturedCall(keys, options)

    def own_dtype(self, call: _CapturedCall) -> str:
        """The dtype of a call's first float tensor."""
        tensors = (self.stored[key] for key in call.keys.values())
        dtype = next((dtypes.short_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()), "fp32")
        if dtype not in (supported := self.op.meaning.dtypes):
            raise CannotVerify(f"{self.path} is in {dtype}: choose one of {', '.join(supported)} with --dtype")
        return dtype

    def _recipes(self, call: _CapturedCall, dtype: str) -> dict[str, Recipe]:
        """Tensors take the ranks of the op's usual case, and `dtype` wherever that case has it."""
        space = Space(self.op, tuple(self.op.meaning.defaults), dtype, profiles.load("quick"), 0)
        with_every_option = space.option_combinations()[-1]  # so that it has the optional tensors too
        usual, recipes = space.case(space.usual(with_every_option)).tensors, {}
        for name, key in call.keys.items():
            tensor, rank, needs_floats = self.stored[key], len(usual[name].shape), usual[name].dtype != "int64"
            if tensor.is_floating_point() != needs_floats or tensor.is_complex() or tensor.layout != torch.strided:
                kind = "floats" if needs_floats else "integers"
                raise CannotVerify(f"{self.path}: {key} has dtype {tensor.dtype}, and {self.op.name} needs {kind}")
            if tensor.dim() > rank > 0:  # such as [batch, sequence, classes]
                tensor = tensor.flatten(0, -rank)
            recipes[name] = Recipe.of(list(tensor.shape), usual[name].dtype, _CAPTURED + key)
        return recipes

    def _plain_results(self, call: _CapturedCall, case: Case, tensors: dict[str, Tensor]) -> Sequence[Tensor]:
        """Plain PyTorch on the CPU finds the results' shapes, and what is wrong with the inputs."""
        try:
            plain = targets.load(self.op, "torch")
            args, keywords = plain.bind(self.op, case, tensors)
            results = plain.function(*args, **keywords)
        except Exception as error:
            shapes = ", ".join(f"{call.keys[name]} {recipe.shape}" for name, recipe in case.tensors.items())
            raise CannotVerify(f"{self.path}: {self.op.name} cannot take {shapes}: {error}") from None
        return results if isinstance(results, tuple | list) else [results]

    def case(self, call: _CapturedCall, dtype: str) -> _Made:
        case = Case(
            op=self.op.name,
            dtype=dtype,
            tensors=self._recipes(call, dtype),
            upstream={},  # filled in below, once the results' shapes are known
            options=call.options,
            requires_grad=[name for name in self.op.meaning.gradients if name in call.keys],
            seed=_checksum(self.stored[key] for key in call.keys.values()),
            file=str(self.path),
        )
        tensors = values(case)
        results = self._plain_results(call, case, tensors)
        for name, result in zip(self.op.meaning.output_names, results, strict=True):
            case.upstream[name] = Recipe.of(list(result.shape), dtype, "normal" if result.dim() else "ones")
        # Numbers in every input are enough: one bad row makes a mean NaN, and the other rows still have gradients.
        float_results = (result for result in results if result.is_floating_point())
        can_fail = all(map(_has_a_number, tensors.values())) or any(map(_has_a_number, float_results))
        return _Made(case, can_fail)


def cases(op: Op, file: str | os.PathLike[str], wanted: list[str] | None, named: tuple[str, ...]) -> list[Case]:
    """One for each call in the file, in its own dtype or in each that is `wanted`. `named` are the target's options."""
    path = Path(file)
    stored, header = capture_file.read(path)
    if header.op not in ("", op.name):
        raise CannotVerify(f"{path} is a capture of {header.op}, not of {op.name}")
    for name in header.options:
        if name not in op.meaning.defaults:
            raise CannotVerify(f"{path}: {unknown(f'option of {op.name}', name, op.meaning.defaults)}")
    capture = _Capture(op=op, path=path, stored=stored, options=header.options, target_options=named)
    made: list[_Made] = []
    for label, entries in capture.entries_by_call().items():
        call = capture.call(label, entries)
        made += [capture.case(call, dtype) for dtype in wanted or [capture.own_dtype(call)]]
    for dtype in dict.fromkeys(case.dtype for case, _ in made):
        if not any(can_fail for case, can_fail in made if case.dtype == dtype):
            raise CannotVerify(
                f"{path} verifies nothing in {dtype}: each call has a tensor that is empty, or all NaN or infinite"
            )
    return [case for case, _ in made]

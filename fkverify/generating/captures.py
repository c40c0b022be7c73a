"""Real tensors: `capture` records an op's inputs from a running model, and `check(inputs=...)` reads them.

A capture is a safetensors file. Its tensors are named `<call>.<argument>`, or just `<argument>` if there is one call.
Its metadata has `fkverify`: JSON with `format`, `op` and `options`. A `.pt` file holds a dict with the same names.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fkverify import ops, targets
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify, unknown
from fkverify.files import codec, disk
from fkverify.generating.space import Space
from fkverify.records import dtypes, profiles
from fkverify.records.cases import Case, Recipe
from fkverify.records.dtypes import torch_dtype

FORMAT = 1


@dataclass
class _Header:
    format: int = FORMAT
    op: str = ""
    options: dict[str, Any] = field(default_factory=dict)


def _as_option(value: Any) -> Any:
    """A safetensors file holds nothing but tensors, and models keep scalars in buffers."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() else value


class Recorder:
    """What `capture` gives. Call it with the op's own arguments, or `wrap` a function that takes them."""

    def __init__(self, op: Op, given: dict[str, Any], calls: int) -> None:
        self.op, self._most, self.tensors = op, calls, dict[str, list[Tensor]](defaultdict(list))
        self._names = (*op.meaning.positional, *op.meaning.optional_tensors)
        given = self._with_plain_options(given)
        self._require_known(given)
        self.options = {name: value for name, value in given.items() if name not in self._names}
        self._fixed = {name: value for name, value in given.items() if isinstance(value, Tensor)}

    def _with_plain_options(self, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value if name in self._names else _as_option(value) for name, value in given.items()}

    def _require_known(self, given: dict[str, Any]) -> None:
        for name, value in given.items():
            if name not in (*self._names, *self.op.meaning.defaults):
                raise CannotVerify(
                    unknown(
                        f"argument of {self.op.name}", name, [*self.op.meaning.positional, *self.op.meaning.defaults]
                    )
                )
            if name not in self._names and not isinstance(value, bool | int | float | str | None):
                raise CannotVerify(f"the option {name} must be a number, text or None, not {type(value).__name__}")

    def keep(self, name: str, value: Any) -> None:
        value = value[0] if isinstance(value, tuple) else value
        if not isinstance(value, Tensor):
            raise CannotVerify(f"{name} must be a tensor, not {type(value).__name__}")
        if len(self.tensors.setdefault(name, [])) < self._most:  # a copy: the model may go on to overwrite it
            self.tensors[name].append(value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        given = self._with_plain_options(
            dict(zip([*self.op.meaning.positional, *self.op.meaning.defaults], args, strict=False)) | kwargs
        )
        self._require_known(given)
        for name, value in given.items():
            if name in self._names:
                if value is not None:
                    self.keep(name, value)
            elif self.options.setdefault(name, value) != value:
                raise CannotVerify(
                    f"a capture holds one set of options, and {name} went from {self.options[name]} to {value}"
                )

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def recording(*args: Any, **kwargs: Any) -> Any:
            self(
                *args,
                **{name: value for name, value in kwargs.items() if name in (*self._names, *self.op.meaning.defaults)},
            )
            return function(*args, **kwargs)

        return recording

    def whole_calls(self) -> int:
        return min(
            (
                len(self.tensors.get(name, ()))
                for name in {*self.op.meaning.positional, *self.tensors} - set(self._fixed)
            ),
            default=1,
        )

    def save(self, path: Path) -> None:
        calls = range(self.whole_calls())
        tensors = {f"{call}.{name}": values[call] for name, values in self.tensors.items() for call in calls}
        tensors |= {name: value.detach().cpu().contiguous().clone() for name, value in self._fixed.items()}
        header = json.dumps(codec.encode(_Header(FORMAT, self.op.name, self.options)))
        disk.write_bytes(path, safetensors.torch.save(tensors, {"fkverify": header}))


@contextlib.contextmanager
def capture(op: str | Op, file: str | os.PathLike[str], /, *, calls: int = 8, **arguments: Any) -> Iterator[Recorder]:
    """Records the inputs of the op's first `calls` calls within this block into a safetensors `file`.

    Each keyword is one of the op's arguments: a module (or several) whose output it is, a tensor that all calls share,
    or an option's value. What was recorded is saved even if the block raises.
    """
    recorder, path = Recorder(ops.load(op), arguments, calls), Path(file).absolute()
    disk.require_writable(path)
    with contextlib.ExitStack() as stack:
        for name, source in arguments.items():
            if name in recorder.options or isinstance(source, Tensor | None):
                continue
            for module in source if isinstance(source, list | tuple) else [source]:
                if not isinstance(module, torch.nn.Module):
                    raise CannotVerify(
                        f"{name} must be a tensor or the module that gives it, not {type(module).__name__}"
                    )
                stack.enter_context(
                    module.register_forward_hook(lambda _, args, out, name=name: recorder.keep(name, out))
                )
        try:
            yield recorder
        finally:
            if recorder.whole_calls():
                recorder.save(path)
    if not recorder.whole_calls():
        missing = [name for name in recorder.op.meaning.positional if name not in (*recorder.tensors, *recorder._fixed)]
        raise CannotVerify(f"nothing was captured: the block gave no {', '.join(missing) or 'whole call'}")


def _read(path: Path) -> tuple[dict[str, Tensor], _Header]:
    if not path.is_file():
        raise CannotVerify(f"cannot read {path}: there is no such file")
    try:
        if path.suffix.lower() in (".pt", ".pth"):
            stored, header = torch.load(path, map_location="cpu", weights_only=True), {}
        else:
            with safetensors.safe_open(path, "pt") as file:
                stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                header = json.loads((file.metadata() or {}).get("fkverify", "{}"))
    except Exception as error:
        why = "it holds more than tensors, or is damaged" if "weights_only" in str(error) else f"it is damaged: {error}"
        raise CannotVerify(
            f"cannot read {path} as {'a .pt' if '.pt' in path.suffix else 'a safetensors'} file: {why[:200]}"
        ) from None
    if not isinstance(stored, dict) or not all(isinstance(name, str) for name in stored):
        raise CannotVerify(f"{path} must hold a dict of tensors by name, and holds a {type(stored).__name__}")
    for name, value in stored.items():
        if not isinstance(value, Tensor | bool | int | float | str | None):
            raise CannotVerify(f"{path}: {name} must be a tensor, a number, text or None, not {type(value).__name__}")
    disk.require_known_format(header, path, FORMAT)
    decoded = codec.decode(_Header, header, str(path))
    decoded.options |= {
        name: value for name, value in stored.items() if isinstance(value, bool | int | float | str | None)
    }
    return {name: value.detach() for name, value in stored.items() if isinstance(value, Tensor)}, decoded


_reader: ContextVar[Callable[[Path], tuple[dict[str, Tensor], _Header]]] = ContextVar("reader", default=_read)


@contextlib.contextmanager
def read_once() -> Iterator[None]:
    """Within this block the cases of one file share one reading of it."""
    token = _reader.set(functools.lru_cache(maxsize=1)(_read))
    try:
        yield
    finally:
        _reader.reset(token)


def values(case: Case) -> dict[str, Tensor]:
    """The tensors of a case that `cases` made."""
    assert case.file is not None
    stored = _reader.get()(Path(case.file))[0]
    found = {name: stored.get(recipe.values.removeprefix("captured ")) for name, recipe in case.tensors.items()}
    if any(each is None for each in found.values()) or _checksum(found) != case.seed:  # type: ignore[arg-type]
        raise CannotVerify(f"{case.file} has changed since this case was made")
    return {
        name: each.reshape(case.tensors[name].shape).to(torch_dtype(case.tensors[name].dtype)).contiguous()
        for name, each in found.items()
        if each is not None
    }


def _checksum(tensors: dict[str, Tensor]) -> int:
    parts = (each.contiguous().flatten().view(torch.uint8).numpy() for each in tensors.values())
    return functools.reduce(lambda value, part: zlib.crc32(part, value), parts, 0)  # type: ignore[arg-type]


def _case(
    op: Op, path: Path, keys: dict[str, str], stored: dict[str, Tensor], options: dict[str, Any], dtype: str
) -> tuple[Case, bool]:
    """Tensors take the ranks of the op's usual case, and `dtype` wherever that case has it.

    Also gives whether the case can show an error: any kernel turns a tensor of NaN into NaN.
    """
    space = Space(op, tuple(op.meaning.defaults), dtype, profiles.load("quick"), 0)
    usual, recipes = space.case(space.usual(space.option_combinations()[-1])).tensors, {}
    for name, key in keys.items():
        tensor, like = stored[key], usual[name]
        if (
            tensor.is_floating_point() != (like.dtype != "int64")
            or tensor.is_complex()
            or tensor.layout != torch.strided
        ):
            kind = "integers" if like.dtype == "int64" else "floats"
            raise CannotVerify(f"{path}: {key} has dtype {tensor.dtype}, and {op.name} needs {kind}")
        tensor = tensor.flatten(0, -len(like.shape)) if tensor.dim() > len(like.shape) > 0 else tensor
        recipes[name] = Recipe.of(list(tensor.shape), like.dtype, f"captured {key}")
    case = Case(
        op=op.name,
        dtype=dtype,
        tensors=recipes,
        upstream={},
        options=options,
        requires_grad=list(op.meaning.gradients),
        seed=_checksum({name: stored[key] for name, key in keys.items()}),
        file=str(path),
    )
    tensors = values(case)
    try:  # plain PyTorch on the CPU finds the results' shapes, and what is wrong with the inputs
        plain = targets.load(op, "torch")
        args, keywords = plain.bind(op, case, tensors)
        results = plain.function(*args, **keywords)
    except Exception as error:
        shapes = ", ".join(f"{keys[name]} {recipe.shape}" for name, recipe in recipes.items())
        raise CannotVerify(f"{path}: {op.name} cannot take {shapes}: {error}") from None
    results = results if isinstance(results, tuple | list) else [results]
    for name, result in zip(op.meaning.output_names, results, strict=True):
        case.upstream[name] = Recipe.of(list(result.shape), dtype, "normal" if result.dim() else "ones")
    # A result of NaN alone is not enough: one bad row makes a mean NaN, and the other rows still have gradients.
    is_void = not all(map(_has_a_number, tensors.values())) and not any(map(_has_a_number, _floats(results)))
    return case, not is_void


def _has_a_number(tensor: Tensor) -> bool:
    return bool(tensor.float().isfinite().any())


def _floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _calls(op: Op, path: Path, stored: dict[str, Tensor]) -> dict[str, dict[str, str]]:
    """For each call, the entry that holds each of its arguments. An entry with no call in its name serves them all."""
    arguments = [*op.meaning.positional, *op.meaning.defaults]
    for key in stored:
        if (name := key.rpartition(".")[2]) not in arguments:
            raise CannotVerify(f"{path}: {unknown(f'argument of {op.name}', name, arguments)}")
    names = sorted({key.rpartition(".")[0] for key in stored} - {""}, key=lambda each: (len(each), each))
    return {
        call: {name: key for name in arguments for key in (name, f"{call}.{name}") if key in stored}
        for call in names or [""]
    }


def _scalar_option(op: Op, path: Path, key: str, tensor: Tensor) -> Any:
    value = _as_option(tensor)
    if isinstance(value, Tensor):
        raise CannotVerify(f"{path}: the option {key} must be one number, and has shape {list(tensor.shape)}")
    default = op.meaning.defaults[key.rpartition(".")[2]]
    if isinstance(default, float) and tensor.is_floating_point() and value == tensor.new_tensor(default).item():
        return default  # which the tensor could hold no better, and the target need not name
    return value


def cases(op: Op, file: str | os.PathLike[str], wanted: list[str] | None, named: tuple[str, ...]) -> list[Case]:
    """One for each call in the file, in its own dtype or in each that is `wanted`. `named` are the target's options."""
    path = Path(file)
    stored, header = _reader.get()(path)
    if header.op not in ("", op.name):
        raise CannotVerify(f"{path} is a capture of {header.op}, not of {op.name}")
    for name in header.options:
        if name not in op.meaning.defaults:
            raise CannotVerify(f"{path}: {unknown(f'option of {op.name}', name, op.meaning.defaults)}")
    found = []
    for call, entries in _calls(op, path, stored).items():
        keys = {
            name: entries[name] for name in (*op.meaning.positional, *op.meaning.optional_tensors) if name in entries
        }
        scalars = {
            name: _scalar_option(op, path, key, stored[key]) for name, key in entries.items() if name not in keys
        }
        given = header.options | scalars
        options = {name: value for name, value in given.items() if value != op.meaning.defaults[name] or name in named}
        if missing := [f"{call}.{name}".lstrip(".") for name in op.meaning.positional if name not in keys]:
            present = ", ".join(list(stored)[:12]) or "none"
            raise CannotVerify(f"{path} has no tensor {missing[0]!r}, which {op.name} needs; it has {present}")
        if unnamed := [name for name in (*options, *keys) if name in op.meaning.defaults and name not in named]:
            raise CannotVerify(f"{path} sets {unnamed[0]}, which the target's signature does not name")
        if op.meaning.pairwise and len({stored[keys[name]].shape for name in op.meaning.positional}) > 1:
            raise CannotVerify(f"{path}: {' and '.join(keys.values())} must have one shape")
        own = next(
            (dtypes.short_name(stored[key].dtype) for key in keys.values() if stored[key].is_floating_point()), "fp32"
        )
        if wanted is None and own not in op.meaning.dtypes:
            raise CannotVerify(f"{path} is in {own}: choose one of {', '.join(op.meaning.dtypes)} with --dtype")
        found += [_case(op, path, keys, stored, options, dtype) for dtype in wanted or [own]]
    for dtype in dict.fromkeys(case.dtype for case, _ in found):
        if not any(can_fail for case, can_fail in found if case.dtype == dtype):
            raise CannotVerify(
                f"{path} verifies nothing in {dtype}: each call has a tensor that is empty, or all NaN or infinite"
            )
    return [case for case, _ in found]

"""Finds a subject from what `compare` was given, or from what a run kept of that."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import pickle
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.arguments import Arguments, signature_of
from fkverify.declaring.comparing import definitions, kernelbench, sizes
from fkverify.declaring.comparing.subject import Subject
from fkverify.errors import CannotVerify, one_line
from fkverify.records import capture_file
from fkverify.records.files import sources
from fkverify.records.results import Check

Function = Callable[..., Any]
_MOST_SAVED = 4 << 20  # bytes of an example that a run file holds


def _saved(arguments: Arguments) -> str:
    """An example as text for a run file.

    It is empty if that is too large, or holds more than tensors and plain data.
    """
    with contextlib.suppress(pickle.PickleError, AttributeError, TypeError, CannotVerify):
        torch.save(arguments, buffer := io.BytesIO())
        if buffer.tell() <= _MOST_SAVED:
            _restored(text := base64.b64encode(zlib.compress(buffer.getvalue(), 1)).decode())
            return text
    return ""


def _restored(text: str) -> Arguments:
    try:
        return torch.load(io.BytesIO(zlib.decompress(base64.b64decode(text))), map_location="cpu", weights_only=True)
    except Exception as error:
        raise CannotVerify(f"the run's example cannot be read: {one_line(error)}") from None


def _as_arguments(given: Any, kwargs: Mapping[str, Any], functions: list[Function]) -> Arguments:
    """A dict names the arguments. They are then passed by position, since the two may call them differently."""
    if isinstance(given, Tensor):
        return (given,), dict(kwargs)
    if isinstance(given, tuple | list):
        return tuple(given), dict(kwargs)
    if not isinstance(given, Mapping):
        raise CannotVerify(f"an example is a tuple of arguments or a dict of them, not a {type(given).__name__}")
    signatures = list(filter(None, map(signature_of, functions)))
    for signature in signatures:
        with contextlib.suppress(TypeError):
            bound = signature.bind(**given, **kwargs)
            return bound.args, bound.kwargs
    if signatures:
        raise CannotVerify(f"the example has {', '.join(map(str, given))}, which do not fit {signatures[0]}")
    return (), {**given, **kwargs}


def _function(given: Any, role: str, caller: str) -> tuple[Function, str, str]:
    """The function that was given or named, with its name and its source."""
    is_named = isinstance(given, str | os.PathLike)
    function = sources.load(os.fspath(given)) if is_named else given
    if hasattr(function, "arg_names") and hasattr(function, "warmup"):
        raise CannotVerify(f"the {role} is a Triton kernel: give the Python function that launches it")
    if isinstance(function, type) and issubclass(function, torch.nn.Module | torch.autograd.Function):
        raise CannotVerify(f"the {role} is the class {function.__name__}: give an instance of it, or its `apply`")
    if not callable(function):
        raise CannotVerify(f"the {role} must be a function or a module, not a {type(function).__name__}")
    if is_named:
        return function, os.fspath(given), os.fspath(given)
    name, source = sources.name_of(function)
    for home in (caller, "torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft"):
        source = source or sources.global_name(function, home)
    return function, name, source


def _op_name(*targets: str) -> str:
    names = [name for target in targets for name in reversed(target.rpartition(":")[2].split("."))]
    return next((name for name in names if name not in ("<lambda>", "apply", "partial")), "kernel")


def of(kernel: Any, reference: Any, args: Any, kwargs: Any = None, allowed: Any = None, caller: str = "") -> Subject:
    """The first three may be the things themselves, or say where they are. `caller` is a module that may name them."""
    suffixes = [Path(given).suffix.lower() for given in (kernel, reference) if isinstance(given, str | os.PathLike)]
    if suffixes == [".json", ".json"]:
        return definitions.subject(Path(kernel), Path(reference), args and Path(args))
    if suffixes == [".py", ".py"] and args is None:
        return kernelbench.subject(Path(kernel), Path(reference))
    if args is None:
        raise CannotVerify(
            "compare needs an example: a tuple of arguments, a file of them, or a function that makes one"
        )
    if not isinstance(kwargs := kwargs or {}, Mapping):
        raise CannotVerify(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    kernel, target, kernel_source = _function(kernel, "kernel", caller)
    reference, reference_name, reference_source = _function(reference, "reference", caller)
    inputs_source, chosen = "", sizes.chosen(allowed)
    if isinstance(args, str | os.PathLike) and (Path(args).exists() or ":" not in os.fspath(args)):
        args, inputs_source = capture_file.entries_of(Path(args)), os.fspath(args)
    elif isinstance(args, str) or callable(args):
        args, _, inputs_source = _function(args, "maker of inputs", caller)
        _require_sizes_fit(args, chosen)
    if chosen and not callable(args):
        raise CannotVerify("with `sizes`, the example must be a function of them that makes the arguments")

    def make(**named: int) -> Arguments:
        return _as_arguments(args(**named) if callable(args) else args, kwargs, [kernel, reference])

    if inputs_source:  # a replay imports the function, and needs only the keywords
        saved = _saved(((), dict(kwargs)))
    else:
        saved = "" if callable(args) else _saved(make())
    return Subject(
        name=_op_name(target, reference_name),
        kernel=kernel,
        reference=reference,
        make=make,
        sizes=chosen,
        listed=sizes.listed(allowed),
        is_fixed=not callable(args),
        target=target,
        kernel_source=kernel_source,
        reference_source=reference_source,
        inputs_source=inputs_source,
        saved=saved,
    )


def with_example(subject: Subject, arguments: Arguments) -> Subject:
    """The same kernel and reference, with another plain example."""
    plain = replace(subject, sizes={}, listed=(), is_fixed=True, inputs_source="")
    return replace(plain, make=lambda: arguments, saved=_saved(arguments))


def _require_sizes_fit(function: Function, chosen: Mapping[str, Any]) -> None:
    try:
        if signature := signature_of(function):
            signature.bind(**chosen)
    except TypeError as error:
        raise CannotVerify(
            f"the sizes ({', '.join(chosen) or 'none'}) do not fit the maker of inputs: {error}"
        ) from None


def of_check(check: Check, target: Any = None) -> Subject:
    """The subject of a stored comparison. This imports the code that the run names."""
    stored = check.comparison
    assert stored is not None
    if not (kernel := target or check.target_source):
        raise CannotVerify(f"the run does not say where to import {check.target} from: give --target")
    if not stored.reference:
        raise CannotVerify(
            f"the run does not say where the reference of {check.op} is: name it at a module's top level"
        )
    if stored.reference.lower().endswith((".py", ".json")):
        if not isinstance(kernel, str | os.PathLike):
            raise CannotVerify(f"{check.op} is a benchmark's problem, so its target must be a solution's file")
        solution, problem, is_plain = Path(kernel), Path(stored.reference), not stored.saved
        if problem.suffix.lower() == ".py":
            return kernelbench.subject(solution, problem, is_plain)
        return definitions.subject(solution, problem, Path(stored.inputs) if stored.inputs else None, is_plain)
    if not stored.saved:
        raise CannotVerify(
            f"the run does not hold the example of {check.op}, which is over {_MOST_SAVED >> 20} MiB or not plain "
            "data: give compare a file, or a function at a module's top level that makes it"
        )
    args, kwargs = _restored(stored.saved)
    return of(kernel, stored.reference, stored.inputs or args, kwargs, stored.sizes)

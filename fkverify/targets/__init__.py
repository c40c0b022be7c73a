"""Finds a target by its name. The modules here give other libraries' kernels each op's signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fkverify.declaring.target import Target as Target
from fkverify.errors import CannotVerify, unknown
from fkverify.records.files import sources

if TYPE_CHECKING:
    from fkverify.declaring.op import Op


def _named_options(op: Op, name: str, function: Callable[..., Any]) -> tuple[str, ...]:
    is_module = hasattr(function, "forward") and hasattr(function, "parameters")
    try:
        signature = inspect.signature(function.forward if is_module else function)  # type: ignore[attr-defined]
    except (TypeError, ValueError):  # built in: it gets the tensors alone
        return ()
    keywords = {p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    options = tuple(option for option in op.meaning.defaults if option in keywords)
    try:
        signature.bind(*op.meaning.positional, **dict.fromkeys(options))
    except TypeError as error:
        expected = ", ".join(
            [*op.meaning.positional, *(f"{option}={value!r}" for option, value in op.meaning.defaults.items())]
        )
        raise CannotVerify(f"{name} cannot be called as {op.name}({expected}): {error}") from None
    return options


def load(op: Op, target: str | Callable[..., Any] | None = None) -> Target:
    if target is None or target == "ours":
        if not op.catalogue.ours:
            raise CannotVerify(f"{op.name} has no kernel of ours: name a target, such as path/file.py:function")
        target = op.catalogue.ours[0]
    if not isinstance(target, str):
        function, (name, source) = target, sources.name_of(target)
    elif target in op.catalogue.targets or ":" in target:
        found = op.catalogue.targets.get(target, target)
        function, name, source = sources.load(found) if isinstance(found, str) else found, target, target
    else:
        known = unknown(f"target of {op.name}", target, op.catalogue.targets)
        raise CannotVerify(f"{known}, package.module:function or path/file.py:function")
    if hasattr(function, "arg_names") and hasattr(function, "warmup"):
        raise CannotVerify(f"{name} is a Triton kernel: name the Python function that launches it")
    if not callable(function):
        raise CannotVerify(f"the target must be a function, and {name} is a {type(function).__name__}")
    return Target(name, source, function, _named_options(op, name, function), source in op.catalogue.ours)

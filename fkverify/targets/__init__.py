"""A target is the callable under test. The modules here give other libraries' kernels each op's signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fkverify.errors import CannotVerify, unknown
from fkverify.files import sources

if TYPE_CHECKING:
    from fkverify.declaring.op import Op
    from fkverify.records.cases import Case


@dataclass(frozen=True)
class Target:
    name: str
    source: str  # empty if it cannot be loaded again
    function: Callable[..., Any]
    options: tuple[str, ...]  # those of the op that its signature names
    ours: bool = False

    def bind(self, op: Op, case: Case, tensors: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of a case's call."""
        arguments = op.bind(case, tensors)
        return tuple(arguments[name] for name in op.meaning.positional), {
            name: arguments[name] for name in self.options
        }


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

"""A target is the callable under test. The modules here give other libraries' kernels each op's signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fkverify import schema, sources
from fkverify.errors import CannotVerify

if TYPE_CHECKING:
    from fkverify.cases import Case
    from fkverify.op import Op


@dataclass(frozen=True)
class Target:
    name: str
    source: str  # empty if it cannot be loaded again
    function: Callable[..., Any]
    options: tuple[str, ...]  # those of the op that its signature names
    ours: bool = False

    def bind(self, op: Op, case: Case, tensors: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of a case's call."""
        options = {name: tensors.get(name, case.options.get(name, op.options[name])) for name in self.options}
        return tuple(tensors[name] for name in op.inputs), options


def _named_options(op: Op, name: str, function: Callable[..., Any]) -> tuple[str, ...]:
    is_module = hasattr(function, "forward") and hasattr(function, "parameters")
    try:
        signature = inspect.signature(function.forward if is_module else function)  # type: ignore[attr-defined]
    except (TypeError, ValueError):  # built in: it gets the tensors alone
        return ()
    keywords = {p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    options = tuple(option for option in op.options if option in keywords)
    try:
        signature.bind(*op.inputs, **dict.fromkeys(options))
    except TypeError as error:
        expected = ", ".join([*op.inputs, *(f"{option}={value!r}" for option, value in op.options.items())])
        raise CannotVerify(f"{name} cannot be called as {op.name}({expected}): {error}") from None
    return options


def load(op: Op, target: str | Callable[..., Any] | None = None) -> Target:
    if target is None or target == "ours":
        if not op.ours:
            raise CannotVerify(f"{op.name} has no kernel of ours: name a target, such as path/file.py:function")
        target = op.ours[0]
    if not isinstance(target, str):
        function, (name, source) = target, sources.name_of(target)
    elif target in op.targets or ":" in target:
        found = op.targets.get(target, target)
        function, name, source = sources.load(found) if isinstance(found, str) else found, target, target
    else:
        known = schema.unknown(f"target of {op.name}", target, op.targets)
        raise CannotVerify(f"{known}, package.module:function or path/file.py:function")
    if hasattr(function, "arg_names") and hasattr(function, "warmup"):
        raise CannotVerify(f"{name} is a Triton kernel: name the Python function that launches it")
    if not callable(function):
        raise CannotVerify(f"the target must be a function, and {name} is a {type(function).__name__}")
    return Target(name, source, function, _named_options(op, name, function), source in op.ours)

"""A target is the callable under test."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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

"""Replaces the `forward` of one module, so that each copy of the module still computes with its own weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from transformers import PreTrainedModel


class _PortableMethod(partial[Any]):
    """A function bound to a module. A bound method would be pickled by its name, which the module does not have."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _bound, (self.func, *self.args)

    @property
    def __signature__(self) -> inspect.Signature:
        """The signature of the class's `forward`, from which `Trainer` and `generate` learn what a model takes."""
        (module,) = self.args
        return inspect.signature(MethodType(type(module).forward, module))


def _bound(function: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    """Within a layer it must be a bound method, or `torch.compile` would compile each layer afresh."""
    return (_PortableMethod if isinstance(module, PreTrainedModel) else MethodType)(function, module)


def replace(module: nn.Module, function: Callable[..., Any]) -> None:
    """Replaces one module's `forward`. `function` takes the module first."""
    hooks = {"_replicate_for_data_parallel": partial(_replicate, module), "__getstate__": partial(_state, module)}
    vars(module).update(hooks, forward=_bound(function, module))


def ours(module: nn.Module) -> Callable[..., Any] | None:
    """The function that `replace` gave the module, if it still has it."""
    function = getattr(module.forward, "__func__", None) or getattr(module.forward, "func", None)
    return function if getattr(function, "__module__", "").startswith("fkverify.kernels.") else None


def _state(module: nn.Module) -> dict[str, Any]:
    state, function = type(module).__getstate__(module), ours(module)
    return state | {"forward": _PortableMethod(function, module)} if function else state


def _replicate(module: nn.Module) -> nn.Module:
    """`DataParallel` copies a module's attributes as they are, which would leave `forward` bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    if function := ours(module):
        replace(replica, function)
    return replica


def with_globals(function: Any, changes: Mapping[str, Callable[[Any], Any]], renamed: Mapping[str, str]) -> Any:
    """A copy of `function`, and of its decorators, that sees its globals through `changes`, by their names.

    In place of each attribute in `renamed`, it reads the other.
    """
    names, cells, code = function.__globals__, function.__closure__, function.__code__.replace()
    if inner := getattr(function, "__wrapped__", None):
        changed = CellType(with_globals(inner, changes, renamed))
        cells = tuple(changed if cell.cell_contents is inner else cell for cell in cells)
    else:
        names = names | {name: change(names[name]) for name, change in changes.items() if name in names}
        del names["__name__"]  # by which torch.compile would look the globals up in the module
        code = code.replace(co_names=tuple(renamed.get(each, each) for each in code.co_names))
    copy = FunctionType(code, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

"""Patches a module that a program may import later, without importing it for every program."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], contextlib.AbstractContextManager[Any]]


class _Finder:
    """Lets the other finders find a module, and calls those who wait for it once it has run."""

    def __init__(self) -> None:
        self.waiting: list[tuple[str, Callable[[ModuleType], Any]]] = []
        self._is_asking = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if self._is_asking or not any(name == awaited for awaited, _ in self.waiting):
            return None
        self._is_asking = True
        try:
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader, spec.loader.exec_module)
        return spec

    def _execute(self, loader: Any, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        del loader.exec_module  # it may serve other modules too
        execute(module)
        for awaited, imported in list(self.waiting):
            if awaited == module.__name__:
                imported(module)


_finder = _Finder()


def after_import(name: str, imported: Callable[[ModuleType], Any]) -> Callable[[], None]:
    """Calls `imported` once the module has run, or now if it has. Returns what cancels that."""
    if sys.modules.get(name):
        imported(sys.modules[name])
        return lambda: None
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.waiting.append(entry := (name, imported))
    return functools.partial(_finder.waiting.remove, entry)


@contextlib.contextmanager
def once_imported(name: str, patch: Patch) -> Iterator[None]:
    """The patch lasts from the import, or from now if that is past, to the block's end."""
    with contextlib.ExitStack() as stack:
        stack.callback(after_import(name, lambda module: stack.enter_context(patch(module))))
        yield


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within the block, the function or method `name` calls `wrapper` with the real one and then its arguments."""
    own, real = vars(owner).get(name), getattr(owner, name)
    setattr(owner, name, functools.wraps(real)(lambda *args, **kwargs: wrapper(real, *args, **kwargs)))
    try:
        yield
    finally:
        setattr(owner, name, own) if own else delattr(owner, name)

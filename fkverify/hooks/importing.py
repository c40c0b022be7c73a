"""Patches a module that a program may import later, without importing it for every program."""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], contextlib.AbstractContextManager[Any]]


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, imported: Callable[[ModuleType], Any]) -> None:
        self._name, self._imported = name, imported

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._imported(module)

            spec.loader.exec_module = execute_and_patch
        return spec


@contextlib.contextmanager
def once_imported(name: str, patch: Patch) -> Iterator[None]:
    """The patch lasts from the import, or from now if that is past, to the block's end."""
    with contextlib.ExitStack() as stack:
        if name in sys.modules:
            stack.enter_context(patch(sys.modules[name]))
        else:
            sys.meta_path.insert(0, finder := _Finder(name, lambda module: stack.enter_context(patch(module))))
            stack.callback(sys.meta_path.remove, finder)
        yield

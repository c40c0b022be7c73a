"""Gives quack's cache of compiled kernels other contents in emulation.

Its keys do not say what a kernel was compiled for, and what it reads from disk cannot be compiled again.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

MODULE = "quack.cache"
_stored: dict[tuple[Path, FunctionType], dict[Any, Any]] = {}


def _cached_functions() -> set[Any]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("quack.") and module]
    functions = (value for module in modules for value in vars(module).values() if isinstance(value, FunctionType))
    return {function for function in functions if isinstance(vars(function).get("cache"), dict)}


def _exchange(function: Any, contents: dict[Any, Any]) -> dict[Any, Any]:
    before = dict(function.cache)
    function.cache.clear()
    function.cache.update(contents)
    return before


@contextlib.contextmanager
def kept_in(folder: Path, cache: ModuleType) -> Iterator[None]:
    if str(folder) == cache.CACHE_DIR:  # an outer block has done it
        yield
        return
    outside = {function: _exchange(function, _stored.get((folder, function), {})) for function in _cached_functions()}
    try:
        with mock.patch.object(cache, "CACHE_DIR", str(folder)):
            yield
    finally:
        for function in _cached_functions():
            _stored[folder, function] = _exchange(function, outside.get(function, {}))

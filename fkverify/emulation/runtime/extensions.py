"""A program's CUDA C++ library: one build for a real GPU if there is one, and one for each GPU that is emulated."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fkverify.emulation.runtime import builds, calls, flags, native
from fkverify.emulation.runtime.recipes import BuildRecipe
from fkverify.errors import CannotVerify
from fkverify.hooks import activity

Opener = Callable[[Path, bool], Any]  # loads a build for emulation, and is told whether it is the first of any kind
_opened: dict[Path, Any] = {}  # a library runs its initialisers once in a process


class CudaLibrary:
    def __init__(self, recipe: BuildRecipe, open_: Opener, real: Any = None) -> None:
        """Without a `real` build, the likeliest is made now."""
        self.recipe, self._open, self._real, self._emulated = recipe, open_, real, dict[str, Any]()
        self.has_real, self.first_path = real is not None, Path()
        self.first = real if self.has_real else self.build()
        self.parameter_names = functools.cache(recipe.parameter_names)

    def build(self) -> Any:
        """The one that suits now."""
        if self.is_real_now():
            return self._real
        if not calls.is_emulating() and self._emulated:
            return next(iter(self._emulated.values()))
        all_flags = [flag for unit in self.recipe.units for flag in unit.flags]
        gpu = calls.gpu() if calls.is_emulating() else flags.likely_gpu(all_flags)
        if gpu.name not in self._emulated:
            with calls.counting():
                path = builds.library(self.recipe, gpu)
                if path not in _opened:
                    native.load()
                    with calls.native({}), _explaining_what_it_lacks(self.recipe.name):
                        _opened[path] = self._open(path, not (self.has_real or self._emulated))
            self.first_path = self.first_path if self._emulated else path
            self._emulated[gpu.name] = _opened[path]
        return self._emulated[gpu.name]

    def is_real_now(self) -> bool:
        return self.has_real and not calls.is_emulating()


def call_on_the_gpu(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What a real build launches is not seen, so each call counts as a launch."""
    result = function(*args, **kwargs)
    activity.report(activity.Activity(launches=1))
    return result


@contextlib.contextmanager
def _explaining_what_it_lacks(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError) as error:
        raise CannotVerify(f"cannot load {name}, as it was built for emulation: {error.__cause__ or error}") from None

"""What our own kernels need in order to be audited like any other target."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from fkverify.kernels import _host

PACKAGES = ("fkverify.kernels",)  # they lie inside the verifier's package, and are no part of the verifier


def _nothing(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    """An entry point may return a launch, to be called in its turn."""
    return _nothing


class _LaunchesNothing:
    """Stands for a module of CuTe DSL kernels, whatever its entry points are called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return _nothing


def _forget_the_gpu() -> None:
    """The host code caches what `torch.cuda` told it."""
    for value in vars(_host).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Within this block no CuTe DSL kernel of ours runs, and what they learn of the GPU does not outlast it.

    The audit catches Triton's launches by itself. It reads these kernels from their PTX, which `ours_cute` makes.
    """
    real = _host.cute_module

    def stand_in(folder: str) -> Any:
        module_or_reason = real(folder)
        return module_or_reason if isinstance(module_or_reason, str) else _LaunchesNothing()

    _forget_the_gpu()
    try:
        with mock.patch.object(_host, "cute_module", stand_in):
            yield
    finally:
        _forget_the_gpu()

"""Runs a Triton function with other source text."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import triton

from fkverify.errors import CannotVerify


@contextlib.contextmanager
def rewritten(function: Any, source: str, callers: Sequence[Any], names: Mapping[str, Any]) -> Iterator[None]:
    """A block in which emulation and offline compiles see `source`. Meanwhile `names` are globals of its module."""
    if not (hasattr(function, "_unsafe_update_src") and hasattr(function, "hash")):
        raise CannotVerify(f"Triton {triton.__version__} is not supported: a kernel's source cannot be replaced")

    def install(text: str) -> None:
        function._unsafe_update_src(text)
        for each in callers:
            each.hash = None

    original = function.src
    with mock.patch.dict(function.fn.__globals__, names):
        install(source)
        try:
            yield
        finally:
            install(original)

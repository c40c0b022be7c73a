"""Makes autocast for "cuda" reach the CPU tensors that stand for a GPU's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.amp import autocast_mode

_ENTER, _EXIT, _CAST = torch.autocast.__enter__, torch.autocast.__exit__, autocast_mode._cast


def _enter(context: Any) -> Any:
    if context.device == "cuda":
        before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        vars(context).setdefault("cpu_states", []).append(before)  # a decorator's context is entered recursively
        _set_for_the_cpu(context._enabled, context.fast_dtype)
    return _ENTER(context)


def _exit(context: Any, *error: Any) -> Any:
    if states := vars(context).get("cpu_states"):
        _set_for_the_cpu(*states.pop())
    return _EXIT(context, *error)


def _set_for_the_cpu(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)


def _cast(value: Any, device_type: str, dtype: torch.dtype) -> Any:
    """For `custom_fwd(cast_inputs=...)`."""
    return _CAST(value, "cpu" if device_type == "cuda" else device_type, dtype)


@contextlib.contextmanager
def following_cuda() -> Iterator[None]:
    with (
        mock.patch.multiple(torch.autocast, __enter__=_enter, __exit__=_exit),
        mock.patch.object(autocast_mode, "_cast", _cast),
    ):
        yield

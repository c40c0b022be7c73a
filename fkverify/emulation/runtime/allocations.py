"""Notes the tensors that C++ makes, which have no Python object, and treats its `empty` ones as Python's are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fkverify.emulation.core import tables
from fkverify.emulation.runtime import calls, memory
from fkverify.hooks import extension_ops, trees
from fkverify.hooks.fake_device import placement

_with_backward_passes: list[Path] = []


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, name: str) -> Tensor:
    """A check watches what `torch.empty_strided` gives, for results that are never written and stores around them."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if tables.storage_range(tensor).start % memory.ALIGNMENT:
        tensor = memory.aligned(tensor)
    calls.current().add(f"{name}()", tensor := placement.made(tensor, "empty"))
    return tensor


def _noting(name: str, result: Any) -> Any:
    if calls.current().is_in_cuda:
        return result
    is_empty = name.removeprefix("new_").startswith("empty") and isinstance(result, Tensor)
    if is_empty and result.is_cpu and result.layout == torch.strided and result.numel():
        return empty(result.shape, result.stride(), result.dtype, name)
    for _, leaf in trees.flattened(result)[0]:
        if isinstance(leaf, Tensor):
            calls.current().add(f"{name}()", leaf)
    return result


@contextlib.contextmanager
def in_native_call(arguments: Mapping[str, Any]) -> Iterator[None]:
    """`calls.native`, for code that uses ATen."""
    with calls.native(arguments), extension_ops.replacing_results(_noting):
        yield


def follow_backward_passes_of(library: Path) -> None:
    """Notes a library that has a backward pass in C++.

    Autograd calls a backward pass in C++ by itself, past any Python function of the extension's.
    """
    if extension_ops.has_a_backward_pass(library):
        _with_backward_passes.append(library)


def around_backward(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with in_native_call({}) if _with_backward_passes else contextlib.nullcontext():
        return real(*args, **kwargs)

"""Calls a compiled CuTe DSL function with as little Python as can be, since a small call is all host time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from cutlass import Float32, cute

_loaded: list[Any] = []  # a compiled function's kernels last only as long as it does


def fake_anchor() -> Any:
    """What to compile the first parameter against.

    TVM-FFI finds the current stream from a tensor argument. One that is never read serves for that, and the real ones
    go as addresses: viewing each as a matrix would take longer than the launch.
    """
    return cute.runtime.make_fake_compact_tensor(Float32, (1,))


def anchored(compiled: Any, device: int) -> Callable[..., None]:
    """Takes the arguments after the anchor, by position. It is TVM-FFI's function, less the wrappers for keywords."""
    _loaded.append(compiled)
    anchor = torch.zeros(1, dtype=torch.float32, device=torch.device("cuda", device) if device >= 0 else "cpu")
    return partial(compiled.__tvm_ffi_object__(), anchor)

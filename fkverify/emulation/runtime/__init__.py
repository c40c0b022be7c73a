"""Runs the host code of CUDA C++ and CuTe DSL programs, unchanged, against a stand-in for CUDA's runtime.

Each launch reaches the PTX machine as plain data. Nothing is built or patched for a language until a program uses it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

from fkverify.emulation.runtime import (
    allocations,
    bindings,
    calls,
    cute,
    ffi_libraries,
    memory,
    native,
    torch_extensions,
    torch_ops,
)
from fkverify.hooks import builders, extension_ops, importing
from fkverify.hooks.architecture import Architecture


@contextlib.contextmanager
def standing_in(gpu: Architecture) -> Iterator[None]:
    try:
        with (
            calls.emulating(gpu),
            importing.once_imported("cuda.bindings.driver", bindings.served),
            importing.once_imported("cuda.bindings.runtime", bindings.served),
            importing.once_imported("cutlass", partial(cute.emulated, gpu)),
            importing.once_imported("torch.utils.cpp_extension", torch_extensions.emulated),
            importing.once_imported("tvm_ffi", ffi_libraries.emulated),
            builders.preferring_recipes(),
            torch_ops.emulated(),
            extension_ops.around_backward_passes(allocations.around_backward),
        ):
            native.tell_whether_emulating()
            yield
    finally:
        native.tell_whether_emulating()
        memory.release()

"""Asks Triton's compiler what a kernel needs of a GPU, and stands in for the kernel that it would have loaded."""

from __future__ import annotations

import contextlib
import json
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

from triton._C import libtriton
from triton.runtime import _allocation
from triton.runtime.errors import OutOfResources

from fkverify.errors import LaunchRefused
from fkverify.hooks.launches import FRONT_END, Source, Specialised, backend_of, cached

_DESCRIPTOR_BYTES = 128  # of a CUtensorMap, which is also its alignment


class TooLarge(OutOfResources, LaunchRefused):  # type: ignore[misc]
    """A kernel that does not fit. It is also Triton's own error, which autotuners and wrappers catch."""


class Needs(NamedTuple):
    shared_bytes: int
    tensor_memory_columns: int


class _Allocated(Exception):
    pass


def _allocate(kernel: Specialised) -> Needs:
    """Runs the compiler until it has placed every buffer. The way on through LLVM is most of its time."""
    backend, context, stages = backend_of(kernel.target), libtriton.ir.context(), dict[str, Any]()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    source = Source(kernel.kernel, kernel.signature, kernel.constants, kernel.hints)
    builders = backend.get_codegen_implementation(kernel.options), backend.get_module_map()
    module = source.make_ir(kernel.target, kernel.options, *builders, context)
    backend.add_stages(stages, kernel.options, source.language)

    def stop(passes: Any, *args: Any) -> None:
        passes.run(module, "allocate")
        raise _Allocated

    vendor = libtriton.nvidia if kernel.target.backend == "cuda" else libtriton.amd
    with FRONT_END, mock.patch.object(vendor.passes.ttgpuir, "add_to_llvmir", stop), contextlib.suppress(_Allocated):
        for stage in ("ttir", "ttgir", "llir"):
            module = stages[stage](module, {})
    return Needs(module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size") or 0)


def needs(kernel: Specialised) -> Needs:
    """The resources that a kernel needs, which are kept in Triton's own cache."""
    text = cached("needs.json", lambda: json.dumps(_allocate(kernel)), kernel.target, kernel.key(), kernel.hints)
    return Needs(*json.loads(text))


def aligned(kernel: Specialised) -> Specialised:
    """The kernel as if every pointer and integer were a multiple of 16."""
    hint = backend_of(kernel.target).parse_attr("D")
    return replace(kernel, hints={path: hint for path in kernel.hints if path not in kernel.constants})


def allocate_descriptors(count: int) -> None:
    """A kernel that makes tensor descriptors writes them to memory from `triton.set_allocator`'s function."""
    allocator = _allocation._allocator.get()
    if isinstance(allocator, _allocation.NullAllocator):
        raise LaunchRefused(
            "Kernel requires a runtime memory allocation for its tensor descriptors, but no allocator was set. "
            "Use triton.set_allocator to specify an allocator."
        )
    allocator(count * _DESCRIPTOR_BYTES, _DESCRIPTOR_BYTES, 0)

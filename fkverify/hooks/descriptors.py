"""Has a kernel assert the alignment that the copy engine needs of the tensor descriptors that it makes.

Emulation turns descriptors into plain pointers, which would work at any address.
"""

from __future__ import annotations

import contextlib
from typing import Any
from unittest import mock

import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language.semantic import TritonSemantic

ALIGNMENT = 16  # bytes, of the base and of every stride but the last
MISALIGNED_BASE = f"a tensor descriptor's base must be aligned to {ALIGNMENT} bytes"
MISALIGNED_STRIDE = f"a tensor descriptor's strides must be multiples of {ALIGNMENT} bytes"
_MAKE = TritonSemantic.make_tensor_descriptor


def has_copy_engine(target: GPUTarget) -> bool:
    """Whether descriptors go to a copy engine (TMA). On other GPUs Triton too uses plain pointers."""
    return target.backend == "cuda" and target.arch >= 90


def _make_asserting(semantic: Any, base: Any, *args: Any, **kwargs: Any) -> Any:
    def require_multiple(value: Any, step: int, message: str) -> None:
        low_bits = semantic.and_(semantic.cast(value, tl.int64), semantic.make_scalar(step - 1, tl.int64))
        semantic.builder.create_assert(semantic.equal(low_bits, semantic.make_scalar(0, tl.int64)).handle, message)

    descriptor = _MAKE(semantic, base, *args, **kwargs)
    require_multiple(base, ALIGNMENT, MISALIGNED_BASE)
    for stride in list(descriptor.strides)[:-1]:
        require_multiple(stride, ALIGNMENT * 8 // base.dtype.element_ty.primitive_bitwidth, MISALIGNED_STRIDE)
    return descriptor


def asserted(target: GPUTarget) -> contextlib.AbstractContextManager[Any]:
    """A block in which Triton's front end adds those assertions."""
    if not has_copy_engine(target):
        return contextlib.nullcontext()
    return mock.patch.object(TritonSemantic, "make_tensor_descriptor", _make_asserting)

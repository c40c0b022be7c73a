"""Compiles a Triton or Gluon kernel to PTX, as its launch on a GPU would."""

from __future__ import annotations

from typing import Any

import triton

from fkverify.hooks.launches import Specialised

_compiled: dict[tuple[Any, ...], tuple[str, Any]] = {}


def is_gluon(kernel: Specialised) -> bool:
    return bool(kernel.kernel.is_gluon())


def compiled(kernel: Specialised) -> tuple[str, Any]:
    """Its PTX, and Triton's metadata: its name, warps, shared memory, scratch memory and tensor descriptors."""
    key = kernel.target, kernel.key(), repr(kernel.hints)
    if key not in _compiled:
        if is_gluon(kernel):
            from triton.experimental.gluon._runtime import GluonASTSource

            source = GluonASTSource(kernel.kernel, kernel.signature, kernel.constants, kernel.hints)
            result = triton.compile(source, target=kernel.target, options=kernel.options.__dict__)
        else:
            result = kernel.compile()
        _compiled[key] = result.asm["ptx"], result.metadata
    return _compiled[key]

"""Compiles a Triton or Gluon kernel to PTX, as its launch on a GPU would."""

from __future__ import annotations

import json
from types import SimpleNamespace
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars

from fkverify.hooks.launches import Specialised, cached

_compiled: dict[tuple[Any, ...], tuple[str, Any]] = {}


def is_gluon(kernel: Specialised) -> bool:
    return bool(kernel.kernel.is_gluon())


def _compile(kernel: Specialised) -> str:
    if is_gluon(kernel):
        from triton.experimental.gluon._runtime import GluonASTSource

        source = GluonASTSource(kernel.kernel, kernel.signature, kernel.constants, kernel.hints)
        result = triton.compile(source, target=kernel.target, options=kernel.options.__dict__)
    else:
        result = kernel.compile()
    return json.dumps([result.asm["ptx"], result.metadata._asdict()], default=vars)


def compiled(kernel: Specialised) -> tuple[str, Any]:
    """Its PTX, and Triton's metadata: its name, warps, shared memory, scratch memory and tensor descriptors."""
    key = kernel.target, kernel.key(), repr(kernel.hints)
    if key not in _compiled:
        ptx, metadata = json.loads(cached("ptx.json", lambda: _compile(kernel), key, get_cache_invalidating_env_vars()))
        _compiled[key] = ptx, SimpleNamespace(**metadata)
    return _compiled[key]

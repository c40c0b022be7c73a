"""The machine's compiled loop. Numba compiles it once on a host, and its machine code is kept on disk.

`state` has the records that it shares with Python, and needs no Numba. `load` gives its one entry point.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
from collections.abc import Callable
from functools import cache

from fkverify.emulation.ptx import native

_SOURCES = ("ptx/engine/*.py", "arithmetic/compiled/*.py")


def _as_ir(name: str) -> str:
    if sys.stderr.isatty():
        print("fkverify: compiling the PTX machine for this host; it takes half a minute, once", file=sys.stderr)
    return str(importlib.import_module(f"{__name__}.entry").as_ir(name))


@cache
def address() -> int:
    return native.function("engine", _SOURCES, _as_ir)


@cache
def load() -> Callable[[int, int, int, int], int]:
    """The compiled engine. It takes the address of a `MachineState`, a `Request` and two numbers."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(address())

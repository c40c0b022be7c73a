"""The hot loops, which Numba compiles to vector code. Each is tested against a slow and obvious version.

Loading Numba takes most of a second, so a module of this folder is imported when it is first used.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fkverify.emulation.arithmetic.compiled import arithmetic as arithmetic
    from fkverify.emulation.arithmetic.compiled import products as products
    from fkverify.emulation.arithmetic.compiled import special as special


def __getattr__(name: str) -> ModuleType:
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")

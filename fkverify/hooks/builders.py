"""Takes over the calls that build kernels, from `import fkverify` on: a module often builds its own as it is imported.

Nothing is imported until such a call is made.
"""

from __future__ import annotations

import functools
import pkgutil
from types import ModuleType
from typing import Any

from fkverify.hooks import importing

# A module, a function in it, and what is called in its place, with the real one and then its arguments.
HANDLERS = (("cutlass.base_dsl.compiler", "CompileCallable._compile", "fkverify.hooks.cute_functions:remembering"),)


def _divert(name: str, handler: str, module: ModuleType) -> None:
    *owners, attribute = name.split(".")
    owner = functools.reduce(getattr, owners, module)
    if real := getattr(owner, attribute, None):  # a program that only imports fkverify must work with any release

        @functools.wraps(real)
        def diverted(*args: Any, **kwargs: Any) -> Any:
            return pkgutil.resolve_name(handler)(real, *args, **kwargs)

        setattr(owner, attribute, diverted)


def take_over() -> None:
    for module, name, handler in HANDLERS:
        importing.after_import(module, functools.partial(_divert, name, handler))

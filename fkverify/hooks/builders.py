"""Takes over the calls that build kernels, from `import fkverify` on: a module often builds its own as it is imported.

Nothing is imported until such a call is made.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from fkverify.hooks import importing

_TORCH, _FFI = "fkverify.emulation.runtime.torch_extensions", "fkverify.emulation.runtime.ffi_libraries"
# A module, a function in it, and what is called in its place, with the real one and then its arguments.
HANDLERS = (
    ("cutlass.base_dsl.compiler", "CompileCallable._compile", "fkverify.hooks.cute_functions:remembering"),
    ("torch.utils.cpp_extension", "_get_build_directory", f"{_TORCH}:build_directory"),
    ("torch.utils.cpp_extension", "_jit_compile", f"{_TORCH}:jit_compile"),
    ("tvm_ffi.cpp.extension", "_build_impl", f"{_FFI}:build"),
    ("tvm_ffi.cpp.extension", "load_module", f"{__name__}:load_ffi_module"),
    ("tvm_ffi", "load_module", f"{__name__}:load_ffi_module"),
    ("flashinfer.jit.core", "JitSpec.build_and_load", f"{_FFI}:build_and_load"),
    ("sglang.kernels.jit.utils.compile.loader", "_find_prebuilt", f"{_FFI}:find_prebuilt"),
)
RECIPE_IMPORTER = f"{_TORCH}:import_recipe"
RECIPE_SUFFIX = ".fkverify.json"  # of what `setup.py` leaves in place of an extension that it builds for emulation

# By the path of a library that TVM-FFI has built: what makes its module, given what would load the library.
ffi_modules: dict[str, Callable[[Callable[[], Any]], Any]] = {}


def load_ffi_module(real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    load = functools.partial(real, path, *args, **kwargs)
    return ffi_modules[os.fspath(path)](load) if os.fspath(path) in ffi_modules else load()


def _torchs_loader() -> FrameType | None:
    """The running `load` or `load_inline`."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = (frame for frame in frames if frame.f_globals.get("__name__") == "torch.utils.cpp_extension")
    return next((frame for frame in own if frame.f_code.co_name in ("load", "load_inline")), None)


def is_writing_cuda_sources() -> bool:
    return bool((loader := _torchs_loader()) and loader.f_locals.get("cuda_sources"))


class _RecipeFinder:
    """Imports an extension from its recipe."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        files = (os.path.join(folder, name.rpartition(".")[2] + RECIPE_SUFFIX) for folder in path or sys.path)
        file = next(filter(os.path.isfile, files), None)
        return importlib.machinery.ModuleSpec(name, self, origin=file) if file else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> Any:
        return pkgutil.resolve_name(RECIPE_IMPORTER)(Path(str(spec.origin)))

    def exec_module(self, module: ModuleType) -> None: ...


@contextlib.contextmanager
def preferring_recipes() -> Iterator[None]:
    """Within this block an extension is imported from its recipe.

    Otherwise a recipe is imported only where there is no real build.
    """
    sys.meta_path.insert(0, finder := _RecipeFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def _divert(name: str, handler: str, module: ModuleType) -> None:
    *owners, attribute = name.split(".")
    owner = functools.reduce(getattr, owners, module)
    if real := getattr(owner, attribute, None):  # a program that only imports fkverify must work with any release

        @functools.wraps(real)
        def diverted(*args: Any, **kwargs: Any) -> Any:
            return pkgutil.resolve_name(handler)(real, *args, **kwargs)

        setattr(owner, attribute, diverted)


def take_over() -> None:
    sys.meta_path.append(_RecipeFinder())
    for module, name, handler in HANDLERS:
        importing.after_import(module, functools.partial(_divert, name, handler))

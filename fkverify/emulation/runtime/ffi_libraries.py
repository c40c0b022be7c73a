"""CUDA C++ libraries that are called through TVM-FFI: those of `tvm_ffi.cpp`, FlashInfer and SGLang."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fkverify.emulation.runtime import calls, extensions, ffi, recipes
from fkverify.emulation.runtime.extensions import CudaLibrary
from fkverify.emulation.runtime.recipes import BuildRecipe, TranslationUnit
from fkverify.hooks import builders, importing
from fkverify.hooks.untraced import untraced


class FfiModule:
    """Stands for a `tvm_ffi.Module`. Its functions call the build that suits."""

    def __init__(self, library: CudaLibrary) -> None:
        self._library = library

    def get_function(self, name: str) -> Callable[..., Any]:
        self._library.first.get_function(name)  # it raises if there is none

        @untraced
        def call(*args: Any) -> Any:
            function = self._library.build().get_function(name)
            if self._library.is_real_now():
                return extensions.call_on_the_gpu(function, *args)
            return ffi.call(ffi.allocating(function), self._library.parameter_names(name), args, {})

        return call

    __getitem__ = get_function

    def __getattr__(self, name: str) -> Any:
        is_a_function = self._library.first.implements_function(name)
        return self.get_function(name) if is_a_function else getattr(self._library.first, name)


def _open(path: Path, is_the_first: bool) -> Any:
    import tvm_ffi

    return inspect.unwrap(tvm_ffi.load_module)(str(path))


def _linking_tvm_ffi() -> tuple[str, ...]:
    from tvm_ffi import libinfo

    folder = Path(libinfo.find_libtvm_ffi()).parent
    return f"-L{folder}", f"-Wl,-rpath,{folder}", "-ltvm_ffi"


def _has_a_gpu() -> bool:
    return not calls.is_emulating() and torch.cuda.is_available()


def build(real: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    """Stands for `_build_impl` of `tvm_ffi.cpp`. `load_module` then knows the path that it returns."""
    from tvm_ffi import libinfo

    given = inspect.signature(real).bind(*args, **kwargs).arguments
    sources = [given["sources"]] if isinstance(given["sources"], str) else given["sources"] or ()
    sources = [os.path.abspath(each) for each in sources]
    is_a_library = given.get("output") is None and given.get("backend") in (None, "cuda") and not torch.version.hip
    # A host with no GPU may be building for one that has, and then names that GPU.
    is_real = _has_a_gpu() or ("TVM_FFI_CUDA_ARCH_LIST" in os.environ and not calls.is_emulating())
    if not (any(map(recipes.is_cuda, sources)) and is_a_library) or given.get("embed_cubin"):
        return real(*args, **kwargs)

    def words(name: str) -> list[str]:
        return shlex.split(" ".join(given[name] or ()))

    if not given.get("need_lock", True):  # `build_inline` holds the lock
        sources = list(map(recipes.kept_inline_source, sources))
    folders = [libinfo.find_include_path(), libinfo.find_dlpack_include_path(), *(given["extra_include_paths"] or ())]
    standard = "-std=c++20" if "-std=c++20" in inspect.getsource(inspect.getmodule(real) or real) else "-std=c++17"
    common = [standard, *(f"-I{os.path.abspath(folder)}" for folder in folders)]
    units = recipes.units(sources, common + words("extra_cflags"), common + words("extra_cuda_cflags"))
    recipe = BuildRecipe(given["name"], units, (*words("extra_ldflags"), *_linking_tvm_ffi()))
    return _known_to_load_module(recipe, real(*args, **kwargs) if is_real else None)


def _known_to_load_module(recipe: BuildRecipe, real_path: str | None) -> str:
    """The path of the library, for which `tvm_ffi.load_module` will give an `FfiModule`."""
    if real_path:
        builders.ffi_modules[real_path] = lambda load: FfiModule(CudaLibrary(recipe, _open, load()))
        return real_path
    module = FfiModule(library := CudaLibrary(recipe, _open))
    builders.ffi_modules[str(library.first_path)] = lambda load: module
    return str(library.first_path)


def find_prebuilt(real: Callable[..., Path | None], *, spec: Any, scope: Path) -> Path | None:
    """Stands for the function with which SGLang looks for a library before it builds one."""
    found = None if calls.is_emulating() else real(spec=spec, scope=scope)
    if not (found or calls.is_emulating()):
        return None
    ninja = sys.modules[real.__module__].ninja.generate(spec)
    host, cuda, link = (
        shlex.split("".join(re.findall(rf"^{name} = (.*)", ninja, re.M)).replace("$$", "$"))
        for name in ("cxxflags", "cudaflags", "ldflags")
    )
    units = spec.translation_units()
    sources = [each.filename if each.source is None else recipes.kept(each.filename, each.source) for each in units]
    recipe = BuildRecipe(spec.module_args[0], recipes.units(sources, host, cuda), (*link, *_linking_tvm_ffi()))
    return Path(_known_to_load_module(recipe, str(found) if found else None))


def _refusing_machine_code(real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
    is_known = os.fspath(path) in builders.ffi_modules or not Path(path).is_file()
    if not is_known and b".nv_fatbin" in Path(path).read_bytes():
        calls.lack(f"a way to run {path}, which was built for a real GPU")
    return real(path, *args, **kwargs)


def emulated(tvm_ffi: ModuleType) -> contextlib.AbstractContextManager[None]:
    return importing.wrapped(tvm_ffi, "load_module", _refusing_machine_code)


def build_and_load(real: Callable[[Any], Any], spec: Any) -> Any:
    """Stands for that method of FlashInfer's `JitSpec`."""
    adapt = getattr(spec, "post_load_adapter", None)
    if not hasattr(spec, "get_compile_commands") or (adapt and not calls.is_emulating()):
        return real(spec)
    units = []
    for entry in spec.get_compile_commands():
        _, *words = shlex.split(entry["command"])
        units.append(TranslationUnit(entry["file"], tuple(word for word in words if word != entry["file"])))
    recipe = BuildRecipe(spec.name, tuple(units), (*(spec.extra_ldflags or ()), *_linking_tvm_ffi()))
    module = FfiModule(CudaLibrary(recipe, _open, real(spec) if _has_a_gpu() else None))
    return adapt(module) if adapt else module

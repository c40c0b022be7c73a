"""torch's CUDA extensions in emulation: those of `load`, `load_inline` and a `setup.py`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import os
import shlex
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any
from unittest import mock

import torch

from fkverify.emulation.runtime import allocations, builds, calls, compilers, extensions, recipes, torch_ops
from fkverify.emulation.runtime.extensions import CudaLibrary
from fkverify.emulation.runtime.recipes import BuildRecipe
from fkverify.hooks import activity, builders, importing
from fkverify.hooks.untraced import untraced

_scratch_folders: dict[str, tempfile.TemporaryDirectory[str]] = {}
_usual_folders: set[str] = set()
_imported_names: set[str] = set()


def _recipe(
    name: str, sources: Sequence[str], common: list[str], host: list[str], cuda: list[str], link: list[str]
) -> BuildRecipe:
    """An extension's recipe, with the flags that torch adds to the program's own."""
    from torch.utils import cpp_extension

    common = [f"-DTORCH_EXTENSION_NAME={name.rpartition('.')[2]}", "-DTORCH_API_INCLUDE_EXTENSION_H", *common]
    common += ["-isystem", sysconfig.get_path("include", scheme="posix_prefix")]
    standard = "-std=c++20" if "-std=c++20" in inspect.getsource(cpp_extension) else "-std=c++17"
    cuda = cuda if any(flag.startswith(("-std", "--std")) for flag in cuda) else [standard, *cuda]
    libraries = Path(torch.__file__).with_name("lib")
    link = [*link, f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    units = recipes.units(sources, [*common, standard, *host], [*common, *cpp_extension.COMMON_NVCC_FLAGS, *cuda])
    return BuildRecipe(name, units, tuple(link), uses_torch=True)


def _import(name: str, path: Path, is_the_first: bool) -> ModuleType:
    """pybind11 3 gives the module that it made before, if it is asked for the same name again."""
    if name in _imported_names or not is_the_first:
        name = f"build_{path.parent.name}.{name}"
    _imported_names.add(name)
    spec: Any = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _dispatching(library: CudaLibrary, owner: Any, path: tuple[str, ...]) -> Callable[..., Any]:
    """Stands for the function at `path` in the module. A method belongs to its object, and so to the first build."""
    first = getattr(owner, path[-1])

    @functools.wraps(first)
    @untraced
    def call(*args: Any, **kwargs: Any) -> Any:
        if library.is_real_now():
            return extensions.call_on_the_gpu(first, *args, **kwargs)
        if isinstance(owner, type) and library.has_real:
            calls.lack(f"a way to call a C++ class that was built for a real GPU, as {owner.__name__} was")
        function = first if isinstance(owner, type) else functools.reduce(getattr, path, library.build().module)
        names = ["self"] * isinstance(owner, type) + library.parameter_names(path[-1])
        with allocations.in_native_call(calls.named(names, args, kwargs)):
            return function(*args, **kwargs)

    call.__qualname__ = ".".join(path)  # pybind11's is that of a type of its own
    vars(call)["fkverify_is_native"] = True
    return call


def _facade(library: CudaLibrary, module: ModuleType, path: tuple[str, ...] = ()) -> ModuleType:
    """A module like `module`, whose functions call the build that suits."""
    facade = ModuleType(module.__name__)
    for name, value in vars(module).items():
        if isinstance(value, BuiltinFunctionType):
            value = _dispatching(library, module, (*path, name))
        elif isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{name}":
            value = _facade(library, value, (*path, name))
        elif type(value).__name__ == "pybind11_type":
            for method in [each for each, kind in vars(value).items() if type(kind).__name__ == "instancemethod"]:
                if not method.startswith("_") or method in ("__init__", "__call__"):
                    setattr(value, method, _dispatching(library, value, (method,)))
        setattr(facade, name, value)
    return facade


def _load(recipe: BuildRecipe, is_python_module: bool, load_real: Callable[[], Any] | None = None) -> Any:
    def open_(path: Path, is_the_first: bool) -> torch_ops.ExtensionBuild:
        allocations.follow_backward_passes_of(path)
        load = functools.partial(_import, recipe.name, is_the_first=is_the_first) if is_python_module else _load_ops
        return torch_ops.loaded(functools.partial(load, path), is_the_first)

    library = CudaLibrary(recipe, open_, torch_ops.loaded(load_real, is_the_first=True) if load_real else None)
    torch_ops.serve(library)
    return _facade(library, library.first.module) if is_python_module else library.first.module


def _load_ops(path: Path) -> str:
    torch.ops.load_library(str(path))
    return str(path)


def _has_a_gpu() -> bool:
    return not calls.is_emulating() and torch.cuda.is_available()


def build_directory(real: Callable[..., str], name: str, *args: Any, **kwargs: Any) -> str:
    """Stands for torch's `_get_build_directory`. Programs that run side by side often give theirs the same name."""
    if _has_a_gpu() or not builders.is_writing_cuda_sources():
        _usual_folders.add(folder := real(name, *args, **kwargs))
        return folder
    scratch = tempfile.TemporaryDirectory()
    return _scratch_folders.setdefault(scratch.name, scratch).name


def jit_compile(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands for torch's `_jit_compile`, in which `load` and `load_inline` end."""
    given = inspect.signature(real).bind(*args, **kwargs).arguments
    sources, folder = [os.path.abspath(each) for each in given["sources"]], str(given["build_directory"])
    if not any(map(recipes.is_cuda, sources)) or given["is_standalone"] or torch.version.hip:
        return real(*args, **kwargs)
    is_inline = Path(sources[0]) == Path(folder, "main.cpp").absolute()
    names_its_folder = folder not in _usual_folders and folder not in _scratch_folders
    with _scratch_folders.pop(folder, None) or contextlib.nullcontext():
        kept = list(map(recipes.kept_inline_source, sources)) if is_inline else sources

    def words(name: str) -> list[str]:
        return shlex.split(" ".join(given[name] or ()))

    includes = [f"-I{os.path.abspath(each)}" for each in given["extra_include_paths"] or ()]
    own = words("extra_cflags"), words("extra_cuda_cflags"), words("extra_ldflags")
    # A host with no GPU may be building for one that has, and then names the GPU and where the library is to go.
    is_for_elsewhere = os.environ.get("TORCH_CUDA_ARCH_LIST") and names_its_folder
    is_real = _has_a_gpu() or (is_for_elsewhere and not calls.is_emulating())
    load_real = functools.partial(real, *args, **kwargs) if is_real else None
    return _load(_recipe(given["name"], kept, includes, *own), given["is_python_module"], load_real)


def _recipe_of(extension: Any) -> BuildRecipe:
    """The recipe of a `setuptools.Extension`."""
    extra = extension.extra_compile_args
    host, cuda = (extra.get("cxx", []), extra.get("nvcc", [])) if isinstance(extra, dict) else (extra, extra)
    common = [f"-I{folder}" for folder in extension.include_dirs] + [f"-U{name}" for name in extension.undef_macros]
    common += [f"-D{name}" if value is None else f"-D{name}={value}" for name, value in extension.define_macros]
    link = [*extension.extra_objects, *extension.extra_link_args, *(f"-L{each}" for each in extension.library_dirs)]
    link += [f"-l{library}" for library in extension.libraries]
    return _recipe(extension.name, list(map(str, extension.sources)), common, list(host), list(cuda), link)


def _building(real: Callable[[Any], None], command: Any) -> None:
    """Stands for `build_ext`. A CUDA extension is built in the cache, and its recipe goes where its library would."""
    for extension in [each for each in command.extensions if any(map(recipes.is_cuda, each.sources))]:
        builds.library(recipe := _recipe_of(extension), calls.gpu())
        folder = Path(command.get_ext_fullpath(extension.name)).parent
        recipe.save(folder / (extension.name.rpartition(".")[2] + builders.RECIPE_SUFFIX))
        command.extensions = [each for each in command.extensions if each is not extension]
        activity.report(activity.Activity(built=[extension.name]))
    real(command)


def import_recipe(path: Path) -> ModuleType:
    return _load(BuildRecipe.read(path), is_python_module=True)


@contextlib.contextmanager
def emulated(cpp_extension: ModuleType) -> Iterator[None]:
    home = cpp_extension.CUDA_HOME or compilers.cuda_home()
    with (
        mock.patch.object(cpp_extension, "CUDA_HOME", home and str(home)),
        importing.wrapped(cpp_extension.BuildExtension, "run", _building),
    ):
        yield

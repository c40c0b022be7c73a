"""Builds a CUDA C++ library for emulation: its host code for this CPU, and its kernels as PTX with line information.

Each object is kept under a name that is made of its source, its headers and its command.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path

import torch

from fkverify.emulation.core import cache
from fkverify.emulation.runtime import compilers, device, flags, native
from fkverify.emulation.runtime.recipes import BuildRecipe, TranslationUnit
from fkverify.errors import CannotVerify
from fkverify.hooks import torch_headers
from fkverify.hooks.architecture import Architecture

_MOST_COMPILERS = 8  # at once: each may take 2 GiB
_OF_CUDA = re.compile(r"_*cu(da)?[A-Z]|cu(blas|dnn|fft|rand|solver|sparse)|nccl[A-Z]")
_OF_TORCHS_CUDA = re.compile(r"_ZNK?(2at4cuda|3c104cuda|2at17CUDAGeneratorImpl|2at6native.*cuda)|aoti_torch_.*cuda")
_INCLUDED = re.compile(r'^\s*#\s*include\s*["<](.*?)[">]', re.M)


def _say(message: str) -> None:
    print(f"fkverify: {message}", file=sys.stderr, flush=True)


def _header_folder(headers: Mapping[str, str]) -> list[str]:
    """The flags that put them ahead of torch's."""
    folder = cache.folder("headers", cache.digest(headers))
    for name, text in headers.items():
        if not (folder / name).exists():
            with compilers.making(folder / name) as made:
                made.write_text(text)
    return ["-isystem", str(folder)]


def _posing_headers() -> dict[str, str]:
    own = resources.files("fkverify.emulation.runtime").joinpath("torch_cuda.h").read_text()
    forwarding = dict.fromkeys(torch_headers.CALLING_CUDA, "#include <fkverify_cuda.h>\n")
    return {**torch_headers.posing_as_cuda(), "fkverify_cuda.h": own, **forwarding}


def _own_code(source: Path, folders: Sequence[Path]) -> str:
    """The text of a source and of the headers that it includes, but for torch's and the system's."""
    texts, waiting = dict[Path, str](), [source.resolve()]
    while waiting:
        if (path := waiting.pop()) not in texts:
            texts[path] = path.read_text(errors="replace")
            for name in _INCLUDED.findall(texts[path]):
                candidates = (folder / name for folder in (path.parent, *folders))
                waiting += [each.resolve() for each in candidates if each.is_file()][:1]
    return "\n".join(texts.values())


@contextlib.contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Other processes that want the same file wait for this one's."""
    with compilers.writing_to(path.parent), path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


class _Compilation:
    def __init__(self, recipe: BuildRecipe, unit: TranslationUnit, gpu: Architecture) -> None:
        self._recipe, self._unit, self._folder = recipe, unit, Path(recipe.folder)
        self.source = self._folder / unit.source
        if not self.source.is_file():
            raise CannotVerify(f"cannot build {recipe.name}: there is no file {self.source}")
        self._compiler = [str(compilers.nvcc())] if unit.is_cuda else compilers.host_compiler()
        self._flags = flags.for_nvcc(unit.flags, gpu, recipe.name) if unit.is_cuda else flags.for_the_host(unit.flags)
        self._flags += flags.of_the_toolkit(unit.is_cuda)
        if recipe.uses_torch:
            own = (flag for folder in torch_headers.FOLDERS for flag in ("-isystem", str(folder)))
            self._flags = [*_header_folder(_posing_headers()), *own, "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", *self._flags]
        tools = compilers.version(tuple(self._compiler)), compilers.version((str(compilers.nvcc()),)), torch.__version__
        place = str(self.source), flags.has_relative_paths(self._flags) and recipe.folder
        self._key = cache.digest(tools, self._flags, place, self.source.read_bytes())
        self._list_of_headers = cache.folder("objects", f"{self._key}.json")

    def _object(self, headers: Sequence[str]) -> Path:
        contents = (Path(each).read_bytes() if Path(each).is_file() else b"" for each in headers)
        return cache.folder("objects", f"{cache.digest(self._key, *contents)}.o")

    def cached(self) -> Path | None:
        if not self._list_of_headers.exists():
            return None
        return path if (path := self._object(json.loads(self._list_of_headers.read_text()))).exists() else None

    def _compile(self, first_flags: Sequence[str], made: Path) -> None:
        output = map(str, ["-MMD", "-MF", made.with_suffix(".d"), "-c", self.source, "-o", made])
        compilers.run([*self._compiler, *first_flags, *self._flags, *output], self._recipe.name, self._folder)

    def _compile_quickly(self, made: Path) -> None:
        """Compiles with the parts of torch that the source names, and with all of it if that fails."""
        if self._recipe.uses_torch:
            folders = [self._folder / each for each in flags.include_folders(self._unit.flags)]
            code = _own_code(self.source, [each for each in folders if each not in torch_headers.FOLDERS])
            few = _header_folder(torch_headers.only_what_is_named(code))
            try:
                return self._compile([*few, "-DAT_PER_OPERATOR_HEADERS"], made)
            except CannotVerify as error:
                first = next((line for line in str(error).splitlines() if "error" in line), "it failed")
                _say(f"{first.strip()}\nfkverify: trying {self.source.name} again with all of torch's headers")
        return self._compile([], made)

    def run(self) -> Path:
        with _alone(self._list_of_headers):
            if path := self.cached():
                return path
            with compilers.making(self._list_of_headers) as listed:
                self._compile_quickly(made := listed.with_suffix(".o"))
                rule = made.with_suffix(".d").read_text().replace("\\\n", " ").partition(": ")[2]
                names = (name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", rule))
                headers = sorted({str(self._folder / name) for name in names})
                listed.write_text(json.dumps(headers))
                return made.replace(self._object(headers))


def _stand_ins(objects: Sequence[Path], name: str) -> list[Path]:
    """Objects that define, for this library alone, each function of CUDA's that it calls."""
    listed = compilers.run(["nm", "--undefined-only", "--format=posix", *objects], name)
    wanted = sorted({line.partition(" ")[0] for line in listed.splitlines()})
    forwarded = [each for each in wanted if _OF_CUDA.match(each) or _OF_TORCHS_CUDA.match(each)]
    forwarded = [each for each in forwarded if not each.startswith("cudaGetDeviceProperties")]
    include = flags.of_the_toolkit(is_cuda=False)
    return [
        compilers.from_c(source, cache.folder("objects", f"{cache.digest(source, include)}.o"), "-c", *include)
        for source in (native.forwarders(forwarded), device.properties_in_c(native.PREFIX))
    ]


def library(recipe: BuildRecipe, gpu: Architecture) -> Path:
    compilations, started = [_Compilation(recipe, unit, gpu) for unit in recipe.units], time.monotonic()
    if missing := [each.source.name for each in compilations if not each.cached()]:
        _say(f"building {recipe.name} for emulated {gpu.name}: {', '.join(missing)}")
    workers = int(os.environ.get("MAX_JOBS") or min(len(os.sched_getaffinity(0)), _MOST_COMPILERS))
    with ThreadPoolExecutor(workers) as pool:
        objects = list(pool.map(_Compilation.run, compilations))
    objects += _stand_ins(objects, recipe.name)
    # Its own copies of torch's inline functions must win over those in torch's libraries.
    link_flags = [*flags.for_the_linker(recipe.link_flags), "-shared", "-Wl,-Bsymbolic-functions"]
    path = cache.folder("libraries", cache.digest(objects, link_flags), f"{recipe.name}.so")
    if not path.exists():
        with compilers.making(path) as made:
            command = [*compilers.host_compiler(), *map(str, objects), *link_flags, "-o", str(made)]
            compilers.run(command, recipe.name, Path(recipe.folder))
    if missing:
        _say(f"built {recipe.name} in {time.monotonic() - started:.0f} s; it is kept in {cache.folder()}")
    return path

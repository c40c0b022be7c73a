"""Loads a solution of SOL-ExecBench or FlashInfer-Bench, and builds it as its own harness would."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from fkverify.emulation.core import cache
from fkverify.errors import CannotVerify, one_line
from fkverify.records.files import disk, sources

_CPP_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_SOL_CUDA_FLAGS = ["-O3", "--use_fast_math"]  # what SOL-ExecBench's `compile_options` has unless it says otherwise


def _home() -> Path:
    return cache.folder("solutions")


def unpacked(files: Mapping[str, str]) -> Path:
    """A folder with these files. It is named after them, so that a build of the same sources is found again."""
    folder = (_home() / f"solution_{cache.digest(sorted(files.items()))}").resolve()
    for name, content in files.items():
        if not (path := (folder / name).resolve()).is_relative_to(folder):
            raise ValueError(f"the source {name!r} lies outside the solution")
        if not path.is_file() or path.read_bytes() != content.encode():
            disk.write_text(path, content)
    return folder


def _make_importable(folder: Path) -> None:
    """Lets the solution import its files by relative or by plain names, which an earlier solution may have used too."""
    others = [path for path in sys.path if Path(path).parent == folder.parent and Path(path) != folder]
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(tuple(others)):
            del sys.modules[name]
    own = [str(folder), str(folder.parent)]
    sys.path[:] = [*own, *(path for path in sys.path if path not in (*own, *others))]
    importlib.invalidate_caches()


def _cutlass_headers() -> list[str]:
    """CUTLASS's include folders: those of `CUTLASS_DIR`, which SOL-ExecBench reads, or else of nvidia-cutlass."""
    package = importlib.util.find_spec("cutlass_library")
    installed = Path(package.origin).with_name("source") if package and package.origin else Path("/usr/local/cutlass")
    home = Path(os.environ.get("CUTLASS_DIR") or installed)
    return [str(folder) for folder in (home / "include", home / "tools/util/include") if folder.is_dir()]


@contextmanager
def without_cudnns_tf32() -> Iterator[None]:
    """torch's own convolutions take TF32 by default. That is no choice of a solution's, and emulation does without."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision  # reading `allow_tf32` raises if they differ
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32 = before[0] == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


class Solution:
    """A solution's file. `is_for_sol` tells SOL-ExecBench's, which lists `languages`, from FlashInfer-Bench's."""

    def __init__(self, data: dict[str, Any], files: Mapping[str, str] | None = None) -> None:
        """`files` take the place of its own."""
        self._spec = spec = data["spec"]
        self.name, self.definition = str(data["name"]), str(data["definition"])
        self.is_for_sol = "languages" in spec
        self.languages = set(spec["languages"] if self.is_for_sol else [spec["language"]])
        self.takes_destinations = spec.get("destination_passing_style", True)
        self.files = files or {source["path"]: source["content"] for source in data["sources"]}
        self._folder = unpacked(self.files)

    def _cpp_files(self) -> list[str]:
        return [str(self._folder / name) for name in sorted(self.files) if name.endswith(_CPP_SUFFIXES)]

    def _target_flags(self, given: list[str]) -> list[str]:
        """Blackwell's own instructions need sm_100a, which SOL-ExecBench asks for unless the flags name a GPU."""
        names_a_gpu = any("-gencode" in flag or "-arch" in flag for flag in given)
        is_b200 = torch.cuda.is_available() and torch.cuda.get_device_capability() == (10, 0)
        return ["-gencode=arch=compute_100a,code=sm_100a"] if is_b200 and not names_a_gpu else []

    def _with_torch(self) -> Any:
        from torch.utils import cpp_extension  # importing it warns where there is no CUDA

        options = self._spec.get("compile_options")
        cuda_flags = [] if options is None else options.get("cuda_cflags", _SOL_CUDA_FLAGS)
        return cpp_extension.load(
            self._folder.name,
            self._cpp_files(),
            extra_cflags=(options or {}).get("cflags"),
            extra_cuda_cflags=[*self._target_flags(cuda_flags), *cuda_flags],
            extra_ldflags=(options or {}).get("ld_flags"),
            extra_include_paths=[str(self._folder), *_cutlass_headers()],
        )

    def _with_tvm_ffi(self) -> Any:
        import tvm_ffi.cpp

        files = self._cpp_files()
        return tvm_ffi.cpp.load(
            self._folder.name,
            cpp_files=[file for file in files if not file.endswith(".cu")],
            cuda_files=[file for file in files if file.endswith(".cu")],
            extra_include_paths=[str(self._folder), *_cutlass_headers()],
            extra_ldflags=["-lcublas"] if any("cublas" in content for content in self.files.values()) else [],
        )

    def _advice(self) -> str:
        """What a build that failed may have lacked."""
        hardware = [str(each).upper() for each in self._spec.get("target_hardware", ())]
        if any("<cut" in content or '"cut' in content for content in self.files.values()) and not _cutlass_headers():
            return "; for CUTLASS's headers, set CUTLASS_DIR or pip install nvidia-cutlass"
        return "; it is written for a B200, which --arch sm_100 emulates" if hardware == ["B200"] else ""

    def entry_point(self) -> Callable[..., Any]:
        file, _, name = self._spec["entry_point"].partition("::")
        if file.endswith(".py"):
            _make_importable(self._folder)
            module = ".".join([self._folder.name, *PurePosixPath(file).with_suffix("").parts])
            return sources.load(f"{module}:{name or 'run'}")
        binding = self._spec.get("binding") or ("torch" if self.is_for_sol else "tvm-ffi")
        try:
            return getattr(self._with_torch() if binding == "torch" else self._with_tvm_ffi(), name or "run")
        except (CannotVerify, RuntimeError, ImportError) as error:
            reason = str(error) if isinstance(error, CannotVerify) else one_line(error)
            raise CannotVerify(f"cannot build the solution {self.name}: {reason}{self._advice()}") from error

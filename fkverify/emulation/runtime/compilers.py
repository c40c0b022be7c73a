"""Finds and runs the compilers."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fkverify.errors import CannotVerify


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise CannotVerify(f"emulating CUDA C++ and CuTe DSL needs a C++ compiler, and there is no `{command[0]}`")
    return command


def _homes_of_pip() -> list[Path]:
    return [home for folder in sys.path for home in sorted(Path(folder).glob("nvidia/cu[0-9]*"), reverse=True)]


def cuda_home() -> Path | None:
    """The host's own toolkit, or else the one that pip installed."""
    named = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    on_the_path = [Path(found).resolve().parents[1]] if (found := shutil.which("nvcc")) else []
    homes = [*(Path(each) for each in named if each), *on_the_path, Path("/usr/local/cuda"), *_homes_of_pip()]
    return next((home for home in homes if (home / "bin/nvcc").exists() and (home / "include/crt").exists()), None)


def nvcc() -> Path:
    if not (home := cuda_home()):
        raise CannotVerify('emulating CUDA C++ needs nvcc: in the checkout, pip install ".[cuda]", or set CUDA_HOME')
    return home / "bin/nvcc"


def cuda_headers() -> list[Path]:
    """A toolkit may lack the libraries' headers, which sources include without a use. torch has brought those."""
    include = nvcc().parents[1] / "include"
    of_libraries = [] if (include / "cublasLt.h").exists() else [home / "include" for home in _homes_of_pip()]
    return list(dict.fromkeys([include, include / "cccl", *of_libraries]))


@functools.cache
def version(compiler: tuple[str, ...]) -> str:
    return run([*compiler, "--version"], f"with {compiler[0]}")


def run(command: Sequence[str | Path], what: str, folder: Path | None = None) -> str:
    """Returns what it printed. `what` is what is being built."""
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CannotVerify(f"cannot build {what}: {error}") from None
    if done.returncode:
        raise CannotVerify(f"cannot build {what}:\n{(done.stdout + done.stderr).strip()}")
    return done.stdout


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise CannotVerify(f"cannot write to {folder}: {error.strerror}; set FKVERIFY_CACHE_DIR") from None


@contextlib.contextmanager
def making(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path`: other processes never see a part."""
    with writing_to(path.parent), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield (made := Path(scratch, path.name))
        made.replace(path)


def from_c(source: str, path: Path, *flags: str) -> Path:
    """Compiles C source, unless the result is there already. `path` must be named after all that goes into it."""
    if not path.exists():
        with making(path) as made:
            made.with_suffix(".c").write_text(source)
            command = [*host_compiler(), "-x", "c", "-fPIC", *flags, str(made.with_suffix(".c")), "-o", str(made)]
            run(command, "the stand-in for CUDA's runtime")
    return path

"""Finds and runs the compilers."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fkverify.errors import CannotVerify


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise CannotVerify(f"emulating CUDA C++ and CuTe DSL needs a C++ compiler, and there is no `{command[0]}`")
    return command


def run(command: Sequence[str | Path], what: str) -> str:
    """Returns what it printed. `what` is what is being built."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise CannotVerify(f"cannot build {what}:\n{done.stdout.strip()}")
    return done.stdout


@contextlib.contextmanager
def making(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path`: other processes never see a part."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=path.parent)
    except OSError as error:
        raise CannotVerify(f"cannot write to {path.parent}: {error.strerror}; set FKVERIFY_CACHE_DIR") from None
    with scratch:
        yield (made := Path(scratch.name, path.name))
        made.replace(path)


def from_c(source: str, path: Path, *flags: str) -> Path:
    """`path` must be named after all that goes into it."""
    if not path.exists():
        with making(path) as made:
            made.with_suffix(".c").write_text(source)
            command = [*host_compiler(), "-x", "c", "-fPIC", *flags, str(made.with_suffix(".c")), "-o", str(made)]
            run(command, "the stand-in for CUDA's runtime")
    return path

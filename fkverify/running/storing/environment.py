"""What a run file says about where it was made."""

from __future__ import annotations

import importlib.metadata
import platform
import subprocess
from functools import cache

from fkverify._version import __version__
from fkverify.records.results import emulated_arch

_LIBRARIES = ("torch", "triton", "numpy", "hypothesis", "nvidia-cutlass-dsl", "liger-kernel", "quack-kernels")
_COMMAND_SECONDS = 20  # a run does not wait longer for a hung driver or file system, only to name a version


def _first_line(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip().partition("\n")[0] or None


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def describe(device: str) -> dict[str, str | None]:
    on_gpu = emulated_arch(device) is None
    return {
        "device": device,
        "driver": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader") if on_gpu else None,
        "commit": _first_line("git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"),
        "fkverify": __version__,
        "python": platform.python_version(),
        **{library: _version(library) for library in _LIBRARIES},
    }

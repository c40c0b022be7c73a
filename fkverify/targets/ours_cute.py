"""Our CuTe DSL kernels, compiled for the audit with no GPU. Each function yields (name, PTX, cubin)."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fkverify.errors import CannotVerify
from fkverify.kernels._host import FLOATS

try:
    from fkverify.kernels.swiglu import _cute as _swiglu
except ImportError as error:
    raise CannotVerify(f'auditing a CuTe DSL kernel needs `pip install ".[cute]"`: {error}') from None


def _assembled(build: Callable[[str], Any], architecture: str) -> tuple[str, bytes]:
    name = architecture + ("" if architecture == "sm_80" else "a")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # the DSL writes where it stands
        build(f"--gpu-arch {name} --keep-ptx --keep-cubin --generate-line-info --dump-dir {folder}")
        (ptx,), (cubin,) = Path(folder).rglob("*.ptx"), Path(folder).rglob("*.cubin")
        return ptx.read_text(), cubin.read_bytes()


def swiglu(architecture: str) -> Iterator[tuple[str, str, bytes]]:
    for name, inputs in (("swiglu_forward", 2), ("swiglu_backward", 3)):
        for dtype in FLOATS:
            yield name, *_assembled(partial(_swiglu.build, dtype, inputs, architecture), architecture)

"""Turns LLVM's IR into this host's machine code, which is kept on disk."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from fkverify.emulation.core import cache as stored

_EMULATION = Path(__file__).parents[1]
_engines: list[Any] = []  # they own the code


@cache
def _target() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple()


def _target_machine() -> Any:
    features = binding.get_host_cpu_features().flatten()
    return _target().create_target_machine(binding.get_host_cpu_name(), features, opt=2, jit=True)


@cache
def _folder(sources: tuple[str, ...]) -> Path:
    """The cache's folder, which is named after all that the code depends on."""
    host = llvmlite.__version__, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    paths = sorted(path for pattern in sources for path in _EMULATION.glob(pattern))
    return stored.folder("ptx", stored.digest(host, *(path.read_bytes() for path in paths)))


def _compiled(text: str) -> bytes:
    module, machine = binding.parse_assembly(text), _target_machine()
    module.verify()
    return bytes(machine.emit_object(module))


def _kept(path: Path, make: Callable[[], bytes]) -> bytes:
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".part").open("ab")
        except OSError:  # a home that cannot be written costs only time
            return make()
        with unfinished:
            fcntl.flock(unfinished, fcntl.LOCK_EX)  # of several workers, one compiles and the others wait
            if not path.exists():
                Path(unfinished.name).write_bytes(make())
                os.replace(unfinished.name, path)
    return path.read_bytes()


def function(key: object, sources: tuple[str, ...], write: Callable[[str], str]) -> int:
    """The address of a function. `write` gives its IR, under the name that it is passed, if it is not on disk.

    `sources` are patterns of the files in `emulation/` that decide, with `key`, what `write` gives.
    """
    name = f"fk_{stored.digest(key)}"
    if not _engines:
        _engines.append(binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine()))
    code = _kept(_folder(sources) / f"{name}.o", lambda: _compiled(write(name)))
    _engines[0].add_object_file(binding.ObjectFileRef.from_data(code))
    _engines[0].finalize_object()
    return int(_engines[0].get_function_address(name))

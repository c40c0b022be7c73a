"""Stands in for the compiled kernel that a Triton launch returns. Libraries cache it, and launch it directly."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fkverify.hooks.compiler import cuobjdump
from fkverify.hooks.launches import Launch, Specialised


class Compiled:
    """What a launch or `warmup` returns. The kernel is compiled only if its metadata or assembly is asked for."""

    n_spills = 0
    function = packed_metadata = None  # `run` is given them back, and needs neither

    def __init__(self, launch: Launch, kernel: Specialised) -> None:
        self._specialised = replace(kernel, arguments={})  # keeps no tensor alive
        self.run = self._specialised.run_compiled

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return lambda *args, stream=None: self.run(grid[0], grid[1], grid[2], *[None] * 6, *args)

    def launch_metadata(self, *args: Any) -> None: ...

    def _init_handles(self) -> None: ...

    @cached_property
    def _compiled(self) -> Any:
        return self._specialised.compile()

    @cached_property
    def n_regs(self) -> int:
        if "amdgcn" in self._compiled.asm:
            return int(re.findall(r"\.vgpr_count:\s*(\d+)", self._compiled.asm["amdgcn"])[0])
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self._compiled.asm["cubin"])
            usage = subprocess.run([cuobjdump(), "-res-usage", file.name], capture_output=True, text=True, check=True)
        return int(re.findall(r"REG:(\d+)", usage.stdout)[0])

    def __getattr__(self, name: str) -> Any:
        if name not in ("asm", "hash", "kernel", "metadata", "name", "src"):
            raise AttributeError(f"an emulated kernel has no `{name}`")
        return getattr(self._compiled, name)

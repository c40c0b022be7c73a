"""The targets that an op knows by name."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    targets: Mapping[str, str | Callable[..., Any]] = field(default_factory=dict)  # a function, or "module:function"
    ours: tuple[str, ...] = ()  # which of those are our kernels; the first is the default target
    # Those that are in CuTe DSL: the "module:function" that compiles them for an architecture.
    cute: Mapping[str, str] = field(default_factory=dict)
    cute_architectures: tuple[str, ...] = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120")
    # For targets of ours that in the other dtypes run the same kernels as the default target.
    target_dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def why_not_runnable(self, target: str, emulated_arch: str | None) -> str | None:
        if target in self.cute and emulated_arch and emulated_arch not in self.cute_architectures:
            return f"its CuTe DSL kernel is for {', '.join(self.cute_architectures)}"
        if target in self.cute and importlib.util.find_spec("cutlass") is None:
            return 'CuTe DSL is not installed (pip install ".[cute]")'
        return None

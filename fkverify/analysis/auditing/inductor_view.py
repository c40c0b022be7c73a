"""Has `torch.compile` generate a function's kernels, once for each path that the architectures take through it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fkverify.analysis.auditing import observe
from fkverify.analysis.auditing.observe import EagerTrace
from fkverify.errors import one_line
from fkverify.hooks.inductor import Generated
from fkverify.running.dry_run import Invocation


@dataclass
class _Path:
    """One way through the function's Python, and what Inductor made of it."""

    eager: EagerTrace
    generated: list[Generated] | None  # None if it compiled in no mode

    def serves(self, other: EagerTrace) -> bool:
        """Whether the same steps were taken, and every kernel that Inductor copied has the same constants."""
        copied = {kernel.name for kernel in self.generated or ()}

        def steps(seen: EagerTrace) -> set[Any]:
            named = ((launched.kernel.__name__, launched) for launched in seen.kernels.values())
            return seen.ops | {(name, launched.variant() if name in copied else None) for name, launched in named}

        return steps(self.eager) == steps(other)


class InductorView:
    """The kernels that Inductor generates for one target, kept across architectures."""

    def __init__(self, gap: Callable[[str, str, bool], None]) -> None:
        self._gap = gap  # it takes what, why, and whether that blocks a pass
        self._paths: list[_Path] = []

    def kernels(
        self, function: Callable[..., Any], invocations: list[Invocation], eager: EagerTrace
    ) -> list[Generated] | None:
        """The kernels that `torch.compile` generates, or None if nothing compiles.

        Only the first path gets every mode: each takes seconds.
        """
        for path in self._paths:
            if path.serves(eager):
                return path.generated
        wanted = [(call, call.compile_modes) for call in invocations if call.compile_modes]
        if self._paths:
            wanted = [(call, modes[:1]) for call, modes in wanted[:1]]
        compilations = [kernels for call, modes in wanted for kernels in self._in_modes(function, call, modes)]
        generated = [kernel for kernels in compilations for kernel in kernels] if compilations else None
        self._paths.append(_Path(eager=eager, generated=generated))
        return generated

    def _in_modes(
        self, function: Callable[..., Any], invocation: Invocation, modes: tuple[bool, ...]
    ) -> list[list[Generated]]:
        """A call that compiles in no mode blocks the audit: this view has then proved nothing about it."""
        compiled, failures = [], {}

        def attempt(dynamic: bool | None) -> bool:
            try:
                compiled.append(observe.compiled(function, invocation, dynamic))
            except Exception as error:
                failures[dynamic] = f"it raised {one_line(error)}"
            return dynamic not in failures

        for dynamic in modes:
            # torch 2.11 fails if an autograd Function fixes a symbolic size, as one that picks a block size does.
            if not attempt(dynamic) and dynamic and attempt(None):
                failures[True] += "; it was audited with only the first size of each tensor dynamic"
        for mode, reason in failures.items():
            self._gap(f"torch.compile(dynamic={mode})", reason, not compiled)
        return compiled

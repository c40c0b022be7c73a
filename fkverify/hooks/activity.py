"""Notes which kernels a target launches, on a GPU or in emulation."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from fkverify.hooks import cute_functions, importing
from fkverify.hooks.untraced import untraced

_INDUCTORS_LAUNCHER = "torch._inductor.runtime.triton_heuristics"
_NO_LIMIT = 1 << 20


@dataclass
class Activity:
    launches: int = 0
    built: list[str] = field(default_factory=list)  # the extensions that a `setup.py` has built for emulation
    # By autotuned kernel: for each of its configurations, whether it has given a result or the GPU refuses it.
    configurations: dict[str, list[bool]] = field(default_factory=dict)
    unchecked_threads: dict[str, str] = field(default_factory=dict)  # by kernel: why it could not be checked for races

    @property
    def most_configurations(self) -> int:
        return max(map(len, self.configurations.values()), default=1)

    def add(self, other: Activity) -> None:
        self.launches += other.launches
        self.built += other.built
        self.unchecked_threads |= other.unchecked_threads
        for kernel, ran in other.configurations.items():
            before = self.configurations.get(kernel, [])
            self.configurations[kernel] = [now or any(before[at : at + 1]) for at, now in enumerate(ran)]


_observers: list[Activity] = []


def report(activity: Activity) -> None:
    """Reports to every enclosing `observed` block."""
    for observer in _observers:
        observer.add(activity)


def launches() -> int:
    """A count that grows with each launch in the innermost `observed` block."""
    return sum(observer.launches for observer in _observers[-1:])


def _launching(run: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    def noting(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(kernel, *args, **kwargs)
        report(Activity(launches=0 if kwargs.get("warmup") else 1))
        return result

    return noting


def _tuning(run: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    def noting(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(tuner, *args, **kwargs)
        ran = [config == tuner.best_config for config in tuner.configs]
        report(Activity(configurations={tuner.base_fn.__name__: ran}))
        return result

    return noting


@contextlib.contextmanager
def observed() -> Iterator[Activity]:
    """Enter it after emulation, which replaces the same methods."""
    launchers = [JITFunction]
    if _INDUCTORS_LAUNCHER in sys.modules:
        launchers.append(sys.modules[_INDUCTORS_LAUNCHER].CachingAutotuner)
    with contextlib.ExitStack() as stack:
        for launcher in launchers:
            stack.enter_context(mock.patch.object(launcher, "run", _launching(launcher.run)))
        stack.enter_context(mock.patch.object(Autotuner, "run", _tuning(Autotuner.run)))
        stack.enter_context(importing.once_imported("cutlass", cute_functions.dispatching))
        cute_functions.real_launch_watchers.append(lambda: report(Activity(launches=1)))
        stack.callback(cute_functions.real_launch_watchers.pop)
        _observers.append(activity := Activity())
        stack.callback(_observers.pop)
        yield activity


def is_compiled(value: object) -> bool:
    """Whether it is what `torch.compile` made of a function or a module."""
    names = getattr(value, "__dict__", {})
    return "_torchdynamo_orig_callable" in names or "_orig_mod" in names.get("_modules", {})


def recompiling_freely() -> contextlib.AbstractContextManager[Any]:
    """Lifts Dynamo's limit of recompilations, past which it runs a function eagerly and the wrong code is checked."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return sys.modules["torch._dynamo"].config.patch(recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT)

"""Runs an autotuned kernel with a chosen configuration, where Triton would time them all."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch import Tensor
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from fkverify.hooks import activity, pointers
from fkverify.hooks.untraced import untraced

_PINNED = "is_pinned_by_fkverify"
_NEVER_CHOSEN = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # Triton's autotuner passes these over


@dataclass(frozen=True)
class Tuning:
    """A call of an autotuned kernel, at the moment when Triton would time its configurations."""

    kernel: str
    tensors: dict[str, Tensor]  # by the names of the kernel's parameters
    # By description, a function that launches each, and says whether the GPU took it. Of configurations that give the
    # kernel the same arguments, and so differ only in their warps or stages, this has the first that the GPU takes.
    launches: dict[str, Callable[[], bool]]


@dataclass
class _Choosing:
    number: int = 0
    chosen: dict[str, str] = field(default_factory=dict)
    tuned: set[Any] | None = None  # see `choosing`
    is_first_call: bool = False  # see `as_first_calls`
    survey: Callable[[Tuning], None] | None = None


_choices: list[_Choosing] = []


def describe(config: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())


def _candidates(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)


def _has_its_own_run(tuner: Any) -> bool:
    return type(tuner).run is not Autotuner.run and _PINNED not in vars(tuner)


class _Configured:
    """A tuner's kernel, launched with one configuration whichever the tuner has remembered."""

    def __init__(self, tuner: Any, config: Any) -> None:
        self.fn, self._config = tuner.fn, config
        self._tuned = {name for each in tuner.configs for name in each.all_kwargs()}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if name not in self._tuned}
        return self.fn.run(*args, **given, **self._config.all_kwargs())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fn, name)


def _pinned(tuner: Any, config: Any) -> Any:
    """A copy of a subclass's tuner that has this one configuration. So no made-up time gets into its caches."""
    pinned = copy.copy(tuner)
    vars(pinned).update({name: value.copy() for name, value in vars(tuner).items() if type(value) is dict})
    pinned.configs, pinned.cache, pinned.fn = [config], {}, _Configured(tuner, config)
    pinned._bench = lambda *args, **kwargs: [1.0, 1.0, 1.0]
    vars(pinned)[_PINNED] = True
    return pinned


def _launch(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    if _has_its_own_run(tuner):
        return _pinned(tuner, config).run(*args, **kwargs)
    if config.pre_hook is not None:
        config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _is_first_call(tuner: Any, kwargs: dict[str, Any], choice: _Choosing) -> bool:
    """Triton tunes once for each key."""
    if choice.tuned is None:
        return choice.is_first_call
    arguments = {**tuner.nargs, **kwargs}
    dtypes = [value.dtype for value in arguments.values() if hasattr(value, "dtype")]
    key = tuner, *(arguments.get(name) for name in tuner.keys), *dtypes
    is_new = key not in choice.tuned
    choice.tuned.add(key)
    return is_new


def _try_out(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Makes a trial launch as Triton does: on the caller's own tensors, which only the tuner's hooks put back."""
    arguments = {**tuner.nargs, **kwargs, **config.all_kwargs()}
    tuner.pre_hook(arguments)
    try:
        _launch(tuner, config, args, kwargs)
    finally:
        tuner.post_hook(arguments, exception=None)
    tuner.pre_hook(arguments, reset_only=True)


def first_taken(name: str | None, configs: list[Any], candidates: list[Any], launch: Callable[[Any], Any]) -> Any:
    """Launches the first candidate, from the chosen one on, that the GPU takes. With a `name`, that is reported."""
    choice = _choices[-1] if _choices else _Choosing()
    start, tried = choice.number % len(candidates), []
    try:
        for config in candidates[start:] + candidates[:start]:
            tried.append(config)
            with contextlib.suppress(*_NEVER_CHOSEN) if len(tried) < len(candidates) else contextlib.nullcontext():
                return launch(config)
    finally:
        if name:
            activity.report(activity.Activity(configurations={name: [config in tried for config in configs]}))
        if name and len(configs) > 1:
            choice.chosen[name] = describe(tried[-1])


def _tuning(tuner: Any, candidates: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tuning:
    def launch(alike: list[Any]) -> bool:
        for config in alike:
            with contextlib.suppress(*_NEVER_CHOSEN):
                tuner.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()}, reset_only=True)
                _launch(tuner, config, args, kwargs)
                return True
        return False

    groups: dict[str, list[Any]] = {}
    for config in candidates:
        arguments = sorted(
            (name, repr(value)) for name, value in config.all_kwargs().items() if name in tuner.arg_names
        )
        groups.setdefault(repr((arguments, config.pre_hook)), []).append(config)
    launches = {describe(alike[0]): functools.partial(launch, alike) for alike in groups.values()}
    return Tuning(tuner.base_fn.__name__, pointers.tensors_among({**tuner.nargs, **kwargs}), launches)  # type: ignore[arg-type]


@untraced
def run_chosen(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    candidates = _candidates(tuner, args, kwargs)
    if _PINNED in vars(tuner):  # the subclass calls Triton's own `run`
        return _launch(tuner, candidates[0], args, kwargs)
    if len(candidates) > 1 and _choices and (survey := _choices[-1].survey):
        survey(_tuning(tuner, candidates, args, kwargs))
    tunes = len(candidates) > 1 and bool(_choices) and _is_first_call(tuner, kwargs, _choices[-1])

    def launch(config: Any) -> Any:
        if tunes:
            _try_out(tuner, config, args, kwargs)
        return _launch(tuner, config, args, kwargs)

    try:
        return first_taken(tuner.base_fn.__name__, tuner.configs, candidates, launch)
    finally:
        tuner.nargs = None


def run_every(tuner: Any, *args: Any, **kwargs: Any) -> None:
    """Launches every configuration, for launches that are only looked at."""
    for config in _candidates(tuner, args, kwargs):
        _launch(tuner, config, args, kwargs)
    tuner.nargs = None


def with_subclasses(is_left_alone: Callable[..., bool]) -> contextlib.AbstractContextManager[Any]:
    """A subclass's own `run` is entered through whatever `Autotuner.run` is patched with, as Triton's tuner is.

    `is_left_alone` takes a launch's `args` and `kwargs`.
    """

    @untraced
    def enter(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        return (type(tuner) if is_left_alone(args, kwargs) else Autotuner).run(tuner, *args, **kwargs)

    def look_up(tuner: Any, name: str) -> Any:
        if name == "run" and _has_its_own_run(tuner):
            return functools.partial(enter, tuner)
        return object.__getattribute__(tuner, name)

    return mock.patch.object(Autotuner, "__getattribute__", look_up)


@contextlib.contextmanager
def choosing(
    number: int, resets: bool = False, survey: Callable[[Tuning], None] | None = None
) -> Iterator[dict[str, str]]:
    """Has each autotuned kernel run configuration `number`, modulo the count that its pruning leaves, on any device.

    Yields what ran last, by kernel, even if it raised. With `resets`, a kernel's first launch for each key follows a
    trial, as in a real process; that makes a result depend on earlier calls, so a case does without.
    `survey` is called before each launch that has a choice, and must leave the tensors as they were.
    """
    _choices.append(choice := _Choosing(number, tuned=set() if resets else None, survey=survey))
    try:
        with mock.patch.object(Autotuner, "run", run_chosen), with_subclasses(lambda args, kwargs: False):
            yield choice.chosen
    finally:
        _choices.pop()


@contextlib.contextmanager
def as_first_calls() -> Iterator[None]:
    """Inside `choosing`, each launch is tuned first, so that a missing `reset_to_zero` or `restore_value` shows."""
    with mock.patch.object(_choices[-1], "is_first_call", True) if _choices else contextlib.nullcontext():
        yield

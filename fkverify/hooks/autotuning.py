"""Runs an autotuned kernel with a chosen configuration, where Triton would time them all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from fkverify.hooks import activity
from fkverify.hooks.untraced import untraced

_NEVER_CHOSEN = (OutOfResources, CompileTimeAssertionFailure, PTXASError)  # Triton's autotuner passes these over


@dataclass
class _Choice:
    number: int = 0
    chosen: dict[str, str] = field(default_factory=dict)
    tuned: set[Any] | None = None  # see `choosing`
    is_first_call: bool = False  # see `as_first_calls`


_choices: list[_Choice] = []


def describe(config: Any) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())


def _candidates(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)


def _launch(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    if config.pre_hook is not None:
        config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _is_first_call(tuner: Any, kwargs: dict[str, Any], choice: _Choice) -> bool:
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
    """As Triton does to time a configuration: on the caller's own tensors, which only the tuner's hooks put back."""
    arguments = {**tuner.nargs, **kwargs, **config.all_kwargs()}
    tuner.pre_hook(arguments)
    try:
        _launch(tuner, config, args, kwargs)
    finally:
        tuner.post_hook(arguments, exception=None)
    tuner.pre_hook(arguments, reset_only=True)


def first_taken(name: str | None, configs: list[Any], candidates: list[Any], launch: Callable[[Any], Any]) -> Any:
    """Launches the first candidate, from the chosen one on, that the GPU takes. With a `name`, that is reported."""
    choice = _choices[-1] if _choices else _Choice()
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


@untraced
def run_chosen(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    candidates = _candidates(tuner, args, kwargs)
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
    """For launches that are only looked at."""
    for config in _candidates(tuner, args, kwargs):
        _launch(tuner, config, args, kwargs)
    tuner.nargs = None


@contextlib.contextmanager
def choosing(number: int, resets: bool = False) -> Iterator[dict[str, str]]:
    """Each autotuned kernel runs configuration `number`, modulo the count that its pruning leaves, on any device.

    Yields what ran last, by kernel, even if it raised. With `resets`, a kernel's first launch for each key follows a
    trial, as in a real process; that makes a result depend on earlier calls, so a case does without.
    """
    _choices.append(choice := _Choice(number, tuned=set() if resets else None))
    try:
        with mock.patch.object(Autotuner, "run", run_chosen):
            yield choice.chosen
    finally:
        _choices.pop()


@contextlib.contextmanager
def as_first_calls() -> Iterator[None]:
    """Inside `choosing`, each launch is tuned first, so that a missing `reset_to_zero` or `restore_value` shows."""
    with mock.patch.object(_choices[-1], "is_first_call", True) if _choices else contextlib.nullcontext():
        yield

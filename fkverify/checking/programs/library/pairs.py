"""Gives all of `compare` to paired functions, on a few small and distinct calls that the tests made.

A pair is named in pyproject.toml, or is a kernel that overrides an aten op.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fkverify.checking.programs import watching
from fkverify.checking.programs.library.events import Paired
from fkverify.checking.programs.report import KernelId
from fkverify.checking.programs.settings import RunSettings
from fkverify.emulation.core import launches
from fkverify.errors import CannotVerify, one_line
from fkverify.hooks import dispatch, following, redirecting
from fkverify.hooks.fake_device import dispatching, overrides
from fkverify.records.contracts import Contract
from fkverify.records.files import sources
from fkverify.records.project import Pair, Project

MOST_CALLS = 3  # of a named pair, since each takes seconds. An override gets one, as a library may have hundreds.
MOST_ELEMENTS = 1 << 24
_LEAST_ELEMENTS = 32  # of an override's call: a smaller one shows `compare` too little of the op's domain
_OF_THE_DTYPE = ("nextafter", "nan_to_num")  # in float64 these are other functions, so that is no reference


@dataclass(frozen=True)
class PairedCall:
    name: str
    kernel: Any  # and the reference: each a function, or a source
    reference: Any
    contract: Contract
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_named: bool

    @property
    def likeness(self) -> Hashable:
        """Calls that differ only in their sizes and values are alike: `compare` varies those itself."""

        def describe(value: Any) -> str:
            if isinstance(value, Tensor):
                return f"{value.dtype} {value.dim()} {value.requires_grad}"
            return repr(value) if isinstance(value, bool | str | torch.dtype | None) else type(value).__name__

        return *self.kwargs, *map(describe, dispatch.tree_leaves((self.args, self.kwargs)))


def _elements(values: Any) -> int:
    return sum(leaf.numel() for leaf in dispatch.tree_leaves(values) if isinstance(leaf, Tensor))


def _copied(values: Any) -> Any:
    """Copies of a call's arguments, made before the call can overwrite them."""
    wants_gradients = torch.is_grad_enabled()
    with following.unwatched():
        return dispatch.tree_map_only(
            Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad and wants_gradients), values
        )


def _as_the_tests_have_it(source: str) -> tuple[Any, str]:
    """The function's owner and its name there. A file that the tests have imported is not imported a second time."""
    home, _, name = source.rpartition(":")
    *owners, attribute = name.split(".")
    function = sources.load(source)
    if home.endswith(".py"):
        file = str(Path(home).resolve())
        module = next(
            module
            for key, module in sorted(sys.modules.items(), key=lambda item: item[0].startswith("_fkverify_"))
            if getattr(module, "__dict__", {}).get("__file__") == file
        )
    else:
        module = sys.modules[home]
    if isinstance(function, type) or not callable(function):
        raise CannotVerify(f"{source} is no function: name one, or a class's `apply`")
    return functools.reduce(getattr, owners, module), attribute


def require_importable(project: Project) -> None:
    for pair in project.pairs:
        try:
            _as_the_tests_have_it(pair.kernel)
            if not callable(sources.load(pair.reference)):
                raise CannotVerify(f"{pair.reference} is no function")
        except CannotVerify as error:
            raise CannotVerify(f"{project.file}: tool.fkverify.pairs: {pair.kernel}: {error}") from None


@contextlib.contextmanager
def _intercepted(source: str, intercept: redirecting.Interceptor) -> Iterator[None]:
    owner, attribute = _as_the_tests_have_it(source)
    if inspect.isfunction(function := getattr(owner, attribute)):
        with redirecting.redirected(function, intercept):
            yield
        return
    # Such as a class's `apply` or a custom op, which the tests' modules may have imported under any name.
    holders = [(owner, attribute)] + [
        (module, name)
        for module in list(sys.modules.values())
        for name, value in list(getattr(module, "__dict__", {}).items())
        if type(value) is type(function) and value == function and module is not owner
    ]
    with contextlib.ExitStack() as stack:
        for holder, name in holders:
            stack.enter_context(mock.patch.object(holder, name, functools.partial(intercept, function)))
        yield


def _of_override(call: dispatching.OpCall, contract: Contract) -> PairedCall | None:
    """An override's call, paired with aten's op. None if the op is no function of its tensors' values."""
    function, is_random = overrides.function_of(call.op), torch.Tag.nondeterministic_seeded in call.op.tags
    has_floats = any(tensor.is_floating_point() for tensor in call.tensors)
    if not function or is_random or not has_floats or call.written() or call.name.endswith(("_like", *_OF_THE_DTYPE)):
        return None
    with torch.no_grad():  # autograd is above such a kernel: its gradient is another op
        args, kwargs = _copied((call.args, call.kwargs))
    return PairedCall(call.op.name(), function, f"torch:ops.{call.op}", contract, args, kwargs, is_named=False)


class Pairing:
    """Collects the calls of one test, and compares those of a kind that no process has compared yet."""

    def __init__(self, settings: RunSettings, compared: Sequence[Paired]) -> None:
        self._settings = settings
        self._taken = {(each.name, each.call) for each in compared}
        self.calls: list[PairedCall] = []

    def _is_full(self, name: str, most: int) -> bool:
        return sum(taken == name for taken, _ in self._taken) >= most

    def _keep(self, call: PairedCall | None) -> None:
        if call and (call.name, call.likeness) not in self._taken:
            self._taken.add((call.name, call.likeness))
            self.calls.append(call)

    def _named(self, pair: Pair, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_full(pair.kernel, MOST_CALLS) and 0 < _elements((args, kwargs)) <= MOST_ELEMENTS:
            call = PairedCall(pair.kernel, pair.kernel, pair.reference, pair.contract, *_copied((args, kwargs)), True)  # type: ignore[call-arg]
            result = function(*args, **kwargs)
            self._keep(call)  # not one that it refuses
            return result
        return function(*args, **kwargs)

    def _overriding(self, call: dispatching.OpCall) -> Callable[[Any], None] | None:
        if not call.is_overridden or self._is_full(call.op.name(), 1):
            return None
        fits = _LEAST_ELEMENTS <= _elements(call.tensors) <= MOST_ELEMENTS
        paired = _of_override(call, self._settings.project.contract) if fits else None
        return lambda returned: self._keep(paired)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for pair in self._settings.project.pairs:
                stack.enter_context(_intercepted(pair.kernel, functools.partial(self._named, pair)))
            stack.enter_context(dispatching.listening(self._overriding))
            yield

    def compare(self, call: PairedCall) -> None:
        from fkverify.checking import verify  # it loads Hypothesis, and pytest warns of a plugin that is loaded already

        watcher, settings, kernels = watching.current(), self._settings, dict[KernelId, None]()
        event = Paired(name=call.name, call=call.likeness, is_named=call.is_named)
        watcher.log.add(replace(event, problem="it did not end in the time that it had, or ended its process"))
        with (
            watcher.muted(),
            dispatching.apart(),
            launches.observed(lambda kernel, memory: kernels.setdefault(KernelId(kernel.name, kernel.source))),
        ):
            try:
                options = {"contract": call.contract, "profile": settings.profile, "arch": settings.arch}
                run = verify.compare(call.kernel, call.reference, call.args, call.kwargs, **options)  # type: ignore[arg-type]
                for finding in () if call.is_named else run.findings:
                    finding.notes.append(f"it overrides {call.name}, which is its reference")
                event = replace(event, run=run, kernels=tuple(kernels))
            except CannotVerify as error:
                event = replace(event, problem=str(error))
            except Exception as error:  # one of hundreds of ops must not cost the fork its compiled kernels
                event = replace(event, problem=f"`compare` failed on it: {one_line(error)}")
        watcher.log.add(event)

"""Notices the comparisons that a test makes: by torch's or NumPy's functions, by its own helper, or by an operator."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import linecache
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from fkverify.checking.programs import watching
from fkverify.checking.programs.library.lineage import Tracer
from fkverify.hooks import dispatch, following, redirecting, tensors
from fkverify.hooks.fake_device import callers, dispatching
from fkverify.hooks.untraced import untraced

PASSES_CALLS_ON = True  # to `dispatching`: a library may override `allclose` too
_PREDICATES = ("allclose", "isclose", "equal")  # of `torch` and of a tensor
_HELPER = re.compile(r"(?!test).*(close|equal|match|similar|compare|diff|err|snr|assert)", re.IGNORECASE)
_ASSERTING_HELPER = re.compile(r"assert.*(close|equal)", re.IGNORECASE)
# As `assert (a - b).abs().max() > 0.1` does, and `assert not ((a - b).abs() > 0.1).any()` does not.
_ASSERTS_A_DIFFERENCE = re.compile(r"\s*assert\b(?!\s+not\b|.*== 0\b)[^<]*>")
_NOT_THE_LIBRARYS = {"torch", "numpy", "triton", "pytest", "_pytest", "fkverify", *sys.stdlib_module_names}
# Two tensors that only may be meant to be equal are taken to be so if they are this near, relative to their size.
_NEAR_FOR_A_HELPER, _NEAR_FOR_A_DIFFERENCE = 0.25, 0.05

Key = tuple[str, int]  # a comparison's lines, and how many came before it there


@dataclass(frozen=True)
class Claim:
    """A test's claim that two tensors of one shape are equal, within its own tolerance."""

    key: Key
    sides: tuple[Tensor, Tensor]
    holds_for: Callable[[Tensor, Tensor], bool] | None = None  # makes the test's own comparison of other tensors
    only_if_within: float | None = None  # further apart, the test probably does not mean that they are equal
    is_a_difference: bool = False
    is_elementwise: bool = False  # whether the test may go on to ask it of some elements only
    is_of_arrays: bool = False  # whether the tensors were given to NumPy for it


# It is called before the test's own comparison. What it returns is told whether that held, if it was a comparison.
Listener = Callable[[Claim], Callable[[bool], None]]


def _tensor_behind(value: Any) -> Any:
    """The tensor whose `numpy()` an array is, or else a copy of the array."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc" or not value.dtype.isnative:
        return value
    if isinstance(value.base, Tensor) and value.base.shape == value.shape:
        return value.base
    with following.unwatched():
        return torch.from_numpy(np.array(value))


def _pairs(first: Any, second: Any) -> list[tuple[Tensor, Tensor]]:
    """`assert_close` also takes lists and dicts of tensors."""
    if isinstance(first, Mapping) and isinstance(second, Mapping) and first.keys() == second.keys():
        first, second = list(first.values()), [second[key] for key in first]
    leaves = zip(*(map(_tensor_behind, dispatch.tree_leaves(side)) for side in (first, second)), strict=False)
    return [(a, b) for a, b in leaves if _is_dense(a) and _is_dense(b) and a.shape == b.shape and a.numel()]


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and value.is_cpu


def _held(returned: Any) -> bool:
    with following.unwatched():
        return (
            bool(returned.all())
            if isinstance(returned, Tensor) and returned.dtype == torch.bool
            else returned is not False
        )


def _is_of_tests(file: str) -> bool:
    return any("test" in part.lower() for part in PurePath(file).parts[-2:])


class Noticing:
    """Watches one run of one test, whose code is in `file`.

    With `earlier`, which says what held in the ordinary run, the test gets those answers again: a comparison that is
    exact may fail on unrounded values, and must not end the test.
    """

    def __init__(self, file: str, tracer: Tracer, listen: Listener, earlier: Mapping[Key, bool] | None = None) -> None:
        self._file, self._tracer, self._listen, self._earlier = file, tracer, listen, earlier
        self._counts = Counter[str]()
        self._claims = 0
        self._is_in_a_helper = self._is_in_torch = False

    def _caller(self) -> FrameType:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        return next(frame for frame in frames if tensors.is_a_targets(frame.f_globals))

    def _key(self) -> Key:
        stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(self._caller())]
        own = [place for place in stack if place[0] == self._file] or stack[:1]
        where = ", called from ".join(f"{file}:{line}" for file, line in own)
        self._counts[where] += 1
        return where, self._counts[where]

    def _is_called_by_a_test(self) -> bool:
        """A library's own code compares tensors too, to choose a path."""
        file = self._caller().f_code.co_filename
        return self._is_in_a_helper or file == self._file or _is_of_tests(file)

    def _compare(self, real: Callable[..., Any], given: dict[Any, Any], names: list[Any], is_a_helper: bool) -> Any:
        """Makes the test's own comparison, and notes its two sides.

        `given` has the call's arguments, by position or keyword, and `names` says which two are compared.
        """
        is_elementwise = real.__name__ == "isclose"  # a test may only count the elements, as of a dropout
        is_in_doubt = is_a_helper and not _ASSERTING_HELPER.search(real.__name__)
        within = _NEAR_FOR_A_HELPER if is_in_doubt or is_elementwise else None
        is_of_arrays = any(isinstance(given[name], np.ndarray) for name in names)

        def call(changed: dict[Any, Any]) -> Any:
            arguments = given | changed
            keywords = {name: value for name, value in arguments.items() if isinstance(name, str)}
            return real(*(value for name, value in arguments.items() if name not in keywords), **keywords)

        def holds_for(first: Tensor, second: Tensor) -> bool:
            with (
                mock.patch.object(self, "_is_in_torch", True),
                watching.current().muted(),
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.suppress(Exception),
            ):
                returned = call(dict(zip(names, (first, second), strict=True)))
                return (returned is None or isinstance(returned, bool | Tensor)) and _held(returned) and not is_in_doubt
            return False

        claims = [
            Claim(self._key(), sides, holds_for, within, is_elementwise=is_elementwise, is_of_arrays=is_of_arrays)
            for sides in _pairs(*(given[name] for name in names))
        ]
        waiting = [self._listen(claim) for claim in claims]
        launches, claims_before, held = self._tracer.launches, self._claims, False
        did_hold = bool(claims and self._earlier and self._earlier.get(claims[0].key))
        try:
            held = _held(returned := call({}))
            return True if did_hold and returned is False else returned
        except AssertionError:
            if not did_hold:
                raise
            return None
        finally:
            # A helper that launches a kernel is under test itself, or it may leave the comparison to torch.
            if not is_a_helper or (self._claims == claims_before and self._tracer.launches == launches):
                self._claims += len(claims)
                for finish in waiting:
                    finish(held)

    def by_torch(self, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], asserts: bool) -> Any:
        given = dict(enumerate(args)) | kwargs
        names = [name for name in (0, "input", "actual", 1, "other", "expected", "desired") if name in given][:2]
        if self._is_in_torch or len(names) < 2 or not (asserts or self._is_called_by_a_test()):
            return real(*args, **kwargs)

        @functools.wraps(real)
        def unnoticed(*args: Any, **kwargs: Any) -> Any:
            """What `assert_close` computes is not under test, even where a library overrides those ops."""
            with (
                mock.patch.object(self, "_is_in_torch", True),
                dispatching.paused() if asserts else contextlib.nullcontext(),
            ):
                return real(*args, **kwargs)

        return self._compare(unnoticed, given, names, is_a_helper=False)

    def by_a_helper(self, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = dict(enumerate(args)) | kwargs
        names = [name for name, value in given.items() if isinstance(value, Tensor)]
        if self._is_in_torch or self._is_in_a_helper or len(names) != 2 or not _pairs(*map(given.get, names)):
            return real(*args, **kwargs)
        with mock.patch.object(self, "_is_in_a_helper", True):
            return self._compare(real, given, names, is_a_helper=True)

    def by_an_operator(self, call: dispatching.OpCall) -> None:
        """Notices `assert (got - expected).abs().max() < 0.01` and `assert (got == expected).all()`."""
        if call.name not in ("sub", "eq") or not call.is_direct or call.kwargs:
            return
        if self._is_in_a_helper or self._is_in_torch or not (pairs := _pairs(*call.args[:2])):
            return
        if not self._is_called_by_a_test():
            return
        caller = self._caller()
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        if call.name == "eq" and line.lstrip().startswith("assert"):
            self._listen(Claim(self._key(), pairs[0], None, only_if_within=0.0))(True)
        elif call.name == "sub" and pairs[0][0].is_floating_point() and not _ASSERTS_A_DIFFERENCE.match(line):
            near = _NEAR_FOR_A_DIFFERENCE
            self._listen(Claim(self._key(), pairs[0], None, near, is_a_difference=True, is_elementwise=True))(True)

    @contextlib.contextmanager
    def active(self, helpers: Iterable[Callable[..., Any]]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for helper in helpers:
                stack.enter_context(redirecting.redirected(helper, self.by_a_helper))
            stack.enter_context(dispatching.listening(self.by_an_operator))
            _noticing.append(self)
            stack.callback(_noticing.pop)
            yield


_noticing: list[Noticing] = []


@untraced
def _by_torch(asserts: bool, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _noticing[-1].by_torch(real, args, kwargs, asserts) if _noticing else real(*args, **kwargs)


@functools.cache
def _noticed(predicate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(predicate)
    def compare(*args: Any, **kwargs: Any) -> Any:
        return _by_torch(False, predicate, *args, **kwargs)

    return compare


@contextlib.contextmanager
def of_torch_noticed() -> Iterator[None]:
    """Enter it before the tests are imported, since they may take these functions by name."""
    with (
        callers.wrapped(torch, dict.fromkeys(_PREDICATES, _noticed)),
        mock.patch.multiple(Tensor, **{name: _noticed(getattr(Tensor, name)) for name in _PREDICATES}),  # type: ignore[call-overload]
        redirecting.redirected(torch.testing.assert_close, functools.partial(_by_torch, True)),
        redirecting.redirected(np.testing.assert_allclose, functools.partial(_by_torch, True)),
        redirecting.redirected(np.testing.assert_array_equal, functools.partial(_by_torch, True)),
    ):
        yield


def helpers_in(*namespaces: Mapping[str, Any]) -> list[Callable[..., Any]]:
    """The functions there, and in the modules imported there, whose names say that they may compare two tensors."""

    def is_the_librarys(module: str | None) -> bool:
        return str(module).partition(".")[0] not in _NOT_THE_LIBRARYS

    values = [value for namespace in namespaces for value in namespace.values()]
    modules = [value for value in values if isinstance(value, ModuleType) and is_the_librarys(value.__name__)]
    values += [value for module in modules for value in vars(module).values()]
    functions = (value for value in values if type(value) is type(helpers_in) and is_the_librarys(value.__module__))
    return [
        each
        for each in dict.fromkeys(functions)
        if _HELPER.match(each.__name__) and not inspect.isgeneratorfunction(each)
    ]

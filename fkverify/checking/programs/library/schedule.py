"""In what order a library's tests run, and which are left out.

Tests were sized for a GPU, and most repeat their neighbours. So the cheapest test of every function runs first, then
those that bring a new kind of parameter, and the rest only while they still reach new code. A test that leaves a
kernel without a verdict is followed up at once, by a few others of its file or of one that is named after it.
"""

from __future__ import annotations

import enum
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import torch

from fkverify.checking.programs.library.events import Left, OutOfTurn, Ran, RunStatus, WhyLeft, function_of

_PATIENCE = 3  # tests of one function in a row that reach nothing new
_FOLLOW_UPS = 4  # in one file: some kernels are compared by no test at all
_DEARER = 4  # a follow-up may be 2**4 times as large as the test that it follows
_LARGEST_COUNT = 8  # up to here a number is more likely a mode, an axis or a count of heads than a size
_TILE = 64
# Up to sizes whose product is 2**16, a test's time is mostly the compiler's. Past that it doubles with them, and the
# test is the likelier to be stopped. So each doubling costs it one place.
_CHEAP = 16


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        value = [*value.shape, value.dtype]
    if isinstance(value, Mapping | list | tuple):
        yield path, f"{len(value)} items"
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{path}[{key}]", item)
    else:
        yield path, value


def _kind(value: Any) -> Hashable:
    """Values of one kind ask the same of a kernel. It is the same in every process, so it holds no address."""
    if type(value) is int and value > _LARGEST_COUNT:
        return value.bit_count() == 1, min(value & -value, 16), value > _TILE, value.bit_length() // 3
    if isinstance(value, int | float | str | torch.dtype | enum.Enum | None):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


@dataclass(frozen=True)
class Forecast:
    """What a test's parameters say of it."""

    test: str
    cost: float  # the logarithm of the product of its whole numbers
    traits: frozenset[Hashable]

    @staticmethod
    def of(test: str, parameters: Mapping[str, Any]) -> Forecast:
        leaves = [
            leaf for name, value in parameters.items() if "seed" not in name.lower() for leaf in _leaves(name, value)
        ]
        sizes: dict[str, int] = {path: value for path, value in leaves if type(value) is int and value > 1}
        for name, value in parameters.items():  # offsets, such as `cu_seqlens`, count by their last
            if isinstance(value, list) and value[:1] == [0] and all(type(item) is int for item in value):
                sizes = {path: size for path, size in sizes.items() if not path.startswith(f"{name}[")}
                sizes[name] = max(*value, 1)
        return Forecast(test, sum(map(math.log2, sizes.values())), frozenset((path, _kind(x)) for path, x in leaves))


def _file_of(test: str) -> str:
    return test.partition("::")[0]


def _words(name: str) -> set[str]:
    return set(name.lower().split("_")) - {""}


def _places_in_files(by_function: Mapping[str, list[Forecast]]) -> dict[str, int]:
    """A file's main test mostly stands first and takes sizes. One that takes none often has a vast size of its own."""
    places, counts = {}, Counter[str]()
    for function in sorted(by_function, key=lambda function: not any(each.cost for each in by_function[function])):
        file, has_sizes = _file_of(function), any(each.cost for each in by_function[function])
        places[function] = max(counts[file], not has_sizes)
        counts[file] = places[function] + 1
    return places


def ranks(forecasts: list[Forecast]) -> dict[str, tuple[bool, int, int, float]]:
    """By test: a key to sort by. The functions take turns, and so do the files, since most have their own kernels."""
    by_function, keys = defaultdict(list), {}
    for forecast in forecasts:
        by_function[function_of(forecast.test)].append(forecast)
    for function, place in _places_in_files(by_function).items():
        seen, turns = set[Hashable](), {False: 0, True: 0}
        for at, forecast in enumerate(sorted(by_function[function], key=lambda forecast: forecast.cost)):
            repeats = at > 0 and forecast.traits <= seen
            keys[forecast.test] = repeats, turns[repeats], place + max(0, int(forecast.cost) - _CHEAP), forecast.cost
            turns[repeats] += 1
            seen |= forecast.traits
    return keys


@dataclass
class _Reached:
    """What the tests of one function have reached."""

    traits: set[Hashable] = field(default_factory=set)
    features: set[Hashable] = field(default_factory=set)
    barren: int = 0
    too_costly: float = math.inf


class Schedule:
    """Learns from the events of all processes."""

    def __init__(self, forecasts: list[Forecast]) -> None:
        self._forecasts = {forecast.test: forecast for forecast in forecasts}
        self._reached: defaultdict[str, _Reached] = defaultdict(_Reached)
        self.functions = len(set(map(function_of, self._forecasts)))
        self._waiting: defaultdict[str, dict[str, None]] = defaultdict(dict)  # by file, in the order of their turns
        for test, _ in sorted(ranks(forecasts).items(), key=lambda item: item[1]):
            self._waiting[_file_of(test)][test] = None
        self._follow_ups = Counter[str]()  # by file

    def add(self, event: object) -> None:
        if isinstance(event, Ran | Left | OutOfTurn):
            self._waiting[_file_of(event.test)].pop(event.test, None)
        if isinstance(event, OutOfTurn) and event.reports is None:
            self._follow_ups[_file_of(event.test)] += 1
        if not isinstance(event, Ran | Left) or not (forecast := self._forecasts.get(event.test)):
            return
        reached = self._reached[function_of(event.test)]
        if isinstance(event, Ran) and event.status is not RunStatus.SKIPPED:
            reached.barren = reached.barren + 1 if event.features <= reached.features else 0
            reached.traits |= forecast.traits
            reached.features |= event.features
        elif isinstance(event, Left) and event.was_stopped and event.reason is WhyLeft.TOO_LARGE:
            reached.too_costly = min(reached.too_costly, forecast.cost)

    def why_to_leave(self, test: str) -> WhyLeft | None:
        forecast, reached = self._forecasts[test], self._reached[function_of(test)]
        if forecast.cost >= reached.too_costly and forecast.cost:
            return WhyLeft.TOO_LARGE
        return WhyLeft.NOTHING_NEW if reached.barren >= _PATIENCE and forecast.traits <= reached.traits else None

    def follow_up(self, test: str, does_compare: bool) -> str | None:
        """The test that is likeliest to judge a kernel that this one launched and did not judge.

        If this one compares results at all, it was probably too small, and the next of its function comes first.
        """
        file, function = _file_of(test), function_of(test)
        if self._follow_ups[file] >= _FOLLOW_UPS:
            return None
        most = self._forecasts[test].cost + _DEARER
        cheap = [each for each in self._waiting[file] if self._forecasts[each].cost <= most]
        own = [each for each in cheap if does_compare and function_of(each) == function]
        others = [each for each in cheap if function_of(each) != function]
        return next((each for each in own + others if not self.why_to_leave(each)), None)

    def named_after(self, kernel: str, source: str) -> str | None:
        """A cheap test of a function that has not run, if it is named after the kernel and its file after its source.

        So `test_kda.py::test_chunk` is for `chunk_fwd_kernel` in `kda/forward.py`.
        """
        path, words = PurePath(source), _words(kernel)
        candidates = []
        for file, waiting in self._waiting.items():
            subject = PurePath(file).stem.removeprefix("test_").partition("_")[0]
            is_named = len(subject) > 2 and (path.stem.startswith(subject) or path.parent.name == subject)
            for test in waiting if is_named and self._follow_ups[file] < _FOLLOW_UPS else ():
                own = _words(function_of(test).rpartition("::")[2]) - {"test"}
                is_new = not self._reached[function_of(test)].traits
                if own & words and is_new and self._forecasts[test].cost <= _CHEAP:
                    candidates.append((len(own - words), test))
        return min(candidates, key=lambda each: each[0], default=(0, None))[1]

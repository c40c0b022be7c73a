"""Tries every configuration of an autotuned kernel, since each is the kernel that some GPU and some size gets.

Each runs on the program's own tensors, with the roundings off, and the tensors are then put back. So a fault in any
of them shows, and their results must agree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sized
from dataclasses import dataclass

import torch
from torch import Tensor

from fkverify.checking.programs import agreement
from fkverify.emulation.core import launches
from fkverify.emulation.triton import launch_limits
from fkverify.emulation.unrounded import roundings_off
from fkverify.errors import EmulationUnsupported, KernelFault, LaunchRefused
from fkverify.hooks import following, tensors
from fkverify.hooks.autotuning import Tuning

_MOST_ELEMENTS = 1 << 22  # in a launch's tensors together: a second or so for each configuration
_MOST_SURVEYS = 3  # of one kernel
_LARGER = 4  # a launch so many times as large as those before may be the first to fill several of the largest tiles
# Where the exact result is 0, float64 leaves a few roundings of the largest input.
_FLOAT64_NOISE = 2.0**-40
_PHILOX = "tt.mulhiui"  # the operation that marks `tl.rand`, whose numbers may depend on the tiling


@dataclass(frozen=True)
class SurveyResult:
    summary: str
    disagreement: str = ""


@dataclass(frozen=True)
class _LaunchSizes:
    """What a launch's sizes ask of a tiling."""

    elements: int
    alignment: int  # the largest power of two that divides all its sizes

    @staticmethod
    def of(tuning: Tuning) -> _LaunchSizes:
        sizes = [size for tensor in tuning.tensors.values() for size in tensor.shape if size > 1]
        elements = sum(tensor.numel() for tensor in tuning.tensors.values())
        return _LaunchSizes(elements, min((size & -size for size in sizes), default=1 << 30))

    def adds_to(self, earlier: list[_LaunchSizes]) -> bool:
        return all(self.elements >= _LARGER * each.elements or self.alignment < each.alignment for each in earlier)


class _CannotPutBack(Exception):
    """The kernel follows pointers from a table, to tensors that were not saved."""


def _require_no_tables(kernel: launches.Kernel, run: Callable[[], None]) -> None:
    if kernel.follows_pointers:
        raise _CannotPutBack


@dataclass(frozen=True)
class _Written:
    """What one configuration left in the launch's tensors, by their names. A value that is not finite counts as 0."""

    configuration: str
    before: dict[str, Tensor]
    after: dict[str, Tensor]
    has_atomics: bool

    def noise(self) -> float:
        largest = max((float(values.abs().max()) for values in self.before.values() if values.numel()), default=0.0)
        return _FLOAT64_NOISE * min(largest, agreement.LARGEST_VALUE)

    def _may_differ(self, other: _Written, name: str) -> bool:
        """Partial sums, one for each program, follow the tiling, and slots that atomics hand out follow chance."""
        before, mine, theirs = self.before[name], self.after[name], other.after[name]
        has_same_total = abs((mine - theirs).sum()) <= agreement.LEAST_LIMIT * (mine - theirs).abs().sum()
        if has_same_total and not torch.equal(mine != before, theirs != before):
            return True
        in_order = (values.flatten().sort().values for values in (mine, theirs))
        return self.has_atomics and agreement.Distance(*in_order).is_within_limit  # type: ignore[arg-type]

    def disagreement(self, other: _Written) -> tuple[str, str] | None:
        """The first tensor in which they differ, and how."""
        for name, expected in self.after.items():
            distance = agreement.Distance(other.after[name], expected, noise=self.noise())
            if not distance.is_within_limit and not self._may_differ(other, name):
                both = f"{other.configuration} against {self.configuration}"
                return name, f"with roundings off, {both}: `{name}` is {distance}"
        return None


def _lines_behind(tuning: Tuning, configuration: str, name: str, expected: Tensor) -> str:
    """Where a configuration comes to differ from the first."""
    from fkverify.analysis.explaining import mistakes  # it loads Hypothesis, which pytest must load first

    def call() -> Tensor:
        with tensors.put_back(tuning.tensors.values()):
            tuning.launches[configuration]()
            return tuning.tensors[name].detach().clone()

    lines = mistakes.locate(call, expected, name)
    return "".join(f"; {line.file}:{line.line}: {line.kind}: {line.operation}" for line in lines)


class Survey:
    """Decides which launches to repeat.

    `trying` surrounds each launch. `rehearsing` gives a block whose faults are collected and not logged. `done` gets
    each kernel's result.
    """

    def __init__(
        self,
        trying: Callable[[str], contextlib.AbstractContextManager[object]],
        rehearsing: Callable[[], contextlib.AbstractContextManager[Sized]],
        done: Callable[[str, SurveyResult], None],
    ) -> None:
        self._trying, self._rehearsing, self._done = trying, rehearsing, done
        self._extents: dict[tuple[str, ...], list[_LaunchSizes]] = {}  # by kernel and configurations
        self._tried: set[str] = set()

    def has_tried(self, kernel: str) -> bool:
        return kernel in self._tried

    def consider(self, tuning: Tuning) -> None:
        extent, earlier = _LaunchSizes.of(tuning), self._extents.setdefault((tuning.kernel, *tuning.launches), [])
        if len(tuning.launches) == 1:
            self._tried.add(tuning.kernel)
        elif 0 < extent.elements <= _MOST_ELEMENTS and len(earlier) < _MOST_SURVEYS and extent.adds_to(earlier):
            earlier.append(extent)
            with contextlib.suppress(_CannotPutBack), launches.previewed(_require_no_tables):
                # To learn whether a configuration fits the GPU costs seconds, and matters only if it is at fault.
                with launch_limits.taken_to_fit(), self._rehearsing() as faults:
                    result = self._survey(tuning, locates=False)
                if faults or result.disagreement:
                    result = self._survey(tuning, locates=True)
                self._tried.add(tuning.kernel)
                self._done(tuning.kernel, result)

    def _launch(self, tuning: Tuning, configuration: str) -> _Written | None:
        """What one configuration writes.

        None if it has a fault, which is logged, or if its values cannot be compared.
        """
        code: list[str] = []

        def values() -> dict[str, Tensor]:
            with following.unwatched():
                real = {name: tensor for name, tensor in tuning.tensors.items() if not tensor.is_complex()}
                return {name: off.value(tensor).nan_to_num(0.0, 0.0, 0.0) for name, tensor in real.items()}

        with (
            tensors.put_back(tuning.tensors.values()),
            self._trying(configuration),
            launches.observed(lambda kernel, memory: code.append(kernel.triton.ttir())),
            roundings_off() as off,
            contextlib.suppress(KernelFault, EmulationUnsupported, LaunchRefused),
        ):
            before, is_taken = values(), tuning.launches[configuration]()
            if is_taken and not off.unfollowed and not any(_PHILOX in text for text in code):
                return _Written(configuration, before, values(), any("tt.atomic" in text for text in code))
        return None

    def _survey(self, tuning: Tuning, locates: bool) -> SurveyResult:
        first, compared, disagreement = None, 0, ""
        for configuration in tuning.launches:
            if written := self._launch(tuning, configuration):
                first, compared = first or written, compared + 1
                with following.unwatched():
                    found = None if disagreement else first.disagreement(written)
                if found:
                    name, disagreement = found
                    with self._trying(configuration), self._rehearsing():
                        disagreement += _lines_behind(tuning, configuration, name, first.after[name]) if locates else ""
        summary = f"{len(tuning.launches)} autotune configurations were tried, and the results of {compared} compared"
        return SurveyResult(summary, disagreement=disagreement)

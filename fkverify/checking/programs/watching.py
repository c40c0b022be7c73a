"""Emulates a GPU for one process of a program, and logs its kernels and their faults."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from unittest import mock

from torch import Tensor

from fkverify.checking.programs import blas, configurations, memory
from fkverify.checking.programs.eventlog import EventLog
from fkverify.checking.programs.report import (
    BenchmarkSkipped,
    ExtensionBuilt,
    FaultKind,
    KernelId,
    KernelUse,
    ProgramFault,
)
from fkverify.checking.programs.settings import RunSettings
from fkverify.emulation import as_on_a_gpu
from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core import launches
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.triton import as_ptx
from fkverify.errors import KernelFault
from fkverify.hooks import activity, autotuning, tensors, whole_program
from fkverify.hooks.fake_device import dispatching, widening

_WHERE = re.compile(r"\(kernel .*\)$")  # as the machines end their messages


def current_test() -> str | None:
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0] or None


def _kind_of(error: Exception) -> FaultKind:
    if not isinstance(error, KernelFault):
        return FaultKind.UNSUPPORTED
    return next((kind for kind in FaultKind if kind.finding == error.kind), FaultKind.ASSERTION)


class ProcessWatcher:
    """Turns what emulation tells of launches into events."""

    def __init__(self, settings: RunSettings, log: EventLog) -> None:
        self.settings, self.log = settings, log
        self.faults = 0  # how many this process has logged
        self.configuration = ""  # while an autotune configuration is tried beside the chosen one
        self._is_muted = False
        self._rehearsed: list[FaultKind] | None = None
        self._kernels: dict[str, KernelId] = {}  # by name, the last launched
        self._running: KernelId | None = None
        self._survey = configurations.Survey(self._trying, self._rehearsing, self._surveyed)

    def muted(self) -> contextlib.AbstractContextManager[object]:
        """A block for the verifier's own work: nothing is logged, and no other configuration is tried."""
        return mock.patch.object(self, "_is_muted", True)

    def _note(self, kind: FaultKind, message: str, kernel: KernelId | None) -> None:
        if self._rehearsed is not None:
            self._rehearsed.append(kind)
        elif not self._is_muted:
            where = match[0] if (match := _WHERE.search(message)) else message
            message += f", in the configuration {self.configuration}" if self.configuration else ""
            self.log.add(ProgramFault(kind, message, where, kernel, current_test()))
            self.faults += not self.configuration

    def raised(self, error: Exception) -> None:
        is_about_it = self._running and (isinstance(error, KernelFault) or self._running.name in str(error))
        self._note(_kind_of(error), str(error), self._running if is_about_it else None)

    def launching(self, kernel: launches.Kernel, launch_memory: Memory) -> None:
        if self._is_muted:
            return
        identity = self._running = self._kernels[kernel.name] = KernelId(kernel.name, kernel.source)
        self.log.add(KernelUse(identity, launches=0 if self.configuration else 1))
        lines: set[str] = set()  # each counts once for the launch

        def loaded(argument: str, tensor: Tensor, values: Array, where: Callable[[], str]) -> None:
            if memory.is_unwritten(tensor, values) and (line := where()) not in lines:
                lines.add(line)
                what = f"`{argument}`, a tensor of shape {list(tensor.shape)}"
                message = f"load of what was never written to {what} (kernel {kernel.name}, {line})"
                self._note(FaultKind.UNINITIALISED, message, identity)

        if kernel.name not in self.settings.may_read_unwritten:
            launch_memory.on_load, launch_memory.written_bytes = loaded, memory.written_bytes

    def tuning(self, tuning: autotuning.Tuning) -> None:
        if not self._is_muted:
            self._survey.consider(tuning)

    def _trying(self, configuration: str) -> contextlib.AbstractContextManager[object]:
        return mock.patch.object(self, "configuration", configuration)

    def _rehearsing(self) -> contextlib.AbstractContextManager[list[FaultKind]]:
        return mock.patch.object(self, "_rehearsed", list[FaultKind]())

    def _surveyed(self, name: str, result: configurations.SurveyResult) -> None:
        if kernel := self._kernels.get(name):
            self.log.add(KernelUse(kernel, configurations=result.summary, untried=0))
            if result.disagreement:
                self._note(FaultKind.CONFIGURATIONS, f"{result.disagreement} (kernel {name}, {kernel.source})", kernel)

    def flush(self, seen: activity.Activity, chosen: dict[str, str], accounts: Mapping[str, object]) -> None:
        """Logs what is known only afterwards, of the kernels that were launched since the last call."""
        for extension in seen.built:
            self.log.add(ExtensionBuilt(extension))
        for name, kernel in self._kernels.items():
            use = KernelUse(kernel, account=str(accounts.get(name, "")))
            use.unchecked_threads = seen.unchecked_threads.get(name, "")
            if name in chosen and name in seen.configurations and not self._survey.has_tried(name):
                total = len(seen.configurations[name])
                use.configurations, use.untried = f"of {total} autotune configurations it ran {chosen[name]}", total - 1
            self.log.add(use)
        self._kernels.clear()


def _explained(explain: bool) -> contextlib.AbstractContextManager[Mapping[str, object]]:
    if not explain:
        return contextlib.nullcontext({})
    from fkverify.analysis import explaining  # it loads Hypothesis, and pytest warns of a plugin that is loaded already

    return explaining.watching()


_watchers: list[ProcessWatcher] = []
_flushers: list[Callable[[], None]] = []


def current() -> ProcessWatcher:
    return _watchers[-1]


def flush() -> None:
    """Logs now what `watched` would at its end, for a process that may not get there."""
    _flushers[-1]()


@contextlib.contextmanager
def watched(settings: RunSettings, log: EventLog) -> Iterator[None]:
    """A fault stops its launch, unless it is an uninitialised read, or a race in a Triton kernel."""
    watcher = ProcessWatcher(settings, log)
    survey = watcher.tuning if settings.configuration is None else None
    with (
        as_on_a_gpu(settings.arch, memory.Tracked()),
        tensors.in_their_places(),
        as_ptx.checking_threads(goes_on=True),
        widening.summed_in_fp32(),
        whole_program.with_tritons_blas(blas.Blas),
        whole_program.without_benchmarks(lambda: log.add(BenchmarkSkipped())),
        whole_program.noting_what_needs_a_gpu(watcher.raised),
        autotuning.choosing(settings.configuration or 0, resets=True, survey=survey) as chosen,
        activity.observed() as seen,
        launches.noting_faults(watcher.raised),
        launches.observed(watcher.launching),
        _explained(settings.explain) as accounts,
        dispatching.listening(memory.follow_locations),
        dispatching.as_on_cuda(),
    ):
        _watchers.append(watcher)
        _flushers.append(lambda: watcher.flush(seen, chosen, accounts))
        try:
            yield
        finally:
            _watchers.pop()
            _flushers.pop()()

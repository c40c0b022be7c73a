"""Emulates a GPU for a whole program, and notes its kernels and their faults."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping

from torch import Tensor

from fkverify.checking.programs import blas, memory
from fkverify.checking.programs.report import FaultKind, KernelUse, ProgramFault, ProgramReport
from fkverify.emulation import as_on_a_gpu
from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core import launches
from fkverify.emulation.core.memory import Memory
from fkverify.errors import DeviceAssertion, OutOfBounds
from fkverify.hooks import activity, autotuning, tensors, whole_program
from fkverify.hooks.fake_device import widening

_WHERE = re.compile(r"\(kernel .*\)$")  # as the machine ends its messages


class _Watcher:
    def __init__(self, report: ProgramReport, may_read_unwritten: Collection[str]) -> None:
        self._report, self._may_read_unwritten = report, may_read_unwritten

    def _note(self, kind: FaultKind, message: str) -> None:
        where = _WHERE.search(message)
        key = kind, where[0] if where else message
        if key in self._report.faults:
            self._report.faults[key].times += 1
        else:
            test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
            self._report.faults[key] = ProgramFault(kind, message, test or None)

    def raised(self, error: Exception) -> None:
        kinds = {OutOfBounds: FaultKind.STRAY, DeviceAssertion: FaultKind.ASSERTION}
        self._note(kinds.get(type(error), FaultKind.UNSUPPORTED), str(error))

    def skipped_a_benchmark(self) -> None:
        self._report.benchmarks_skipped += 1

    def launching(self, kernel: launches.Kernel, launch_memory: Memory) -> None:
        name, source = kernel.name, kernel.source
        use = self._report.kernels.setdefault((name, source), KernelUse(name, source))
        use.launches += 1
        use.is_watched = name not in self._may_read_unwritten
        lines: set[str] = set()  # each counts once for the launch

        def loaded(argument: str, tensor: Tensor, values: Array, where: Callable[[], str]) -> None:
            if memory.is_unwritten(tensor, values) and (line := where()) not in lines:
                lines.add(line)
                what = f"`{argument}`, a tensor of shape {list(tensor.shape)}"
                self._note(FaultKind.UNINITIALISED, f"load of what was never written to {what} (kernel {name}, {line})")

        launch_memory.on_load = loaded if use.is_watched else None


def _describe_configurations(report: ProgramReport, seen: activity.Activity, chosen: dict[str, str]) -> None:
    for kernel in report.kernels.values():
        if kernel.name in chosen:
            count = len(seen.configurations[kernel.name])
            kernel.configurations = f"of {count} autotune configurations it ran {chosen[kernel.name]}"


def _explained(explain: bool) -> contextlib.AbstractContextManager[Mapping[str, object]]:
    if not explain:
        return contextlib.nullcontext({})
    from fkverify.analysis import explaining  # it loads Hypothesis, and pytest warns of a plugin that is loaded already

    return explaining.watching()


@contextlib.contextmanager
def watched(
    report: ProgramReport, configuration: int = 0, explain: bool = False, may_read_unwritten: Collection[str] = ()
) -> Iterator[None]:
    """A stray access or a failed assertion stops its launch and is raised. After an uninitialised read it goes on."""
    watcher = _Watcher(report, may_read_unwritten)
    with (
        as_on_a_gpu(report.arch, memory.Tracked()),
        tensors.in_their_places(),
        widening.summed_in_fp32(),
        whole_program.with_tritons_blas(blas.Blas),
        whole_program.without_benchmarks(watcher.skipped_a_benchmark),
        whole_program.noting_what_needs_a_gpu(watcher.raised),
        autotuning.choosing(configuration, resets=True) as chosen,
        activity.observed() as seen,
        launches.noting_faults(watcher.raised),
        launches.observed(watcher.launching),
        _explained(explain) as accounts,
    ):
        try:
            yield
        finally:
            _describe_configurations(report, seen, chosen)
            for kernel in report.kernels.values():
                kernel.account = str(accounts.get(kernel.name, ""))

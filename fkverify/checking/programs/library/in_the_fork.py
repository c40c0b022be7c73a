"""Runs and examines one of pytest's tests at a time, in the fork that the plugin hands them to."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from _pytest.runner import runtestprotocol

from fkverify.checking.programs import watching
from fkverify.checking.programs.library import comparisons
from fkverify.checking.programs.library.events import Paired, RunStatus, WhyLeft
from fkverify.checking.programs.library.examining import Examiner, Work
from fkverify.checking.programs.library.forked import MoreTime, Send
from fkverify.checking.programs.library.reruns import Exercise
from fkverify.emulation.core import launches
from fkverify.emulation.core.memory import Memory
from fkverify.hooks.fake_device import dispatching

DONE, OUT_OF_ROOM = "done", "out of room"
_ELEMENTS_A_SECOND = 1 << 20  # of one input: a test makes dozens of passes over it, and as many again in float64
_PRODUCTS_A_SECOND = 1 << 31  # in one matrix product: a tenth of what a core does, and a test makes several
_SECONDS_FOR_A_KERNEL = 3  # that a test gains with each kernel that it is the first to compile
_MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_TORCH = Path(torch.__file__).parent
_OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|bad_alloc")
_RAISED_BY_TORCH = "torch, which runs on the CPU here, raised "
_CANNOT_RUN_HERE = re.compile(
    "ImportError|ModuleNotFoundError|EmulationUnsupported|CannotVerify|NoSuchGpu|no kernel for the CPU|"
    + _RAISED_BY_TORCH
)
_LONGEST_MESSAGE = 300


def _failure(reports: list[pytest.TestReport]) -> str:
    for report in reports:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            lines = str(crash.message if crash else report.longrepr).strip().splitlines() or ["it failed"]
            # torch's ops for the CPU refuse some of what those for CUDA take.
            is_torchs = crash and Path(crash.path).is_relative_to(_TORCH) and not lines[0].startswith("Assert")
            return (_RAISED_BY_TORCH * bool(is_torchs) + " ".join(filter(None, lines[:3])))[:_LONGEST_MESSAGE]
    return ""


def _status(reports: list[pytest.TestReport]) -> RunStatus:
    if failure := _failure(reports):
        return RunStatus.UNUSABLE if _CANNOT_RUN_HERE.search(failure) else RunStatus.FAILED
    return RunStatus.SKIPPED if any(report.skipped for report in reports) else RunStatus.PASSED


class ExaminationRequest(NamedTuple):
    test: str
    seconds: float  # of CPU, for its ordinary run
    compared: list[Paired]


class _OutOfMemory(BaseException):
    """A test could not allocate its memory."""


class _VastInput(BaseException):
    """A test began to draw an input, or to multiply matrices, that it would have no time for."""


def _elements_drawn(call: dispatching.OpCall) -> int:
    if torch.Tag.nondeterministic_seeded not in call.op.tags:
        return 0
    if call.tensors:
        return call.tensors[0].numel()
    return max((math.prod(size) for size in call.args if isinstance(size, list)), default=0)


def _is_vast(call: dispatching.OpCall, seconds: float) -> bool:
    if call.name in _MATRIX_PRODUCTS and "out" not in call.kwargs:
        left, right = call.tensors[-2:]
        return left.numel() * math.prod(right.shape[-1:]) > _PRODUCTS_A_SECOND * seconds
    return _elements_drawn(call) > _ELEMENTS_A_SECOND * seconds


class InTheFork:
    """Examines the tests that it is sent."""

    def __init__(self, session: pytest.Session, send: Send) -> None:
        self._session, self._send, self._examiner = session, send, Examiner()
        self._reports: list[pytest.TestReport] = []
        manager = session.config.pluginmanager
        for plugin in manager.get_plugins():  # the channel to xdist's controller is not this process's to use
            if type(plugin).__name__ == "WorkerInteractor":
                manager.unregister(plugin)
        manager.register(self, "fkverify-fork")
        self._launched: set[tuple[str, str]] = set()
        self._is_a_rerun = False
        if logs := manager.get_plugin("logging-plugin"):  # a rerun's live log would show errors that are not the test's
            logs.log_cli_handler.addFilter(lambda record: not self._is_a_rerun)

    def _launching(self, kernel: launches.Kernel, memory: Memory) -> None:
        """A test that is stopped leaves its kernels without a verdict, so it is not stopped for compiling them."""
        if (kernel.name, kernel.source) not in self._launched:
            self._launched.add((kernel.name, kernel.source))
            self._send(MoreTime(_SECONDS_FOR_A_KERNEL))

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        self._reports = runtestprotocol(item, log=False, nextitem=nextitem)
        return True

    def examine(self, item: Any, request: ExaminationRequest) -> None:
        refusals: list[_VastInput] = []
        self._is_a_rerun = False

        def refuse_a_vast_input(call: dispatching.OpCall) -> None:
            if _is_vast(call, request.seconds):
                refusals.append(_VastInput())
                raise refusals[0]

        def run() -> str:
            # With the session as the next item, all other fixtures are made anew, so with the roundings off too.
            with dispatching.listening(refuse_a_vast_input), launches.observed(self._launching):
                item.ihook.pytest_runtest_protocol(item=item, nextitem=self._session)
            if refusals:  # pytest has caught it
                raise refusals[0]
            if _OUT_OF_MEMORY.search(failure := _failure(self._reports)):
                raise _OutOfMemory
            return failure

        def status_of() -> RunStatus:
            watching.flush()  # this process may be stopped at any time
            config, self._is_a_rerun = self._session.config, True
            self._send(
                [config.hook.pytest_report_to_serializable(config=config, report=each) for each in self._reports]
            )
            return _status(self._reports)

        namespaces = [vars(each) for each in (getattr(item, "module", None), getattr(item, "cls", None)) if each]
        exercise = Exercise(item.nodeid, str(item.path), run, comparisons.helpers_in(*namespaces))
        try:
            ordinary, verdicts = self._examiner.examine(exercise, status_of, request.compared, self._send)
            self._send(Work.SHARPENING)  # a study may do more of it
            item.ihook.pytest_fkverify_examined(exercise=exercise, ordinary=ordinary, verdicts=verdicts)
        except (_OutOfMemory, MemoryError):
            self._send(OUT_OF_ROOM)
        except _VastInput:
            self._send(WhyLeft.TOO_LARGE)
        else:
            self._send(DONE)

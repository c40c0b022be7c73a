"""The pytest plugin of `fkverify run --compare`. That command names it with `-p`.

pytest's process, or each worker of pytest-xdist, collects the tests and hands them to a fork of itself. So a test that
crashes or overruns costs that test alone, and nothing is imported or collected again.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest
import torch
from _pytest.runner import runtestprotocol

from fkverify.checking.programs import watching
from fkverify.checking.programs.eventlog import EventLog
from fkverify.checking.programs.library import comparisons, pairs, schedule
from fkverify.checking.programs.library.events import Left, Paired, Ran, RunStatus, Sharpened, WhyLeft
from fkverify.checking.programs.library.examining import Examiner
from fkverify.checking.programs.library.forked import Died, Fork, Overran, Send
from fkverify.checking.programs.library.reruns import Exercise, Ordinary
from fkverify.checking.programs.library.verdicts import LibraryVerdicts
from fkverify.errors import CannotVerify
from fkverify.hooks.fake_device import dispatching

_MOST_SECONDS, _LEAST_SECONDS = 300, 20  # of CPU, for one test's ordinary run. Compiling alone may take the least.
_TURNS = 4  # under `--time`, a test may take so many times its function's even share
_SHARPENING = 4  # times that, for each piece of the work after it: a run with the roundings off takes about three
_WAITING = 5  # times its CPU time, for a test that sleeps or waits for a compiler
_ELEMENTS_A_SECOND = 1 << 20  # of one input: a test makes dozens of passes over it, and as many again in float64
_SHARE_OF_MEMORY = 0.4  # of the machine's, for all workers together
_OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|bad_alloc")
_CANNOT_RUN_HERE = re.compile(
    r"ImportError|ModuleNotFoundError|EmulationUnsupported|CannotVerify|NoSuchGpu|no kernel for the CPU"
)
_PROGRESS_SECONDS = 30
_LONGEST_MESSAGE = 300
_DONE, _OUT_OF_ROOM = "done", "out of room"


def _failure(reports: list[pytest.TestReport]) -> str:
    for report in reports:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            lines = str(crash.message if crash else report.longrepr).strip().splitlines() or ["it failed"]
            return " ".join(filter(None, lines[:3]))[:_LONGEST_MESSAGE]
    return ""


def _status(reports: list[pytest.TestReport]) -> RunStatus:
    if failure := _failure(reports):
        return RunStatus.UNUSABLE if _CANNOT_RUN_HERE.search(failure) else RunStatus.FAILED
    return RunStatus.SKIPPED if any(report.skipped for report in reports) else RunStatus.PASSED


def _made_up(item: pytest.Item, outcome: Any, why: str) -> list[pytest.TestReport]:
    """The reports of a test that made none."""
    details = (
        (str(item.path), item.location[1] or 0, f"fkverify: {why}") if outcome == "skipped" else f"fkverify: {why}"
    )
    return [
        pytest.TestReport(item.nodeid, item.location, {}, outcome, details, "call"),  # type: ignore[arg-type]
        pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "teardown"),
    ]


class _TestRequest(NamedTuple):
    test: str
    seconds: float  # of CPU, for its ordinary run
    compared: list[Paired]


class _OutOfMemory(BaseException):
    """A test could not allocate its memory."""


class _VastInput(BaseException):
    """A test began to draw an input that it would have no time for."""


def _elements_drawn(call: dispatching.OpCall) -> int:
    if torch.Tag.nondeterministic_seeded not in call.op.tags:
        return 0
    if call.tensors:
        return call.tensors[0].numel()
    return max((math.prod(size) for size in call.args if isinstance(size, list)), default=0)


class _InTheFork:
    """Examines the tests that it is sent."""

    def __init__(self, session: pytest.Session, send: Send) -> None:
        self._session, self._send, self._examiner = session, send, Examiner()
        self._reports: list[pytest.TestReport] = []
        manager = session.config.pluginmanager
        for plugin in manager.get_plugins():  # the channel to xdist's controller is not this process's to use
            if type(plugin).__name__ == "WorkerInteractor":
                manager.unregister(plugin)
        manager.register(self, "fkverify-fork")

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        self._reports = runtestprotocol(item, log=False, nextitem=nextitem)
        return True

    def examine(self, item: Any, request: _TestRequest) -> None:
        refusals: list[_VastInput] = []

        def refuse_a_vast_input(call: dispatching.OpCall) -> None:
            if _elements_drawn(call) > _ELEMENTS_A_SECOND * request.seconds:
                refusals.append(_VastInput())
                raise refusals[0]

        def run() -> str:
            # With the session as the next item, all other fixtures are made anew, so with the roundings off too.
            with dispatching.listening(refuse_a_vast_input):
                item.ihook.pytest_runtest_protocol(item=item, nextitem=self._session)
            if refusals:  # pytest has caught it
                raise refusals[0]
            if _OUT_OF_MEMORY.search(failure := _failure(self._reports)):
                raise _OutOfMemory
            return failure

        def status_of() -> RunStatus:
            watching.flush()  # this process may be stopped at any time
            config = self._session.config
            self._send(
                [config.hook.pytest_report_to_serializable(config=config, report=each) for each in self._reports]
            )
            return _status(self._reports)

        namespaces = [vars(each) for each in (getattr(item, "module", None), getattr(item, "cls", None)) if each]
        exercise = Exercise(item.nodeid, str(item.path), run, comparisons.helpers_in(*namespaces))
        try:
            ordinary, verdicts = self._examiner.examine(exercise, status_of, request.compared, lambda: self._send(None))
            self._send(None)
            item.ihook.pytest_fkverify_examined(exercise=exercise, ordinary=ordinary, verdicts=verdicts)
        except (_OutOfMemory, MemoryError):
            self._send(_OUT_OF_ROOM)
        except _VastInput:
            self._send(WhyLeft.TOO_LARGE)
        else:
            self._send(_DONE)


class LibraryPlugin:
    def __init__(self, config: pytest.Config) -> None:
        watcher = watching.current()
        self._config, self._settings, self._log = config, watcher.settings, EventLog(watcher.log.folder)
        self._workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._fork = Fork(self._serve, int(_SHARE_OF_MEMORY * memory / self._workers))
        self._in_the_fork: _InTheFork | None = None
        self._items: dict[str, pytest.Item] = {}
        self._schedule = schedule.Schedule([])
        self._compared: list[Paired] = []
        self._verdicts, self._shown_at = LibraryVerdicts(self._settings), time.monotonic()

    def _serve(self, request: _TestRequest | None, send: Send) -> None:
        session = next(iter(self._items.values())).session
        self._in_the_fork = self._in_the_fork or _InTheFork(session, send)
        if request is None:
            session._setupstate.teardown_exact(None)
            watching.flush()
        else:
            self._in_the_fork.examine(self._items[request.test], request)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._log.add(
                Ran(
                    report.nodeid,
                    RunStatus.UNUSABLE,
                    report.longreprtext.strip().rpartition("\n")[2].removeprefix("E   "),
                )
            )

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        forecasts = [
            schedule.Forecast.of(item.nodeid, getattr(getattr(item, "callspec", None), "params", {})) for item in items
        ]
        ranks = schedule.ranks(forecasts)
        items.sort(key=lambda item: ranks[item.nodeid])
        self._items, self._schedule = {item.nodeid: item for item in items}, schedule.Schedule(forecasts)
        try:  # only now can the tests' conftest.py have made them importable
            pairs.require_importable(self._settings.project)
        except CannotVerify as error:
            self._log.add(error)
            items.clear()

    def _read_events(self) -> None:
        for event in self._log.unread():
            self._schedule.add(event)
            self._verdicts.add(event)
            if isinstance(event, Paired):
                self._compared.append(Paired(name=event.name, call=event.call, is_named=event.is_named))

    def _seconds_left(self) -> float:
        settings = self._settings
        return float("inf") if settings.seconds is None else settings.started + settings.seconds - time.time()

    def _seconds_for_a_test(self) -> float:
        share = (self._settings.seconds or float("inf")) * self._workers / max(self._schedule.functions, 1)
        return min(max(_TURNS * share, _LEAST_SECONDS), _MOST_SECONDS)

    def _messages(self) -> Iterator[Any]:
        """The fork's, up to the end of its work on one test."""
        seconds = self._seconds_for_a_test()
        while (message := self._fork.receive(seconds, _WAITING * seconds, self._seconds_left())) != _DONE:
            yield message
            seconds = _SHARPENING * self._seconds_for_a_test()

    def _reports_of(self, item: pytest.Item) -> list[pytest.TestReport]:
        self._read_events()
        reports, config = list[pytest.TestReport](), self._config
        if reason := WhyLeft.NO_TIME if self._seconds_left() <= 0 else self._schedule.why_to_leave(item.nodeid):
            self._log.add(Left(item.nodeid, reason))
            return _made_up(item, "skipped", reason.value)
        self._fork.ask(_TestRequest(item.nodeid, self._seconds_for_a_test(), self._compared))
        try:
            for message in self._messages():
                if message == _OUT_OF_ROOM:  # earlier tests may have used it up
                    self._fork.stop()
                if message in (_OUT_OF_ROOM, WhyLeft.TOO_LARGE):
                    raise Overran
                reports += [config.hook.pytest_report_from_serializable(config=config, data=x) for x in message or ()]
        except Overran:
            reason = WhyLeft.NO_TIME if self._seconds_left() <= 0 else WhyLeft.TOO_LARGE
            self._log.add(Left(item.nodeid, reason, was_stopped=True))
            return reports or _made_up(item, "skipped", reason.value)
        except Died as death:
            why = f"the test's process ended with {death}"
            self._log.add(
                Ran(
                    item.nodeid,
                    RunStatus.UNUSABLE if reports else RunStatus.CRASHED,
                    why + " after its ordinary run" * bool(reports),
                )
            )
            return reports or _made_up(item, "failed", why)
        return reports

    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if self._in_the_fork:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._reports_of(item):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_runtest_logfinish(self) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if (
            terminal
            and not hasattr(self._config, "workerinput")
            and time.monotonic() > self._shown_at + _PROGRESS_SECONDS
        ):
            self._read_events()
            self._shown_at = time.monotonic()
            terminal.write_line(
                f"fkverify: {(time.time() - self._settings.started) / 60:.1f} min, {self._verdicts.progress()}"
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.INTERRUPTED:
            self._fork.stop()
        self._fork.close()


class _HookSpecifications:
    @pytest.hookspec
    def pytest_fkverify_examined(self, exercise: Exercise, ordinary: Ordinary, verdicts: list[Sharpened]) -> None:
        """Called in the fork, when all has been done with a test. A study may run it again."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_HookSpecifications)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    torch.set_num_threads(1)  # a fork cannot use its parent's pool of threads
    stack = contextlib.ExitStack()
    early_config.add_cleanup(stack.close)
    stack.enter_context(comparisons.of_torch_noticed())


def pytest_configure(config: pytest.Config) -> None:
    config.option.continue_on_collection_errors = True
    if getattr(config.option, "maxschedchunk", 0) is None:  # or xdist hands out the tests in long runs, out of order
        config.option.maxschedchunk = 1
    config.pluginmanager.register(LibraryPlugin(config), "fkverify-library")

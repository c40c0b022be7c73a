"""The pytest plugin of `fkverify run --compare`. That command names it with `-p`.

pytest's process, or each worker of pytest-xdist, collects the tests and hands them to a fork of itself. So a test that
crashes or overruns costs that test alone, and nothing is imported or collected again.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import pytest
import torch

from fkverify.checking.programs import watching
from fkverify.checking.programs.eventlog import EventLog
from fkverify.checking.programs.library import comparisons, pairs, schedule
from fkverify.checking.programs.library.events import (
    Left,
    OutOfTurn,
    Paired,
    Ran,
    RunStatus,
    Sharpened,
    Sharpness,
    WhyLeft,
)
from fkverify.checking.programs.library.examining import Work
from fkverify.checking.programs.library.forked import Died, Fork, Overran, Send
from fkverify.checking.programs.library.in_the_fork import DONE, OUT_OF_ROOM, ExaminationRequest, InTheFork
from fkverify.checking.programs.library.reruns import Exercise, Ordinary
from fkverify.checking.programs.library.verdicts import LibraryVerdicts, shortened
from fkverify.errors import CannotVerify
from fkverify.records import text

_MOST_SECONDS, _LEAST_SECONDS = 300, 20  # of CPU, for one test's ordinary run. Compiling alone may take the least.
_TURNS = 4  # under `--time`, a test may take so many times its function's even share
_SHARPENING = 4  # times that, for each piece of the work after it: a run with the roundings off takes about three
_WAITING = 5  # times its CPU time, for a test that sleeps or waits for a compiler
_SHARE_OF_MEMORY = 0.4  # of the machine's, for all workers together
_SHARE_OF_FOLLOW_UPS = 0.2  # of the time so far, after which none begins
_PROGRESS_SECONDS = 30


def _made_up(item: pytest.Item, outcome: Any, why: str) -> list[pytest.TestReport]:
    """The reports of a test that made none."""
    details = (
        (str(item.path), item.location[1] or 0, f"fkverify: {why}") if outcome == "skipped" else f"fkverify: {why}"
    )
    return [
        pytest.TestReport(item.nodeid, item.location, {}, outcome, details, "call"),  # type: ignore[arg-type]
        pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "teardown"),
    ]


class LibraryPlugin:
    def __init__(self, config: pytest.Config) -> None:
        watcher = watching.current()
        self._config, self._settings, self._log = config, watcher.settings, EventLog(watcher.log.folder)
        self._workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._fork = Fork(self._serve, int(_SHARE_OF_MEMORY * memory / self._workers))
        self._in_the_fork: InTheFork | None = None
        self._items: dict[str, pytest.Item] = {}
        self._schedule = schedule.Schedule([])
        self._compared: list[Paired] = []
        self._out_of_turn: dict[str, OutOfTurn] = {}
        self._seconds_taken = [0.0, 0.0]  # by each test that ran, on the clock
        self._most_usual_seconds = 0.0  # that nine tests in ten take
        self._seconds_on_follow_ups = 0.0
        self._verdicts, self._shown_at = LibraryVerdicts(self._settings), time.monotonic()

    def _serve(self, request: ExaminationRequest | None, send: Send) -> None:
        session = next(iter(self._items.values())).session
        self._in_the_fork = self._in_the_fork or InTheFork(session, send)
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
            if isinstance(event, OutOfTurn):
                self._out_of_turn[event.test] = event
            elif isinstance(event, Paired):
                self._compared.append(Paired(name=event.name, call=event.call, is_named=event.is_named))

    def _seconds_left(self) -> float:
        settings = self._settings
        return float("inf") if settings.seconds is None else settings.started + settings.seconds - time.time()

    def _why_to_leave(self, test: str) -> WhyLeft | None:
        """A test that is stopped at the end leaves kernels without a verdict. So none begins that may well be."""
        if self._seconds_left() <= self._most_usual_seconds:
            return WhyLeft.NO_TIME
        return self._schedule.why_to_leave(test)

    def _seconds_for_a_test(self) -> float:
        share = (self._settings.seconds or float("inf")) * self._workers / max(self._schedule.functions, 1)
        return min(max(_TURNS * share, _LEAST_SECONDS), _MOST_SECONDS)

    def _messages(self, test: str) -> Iterator[Any]:
        """The fork's, up to the end of its work on one test."""
        seconds, began, shown = self._seconds_for_a_test(), time.monotonic(), 0

        def waiting() -> None:
            nonlocal shown
            if (minutes := int(time.monotonic() - began) // 60) > shown:  # to stderr, which a worker shares
                print(f"\nfkverify: {minutes} min in {text.printable(test)}", file=sys.stderr, flush=True)
                shown = minutes

        while (message := self._fork.receive(seconds, _WAITING * seconds, self._seconds_left(), waiting)) != DONE:
            yield message
            seconds = _SHARPENING * self._seconds_for_a_test()

    def _examine(self, item: pytest.Item) -> list[pytest.TestReport]:
        began = time.monotonic()
        reports = self._reports_from_the_fork(item)
        self._seconds_taken.append(time.monotonic() - began)
        self._most_usual_seconds = statistics.quantiles(self._seconds_taken, method="inclusive", n=10)[-1]
        self._read_events()
        return reports

    def _has_time_for_a_follow_up(self) -> bool:
        return self._seconds_on_follow_ups <= _SHARE_OF_FOLLOW_UPS * (time.time() - self._settings.started)

    def _follow_up(self, test: str) -> None:
        """While a kernel has no verdict after this test, runs others now, whose turns may never come."""
        gathered, config = self._verdicts, self._config
        passed = (each for each in gathered.ran if each.test == test and each.status is RunStatus.PASSED)
        kernels = {(kernel.name, shortened(kernel.source)) for each in passed for kernel in each.kernels}
        does_compare = any(x.test == test and x.result is not Sharpness.WITH_ITSELF for x in gathered.sharpened)
        while self._has_time_for_a_follow_up() and (lacking := gathered.lacking_a_verdict()):
            other = next(filter(None, (self._schedule.named_after(*kernel) for kernel in sorted(lacking))), None)
            if not other and kernels & lacking:
                other = self._schedule.follow_up(test, does_compare)
            if not other or self._why_to_leave(other):
                return
            self._log.add(OutOfTurn(other))
            reports = self._examine(self._items[other])
            kept = [config.hook.pytest_report_to_serializable(config=config, report=each) for each in reports]
            self._log.add(OutOfTurn(other, kept))
            self._seconds_on_follow_ups += self._seconds_taken[-1]
            does_compare = False

    def _reports_of(self, item: pytest.Item) -> list[pytest.TestReport]:
        self._read_events()
        if early := self._out_of_turn.get(item.nodeid):
            return self._deserialised(early.reports) or _made_up(item, "skipped", "another worker is running it")
        if reason := self._why_to_leave(item.nodeid):
            self._log.add(Left(item.nodeid, reason))
            return _made_up(item, "skipped", reason.value)
        reports = self._examine(item)
        if self._settings.seconds is not None:
            self._follow_up(item.nodeid)
        return reports

    def _deserialised(self, reports: list[Any] | None) -> list[pytest.TestReport]:
        return [self._config.hook.pytest_report_from_serializable(config=self._config, data=x) for x in reports or ()]

    def _reports_from_the_fork(self, item: pytest.Item) -> list[pytest.TestReport]:
        reports, work = list[pytest.TestReport](), None
        self._fork.ask(ExaminationRequest(item.nodeid, self._seconds_for_a_test(), self._compared))
        try:
            for message in self._messages(item.nodeid):
                if message == OUT_OF_ROOM:  # earlier tests may have used it up
                    self._fork.stop()
                if message in (OUT_OF_ROOM, WhyLeft.TOO_LARGE):
                    raise Overran
                if isinstance(message, Work):
                    work = message
                else:
                    reports += self._deserialised(message)
        except Overran:
            reason = WhyLeft.NO_TIME if self._seconds_left() <= 0 else WhyLeft.TOO_LARGE
            self._log.add(Left(item.nodeid, reason, was_stopped=True))
            return reports or _made_up(item, "skipped", reason.value)
        except Died as death:
            if work is Work.PAIR:  # its own event says so
                return reports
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

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Once the time is up, xdist hands out no more: to skip thousands of tests one by one would take minutes."""
        scheduler: Any = getattr(self._config.pluginmanager.get_plugin("dsession"), "sched", None)
        if report.skipped and WhyLeft.NO_TIME.value in report.longreprtext and getattr(scheduler, "pending", None):
            self._read_events()
            waiting = {at: scheduler.collection[at] for at in scheduler.pending}
            scheduler.pending[:] = [at for at, test in waiting.items() if test in self._out_of_turn]
            for test in (test for test in waiting.values() if test not in self._out_of_turn):
                self._log.add(Left(test, WhyLeft.NO_TIME))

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

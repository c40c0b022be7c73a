"""How many of a library's own GPU tests pass in emulation, as under `fkverify run -m pytest`.

Each test runs in a fork, so that the ones with a GPU's sizes can be stopped. The claim: of those that are
neither stopped nor skipped, most pass with a Triton kernel launched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from pathlib import Path

import pytest

from fkverify.checking.programs.eventlog import EventLog
from fkverify.checking.programs.processes import all_watched
from fkverify.checking.programs.report import ProgramReport
from fkverify.checking.programs.settings import RunSettings
from fkverify.errors import CannotVerify, one_line
from fkverify.records import architectures
from fkverify.studies import _capped
from fkverify.studies._capped import CappedResult, Ending, Limits

_LIMITS = Limits(cpu_seconds=3, more_bytes=256 << 20)


class _Forking:
    """A plugin for pytest."""

    def __init__(self, log: EventLog, show: Callable[[str], None]) -> None:
        self._log, self._show = log, show
        self._ending: CappedResult | None = None  # in a fork: of its test, unless that passed
        self.results: list[CappedResult] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not report.passed and not self._ending:
            reason = one_line(call.excinfo.value) if call.excinfo else str(report.longrepr)
            self._ending = CappedResult(Ending.SKIPPED if report.skipped else Ending.FAILED, reason)
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._add(
                report.nodeid, CappedResult(Ending.FAILED, f"not collected: {report.longreprtext.splitlines()[-1]}")
            )

    def _add(self, name: str, result: CappedResult) -> None:
        self.results.append(result)
        self._show(f"{name}  {result.seconds:.1f} s  {result.ending.name.lower()}  {result.reason}".rstrip())

    def _run(self, item: pytest.Item) -> CappedResult:
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        launched = ProgramReport(architectures.DEFAULT)
        for event in self._log.unread():
            launched.add(event)
        passed = CappedResult(Ending.PASSED if launched.kernels else Ending.NO_KERNEL)
        return _capped.of_faults(launched) or self._ending or passed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for item in session.items:
            list(self._log.unread())  # the earlier tests' events
            self._add(item.nodeid, _capped.run(functools.partial(self._run, item), _LIMITS))
        return True


def study(tests: str | None, show: Callable[[str], None]) -> bool:
    if not tests or not Path(tests).exists():
        raise CannotVerify(f"this study needs a folder or file of pytest's tests, and was given {tests or 'none'}")
    _capped.warm_up()
    with all_watched(RunSettings(configuration=0)) as log:
        plugin = _Forking(log, show)
        pytest.main(
            [tests, "-p", "no:cacheprovider", "--capture=no", "--tb=no", "-qq", "--disable-warnings"], plugins=[plugin]
        )
    counts = _capped.tally(plugin.results, show)
    passed = counts[Ending.PASSED] + counts[Ending.NO_KERNEL]
    ran = len(plugin.results) - counts[Ending.SKIPPED] - counts[Ending.TOO_LARGE]
    show(f"{passed} of the {ran} that were neither skipped nor too large passed")
    return counts[Ending.PASSED] > ran / 2

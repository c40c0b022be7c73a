"""The plugin's part in the controlling process: it gathers the tests' results into one run, and writes that."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import pytest

from fkverify.errors import CannotVerify

if TYPE_CHECKING:
    from fkverify.cli.plugin.watcher import Watcher
    from fkverify.records.runs import Run
    from fkverify.running.storing.run_file import RunFile

_RAN_TO_THE_END = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class SessionRecorder:
    def __init__(self, config: pytest.Config, file: RunFile | None, watcher: Watcher) -> None:
        self.config, self.file, self.watcher = config, file, watcher
        self.run: Run | None = None
        self.received: dict[str, list[str]] = {}  # by test: its runs, as JSON
        self.uncollected: list[pytest.CollectReport] = []
        self.finished = 0  # tests, to tell whether all that were collected ran
        self.errors: list[str] = []

    def _so_far(self, stopped: bool) -> Run:
        from fkverify.cli.plugin import results

        unreported = [*self.watcher.made, *self.watcher.accepted, *map(results.uncollected, self.uncollected)]
        return results.of_session(self.received, unreported, stopped)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Notes a file that could not be collected. Under xdist, the other files' tests go on."""
        if report.failed:
            self.uncollected.append(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # xdist makes up the report of a test whose worker died, and gives it no phase.
        killed_its_worker = report.failed and report.when not in ("setup", "call", "teardown")
        self.finished += report.when == "teardown" or killed_its_worker
        if hasattr(report, "fkverify"):
            self.received.setdefault(report.nodeid, []).extend(report.fkverify)
            if report.failed and self.file and not self.file.is_stream:  # a later test may end the process
                with contextlib.suppress(CannotVerify):  # the last write reports it
                    self.file.write(self._so_far(stopped=True))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not (self.file or self.received or self.watcher.made):
            return
        from fkverify import ops
        from fkverify.reporting import known

        # `pytest.exit` can give any status, and xdist gives up on the remaining tests after too many crashes.
        cut_short = session.shouldfail or session.shouldstop or self.finished < session.testscollected
        self.run = self._so_far(stopped=exitstatus not in _RAN_TO_THE_END or bool(cut_short))
        try:
            if self.file:
                self.file.write(self.run)
            known.require_selectors_known(self.watcher.known, [self.run], ops.NAMES)
        except CannotVerify as error:
            self.errors.append(str(error))
        if exitstatus == pytest.ExitCode.OK and (self.errors or cut_short):
            session.exitstatus = pytest.ExitCode.USAGE_ERROR if self.errors else pytest.ExitCode.INTERRUPTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.run is not None:
            from fkverify.cli.plugin import results
            from fkverify.records import text

            terminalreporter.section("fkverify")
            path, folder = self.config.option.fk_json, self.config.invocation_params.dir
            for line in results.unused_limits(self.run, folder):
                terminalreporter.write_line(line, yellow=True)
            terminalreporter.write_line(results.closing_text(self.run, path, self.watcher.known))
            for error in self.errors:
                terminalreporter.write_line(text.printable(f"ERROR: {error}"), red=True)

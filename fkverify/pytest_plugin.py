"""The pytest plugin: the `accuracy` marker, `--fk-profile`, `--fk-json`, and a closing table.

It loads in every pytest run of whoever installs fkverify, so it imports nothing heavy until a check has been made.
Results travel on test reports, which is how they reach the controller under xdist.
"""

from __future__ import annotations

import json
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from fkverify import context
from fkverify.pytest_workers import Workers

if TYPE_CHECKING:
    from fkverify.runs import Run


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fkverify")
    group.addoption("--fk-json", metavar="FILE", help="write what the `accuracy` tests measured to this run file")
    group.addoption("--fk-profile", choices=("quick", "ci", "deep"), help="the profile of checks that name none")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "accuracy: a numerical-accuracy check; its results go into --fk-json")
    previous, context.profile = context.profile, config.getoption("--fk-profile")
    config.add_cleanup(lambda: setattr(context, "profile", previous))
    if config.pluginmanager.hasplugin("xdist"):
        config.pluginmanager.register(Workers(config), "fkverify-workers")
    config.pluginmanager.register(Recorder(config), "fkverify-recorder")


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.is_worker = hasattr(config, "workerinput")
        self.path = config.getoption("--fk-json")
        self.file = self.path and config.invocation_params.dir / self.path
        self.made: list[Run] = []  # by the test that is running in this process
        self.run: Run | None = None
        self.received: dict[str, list[str]] = {}  # by test
        if self.file and not self.is_worker and not config.getoption("collectonly"):
            from fkverify import errors, runs

            try:  # if the process is killed, the file must not be an earlier run's
                runs.Run(complete=False).save(self.file)
            except errors.CannotVerify as error:
                raise pytest.UsageError(f"--fk-json: {error}") from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if item.get_closest_marker("accuracy") is None:
            return (yield)
        context.observers.append(self.made.append)
        try:
            return (yield)
        finally:
            context.observers.pop()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if item.get_closest_marker("accuracy") is not None:
            from fkverify import pytest_results

            report.fkverify = [json.dumps(run) for run in pytest_results.of_report(report, self.made)]
            self.made.clear()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "fkverify"):
            self.received.setdefault(report.nodeid, []).extend(report.fkverify)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self.is_worker or session.config.getoption("collectonly") or not (self.file or self.received or self.made):
            return
        from fkverify import pytest_results

        stopped = exitstatus not in (0, 1, 5) or bool(session.shouldfail or session.shouldstop)
        self.run = pytest_results.of_session(self.received, self.made, stopped)
        if self.file:
            self.run.save(self.file)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.run is not None:
            from fkverify import pytest_results

            terminalreporter.section("fkverify")
            terminalreporter.write_line(pytest_results.closing_text(self.run, self.path))

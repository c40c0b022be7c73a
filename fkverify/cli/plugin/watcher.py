"""The plugin's part in the process that runs the tests: it sees each run that an `accuracy` test makes.

Results travel on test reports, which is how they reach the controller under xdist.
"""

from __future__ import annotations

import json
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from fkverify.running.storing import context

if TYPE_CHECKING:
    from fkverify.records.runs import Run
    from fkverify.reporting.known import Known


def _require_examined(made: list[Run]) -> None:
    __tracebackhide__ = True
    if made:
        from fkverify.cli.plugin import results

        if complaint := results.about_unexamined(made):
            pytest.fail(complaint, pytrace=False)


class Watcher:
    def __init__(self, known: list[Known]) -> None:
        self.known = known
        self.made: list[Run] = []  # since the last report
        self.accepted: list[Run] = []  # the known findings that were taken out of those
        self._unclaimed: list[Run] = []  # not made by a fixture, so the test itself must look at them

    def _observe(self, run: Run) -> None:
        from fkverify.cli.plugin import results

        self.accepted += results.take_known(run, self.known)
        self.made.append(run)
        self._unclaimed.append(run)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if item.get_closest_marker("accuracy") is None:
            return (yield)
        context.observers.append(self._observe)
        try:
            return (yield)
        finally:
            context.observers.pop()
            self._unclaimed.clear()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        """Any test that shares a fixture may be the one that looks at its run."""
        if self._observe not in context.observers:
            return (yield)
        own: list[Run] = []
        request.addfinalizer(lambda: _require_examined(own))
        first = len(self._unclaimed)
        try:
            return (yield)
        finally:
            own += self._unclaimed[first:]
            del self._unclaimed[first:]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        try:
            result = yield
        except pytest.skip.Exception:
            _require_examined(self._unclaimed)
            raise
        else:
            _require_examined(self._unclaimed)
            return result
        finally:
            self._unclaimed.clear()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        self._unclaimed.clear()
        result = yield
        _require_examined(self._unclaimed)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if item.get_closest_marker("accuracy") is not None:
            from fkverify.cli.plugin import results

            error = call.excinfo.value if call.excinfo else None
            parts = results.of_report(report, self.made, error=error, accepted=self.accepted, known=self.known)
            report.fkverify = [json.dumps(run) for run in parts]
            self.made.clear()
            self.accepted.clear()
        return report

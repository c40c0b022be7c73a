"""The plugin's part under pytest-xdist: a GPU for each worker, and a fresh worker for one that has lost its GPU."""

from __future__ import annotations

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [each.strip() for each in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if each.strip()]
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def _join_json_option(config: pytest.Config) -> None:
    """pytest looks for its settings beside any argument that is an existing path, before it knows our options.

    The run file exists by the time the workers start, so they are given `--fk-json=FILE` in one word.
    """
    params = config.invocation_params
    arguments = list(map(str, params.args))
    while "--fk-json" in arguments[:-1]:
        at = arguments.index("--fk-json")
        arguments[at : at + 2] = [f"--fk-json={arguments[at + 1]}"]
    config.invocation_params = type(params)(args=arguments, plugins=params.plugins, dir=params.dir)


def _note(folder: str, test: str) -> Path:
    return Path(folder, hashlib.sha256(test.encode()).hexdigest())


class Workers:
    def __init__(self, config: pytest.Config) -> None:
        self.worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        self.notes: tempfile.TemporaryDirectory[str] | None = None  # in which a worker says that it left on purpose
        self.gpu_lost = False
        # Only in runs that select our tests: a user's other tests may need all GPUs.
        self.selected = bool(re.search(r"(?<!not )\baccuracy\b", config.getoption("markexpr")))
        _join_json_option(config)
        if self.worker and self.selected and len(gpus := _gpus()) > 1:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus[self.worker["fkverify_slot"] % len(gpus)]
        self.slots: dict[int, Any] = {}

    def pytest_configure_node(self, node: Any) -> None:
        """A worker that replaces another takes its place, and so its GPU."""
        self.notes = self.notes or tempfile.TemporaryDirectory(prefix="fkverify-")
        slot = min(set(range(len(self.slots) + 1)) - set(self.slots))
        self.slots[slot] = node
        node.workerinput.update(fkverify_notes=self.notes.name, fkverify_slot=slot)

    def pytest_testnodedown(self, node: Any) -> None:
        self.slots.pop(node.workerinput["fkverify_slot"], None)

    def pytest_unconfigure(self) -> None:
        if self.notes:
            self.notes.cleanup()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """After an illegal access every later test of this process would fail too, so the worker leaves."""
        if self.gpu_lost and self.worker and os.path.isdir(self.worker["fkverify_notes"]):
            _note(self.worker["fkverify_notes"], item.nodeid).touch()
            os._exit(1)
        result = yield
        if self.worker and item.get_closest_marker("accuracy") and "fkverify.devices" in sys.modules:
            self.gpu_lost = sys.modules["fkverify.devices"].any_lost()
        return result

    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None:
        """The test that a worker left on is queued again. One that killed its worker is a finding."""
        if self.notes and _note(self.notes.name, crashitem).exists():
            _note(self.notes.name, crashitem).unlink()
            sched.mark_test_pending(crashitem)
            report.outcome = "requeued"
        elif self.selected or sched.config.getoption("--fk-json"):
            from fkverify import pytest_results

            report.fkverify = [json.dumps(run) for run in pytest_results.of_report(report, [])]

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        return ("requeued", "R", "REQUEUED") if report.outcome == "requeued" else None

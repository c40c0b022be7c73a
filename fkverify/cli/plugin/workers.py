"""The plugin's part under pytest-xdist: a GPU for each worker, and a fresh worker for one that has lost its GPU.

A worker leaves once it has reported the test that lost the GPU. To xdist it has then crashed in that test, so there is
one case to handle.
"""

from __future__ import annotations

import hashlib
import itertools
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
from _pytest.runner import runtestprotocol

# These hand a test to the next worker even if it killed the last one, until xdist gives up. The others drop it.
_RETRYING_MODES = ("loadscope", "loadfile", "loadgroup")
_DRIVER_SECONDS = 30  # a driver in a bad state leaves nvidia-smi hanging


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu.strip() for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu.strip()]
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=_DRIVER_SECONDS, check=True
        ).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def _join_json_option(config: pytest.Config) -> None:
    """Joins `--fk-json` to its value.

    pytest looks for its settings beside any argument that is an existing path, before it knows our options.

    The run file exists by the time the workers start, so they are given `--fk-json=FILE` in one word.
    """
    params = config.invocation_params
    arguments = list(map(str, params.args))
    while "--fk-json" in arguments[:-1]:
        at = arguments.index("--fk-json")
        arguments[at : at + 2] = [f"--fk-json={arguments[at + 1]}"]
    config.invocation_params = type(params)(args=arguments, plugins=params.plugins, dir=params.dir)


def _note(folder: str, about: str) -> Path:
    """An empty file, which outlives its worker. About a test, it says "begun"; about a worker, "left on purpose"."""
    return Path(folder, hashlib.sha256(about.encode()).hexdigest())


def _gpu_is_lost() -> bool:
    return "fkverify.running.devices" in sys.modules and sys.modules["fkverify.running.devices"].any_lost()


def _welcome_replacements(scheduler: Any) -> None:
    """Mends xdist's scheduler for a worker that replaces a lost one.

    xdist 3.8 may give work to a new worker that has not collected its tests, which is an internal error. Or it gives it
    a single test, which the worker does not start before it knows the next.
    """
    give_work = scheduler._reschedule

    def give_enough_work(node: Any) -> None:
        if node in scheduler.registered_collections:
            give_work(node)
            if sum(map(len, scheduler.assigned_work[node].values())) == 1:
                give_work(node)

    scheduler._reschedule = give_enough_work


class Workers:
    """The xdist hooks, in the controller and in each worker. `worker` is None in the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self.worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        self.notes: tempfile.TemporaryDirectory[str] | None = None  # in which workers say what they are doing
        # Only in runs that select our tests: a user's other tests may need all GPUs.
        self.selected = bool(re.search(r"(?<!not )\baccuracy\b", config.getoption("markexpr")))
        _join_json_option(config)
        if self.worker and self.selected and len(gpus := _gpus()) > 1:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus[self.worker["fkverify_slot"] % len(gpus)]
        self.slots: dict[int, Any] = {}  # the living workers, by the number that picks their GPU

    def pytest_configure_node(self, node: Any) -> None:
        """A worker that replaces another takes its place, and so its GPU."""
        self.notes = self.notes or tempfile.TemporaryDirectory(prefix="fkverify-")
        slot = next(number for number in itertools.count() if number not in self.slots)
        self.slots[slot] = node
        retries = node.config.getoption("dist") in _RETRYING_MODES
        node.workerinput.update(fkverify_notes=self.notes.name, fkverify_slot=slot, fkverify_retries=retries)

    @pytest.hookimpl(wrapper=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config) -> Generator[None, Any, Any]:
        scheduler = yield
        if self.selected and config.getoption("dist") in _RETRYING_MODES:
            _welcome_replacements(scheduler)
        return scheduler

    def pytest_testnodedown(self, node: Any) -> None:
        self.slots.pop(node.workerinput["fkverify_slot"], None)

    def pytest_unconfigure(self) -> None:
        if self.notes:
            self.notes.cleanup()

    def _folder(self, item: pytest.Item) -> str | None:
        """The folder of notes, if this is a worker that runs a test of ours on the controller's machine."""
        if self.worker and item.get_closest_marker("accuracy") and os.path.isdir(self.worker["fkverify_notes"]):
            return str(self.worker["fkverify_notes"])
        return None

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_protocol")
    def pytest_pass_over_a_killer(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """A test that was begun and never ended has been reported, and would cost this worker too."""
        folder = self._folder(item)
        if not (folder and self.worker and self.worker["fkverify_retries"]):
            return None
        begun = _note(folder, item.nodeid)
        if not begun.exists():
            begun.touch()
            return None
        item.add_marker(pytest.mark.skip)
        runtestprotocol(item, log=False, nextitem=nextitem)  # the previous test's fixtures still need their teardown
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, Any, Any]:
        """Runs a test, and ends the worker if its GPU is lost.

        After an illegal access every later test of this process would fail too, so the worker leaves.
        """
        result = yield
        if self.worker and (folder := self._folder(item)):
            if nextitem is not None and _gpu_is_lost():
                _note(folder, self.worker["workerid"]).touch()
                os._exit(1)
            _note(folder, item.nodeid).unlink(missing_ok=True)
        return result

    def pytest_handlecrashitem(self, report: Any, sched: Any) -> None:
        """A test that killed its worker is a finding. One that a worker left on has its report already."""
        if self.notes and _note(self.notes.name, report.node.workerinput["workerid"]).exists():
            report.outcome = "replaced"
        elif self.selected or sched.config.getoption("--fk-json"):
            from fkverify.cli.plugin import results

            report.fkverify = [json.dumps(run) for run in results.of_report(report, [])]

    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        return ("replaced", "R", "WORKER REPLACED") if report.outcome == "replaced" else None

"""Runs a program that was written for a GPU, unmodified, in emulation."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from unittest import mock

from fkverify.checking.programs.report import ProgramReport
from fkverify.checking.programs.watching import watched
from fkverify.errors import CannotVerify, one_line
from fkverify.running import devices


@contextlib.contextmanager
def _as_python_would(program: str, arguments: Sequence[str], is_module: bool) -> Iterator[None]:
    folder = os.getcwd() if is_module else str(Path(program).resolve().parent)
    with mock.patch.multiple(sys, argv=[program, *arguments], path=[folder, *sys.path]):
        if is_module and not importlib.util.find_spec(program.partition(".")[0] or "?"):
            raise CannotVerify(f"there is no module named {program!r}")
        if not is_module and not Path(program).exists():
            raise CannotVerify(f"there is no file {program}; fkverify's own flags go before it, and a module needs -m")
        yield


def _exiting_by_exception() -> contextlib.AbstractContextManager[object]:
    """`os._exit` would end the process before its faults are reported."""
    end, process = os._exit, os.getpid()

    def exit_(code: int) -> None:
        if os.getpid() != process:
            end(code)
        if threading.current_thread() is not threading.main_thread():
            end(code or 2)
        raise SystemExit(code)

    return mock.patch.object(os, "_exit", exit_)


def _print_traceback(error: BaseException) -> None:
    """From the program's first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


def _execute(program: str, is_module: bool, report: ProgramReport) -> None:
    try:
        if is_module:
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(program, run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, int):
            report.failure = f"exited with {int(ending.code)}" if ending.code else None
            report.inconclusive = ending.code not in (0, 1)  # as argparse and pytest use the higher codes
        elif ending.code is not None:
            report.failure = f"exited with: {ending.code}"
    except KeyboardInterrupt:
        report.failure, report.inconclusive = "was interrupted", True
    except BaseException as error:
        _print_traceback(error)
        report.failure, report.error = " ".join(["raised", one_line(error), *getattr(error, "__notes__", ())]), error
        report.inconclusive = isinstance(error, ImportError | SyntaxError | CannotVerify)


def run(
    program: str,
    arguments: Sequence[str] = (),
    *,
    is_module: bool = False,
    arch: str | None = None,
    configuration: int = 0,
    explain: bool = False,
    may_read_unwritten: Collection[str] = (),
) -> ProgramReport:
    """As `python PROGRAM` or `python -m PROGRAM` would, in this process."""
    report = ProgramReport(str(devices.load("cpu", arch).arch))
    with (
        _as_python_would(program, arguments, is_module),
        _exiting_by_exception(),
        watched(report, configuration, explain, may_read_unwritten),
    ):
        _execute(program, is_module, report)
    return report

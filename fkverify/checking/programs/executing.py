"""Runs a program that was written for a GPU, unmodified, in emulation."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

from fkverify.checking.programs import watching
from fkverify.checking.programs.library import comparisons, pairs
from fkverify.checking.programs.library.events import RunStatus
from fkverify.checking.programs.library.examining import Examiner
from fkverify.checking.programs.library.reruns import Exercise
from fkverify.checking.programs.library.verdicts import LibraryVerdicts
from fkverify.checking.programs.processes import all_watched
from fkverify.checking.programs.report import ProgramReport
from fkverify.checking.programs.settings import RunSettings
from fkverify.errors import CannotVerify, one_line

_PLUGIN = "fkverify.checking.programs.library.plugin"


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
    """Prints the traceback from the program's first frame on."""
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
    program: str, arguments: Sequence[str] = (), *, is_module: bool = False, settings: RunSettings | None = None
) -> ProgramReport:
    """Runs a program in this process, as `python PROGRAM` or `python -m PROGRAM` would."""
    settings = settings or RunSettings()
    report = ProgramReport(settings.arch, settings.may_read_unwritten)
    with _as_python_would(program, arguments, is_module), _exiting_by_exception(), all_watched(settings) as log:
        _execute(program, is_module, report)
    for event in log.unread():
        report.add(event)
    return report


def _examine_as_one_test(program: str, is_module: bool, report: ProgramReport) -> None:
    """Examines a program that is not pytest. Only its ordinary run is heard, and gives the report its ending."""
    endings: list[ProgramReport] = []

    def run_once() -> str:
        endings.append(ProgramReport(report.arch) if endings else report)
        with contextlib.ExitStack() as stack:
            for redirect in (contextlib.redirect_stdout, contextlib.redirect_stderr) if len(endings) > 1 else ():
                stack.enter_context(redirect(io.StringIO()))
            _execute(program, is_module, endings[-1])
        return f"the program {endings[-1].failure}" if endings[-1].failure else ""

    def status_of() -> RunStatus:
        if report.inconclusive:
            return RunStatus.UNUSABLE
        return RunStatus.FAILED if report.failure else RunStatus.PASSED

    with comparisons.of_torch_noticed():
        pairs.require_importable(watching.current().settings.project)
        Examiner().examine(Exercise(program, program, run_once), status_of)


def run_library(
    program: str,
    arguments: Sequence[str],
    *,
    is_module: bool,
    settings: RunSettings,
    listen: Callable[[object], None] = lambda event: None,
) -> LibraryVerdicts:
    """Runs a program, and examines each of pytest's tests, or any other program as one test.

    `listen` gets each event.
    """
    verdicts, is_pytest = LibraryVerdicts(settings), is_module and program == "pytest"
    if settings.seconds is not None and not is_pytest:
        raise CannotVerify("--time chooses among pytest's tests, so the program must be `-m pytest`")
    arguments = ["-p", _PLUGIN, *arguments] if is_pytest else arguments
    with _as_python_would(program, arguments, is_module), _exiting_by_exception(), all_watched(settings) as log:
        (_execute if is_pytest else _examine_as_one_test)(program, is_module, verdicts.report)
    for event in log.unread():
        verdicts.add(event)
        listen(event)
    if verdicts.error:
        raise verdicts.error
    return verdicts

"""What every command that makes a run does around its work."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fkverify.errors import CannotSave, CannotVerify
from fkverify.records import text
from fkverify.records.runs import Run
from fkverify.running.storing import context, examined
from fkverify.running.storing.run_file import RunFile

PathLike = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]  # what is being checked, cases done, cases in all
_CHECKPOINT_SECONDS = 10  # a write takes milliseconds, and a kill loses no more work than this


def _checkpoints(run: Run, file: RunFile | None) -> Callable[[], None]:
    saved_at, saved_findings = -math.inf, set[str]()

    def checkpoint() -> None:
        nonlocal saved_at, saved_findings
        if file is None or file.is_stream:
            return
        findings = {finding.id for finding in run.findings}
        if findings != saved_findings or time.monotonic() > saved_at + _CHECKPOINT_SECONDS:
            with contextlib.suppress(CannotVerify):  # the work goes on, and the last write reports what is wrong
                file.write(run)
            saved_at, saved_findings = time.monotonic(), findings

    return checkpoint


def _save(run: Run, file: RunFile) -> None:
    try:
        file.write(run)
    except CannotVerify as error:
        if run.complete or run.findings:  # otherwise what stopped the run is the better thing to tell
            raise CannotSave(f"{error}\n\n{text.summary(run)}", run) from None
    finally:
        file.close()


@contextlib.contextmanager
def recorded(run: Run, json: PathLike | None) -> Iterator[Callable[[], None]]:
    """Keeps `run` in the file `json`, whatever stops the block.

    It gives a function that saves a checkpoint. Call that between steps, so that even a kill loses little.
    """
    if json is not None:
        examined.forget(Path(json).resolve())
    file = None if json is None else RunFile(json)
    run.complete = False
    try:
        yield _checkpoints(run, file)
        run.complete = True
    finally:
        try:
            if file is not None:
                _save(run, file)
        finally:
            # Bad usage is no run: a test may provoke it on purpose.
            if run.complete or any((run.checks, run.rows, run.findings, run.audits, run.sweeps)):
                context.publish(run)
    if context.observers:
        examined.watch(run, file.path if file else None)


def load_to_replay(run: PathLike | Run, only: str | None, json: PathLike | None) -> Run:
    """Reads the run to replay.

    Call it before `recorded`, since `json` may be the same file. If `json` is another and the run cannot be read,
    `json` is marked incomplete, so that no earlier pass is left in it.
    """
    try:
        stored = run if isinstance(run, Run) else Run.load(run)
        stored.cases_to_replay(only)
    except CannotVerify:
        if json is not None and (isinstance(run, Run) or Path(json).resolve() != Path(run).resolve()):
            RunFile(json).close()
        raise
    return stored

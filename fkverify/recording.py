"""What every command that makes a run does around its work."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fkverify import context, schema
from fkverify.runs import Run

PathLike = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]  # what is being checked, cases done, cases in all
_CHECKPOINT_SECONDS = 10


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def recorded(run: Run, json: PathLike | None) -> Iterator[Callable[[], None]]:
    """Whatever stops a run, what it has found is kept. Against a kill, call what this gives between steps."""
    saved = -math.inf

    def checkpoint() -> None:
        nonlocal saved
        if json is not None and time.monotonic() > saved + _CHECKPOINT_SECONDS and not _is_stream(Path(json)):
            run.save(json)
            saved = time.monotonic()

    if json is not None:
        schema.require_writable(Path(json))
    run.complete = False
    checkpoint()  # and the file is never an earlier run's
    try:
        yield checkpoint
        run.complete = True
    finally:
        context.publish(run)
        if json is not None:
            run.save(json)

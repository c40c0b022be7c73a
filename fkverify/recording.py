"""What every command that makes a run does around its work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from fkverify import context, schema
from fkverify.runs import Run

PathLike = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]  # what is being checked, cases done, cases in all


@contextlib.contextmanager
def recorded(run: Run, json: PathLike | None) -> Iterator[None]:
    """Whatever stops a run, what it has found is kept."""
    if json is not None:
        schema.require_writable(Path(json))
    run.complete = False
    try:
        yield
        run.complete = True
    finally:
        context.publish(run)
        if json is not None:
            run.save(json)

"""Shows how far long work has come, on standard error."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from fkverify.records import text

Update = Callable[[str, int, int], None]  # takes a stage's name, the steps done and their total


@contextlib.contextmanager
def as_a_bar() -> Iterator[Update]:
    """A bar that is gone at the end. It is shown only on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # With no thread and no redirection, which a forked worker would inherit.
    forkable = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal, **forkable) as bar:  # type: ignore[arg-type]
        task = bar.add_task("starting", total=None)
        yield lambda what, done, total: bar.update(
            task, description=text.printable(what), completed=done, total=total, refresh=True
        )


def for_a_call(given: Update | None) -> contextlib.AbstractContextManager[Update]:
    """The caller's own function, or else a bar. In a pipe and under pytest there is none."""
    if given is None and sys.stderr is not None and sys.stderr.isatty() and "PYTEST_CURRENT_TEST" not in os.environ:
        return as_a_bar()
    return contextlib.nullcontext(given or (lambda what, done, total: None))

"""What the commands share: the application, its common options, and the supervised call."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import fkverify
from fkverify import ops
from fkverify.errors import CannotSave, CannotVerify
from fkverify.records import text
from fkverify.records.runs import Run
from fkverify.reporting.progress import as_a_bar
from fkverify.running.supervising import supervisor

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

OpName = Annotated[str, typer.Argument(metavar="OP", help=f"{', '.join(ops.NAMES)}, or path/file.py:NAME.")]
_TARGET_HELP = "Ours by default; torch, torch-compile, liger, quack, package.module:function or path/file.py:function."
TargetName = Annotated[str | None, typer.Argument(metavar="[TARGET]", help=_TARGET_HELP)]
Budget = Annotated[str | None, typer.Option(help="strict, relaxed, measured, or a TOML file.")]
Device = Annotated[str | None, typer.Option(help="cuda, cuda:N, or cpu to emulate. Default: a GPU if there is one.")]
Json = Annotated[Path | None, typer.Option(help="Write the run to this file.")]
ContractName = Annotated[
    str | None, typer.Option("--contract", metavar="file.py:NAME", help="An fkverify.Contract: what it promises.")
]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="How long the target may take over one case.")]
Arch = Annotated[
    list[str] | None,
    typer.Option(help="Emulate this GPU: sm_80, sm_89, sm_90, sm_100, sm_103, sm_120 or gfx942. May be repeated."),
]
RunFiles = Annotated[list[Path], typer.Argument(metavar="RUN.json...", help="Several are merged.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fkverify {fkverify.__version__}")
        raise typer.Exit


@app.callback()
def _root(version: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True)] = False) -> None:
    """How wrong is a GPU kernel, and is that within its budget?

    Exit 0: verified. 1: a finding. 2: could not verify.
    """


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """Shows progress: a bar on a terminal, and in a log a line for each stage."""
    is_a_log, stages = not Console(stderr=True).is_terminal, set()
    with as_a_bar() as bar:

        def update(what: str, done: int, total: int) -> None:
            bar(what, done, total)
            if is_a_log and what not in stages:
                stages.add(what)
                print(text.printable(f"{what}: {total} to run"), file=sys.stderr)

        yield update


def _call(name: str, *args: Any, progress: Callable[[str, int, int], None], **options: Any) -> Run:
    """Calls `fkverify.<name>`. It runs in the worker."""
    shows_progress = name != "replay"
    return getattr(fkverify, name)(*args, **options, **({"progress": progress} if shows_progress else {}))


def supervised(name: str, *args: Any, json: Path | None, timeout: float, **options: Any) -> None:
    """Runs `fkverify.<name>` in a worker process, and prints what it found even if it did not get to its end."""
    run = Run()
    try:
        with _progress() as progress:
            supervisor.supervise(functools.partial(_call, name, *args, **options), run, json, timeout, progress)
    except (CannotVerify, KeyboardInterrupt) as error:
        if run.findings or (isinstance(error, CannotSave) and run.complete):
            print(text.summary(run))
        raise CannotVerify(str(error).partition("\n")[0]) if isinstance(error, CannotSave) else error from None
    print(text.summary(run, str(json) if json else None))
    if json is None and any(finding.case for finding in run.findings):
        print("To replay these, add --json run.json and run: fkverify replay run.json")
    raise typer.Exit(run.exit_code)

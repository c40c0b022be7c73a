"""`fkverify run`."""

from __future__ import annotations

import math
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fkverify.checking.programs.settings import RunSettings
from fkverify.cli.shared import app
from fkverify.errors import CannotVerify
from fkverify.records import architectures, profiles, project
from fkverify.records.runs import Run
from fkverify.running.storing import environment
from fkverify.running.storing.recording import recorded

_CONFIGURATION = "Autotuned kernels take only this configuration, modulo their count. By default all are tried."


def _verify_library(
    program: str, arguments: list[str], is_module: bool, settings: RunSettings, json: Path | None
) -> int:
    run = Run()
    with recorded(run, json):
        settings = replace(settings, project=project.load())
        from fkverify.checking.programs import executing
        from fkverify.checking.programs.library import table

        # A CI's time limit then ends the run as Ctrl-C does, with what has been found.
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            gathered = executing.run_library(program, arguments, is_module=is_module, settings=settings)
        finally:
            signal.signal(signal.SIGTERM, usual)
        kernels = gathered.kernels()
        vars(run).update(vars(gathered.run(kernels)), complete=False)
        described = environment.describe(gathered.device)
        run.environment = {**described, "profile": settings.profile, "seed": 0}
        sys.stdout.flush()
        if gathered.report.inconclusive and not run.findings:
            raise CannotVerify(f"the program {gathered.report.failure}")
    print(f"\n{table.closing_text(gathered, kernels, run, str(json) if json else None)}", file=sys.stderr)
    return run.exit_code


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    program: Annotated[str, typer.Argument(metavar="SCRIPT.py|-m MODULE")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The program's own.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="The program is a module, such as pytest.")] = False,
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Make the tests' comparisons again with the roundings off, and compare pairs."),
    ] = False,
    minutes: Annotated[
        float | None, typer.Option("--time", metavar="MINUTES", help="With --compare: leave the tests that do not fit.")
    ] = None,
    profile: Annotated[
        str | None, typer.Option(help="With --compare, for pairs: quick (the default), ci or deep.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="With --compare: write the run to this file.")] = None,
    arch: Annotated[
        str, typer.Option(help="The GPU to emulate, such as sm_80, sm_100 or gfx942.")
    ] = architectures.DEFAULT,
    configuration: Annotated[int | None, typer.Option(min=0, metavar="N", help=_CONFIGURATION)] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Name the lines that round, for each kernel's first launch.")
    ] = False,
    may_read_unwritten: Annotated[
        list[str] | None, typer.Option(metavar="KERNEL", help="It loads uninitialised memory, and discards that.")
    ] = None,
) -> None:
    """Run a program that was written for a GPU, unmodified, in emulation. These flags go before it."""
    if not compare and (minutes is not None or profile or json):
        raise CannotVerify("--time, --profile and --json go with --compare")
    if compare and explain:
        raise CannotVerify("--explain does not go with --compare: run it on the one test that you want explained")
    if minutes is not None and not 0 < minutes < math.inf:
        raise CannotVerify(f"--time must be a number of minutes above 0, not {minutes:g}")
    settings = RunSettings(
        arch=architectures.load(arch).name,
        configuration=configuration,
        explain=explain,
        may_read_unwritten=tuple(may_read_unwritten or ()),
        profile=profiles.load(profile or RunSettings.profile).name,
        started=time.time(),
        seconds=minutes and 60 * minutes,
    )
    if compare:
        raise typer.Exit(_verify_library(program, arguments or [], is_module, settings, json))
    from fkverify.checking.programs import executing

    report = executing.run(program, arguments or (), is_module=is_module, settings=settings)
    sys.stdout.flush()
    print(f"\n{report}", file=sys.stderr)
    raise typer.Exit(report.exit_code)

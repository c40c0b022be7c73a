"""`fkverify run`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from fkverify.cli.shared import app


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    program: Annotated[str, typer.Argument(metavar="SCRIPT.py|-m MODULE")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The program's own.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="The program is a module, such as pytest.")] = False,
    arch: Annotated[str | None, typer.Option(help="sm_80, sm_89, sm_90 (the default), sm_100 or gfx942.")] = None,
    configuration: Annotated[
        int, typer.Option(min=0, metavar="N", help="Autotuned kernels take this configuration, modulo their count.")
    ] = 0,
    explain: Annotated[
        bool, typer.Option("--explain", help="Name the lines that round, for each kernel's first launch.")
    ] = False,
    may_read_unwritten: Annotated[
        list[str] | None, typer.Option(metavar="KERNEL", help="It loads uninitialised memory, and discards that.")
    ] = None,
) -> None:
    """Run a program that was written for a GPU, unmodified, in emulation. These flags go before it."""
    from fkverify.checking import programs

    report = programs.run(
        program,
        arguments or (),
        is_module=is_module,
        arch=arch,
        configuration=configuration,
        explain=explain,
        may_read_unwritten=may_read_unwritten or (),
    )
    sys.stdout.flush()
    print(f"\n{report}", file=sys.stderr)
    raise typer.Exit(report.exit_code)

"""`fkverify explain`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fkverify.cli.shared import TargetName, app
from fkverify.errors import CannotVerify
from fkverify.records import text
from fkverify.running.storing import recording


@app.command()
def explain(
    subject: Annotated[str, typer.Argument(metavar="OP|RUN.json", help="An op, as for check, or a run's file.")],
    target: TargetName = None,
    instead: Annotated[str | None, typer.Option("--target", help="The same as TARGET, as replay takes it.")] = None,
    only: Annotated[str | None, typer.Option(metavar="ID", help="One finding or row of the run.")] = None,
    dtype: Annotated[str | None, typer.Option(help="fp32, bf16 (the default) or fp16.")] = None,
    arch: Annotated[str | None, typer.Option(help="sm_80, sm_89, sm_90, sm_100, sm_103, sm_120 or gfx942.")] = None,
    inputs: Annotated[Path | None, typer.Option(metavar="FILE", help="Real tensors, safetensors or .pt.")] = None,
) -> None:
    """List the source lines by what their rounding costs, in emulation: on a typical case, or on a run's cases.

    This imports the code that a run's file names. Exit 0 means that something was explained.
    """
    is_run, target = subject.lower().endswith(".json"), target or instead
    if is_run and (dtype or inputs):
        raise CannotVerify("a run's cases have their own dtype and inputs: --dtype and --inputs go with an op")
    if only and not is_run:
        raise CannotVerify("--only names a finding or a row, so it goes with a run's file, RUN.json")
    run = recording.load_to_replay(Path(subject), only, None) if is_run else None

    from fkverify.analysis.explaining import cases
    from fkverify.checking import replaying

    if run is None:
        accounts = cases.of_op(subject, target, dtype, arch, inputs)
    else:
        accounts = replaying.explained(run, only, target, arch)
    explained = 0
    for title, account in accounts:
        print(f"{text.printable(title)}\n\n{account}\n", flush=True)
        explained += bool(account.errors)
    if not explained:
        raise CannotVerify("nothing could be explained")

"""The commands that check a declared op, and those that read runs."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from fkverify import ops, studies
from fkverify.cli.shared import (
    Arch,
    Budget,
    ContractName,
    Device,
    Json,
    OpName,
    RunFiles,
    TargetName,
    Timeout,
    app,
    supervised,
)
from fkverify.errors import CannotVerify
from fkverify.records import text
from fkverify.records.files import disk
from fkverify.reporting import gate as gating
from fkverify.reporting import known as known_findings
from fkverify.running.storing import recording
from fkverify.running.supervising import supervisor


@app.command()
def check(
    op: OpName,
    target: TargetName = None,
    budget: Budget = None,
    profile: Annotated[str, typer.Option(help="quick, ci, or deep to search for the worst case.")] = "ci",
    dtype: Annotated[list[str] | None, typer.Option(help="fp32, bf16 or fp16; may be repeated.")] = None,
    device: Device = None,
    arch: Arch = None,
    contract: ContractName = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Real tensors, safetensors or .pt, instead.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0, or a fresh one for deep.")] = None,
    json: Json = None,
    timeout: Timeout = supervisor.DEFAULT_TIMEOUT,
) -> None:
    """Check a kernel, forward and backward, on an op's cases. The budget is strict, unless the kernel is ours."""
    supervised(
        "check",
        op,
        target,
        budget=budget,
        profile=profile,
        dtypes=dtype or None,
        device=device,
        arch=arch or None,
        contract=contract,
        inputs=inputs,
        seed=seed,
        json=json,
        timeout=timeout,
    )


@app.command()
def replay(
    run: Annotated[Path, typer.Argument(metavar="RUN.json")],
    only: Annotated[str | None, typer.Option(metavar="ID", help="One finding or row.")] = None,
    target: Annotated[str | None, typer.Option(help="Another target than the run's.")] = None,
    budget: Budget = None,
    device: Device = None,
    json: Json = None,
    timeout: Timeout = supervisor.DEFAULT_TIMEOUT,
) -> None:
    """Run a run's failing cases again, or its worst ones if none failed. This imports the code that the file names."""
    supervised(
        "replay",
        recording.load_to_replay(run, only, json),
        only=only,
        target=target,
        budget=budget,
        device=device,
        json=json,
        timeout=timeout,
    )


@app.command()
def audit(
    op: OpName,
    target: TargetName = None,
    arch: Annotated[
        list[str] | None, typer.Option(help="sm_80, sm_90, sm_100, sm_103, sm_120, gfx942. Default: all.")
    ] = None,
    profile: Annotated[
        str, typer.Option(help="ci tries every combination of options; quick, all off and all on.")
    ] = "ci",
    json: Json = None,
    timeout: Timeout = supervisor.DEFAULT_TIMEOUT,
) -> None:
    """Prove that torch.compile adds no fp64 to a kernel, and list its lossy instructions. Needs no GPU."""
    supervised("audit", op, target, arch=arch or None, profile=profile, json=json, timeout=timeout)


@app.command()
def sweep(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="swiglu, a primitive such as tl.exp, or path/file.py:function.")
    ],
    target: TargetName = None,
    reference: Annotated[str | None, typer.Option(help="What your function computes: exp, sigmoid, gelu, ...")] = None,
    max_ulp: Annotated[float | None, typer.Option(help="The limit for your function.")] = None,
    budget: Budget = None,
    device: Device = None,
    json: Json = None,
    timeout: Timeout = supervisor.DEFAULT_TIMEOUT,
) -> None:
    """Find the true worst case, over all 2**32 inputs. Without a GPU, over a sample."""
    supervised(
        "sweep",
        name,
        target,
        reference=reference,
        max_ulp=max_ulp,
        budget=budget,
        device=device,
        json=json,
        timeout=timeout,
    )


@app.command()
def report(
    files: RunFiles,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Ends in .html or .md.")],
) -> None:
    """Write runs as one self-contained HTML page, or as Markdown. Exit 0 means that it was written."""
    from fkverify.reporting import render

    print(text.printable(f"{output}: {text.verdict(render.write(files, output))}"))


@app.command()
def gate(
    files: RunFiles,
    baseline: Annotated[
        list[Path] | None, typer.Option(metavar="RUN.json", help="The run before the change; may be repeated.")
    ] = None,
    known: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file of findings to accept.")] = None,
    margin: Annotated[
        float, typer.Option(help="By how much an error may grow, as a fraction.")
    ] = gating.DEFAULT_MARGIN,
    annotations: Annotated[
        Path | None, typer.Option(metavar="FILE.txt", help="Write GitHub's commands that mark the failing lines here.")
    ] = None,
) -> None:
    """Decide whether a change may merge. Prints Markdown for a pull-request comment or a job summary."""
    from fkverify.reporting import annotations as annotating
    from fkverify.reporting import render

    if annotations and annotations.suffix.lower() != ".txt":
        raise CannotVerify(f"the annotations' file must end in .txt, and {annotations} does not")
    accepted = known_findings.load(known) if known else []
    before = gating.load(baseline) if baseline else None
    decision = gating.decide(gating.load(files), before, accepted, margin, built_in_ops=ops.NAMES)
    print(render.comment(decision, str(files[0]) if len(files) == 1 else None), end="")
    if annotations:
        disk.write_text(annotations, annotating.commands(decision.failures, Path.cwd()))
    raise typer.Exit(decision.exit_code)


@app.command()
def bench(
    op: Annotated[str | None, typer.Argument(metavar="[OP]", help="All of them by default.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Also sweep tokens, widths and dtypes.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write the figures to this file.")] = None,
    plots: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="For SVG plots. Default: beside --json, given matplotlib.")
    ] = None,
) -> None:
    """Time our kernels beside every installed peer, with the error of each. Needs a GPU."""
    from fkverify.studies import benchmarks

    if importlib.util.find_spec("matplotlib"):
        plots = plots or (json and json.parent)
    elif plots:
        raise CannotVerify(f"--plots {studies.NEEDS_MATPLOTLIB}")
    benchmarks.run(
        op,
        sweep=sweep,
        json=json,
        plots=plots,
        show=lambda lines: print(lines, end="\n\n", flush=True),
    )


@app.command()
def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"{', '.join(studies.NAMES)}.")],
    subject: Annotated[
        str | None, typer.Argument(metavar="[OP|PATH]", help="One op alone, or the file or folder that it studies.")
    ] = None,
) -> None:
    """Repeat a measurement from the docs. Exit 1 means that its claim does not hold."""
    raise typer.Exit(0 if studies.run(name, subject, lambda lines: print(lines, flush=True)) else 1)

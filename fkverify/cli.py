"""The command line. Exit 0: verified. 1: a finding. 2: could not verify."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import fkverify
from fkverify import ops, studies
from fkverify.errors import CannotSave, CannotVerify
from fkverify.records import text
from fkverify.records.runs import Run
from fkverify.reporting import gate as gating
from fkverify.reporting import known as known_findings
from fkverify.storing import recording
from fkverify.supervising import supervisor

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

OpName = Annotated[str, typer.Argument(metavar="OP", help=f"{', '.join(ops.NAMES)}, or path/file.py:NAME.")]
_TARGET_HELP = "Ours by default; torch, torch-compile, liger, quack, package.module:function or path/file.py:function."
TargetName = Annotated[str | None, typer.Argument(metavar="[TARGET]", help=_TARGET_HELP)]
Budget = Annotated[str | None, typer.Option(help="strict (the default for others' kernels), relaxed, or a TOML file.")]
Device = Annotated[str | None, typer.Option(help="cuda, cuda:N, or cpu to emulate. Default: a GPU if there is one.")]
Json = Annotated[Path | None, typer.Option(help="Write the run to this file.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="How long the target may take over one case.")]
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
    """A bar on a terminal; in a log, a line for each stage."""
    console, stages = Console(stderr=True), set()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # With no thread and no redirection, which a forked worker would inherit.
    forkable = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal, **forkable) as bar:  # type: ignore[arg-type]
        task = bar.add_task("starting", total=None)

        def update(what: str, done: int, total: int) -> None:
            bar.update(task, description=text.printable(what), completed=done, total=total, refresh=True)
            if not console.is_terminal and what not in stages:
                stages.add(what)
                print(text.printable(f"{what}: {total} to run"), file=sys.stderr)

        yield update


def _call(name: str, *args: Any, progress: Callable[[str, int, int], None], **options: Any) -> Run:
    """In the worker."""
    shows_progress = name != "replay"
    return getattr(fkverify, name)(*args, **options, **({"progress": progress} if shows_progress else {}))


def _supervised(name: str, *args: Any, json: Path | None, timeout: float, **options: Any) -> None:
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


@app.command()
def check(
    op: OpName,
    target: TargetName = None,
    budget: Budget = None,
    profile: Annotated[str, typer.Option(help="quick, ci, or deep to search for the worst case.")] = "ci",
    dtype: Annotated[list[str] | None, typer.Option(help="fp32, bf16 or fp16; may be repeated.")] = None,
    device: Device = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Real tensors, safetensors or .pt, instead.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0, or a fresh one for deep.")] = None,
    json: Json = None,
    timeout: Timeout = supervisor.DEFAULT_TIMEOUT,
) -> None:
    """Check a kernel, forward and backward, on generated cases."""
    _supervised(
        "check",
        op,
        target,
        budget=budget,
        profile=profile,
        dtypes=dtype or None,
        device=device,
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
    _supervised(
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
    _supervised("audit", op, target, arch=arch or None, profile=profile, json=json, timeout=timeout)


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
    _supervised(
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
) -> None:
    """Decide whether a change may merge. Prints Markdown for a pull-request comment or a job summary."""
    from fkverify.reporting import render

    accepted = known_findings.load(known) if known else []
    before = gating.load(baseline) if baseline else None
    decision = gating.decide(gating.load(files), before, accepted, margin, built_in_ops=ops.NAMES)
    print(render.comment(decision, str(files[0]) if len(files) == 1 else None), end="")
    raise typer.Exit(decision.exit_code)


@app.command()
def bench(
    op: Annotated[str | None, typer.Argument(metavar="[OP]", help="All of them by default.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Also sweep tokens, widths and dtypes.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write the figures to this file.")] = None,
    plots: Annotated[Path | None, typer.Option(metavar="FOLDER", help="For SVG plots. Default: beside --json.")] = None,
) -> None:
    """Time our kernels beside every installed peer, with the error of each. Needs a GPU."""
    from fkverify import benchmarks

    benchmarks.run(
        op,
        sweep=sweep,
        json=json,
        plots=plots or (json and json.parent),
        show=lambda lines: print(lines, end="\n\n", flush=True),
    )


@app.command()
def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"{', '.join(studies.NAMES)}.")],
    subject: Annotated[
        str | None, typer.Argument(metavar="[OP|RUN.json]", help="One op alone; for tightness, a run file.")
    ] = None,
) -> None:
    """Repeat a measurement from the docs. Exit 1 means that its claim does not hold."""
    raise typer.Exit(0 if studies.run(name, subject, lambda lines: print(lines, flush=True)) else 1)


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="fkverify")
    except SystemExit as done:
        if done.code == 130:
            print("fkverify: interrupted", file=sys.stderr)
        return done.code if done.code in (0, 1) else 2
    except CannotVerify as error:
        print(f"fkverify: {text.printable(' '.join(str(error).split(chr(10))))}", file=sys.stderr)
    except Exception:  # our own fault must not look like a finding
        traceback.print_exc()
    return 2

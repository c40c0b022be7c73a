"""`fkverify compare`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from fkverify.cli import folders
from fkverify.cli.shared import Arch, Budget, ContractName, Device, Json, Timeout, app, supervised
from fkverify.errors import CannotVerify
from fkverify.records import project
from fkverify.running.supervising import supervisor

_SIZE = re.compile(r"(?P<name>\w+)=(?:(?P<low>\d+)\.\.(?P<high>\d+)|(?P<listed>\d+(,\d+)*))")
_KERNEL = "path/file.py:function or package.module:function; a benchmark's solution, .py or .json; or a folder of them."
_REFERENCE = "The same in plain PyTorch; or the benchmark's problem or definition, or a folder of them."


def _sizes(given: list[str]) -> dict[str, range | list[int]]:
    sizes: dict[str, range | list[int]] = {}
    for text in given:
        if not (match := _SIZE.fullmatch(text.replace(" ", ""))):
            raise CannotVerify(f"--size must look like n=1..3000 or d=64,128, not {text!r}")
        listed = match["listed"] and [int(size) for size in match["listed"].split(",")]
        sizes[match["name"]] = listed or range(int(match["low"]), int(match["high"]) + 1)
    return sizes


@app.command()
def compare(
    kernel: Annotated[str, typer.Argument(metavar="KERNEL", help=_KERNEL)],
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help=_REFERENCE)],
    inputs: Annotated[
        str | None,
        typer.Option(metavar="FILE|file.py:function", help="An example: .pt, .safetensors, a function, or workloads."),
    ] = None,
    size: Annotated[
        list[str] | None, typer.Option(metavar="NAME=1..9|NAME=64,128", help="For that function; may be repeated.")
    ] = None,
    contract: ContractName = None,
    budget: Budget = None,
    profile: Annotated[str, typer.Option(help="quick, ci, or deep to search for the worst case.")] = "ci",
    dtype: Annotated[list[str] | None, typer.Option(help="In place of the example's; may be repeated.")] = None,
    device: Device = None,
    arch: Arch = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0, or a fresh one for deep.")] = None,
    json: Json = None,
    timeout: Timeout = supervisor.DEFAULT_TIMEOUT,
) -> None:
    """Compare a kernel with its PyTorch reference, on an example and on values that hurt. The budget is measured."""
    options: dict[str, Any] = {"budget": budget, "profile": profile, "device": device, "seed": seed}
    promised = contract or project.load().contract
    if Path(kernel).is_dir():  # each solution's process reads the project's contract by itself
        flags = {**options, "contract": contract, "inputs": inputs, "dtype": dtype, "arch": arch, "timeout": timeout}
        raise typer.Exit(folders.compare_all(Path(kernel), Path(reference), flags, json))
    options |= {"contract": promised, "sizes": _sizes(size or []), "dtypes": dtype or None, "arch": arch or None}
    supervised("compare", kernel, reference, inputs, json=json, timeout=timeout, **options)

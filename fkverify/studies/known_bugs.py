"""Faults of released versions of Liger-Kernel: is each found in the last release that had it, and gone in the next?

Each release is installed from PyPI into a temporary folder, and checked in emulation at the default profile. The checks
know nothing of Liger. Only the reading of their findings, below, does.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fkverify.errors import CannotVerify
from fkverify.records import text
from fkverify.records.results import Finding
from fkverify.records.runs import Run
from fkverify.studies import Show, chosen_ops

_CE, _CURRENT = "cross_entropy", "0.8.7"


@dataclass(frozen=True)
class Fault:
    op: str
    what: str
    last_bad: str
    fixed: str | None
    dtype: str  # or "audit"
    kinds: str  # regular expressions: for the finding's kind and output,
    needs: str  # and for all that its smallest case needs, sizes apart

    def matches(self, finding: Finding) -> bool:
        needs = "; ".join(each for each in finding.needs if not each.startswith("targets"))
        return bool(re.fullmatch(self.kinds, f"{finding.kind} {finding.output}") and re.fullmatch(self.needs, needs))


FAULTS = (
    Fault(_CE, 'reduction="none" gives a sum', "0.4.2", "0.5.0", "fp32", "shape loss", "reduction: none"),
    Fault(
        _CE,
        "one upstream gradient for all rows",
        "0.5.8",
        "0.5.9",
        "fp32",
        "budget d_logits",
        "reduction: none; d_loss: (normal|with zeros)",
    ),
    Fault(
        _CE,
        "logits that need no gradient are overwritten",
        "0.6.2",
        "0.6.3",
        "fp32",
        "input-modified logits",
        "gradients: none",
    ),
    Fault(
        _CE,
        "a softcap makes the padding finite",
        "0.8.3",
        "0.8.4",
        "fp32",
        "budget loss",
        "(values: zeros; )?softcap: 1.0",
    ),
    Fault(
        _CE, "a confident row's loss is 0", "0.8.5", "0.8.6", "fp32", "budget loss", "values: (very confident|certain)"
    ),
    Fault(_CE, "an fp16 mean underflows", "0.8.5", "0.8.6", "fp16", "budget loss", "values: confident"),
    Fault(
        _CE, "transposed logits get no gradient", _CURRENT, None, "fp32", "layout d_logits", "logits layout: transposed"
    ),
    Fault(
        _CE, "a row that starts with -inf gives NaN", _CURRENT, None, "fp32", "nonfinite loss", "values: masked start"
    ),
    Fault(_CE, "a large offset loses the loss", _CURRENT, None, "fp32", "budget loss", "values: (far|huge) offset"),
    Fault(_CE, "logits that autograd needs are overwritten", _CURRENT, None, "fp32", "input-modified logits", ""),
    Fault("swiglu", "swiglu(h, h) has the wrong gradient", _CURRENT, None, "fp16", "budget d_(gate|up)", "up: is gate"),
    Fault(
        "swiglu",
        "fp16 overflows before the multiplier",
        _CURRENT,
        None,
        "fp16",
        "nonfinite out",
        "values: large; down_multiplier: 0.01",
    ),
    Fault("swiglu", "a smaller `up` is read past its end", _CURRENT, None, "fp16", "out-of-bounds out", "up: one row"),
    Fault("swiglu", "a row past element 2**31", "0.3.0", "0.3.1", "offsets", "", ""),
    Fault("swiglu", "a multiplier typed fp64", "0.8.1", "0.8.2", "audit", "fp64 .*", ""),
    Fault("moe", "an expert past element 2**31", "0.8.0", "0.8.1", "bf16", "out-of-bounds out", ".*all on the last.*"),
)


@cache
def _installed(version: str, home: Path) -> Path:
    install = "install", "--quiet", "--no-deps", "--target", str(home / version), f"liger-kernel=={version}"
    done = subprocess.run([sys.executable, "-m", "pip", *install], capture_output=True, text=True)
    if done.returncode:
        raise CannotVerify(f"pip cannot install liger-kernel {version}: {done.stderr.strip().splitlines()[-1]}")
    (home / version / "liger_kernel" / "__init__.py").touch()  # without one, an installed release would win
    return home / version


@cache
def _run(op: str, version: str, dtype: str, home: Path) -> Run:
    file = home / f"{op}-{version}-{dtype}.json"
    how = (
        ["audit", op, "liger", "--arch", "sm_103"]
        if dtype in ("audit", "offsets")
        else ["check", op, "liger", "--dtype", dtype, "--device", "cpu"]
    )
    path = os.pathsep.join(
        [str(_installed(version, home)), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    )
    done = subprocess.run(
        [sys.executable, "-m", "fkverify", *how, "--json", str(file)],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": path},
    )
    if done.returncode not in (0, 1):
        raise CannotVerify(
            f"liger-kernel {version} could not be checked: {(done.stdout + done.stderr).strip().splitlines()[-1]}"
        )
    return Run.load(file)


def found(fault: Fault, version: str, home: Path) -> bool:
    run = _run(fault.op, version, fault.dtype, home)
    if fault.dtype == "offsets":
        return any("in 32 bits" in note for audited in run.audits for note in audited.notes)
    return any(map(fault.matches, run.findings))


def study(op: str | None, show: Show) -> bool:
    lines, holds = [], True
    with tempfile.TemporaryDirectory() as folder:
        for fault in (each for each in FAULTS if each.op in chosen_ops(op)):
            before = found(fault, fault.last_bad, Path(folder))
            after = fault.fixed is not None and found(fault, fault.fixed, Path(folder))
            holds &= before and not after
            outcome = f"{fault.fixed}: {'STILL THERE' if after else 'gone'}" if fault.fixed else "not fixed"
            lines.append([fault.op, fault.what, f"{fault.last_bad}: {'found' if before else 'MISSED'}", outcome])
            show("  ".join(lines[-1]))
    show("\n" + text.table(("op", "fault", "last bad release", "next release"), lines, left=4))
    return holds

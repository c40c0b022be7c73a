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

_CURRENT = "0.8.7"  # the release that pyproject.toml pins, and the last bad one of a fault that is not fixed


@dataclass(frozen=True)
class KnownBug:
    """A fault of a release of Liger-Kernel, and the finding by which it shows."""

    op: str
    what: str
    last_bad: str
    fixed: str | None  # the next release
    dtype: str  # to check in; or "audit" for a finding of the audit, or "offsets" for its note
    kinds: str  # regular expressions: for the finding's kind and output,
    needs: str  # and for all that its smallest case needs, sizes apart

    def matches(self, finding: Finding) -> bool:
        needs = "; ".join(need for need in finding.needs if not need.startswith("targets"))
        return bool(re.fullmatch(self.kinds, f"{finding.kind} {finding.output}") and re.fullmatch(self.needs, needs))


FAULTS = (
    KnownBug(
        op="cross_entropy",
        what='reduction="none" gives a sum',
        last_bad="0.4.2",
        fixed="0.5.0",
        dtype="fp32",
        kinds="shape loss",
        needs="reduction: none",
    ),
    KnownBug(
        op="cross_entropy",
        what="one upstream gradient for all rows",
        last_bad="0.5.8",
        fixed="0.5.9",
        dtype="fp32",
        kinds="budget d_logits",
        needs="reduction: none; d_loss: (normal|with zeros)",
    ),
    KnownBug(
        op="cross_entropy",
        what="logits that need no gradient are overwritten",
        last_bad="0.6.2",
        fixed="0.6.3",
        dtype="fp32",
        kinds="input-modified logits",
        needs="gradients: none",
    ),
    KnownBug(
        op="cross_entropy",
        what="a softcap makes the padding finite",
        last_bad="0.8.3",
        fixed="0.8.4",
        dtype="fp32",
        kinds="budget loss",
        needs="(values: zeros; )?softcap: 1.0",
    ),
    KnownBug(
        op="cross_entropy",
        what="a confident row's loss is 0",
        last_bad="0.8.5",
        fixed="0.8.6",
        dtype="fp32",
        kinds="budget loss",
        needs="values: (very confident|certain)",
    ),
    KnownBug(
        op="cross_entropy",
        what="an fp16 mean underflows",
        last_bad="0.8.5",
        fixed="0.8.6",
        dtype="fp16",
        kinds="budget loss",
        needs="values: confident",
    ),
    KnownBug(
        op="cross_entropy",
        what="transposed logits get no gradient",
        last_bad=_CURRENT,
        fixed=None,
        dtype="fp32",
        kinds="layout d_logits",
        needs="logits layout: transposed",
    ),
    KnownBug(
        op="cross_entropy",
        what="a row that starts with -inf gives NaN",
        last_bad=_CURRENT,
        fixed=None,
        dtype="fp32",
        kinds="nonfinite loss",
        needs="values: masked start",
    ),
    KnownBug(
        op="cross_entropy",
        what="a large offset loses the loss",
        last_bad=_CURRENT,
        fixed=None,
        dtype="fp32",
        kinds="budget loss",
        needs="values: (far|huge) offset",
    ),
    KnownBug(
        op="cross_entropy",
        what="logits that autograd needs are overwritten",
        last_bad=_CURRENT,
        fixed=None,
        dtype="fp32",
        kinds="input-modified logits",
        needs="",
    ),
    KnownBug(
        op="swiglu",
        what="swiglu(h, h) has the wrong gradient",
        last_bad=_CURRENT,
        fixed=None,
        dtype="fp16",
        kinds="budget d_(gate|up)",
        needs="up: is gate",
    ),
    KnownBug(
        op="swiglu",
        what="fp16 overflows before the multiplier",
        last_bad=_CURRENT,
        fixed=None,
        dtype="fp16",
        kinds="nonfinite out",
        needs="values: large; down_multiplier: 0.01",
    ),
    KnownBug(
        op="swiglu",
        what="a smaller `up` is read past its end",
        last_bad=_CURRENT,
        fixed=None,
        dtype="fp16",
        kinds="out-of-bounds out",
        needs="up: one row",
    ),
    KnownBug(
        op="swiglu",
        what="a row past element 2**31",
        last_bad="0.3.0",
        fixed="0.3.1",
        dtype="offsets",
        kinds="",
        needs="",
    ),
    KnownBug(
        op="swiglu",
        what="a multiplier typed fp64",
        last_bad="0.8.1",
        fixed="0.8.2",
        dtype="audit",
        kinds="fp64 .*",
        needs="",
    ),
    KnownBug(
        op="moe",
        what="an expert past element 2**31",
        last_bad="0.8.0",
        fixed="0.8.1",
        dtype="bf16",
        kinds="out-of-bounds out",
        needs=".*all on the last.*",
    ),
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
    if dtype in ("audit", "offsets"):
        how = ["audit", op, "liger", "--arch", "sm_103"]
    else:
        how = ["check", op, "liger", "--dtype", dtype, "--device", "cpu"]
    release, fkverify = _installed(version, home), Path(__file__).parents[2]
    path = os.pathsep.join([str(release), str(fkverify), os.environ.get("PYTHONPATH", "")])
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


def found(fault: KnownBug, version: str, home: Path) -> bool:
    run = _run(fault.op, version, fault.dtype, home)
    if fault.dtype == "offsets":
        return any("in 32 bits" in note for audited in run.audits for note in audited.notes)
    return any(map(fault.matches, run.findings))


def study(op: str | None, show: Show) -> bool:
    lines, holds = [], True
    with tempfile.TemporaryDirectory() as folder:
        for fault in (listed for listed in FAULTS if listed.op in chosen_ops(op)):
            before = found(fault, fault.last_bad, Path(folder))
            after = fault.fixed is not None and found(fault, fault.fixed, Path(folder))
            holds &= before and not after
            outcome = f"{fault.fixed}: {'STILL THERE' if after else 'gone'}" if fault.fixed else "not fixed"
            lines.append([fault.op, fault.what, f"{fault.last_bad}: {'found' if before else 'MISSED'}", outcome])
            show("  ".join(lines[-1]))
    show("\n" + text.table(("op", "fault", "last bad release", "next release"), lines, left=4))
    return holds

"""Runs as plain text, for a terminal or an assertion."""

from __future__ import annotations

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence

from fkverify.records.budgets import MEASURED
from fkverify.records.lines import describe
from fkverify.records.results import (
    EMULATED,
    LARGE_EXAMPLE,
    NO_KERNEL,
    NO_LOGIC,
    Audited,
    Finding,
    Gap,
    Results,
    Row,
    Swept,
    emulated_arch,
)

MOST_ULPS = 1e4  # past this, a count of ULPs says only that the exact value is near 0


def printable(text: str) -> str:
    """One line with no control character, so that a user's text cannot move the cursor or pose as a line of ours."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e5 else f"{value:.3g}"


def percent(share: float) -> str:
    if 1 < share < 1.01:  # never "100%" for a failure
        return f"{max(share, 1.001):.1%}"
    if share == math.inf:
        return "unbounded"
    return f"{share:.0%}" if share < 100 else f"{share:.2g}x"


def times(multiple: float) -> str:
    if multiple < 10:
        return f"{multiple:.2g}x"
    return f"{multiple:,.0f}x" if multiple < 1e6 else "over 1,000,000x"


def ulps(value: float) -> str:
    return number(value) if value < MOST_ULPS else f">{MOST_ULPS - 1:.0f}"


def beside_pytorch(row: Row) -> tuple[str, str]:
    """A row's relative RMS error on ordinary values, and that as a multiple of the yardstick's."""
    return (f"{row.relative.error:.1e}", times(row.relative.times)) if row.relative else ("-", "-")


def share(part: float) -> str:
    """A share as a percentage, which is never "0%" for a little."""
    if part < 0.001:
        return "<0.1%" if part else "0%"
    return f"{part:.1%}" if part < 0.1 else f"{part:.0%}"


def caught(row: Row) -> str:
    """The smallest uniform relative error that would have failed."""
    if row.worth is None:
        return "-"
    error = row.worth.caught
    if error in (0, math.inf):
        return "none" if error else "off by 1"
    return f"{100 * error:.2g}%" if 1e-3 <= error < 1 else f"{error:.2g}"


def count(how_many: int, noun: str) -> str:
    return f"{how_many} {noun}{'' if how_many == 1 else 's'}"


def table(header: Sequence[str], lines: Sequence[Sequence[str]], left: int) -> str:
    """The first `left` columns are text; the others are numbers."""
    cells = [[printable(cell) for cell in line] for line in [header, *lines]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        [cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(line)] for line in cells
    )
    return "\n".join("  ".join(line).rstrip() for line in aligned)


def device(label: str) -> str:
    return f"{EMULATED} {arch}" if (arch := emulated_arch(label)) else label


def rows(measured: Sequence[Row]) -> str:
    """What a reader can act on comes first. ULPs are left out where the budget does not count in them."""
    header = ["op", "target", "output", "dtype", "device", "cases", "error", "vs PyTorch", "catches", "waived"]
    lines = [
        [*row.key[:-1], device(row.device), str(row.cases), *beside_pytorch(row), caught(row), share(row.waived_share)]
        for row in measured
    ]
    if any(row.budget.arithmetic != MEASURED for row in measured):
        header += ["max ULP", "99.9%", "RMS", "bias"]
        for line, row in zip(lines, measured, strict=True):
            line += [ulps(row.max_ulp), ulps(row.p999_ulp), number(row.rms), number(row.bias)]
    if any(row.over_budget for row in measured):
        header.append("over budget")
        for line, row in zip(lines, measured, strict=True):
            line.append(f"{row.over_budget:,}")
    return table(header, lines, left=5)


def sweep_cells(each: Swept) -> list[str]:
    at = ", ".join(f"{value:.9g}" for value in each.at)
    figures = f"{each.inputs:,}", f"{each.max_ulp:.4g}", at, number(each.max_relative), f"{each.flushed:,}"
    used = "-" if each.budget_used is None else percent(each.budget_used)
    return [f"{each.name} {each.target}".strip(), each.dtype, device(each.device), each.bound or "none", *figures, used]


SWEEP_HEADER = "sweep", "dtype", "device", "bound", "inputs", "max ULP", "at", "max relative", "flushed", "bound used"


def sweeps(swept: Sequence[Swept]) -> str:
    return table(SWEEP_HEADER, [sweep_cells(each) for each in swept], left=4)


def before_and_after(before: int | None, after: int | None) -> str:
    if before is None:
        return "-"
    return str(before) if after is None else f"{before} -> {after}"


def audits(audited: Sequence[Audited]) -> str:
    header = "kernel", "view", "arch", "variants", "f64", "registers", "spilled bytes"
    figures = [
        [
            *(each.kernel, each.view, each.arch, str(each.variants)),
            before_and_after(each.f64, each.f64_if_widened),
            before_and_after(each.registers, each.registers_if_widened),
            before_and_after(each.spill_bytes, None),
        ]
        for each in audited
    ]
    lossy: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    for each in audited:
        for use in each.lossy:
            lossy[each.kernel, use.where, use.kind][use.instruction] = None
    lines = [[*key, " ".join(instructions)] for key, instructions in lossy.items()]
    notes = dict.fromkeys(printable(f"note  {each.kernel}: {note}") for each in audited for note in each.notes)
    sections = [
        table(header, figures, left=3),
        table(("kernel", "line", "lossy", "instructions"), lines, left=4) if lines else "",
        "\n".join(notes),
    ]
    return "\n\n".join(filter(None, sections))


def replay_command(path: str, only: str | None = None) -> str:
    file = f"./{path}" if path.startswith("-") else path
    return shlex.join(["fkverify", "replay", file, *(["--only", only] if only else [])])


def grouped(found: Sequence[Finding]) -> list[list[Finding]]:
    """Findings that differ only in dtype, or that several shards made, are told once."""
    groups = defaultdict(list)
    for each in found:
        detail = tuple(each.needs) if each.case else each.message
        key = each.op, each.target, each.kind, each.output, each.device, detail, tuple(each.notes[1:])
        groups[key].append(each)
    return list(groups.values())


def findings(found: Sequence[Finding], path: str | None = None) -> list[str]:
    blocks = []
    for first, *others in grouped(found):
        title = [first.op, first.target, ", ".join([first.output, *first.also]), first.dtype, device(first.device)]
        lines = [f"{first.kind}: {first.message}", *first.notes]
        if also := dict.fromkeys(each.dtype for each in others if each.dtype != first.dtype):
            lines.append(f"also in {', '.join(also)}")
        lines += describe(first.lines)
        if path and first.case:
            lines.append(f"replay: {replay_command(path, first.id)}")
        blocks.append("\n      ".join(map(printable, ["  ".join(["FAIL", *filter(None, title)]), *lines])))
    return blocks


def warnings(found: Sequence[Finding]) -> list[str]:
    return [printable(f"WARN  {warning.op}  {warning.message}") for warning in found]


def gaps(not_covered: Sequence[Gap]) -> list[str]:
    lines = (f"not covered  {gap.op}  {gap.target}  {gap.what}: {gap.reason}" for gap in not_covered)
    return [printable(line) for line in dict.fromkeys(lines)]


def _within_budget(measured: Sequence[Row]) -> str:
    """What was checked, what was not, and what the weakest row would have caught."""
    checked, elements = sum(row.checked for row in measured), sum(row.elements for row in measured)
    claim = f"{checked:,} elements are within budget"
    if checked < elements:
        claim += f" ({share(1 - checked / elements)} of all were waived)"
    weakest = max(measured, key=lambda row: row.worth.caught if row.worth else 0)
    if weakest.worth and 0 < weakest.worth.caught < math.inf:
        claim += f"; a uniform error of {caught(weakest)} in any output would have been caught"
    return claim


def verdict(run: Results) -> str:
    if run.findings:
        return f"FAILED: {count(len(grouped(run.findings)), 'finding')}"
    if reason := run.why_unverified():
        return printable(f"NOT VERIFIED: {reason}")
    kernels = {(each.op, each.target, each.kernel) for each in run.audits}
    bounded = sum(each.budget_used is not None for each in run.sweeps)
    claims = [
        _within_budget(run.rows) if run.rows else "",
        f"no fp64 is added to {count(len(kernels), 'kernel')}" if kernels else "",
        f"{count(bounded, 'sweep')} within bounds" if bounded else "",
    ]
    line = f"VERIFIED: {'; '.join(filter(None, claims))}" if any(claims) else "MEASURED: no limit was given"
    if without := dict.fromkeys(gap.target or gap.op for gap in run.not_covered if gap.what == NO_KERNEL):
        line += f"; but {', '.join(without)} ran no GPU kernel, so this says nothing of one"
    if untested := dict.fromkeys(gap.target or gap.op for gap in run.not_covered if gap.what == NO_LOGIC):
        line += f"; but the logic was not tested for {', '.join(untested)}, so a small mistake in a formula could pass"
    for gap in [gap for gap in run.not_covered if gap.what == LARGE_EXAMPLE][:1]:
        line += f"; {gap.reason}"
    return printable(f"{line}; {count(len(run.warnings), 'warning')}" if run.warnings else line)


def summary(run: Results, path: str | None = None) -> str:
    tables = rows(run.rows) if run.rows else "", audits(run.audits) if run.audits else ""
    sections = [
        *findings(run.findings, path),
        "\n".join(warnings(run.warnings)),
        *tables,
        sweeps(run.sweeps) if run.sweeps else "",
        "\n".join(gaps(run.not_covered)),
    ]
    return "\n\n".join([*filter(None, sections), verdict(run)])

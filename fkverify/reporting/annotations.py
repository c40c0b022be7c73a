"""GitHub's workflow commands that mark the findings' lines in a pull request."""

from __future__ import annotations

import linecache
import os
from collections.abc import Sequence
from pathlib import Path, PurePath

from fkverify.records import text
from fkverify.records.lines import Line, percent
from fkverify.records.results import Finding

_MOST = 10  # errors that GitHub shows of one step
_LEAST_SHARE = 0.1  # of a finding's error, for a line that is not its first
_IN_A_MESSAGE = {ord(each): f"%{ord(each):02X}" for each in "%\r\n"}
_IN_A_PROPERTY = _IN_A_MESSAGE | {ord(each): f"%{ord(each):02X}" for each in ":,"}


def _in_checkout(line: Line, root: Path) -> str | None:
    """The path of a line's file within the checkout, if it is there.

    The kernel may have run from an installed copy, so this is the shortest end of its path that has the line.
    """
    parts = PurePath(line.file).parts
    for count in range(1, len(parts) + 1):
        path = PurePath(*parts[-count:])
        if path.is_absolute() or ".." in path.parts:
            break
        if os.path.isfile(root / path) and linecache.getline(str(root / path), line.line).strip() == line.text:
            return path.as_posix()
    return None


def _command(finding: Finding, line: Line, path: str) -> str:
    title = text.printable(f"fkverify: {percent(line.share)} of the error in {line.output}, {finding.dtype}")
    where = f"{finding.op} {finding.target}, {text.device(finding.device)}"
    message = "\n".join(map(text.printable, [line.cause, f"{finding.kind}: {finding.message}", where]))
    properties = f"file={path.translate(_IN_A_PROPERTY)},line={line.line},title={title.translate(_IN_A_PROPERTY)}"
    return f"::error {properties}::{message.translate(_IN_A_MESSAGE)}\n"


def commands(findings: Sequence[Finding], root: Path) -> str:
    """One command for each line at fault under `root`. Every finding's first line comes before any second."""
    ranked = [(rank, finding, line) for finding in findings for rank, line in enumerate(finding.lines)]
    by_place: dict[tuple[str, int], str] = {}
    for rank, finding, line in sorted(ranked, key=lambda entry: entry[0]):
        if line.text and (rank == 0 or line.share >= _LEAST_SHARE) and (path := _in_checkout(line, root)):
            by_place.setdefault((path, line.line), _command(finding, line, path))
    return "".join(list(by_place.values())[:_MOST])

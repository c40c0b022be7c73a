"""The command line. Exit 0: verified. 1: a finding. 2: could not verify."""

from __future__ import annotations

import io
import sys
import traceback

from fkverify.cli import comparing, explaining, programs
from fkverify.cli.commands import audit, bench, check, gate, replay, report, study, sweep
from fkverify.cli.shared import Budget, Device, Json, OpName, RunFiles, TargetName, app
from fkverify.errors import CannotVerify
from fkverify.records import text

# Importing `comparing`, `explaining` and `programs` adds their commands.
__all__ = ["Budget", "Device", "Json", "OpName", "RunFiles", "TargetName", "app", "main"]
__all__ += [
    "audit",
    "bench",
    "check",
    "comparing",
    "explaining",
    "gate",
    "programs",
    "replay",
    "report",
    "study",
    "sweep",
]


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

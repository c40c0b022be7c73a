"""The command line. Exit 0: verified. 1: a finding. 2: could not verify."""

from __future__ import annotations

import io
import sys
import traceback

from fkverify.errors import CannotVerify
from fkverify.records import text


def main(arguments: list[str] | None = None) -> int:
    # Imported here because the pytest plugin lives in this package, and must not pay for the commands.
    from fkverify.cli import commands, comparing, explaining, programs  # noqa: F401 (each adds its commands)
    from fkverify.cli.shared import app

    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="fkverify")
    except SystemExit as done:
        if done.code == 130:
            print("fkverify: interrupted", file=sys.stderr)
        return done.code if done.code in (0, 1) else 2
    except CannotVerify as error:
        message = str(error).replace("\n", " ")
        print(f"fkverify: {text.printable(message)}", file=sys.stderr)
    except Exception:  # our own fault must not look like a finding
        traceback.print_exc()
    return 2

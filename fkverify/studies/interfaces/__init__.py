"""How long does a user wait? Each command on one kernel in each language, by the clock, in a process of its own.

A language starts with empty caches, and each command runs twice. The subject is a language, or else all are timed.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fkverify.errors import CannotVerify, unknown
from fkverify.records import text
from fkverify.studies import Show

LANGUAGES = ("triton", "cute", "cuda")
_CACHES = ("TRITON_CACHE_DIR", "FKVERIFY_CACHE_DIR")
_COMPARE = "-m fkverify compare kernel.py:normalise user.py:reference --device cpu --inputs user.py:"
_CHECK = "-m fkverify check tests.py:OP kernel.py:normalise --device cpu"
COMMANDS = {
    "--help": "-m fkverify --help",
    "run, small": "-m fkverify run user.py small",
    "run, large": "-m fkverify run user.py large",
    "explain": "-m fkverify explain tests.py:OP kernel.py:normalise",
    "compare, small, quick": f"{_COMPARE}small --profile quick",
    "compare, small": f"{_COMPARE}small",
    "compare, large": f"{_COMPARE}large",
    "check, quick": f"{_CHECK} --profile quick",
    "check": _CHECK,
    "pytest, small, quick": "-m pytest tests.py --fk-profile quick",
}
# The only other way to run a kernel with no GPU. It makes one call, and has Triton alone.
_INTERPRETED = {"Triton's interpreter, small": "user.py small cpu", "Triton's interpreter, large": "user.py large cpu"}


def seconds(arguments: str, folder: Path, **variables: str) -> float:
    """The time of one command, which must pass."""
    caches = {name: str(folder / name) for name in _CACHES}
    environment = {**os.environ, **caches, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments.split()], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        last = (done.stderr + done.stdout).strip().splitlines()[-1]
        raise CannotVerify(f"`python {arguments}` ended with exit {done.returncode}: {last}")
    return time.perf_counter() - start


def make_project(language: str, folder: Path) -> None:
    """The files of a user whose kernel is in that language."""
    for source, name in {f"_in_{language}": "kernel", "_user": "user", "_tests": "tests"}.items():
        shutil.copy(Path(__file__).with_name(f"{source}.py"), folder / f"{name}.py")


def study(language: str | None, show: Show) -> bool:
    if language is not None and language not in LANGUAGES:
        raise CannotVerify(unknown("language", language, LANGUAGES))
    languages, cells = (language,) if language else LANGUAGES, dict[tuple[str, str], str]()
    for language in languages:
        with tempfile.TemporaryDirectory() as folder:
            make_project(language, project := Path(folder))
            for name, arguments in COMMANDS.items():
                first, again = (seconds(arguments, project) for _ in range(2))
                cells[name, language] = f"{first:.1f}, {again:.1f}"
                show(f"{language}: {name}: {cells[name, language]}")
            for name, arguments in _INTERPRETED.items() if language == "triton" else ():
                cells[name, language] = f"{seconds(arguments, project, TRITON_INTERPRET='1'):.1f}"
    lines = [[name, *(cells.get((name, each), "") for each in languages)] for name in (*COMMANDS, *_INTERPRETED)]
    show("\n" + text.table(("seconds: first, again", *languages), lines, left=1))
    return True

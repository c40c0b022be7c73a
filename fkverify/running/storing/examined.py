"""Notices whether a test looks at a run that it made: at the object, or at the file that it asked for."""

from __future__ import annotations

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from fkverify.records import runs
from fkverify.records.runs import Run

_unread: dict[Path, Run] = {}  # failing runs, by their file
_EVENTS = ("open", "subprocess.Popen", "os.system")  # of Python's audit hooks


def _names(path: Path, event: str, arguments: tuple[Any, ...]) -> bool:
    if event == "open":
        opened = arguments[0]  # it may be a file descriptor
        return isinstance(opened, str | bytes | os.PathLike) and Path(os.fsdecode(opened)).resolve() == path
    command = arguments[1] if event == "subprocess.Popen" else arguments[0]
    return path.name in str(command)


def _notice(event: str, arguments: tuple[Any, ...]) -> None:
    """The audit hook. A file counts as read once it is opened, or is named to another program."""
    if not _unread or event not in _EVENTS:
        return
    for path, run in list(_unread.items()):
        if _names(path, event, arguments):
            bool(run)  # which is to examine it
            forget(path)


@cache
def _listen() -> None:
    """Installs the audit hook, once and only when needed, since Python cannot remove one."""
    sys.addaudithook(_notice)


def watch(run: Run, file: Path | None) -> None:
    if file is not None and not run.ok:
        _listen()
        _unread[file] = run
    runs.watch(run)


def forget(file: Path) -> None:
    """Stops watching a file that is about to get another run."""
    _unread.pop(file, None)

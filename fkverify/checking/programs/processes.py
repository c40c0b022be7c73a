"""Emulates the GPU in the Python processes that a program starts, such as pytest-xdist's workers.

A fork inherits emulation. A new interpreter finds a `sitecustomize` module on its PYTHONPATH, which calls `join`.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from fkverify.checking.programs import watching
from fkverify.checking.programs.eventlog import EventLog
from fkverify.checking.programs.settings import RunSettings

_SETTINGS = "settings"
# Another environment's interpreter need not have torch. The module that this one hides is run too.
_SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, sys

sys.path[:] = [entry for entry in sys.path if entry != {folder!r}]
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize"):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
if sys.prefix == {prefix!r}:
    sys.path.append({home!r})
    from fkverify.checking.programs import processes

    processes.join({folder!r})
"""


def join(folder: str) -> None:
    """Emulates the GPU from now until this process ends."""
    stack = contextlib.ExitStack()
    settings = pickle.loads(Path(folder, _SETTINGS).read_bytes())
    stack.enter_context(watching.watched(settings, EventLog(Path(folder))))
    atexit.register(stack.close)


@contextlib.contextmanager
def all_watched(settings: RunSettings) -> Iterator[EventLog]:
    """Watches this process and its descendants. The log can still be read after the block."""
    with tempfile.TemporaryDirectory(prefix="fkverify-") as folder:
        home = str(Path(__file__).parents[3])
        Path(folder, "sitecustomize.py").write_text(_SITECUSTOMIZE.format(folder=folder, prefix=sys.prefix, home=home))
        Path(folder, _SETTINGS).write_bytes(pickle.dumps(settings))
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        log = EventLog(Path(folder))
        with mock.patch.dict(os.environ, PYTHONPATH=path), watching.watched(settings, log):
            yield log

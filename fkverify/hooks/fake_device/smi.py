"""Stands in for `nvidia-smi`, which libraries run at their import to find out whose GPU there is.

Run as a script, this file is that program. So it imports nothing but the standard library.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_NAME = "nvidia-smi"


@contextlib.contextmanager
def on_the_path(fields: dict[str, str]) -> Iterator[None]:
    """Unless the host has the real one. `fields` are the answers to `--query-gpu`."""
    if shutil.which(_NAME):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="fkverify-") as folder:
        command = shlex.join([sys.executable, "-I", "-S", __file__, json.dumps(fields)])
        (program := Path(folder, _NAME)).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        program.chmod(0o700)
        path = os.environ.get("PATH", os.defpath)
        os.environ["PATH"] = f"{path}{os.pathsep}{folder}"
        try:
            yield
        finally:  # what the target has added to it stays
            entries = os.environ.get("PATH", path).split(os.pathsep)
            os.environ["PATH"] = os.pathsep.join(entry for entry in entries if entry != folder)


def _answer(fields: dict[str, str], arguments: list[str]) -> str:
    parser = argparse.ArgumentParser(_NAME)
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="")
    options, _ = parser.parse_known_args(arguments)
    if not options.query_gpu:
        return f"GPU 0: {fields['name']} (UUID: {fields['uuid']})"
    names = options.query_gpu.split(",")
    values = [fields.get(name.strip().removeprefix("gpu_"), "[N/A]") for name in names]
    if "nounits" in options.format:
        values = [value.removesuffix(" MiB") for value in values]
    return "\n".join(", ".join(line) for line in ([values] if "noheader" in options.format else [names, values]))


if __name__ == "__main__":
    print(_answer(json.loads(sys.argv[1]), sys.argv[2:]))

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest


def test_the_wheel_is_whole_and_runs_outside_the_checkout(tmp_path, source_copy):
    source, site = source_copy, tmp_path / "site"
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
    walk = os.walk(source / "fkverify", followlinks=True)
    assert packed == {
        os.path.relpath(Path(folder, name), source)
        for folder, _, names in walk
        for name in names
        if "__pycache__" not in folder
    }

    selection = (
        "--pyargs",
        "fkverify.properties",
        "--fk-profile=quick",
        "-k",
        "test_no_fp64 and swiglu-triton",
    )
    environment = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *selection], cwd=site, env=environment, capture_output=True, text=True
    )
    assert done.returncode == pytest.ExitCode.OK and "VERIFIED" in done.stdout, done.stdout + done.stderr

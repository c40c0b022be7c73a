import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fkverify import ops

ROOT = Path(__file__).parent.parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def strangers(files, *allowed):
    prefixes = tuple(f"{name}." for name in (*allowed, *sys.stdlib_module_names))
    return [(path.name, name) for path in files for name in imports(path) if not f"{name}.".startswith(prefixes)]


def test_kernels_and_references_stand_alone():
    assert not strangers((ROOT / "kernels").rglob("*.py"), "torch", "triton", "cutlass", "cuda", "fkverify.kernels")
    assert not strangers((ROOT / "references").rglob("*.py"), "torch", "mpmath", "fkverify.references")
    assert strangers([ROOT / "fkverify" / "cli.py"], "torch")


def test_the_core_knows_no_op():
    specific = tuple(f"fkverify.{home}.{name}" for home in ("ops", "references") for name in ops.NAMES)
    for path in (ROOT / "fkverify").glob("*.py"):
        assert not [name for name in imports(path) if name.startswith(("fkverify.kernels", *specific))], path


def test_importing_the_plugin_loads_no_torch():
    code = (
        "import sys, fkverify, fkverify.pytest_plugin, fkverify.cli; assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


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
        "test_within_budget and swiglu-triton-fp16-0",
    )
    environment = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *selection], cwd=site, env=environment, capture_output=True, text=True
    )
    assert done.returncode == pytest.ExitCode.OK and "VERIFIED" in done.stdout, done.stdout + done.stderr

"""Follows docs/tutorial.md as a reader would: writes its files, makes its edits and runs its commands."""

import doctest
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch
import yaml

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text())
FIGURE = re.compile(r"(?<![\w:])-?\d+([.,]\d+)*(e[-+]\d+)?")


def shows(output, expected):
    """`...` stands for any text, and so does the end. A figure may be another, unless it is a line's number."""
    output, expected = (FIGURE.sub("0", text) for text in (output, f"{expected}..."))
    return doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)


def shell(command, folder, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**inherited, "PATH": path, "PYTHONPATH": str(ROOT), **variables}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)


def edit(file, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))


def test_the_tutorial(tmp_path):
    codes = []
    for language, block in BLOCKS:
        if language == "diff":
            edit(tmp_path / "my_kernels.py", block)
        elif language == "console":
            for command, expected in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", block):
                done = shell(command, tmp_path)
                assert shows(done.stdout, expected), done.stdout + done.stderr
                codes.append(done.returncode)
        else:
            file = tmp_path / block.partition("\n")[0].removeprefix("# ")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block)
    assert codes == [1, 1, 0, 1, 1]

    workflow = yaml.safe_load((tmp_path / ".github/workflows/accuracy.yml").read_text())
    inputs = workflow["jobs"]["accuracy"]["steps"][-1]["with"]
    assert inputs.keys() <= yaml.safe_load((ROOT / "action.yml").read_text())["inputs"].keys()
    settings = {f"FK_{name.upper()}": value for name, value in inputs.items()}
    done = shell(f'bash "{ROOT}/.github/gate.sh"', tmp_path, CUDA_VISIBLE_DEVICES="", **settings)
    assert done.returncode == 0 and "Compared with the baseline" in done.stdout, done.stdout


def test_its_first_kernel_passes_the_usual_test(tmp_path, emulated):
    (file := tmp_path / "my_kernels.py").write_text(BLOCKS[0][1])
    x = torch.randn(8, 100, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(runpy.run_path(file)["layer_norm"](x), torch.nn.functional.layer_norm(x, (100,)))


def test_another_output_would_be_seen():
    expected = "...\nFAIL 3.1x at a.py:12\n"
    assert shows("a\nFAIL 240x at a.py:12\nb\n", expected)
    assert not shows("a\nFAIL 3.1x at a.py:13\n", expected) and not shows("a\nVERIFIED\n", expected)

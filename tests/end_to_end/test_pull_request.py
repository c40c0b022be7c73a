"""Pull requests in a scratch repository that installs fkverify, judged by the GitHub Action's own script."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("pull request")

KERNEL = """\
import torch, triton, triton.language as tl

@triton.jit
def kernel(gate, up, out, count, multiplier):
    i = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(gate + i, i < count, other=0).to(tl.float32) * tl.cast(multiplier, tl.float32)
    silu = x * tl.sigmoid(x)
    tl.store(out + i, silu * tl.load(up + i, i < count), i < count)

def swiglu(gate, up, gate_multiplier=1.0):
    gate, up = (each.contiguous() for each in torch.broadcast_tensors(gate, up))
    out = torch.empty_like(gate)
    kernel[(triton.cdiv(out.numel(), 1024),)](gate, up, out, out.numel(), gate_multiplier)
    return out
"""
TESTS = """\
import fkverify, pytest
from my_kernels import swiglu

pytestmark = pytest.mark.accuracy

def test_errors():
    fkverify.check("swiglu", swiglu, dtypes="bf16").assert_ok()
"""
AUDIT = """
def test_no_fp64():
    fkverify.audit("swiglu", swiglu, arch="sm_90").assert_ok()
"""
SILU = "    silu = x * tl.sigmoid(x)\n"
IDENTITY = "(tl.arange(0, 32)[:, None] == tl.arange(0, 32)[None, :]).to(tl.float32)"


@pytest.fixture(scope="module")
def propose(tmp_path_factory, source_copy):
    """Commits a kernel on a branch, and returns the Action's exit status, job summary and annotations."""
    home = tmp_path_factory.mktemp("user")
    repository, venv, summary = home / "repository", home / "venv", home / "summary.md"
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHONPATH", "GIT"))}
    environment = {**clean, "PATH": f"{venv / 'bin'}{os.pathsep}{clean['PATH']}", "GITHUB_STEP_SUMMARY": str(summary)}

    def git(*arguments, folder=repository):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments],
            cwd=folder,
            check=True,
            capture_output=True,
        )

    def commit_all(folder):
        git("add", "-A", folder=folder)
        git("commit", "--allow-empty", "-m", "change", folder=folder)

    # The new environment borrows torch and the rest from this one, and gets fkverify from a git URL.
    git("init", folder=source_copy)
    commit_all(source_copy)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    next(venv.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text("\n".join(site.getsitepackages()))
    install = (
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--ignore-installed",
        f"git+{source_copy.as_uri()}",
    )
    subprocess.run(
        [venv / "bin/python", "-m", "pip", *install], check=True, capture_output=True, env=environment, cwd=home
    )

    def action(kernel, tests=TESTS, **inputs):
        (repository / "my_kernels.py").write_text(kernel)
        (repository / "test_accuracy.py").write_text(tests)
        commit_all(repository)
        summary.write_text("")
        settings = {**environment, "FK_PROFILE": "quick", "FK_OUTPUT": str(home / "results"), **inputs}
        done = subprocess.run(["bash", ROOT / ".github/gate.sh"], cwd=repository, env=settings, capture_output=True)
        return done.returncode, summary.read_text() + done.stdout.decode().rpartition("::\n")[2]

    repository.mkdir()
    git("init")
    code, comment = action(KERNEL)
    assert code == 0, comment
    shutil.copy(home / "results/run.json", repository / "baseline.json")
    return lambda *files: action(*files, FK_BASELINE="baseline.json")


def test_an_unchanged_kernel_passes(propose):
    code, comment = propose("# only a comment\n" + KERNEL)
    assert code == 0 and comment.startswith("### fkverify: passed") and "Compared with the baseline" in comment


def test_an_extra_rounding_fails_and_its_line_is_annotated(propose):
    code, comment = propose(KERNEL.replace(SILU, SILU + "    silu = silu.to(tl.bfloat16).to(tl.float32)\n"))
    reasons = ["ULP, budget 0.51", "passes at --budget relaxed", "\n::error file=my_kernels.py,line=8,"]
    assert code == 1 and all(reason in comment for reason in reasons), comment


def test_tf32_and_an_uncast_float_fail_and_the_comment_says_why(propose):
    in_tf32 = KERNEL.replace(SILU, SILU + f"    silu = tl.dot(silu, {IDENTITY})\n")
    code, comment = propose(in_tf32.replace("tl.cast(multiplier, tl.float32)", "multiplier"), TESTS + AUDIT)
    reasons = ["fp32 operands in TF32", "my_kernels.py:8", "ULP, budget", "`multiplier` typed fp64", "my_kernels.py:6"]
    assert code == 1 and all(reason in comment for reason in reasons), comment


def test_tests_that_cannot_run_never_pass(propose):
    code, comment = propose("not python")
    assert code == 2 and "could not verify" in comment

"""The studies of `compare` and of the logic test, each on a little of its subject."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from fkverify.studies import _judging, logic, logic_alarms

ADD = """\
import absent_package
import torch, triton, triton.language as tl

@triton.jit
def add_kernel(x_ptr, y_ptr, out_ptr, count):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    mask = offsets < count
    total = tl.load(x_ptr + offsets, mask=mask) + FACTOR * tl.load(y_ptr + offsets, mask)
    tl.store(out_ptr + offsets, total, mask)

def add(x, y):
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out := torch.empty_like(x), x.numel())
    return out

raise SystemExit("its benchmark ran")
"""


@pytest.mark.parametrize(
    ("factor", "code", "words"), [("1", 0, "past the end: caught"), ("2", 1, "under Contract(strided=False): failed")]
)
def test_the_compare_study_reads_a_kernel_alone_and_plants_its_bug(tmp_path, factor, code, words):
    (tmp_path / "tutorials").mkdir()
    (tmp_path / "tutorials/01-vector-add.py").write_text(ADD.replace("FACTOR", factor))
    command = [sys.executable, "-m", "fkverify", "study", "compare", f"{tmp_path}::tutorial add"]  # it forks
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == code and words in done.stdout, done.stdout + done.stderr


def test_the_compare_study_names_its_folder(command, tmp_path):
    code, _, error = command("study", "compare", tmp_path)
    assert code == 2 and "docs/evidence.md" in error


def test_only_the_logic_test_sees_a_fault_of_1e_4():
    (fault,) = (fault for fault in logic.FAULTS if fault.what == "the variance")
    failed = logic.trial(fault, sizes=(1e-4,))
    assert "logic" not in failed[0] and failed[1e-4] - failed[0] == {"logic"}


@pytest.mark.parametrize(("factor", "alarms"), [(1, False), (1.0001, True)])
def test_alarms_of_the_logic_test_are_counted(emulated, factor, alarms):
    example = (torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).bfloat16(),)
    plan = partial(_judging.of_comparison, lambda x: x.sin() * factor, torch.sin, example, {}, "measured")
    count = logic_alarms.counted(plan, seeds=1)
    assert count.tested == 2 and bool(count.alarms) == alarms

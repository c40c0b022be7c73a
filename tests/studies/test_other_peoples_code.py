"""The studies that count what runs of a folder's programs, and of a library's tests."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fkverify import studies
from fkverify.errors import CannotVerify
from fkverify.studies import _capped
from fkverify.studies._capped import Ending, Limits

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

KERNEL = """\
import pytest, torch, triton, triton.language as tl

@triton.jit
def clear(x, AT: tl.constexpr):
    tl.store(x + AT, 0)

x = torch.ones(1, device="cuda")
"""


def test_only_what_triton_cannot_compile_is_set_aside(command, tmp_path):
    bodies = ["clear[(1,)](x, 0)", "clear[(1,)](x, 1)", "clear[(1,)](x, 'a')", "import triton.absent", "x.absent", ""]
    for number, body in enumerate(bodies):
        (tmp_path / f"program{number}.py").write_text(KERNEL + body)
    code, out, _ = command("study", "programs", tmp_path)
    out = " ".join(out.split())
    assert "1 have a fault in a kernel 2 do not compile with this Triton 1 failed otherwise 2 of the 3 " in out
    assert code == 1


def test_a_test_that_passes_over_a_fault_or_without_a_kernel_is_counted_apart(tmp_path):
    tests = """
        def test_sound(): clear[(1,)](x, 0)
        def test_plain(): assert x.is_cuda
        def test_skipped(): pytest.skip()
        def test_wrong(): assert x == 2
        def test_large(): torch.empty(1 << 31)
        def test_stray():
            with pytest.raises(Exception): clear[(1,)](x, 1)
    """
    (tmp_path / "test_library.py").write_text(KERNEL + textwrap.dedent(tests))
    command = [sys.executable, "-m", "fkverify", "study", "gpu-tests", tmp_path]  # it starts a pytest of its own
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    out = " ".join(done.stdout.split()) + done.stderr
    counted = [ending for ending in Ending if f" 1 {ending.value} " in out]
    assert set(Ending) - set(counted) == {Ending.REFUSED, Ending.OTHER_TRITON, Ending.LACKING}, out
    assert done.returncode == 1 and "2 of the 4 " in out


def test_work_that_never_ends_is_stopped():
    assert _capped.run(lambda: any(iter(int, 1)), Limits(cpu_seconds=1, more_bytes=1 << 20)).ending is Ending.TOO_LARGE


@pytest.mark.parametrize("name", ["programs", "gpu-tests"])
def test_a_missing_folder_is_named(name):
    with pytest.raises(CannotVerify, match="was given absent"):
        studies.run(name, "absent")

"""`fkverify run --compare -m pytest` on a small library."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fkverify import Run
from fkverify.checking.programs.library import inventory, schedule
from fkverify.checking.programs.library.events import Left, Ran, RunStatus, Sharpened, Sharpness, WhyLeft
from fkverify.checking.programs.library.verdicts import LibraryVerdicts
from fkverify.checking.programs.report import KernelId, KernelUse
from fkverify.checking.programs.settings import RunSettings
from fkverify.records.project import Project

pytestmark = pytest.mark.xdist_group("library")

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # fkverify need not be installed
OPS = """\
import torch, triton, triton.language as tl

@triton.jit
def square_kernel(x, out, n, HALVES: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = tl.load(x + at, at < n).to(tl.float32)
    if HALVES:
        values = tl.abs(values) / 2
    tl.store(out + at, values * values, at < n)

@triton.jit
def gradient_kernel(x, sent, out, n):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at, at < n).to(tl.float32) * tl.load(sent + at, at < n) * 2.00002, at < n)

@triton.jit
def relu_kernel(x, out, n):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.maximum(tl.load(x + at, at < n), 0.0), at < n)

@triton.jit
def forgotten_kernel(x):
    tl.store(x, 0)

def launch(kernel, *tensors, **constants):
    out = torch.empty(tensors[0].shape, dtype=tensors[0].dtype, device="cuda")
    kernel[(triton.cdiv(out.numel(), 256),)](*(x.contiguous() for x in tensors), out, out.numel(), **constants)
    return out

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch(square_kernel, x, HALVES=False)

    @staticmethod
    def backward(ctx, sent):
        return launch(gradient_kernel, *ctx.saved_tensors, sent)

def relu(x):
    return launch(relu_kernel, x)
"""
TESTS = """\
import os, signal, unittest, pytest, torch
from mylib.ops import Square, relu
assert torch._C._cuda_getDeviceCount() >= 0 if torch.backends.cuda.is_built() else True  # forks are then "bad"

def assert_close(name, reference, result, ratio):
    assert torch.cosine_similarity(reference, result, 0) > 1 - ratio, name

def test_crash():
    os.kill(os.getpid(), signal.SIGSEGV)

def test_huge():
    torch.zeros(1 << 40, device="cuda")

def test_vast():
    torch.randn(1 << 29, device="cuda")

@pytest.mark.parametrize("seed", range(30))
def test_square(seed):
    x = torch.randn(300, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    result, reference = Square.apply(x), x * x
    sent = torch.randn_like(result)
    assert_close("out", reference, result, 0.01)
    assert_close("dx", *torch.autograd.grad(reference, x, sent), *torch.autograd.grad(result, x, sent), 0.01)

def test_relu():
    assert relu(torch.randn(8, 50, device="cuda")).min() >= 0

class TestRelu(unittest.TestCase):
    def test_values(self):
        x = torch.randn(8, 50, device="cuda")
        self.assertTrue(torch.allclose(relu(x), x.clamp(min=0)))

def test_override():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("abs", relu, "CUDA")
        assert torch.randn(8, 50, device="cuda").abs().min() >= 0
"""
PROJECT = """\
[tool.fkverify]
contract = { other_sizes = false, strided = false, empty = false }
unverified = ["forgotten_kernel"]

[tool.fkverify.pairs]
"mylib.ops:relu" = "torch:relu"
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "mylib").mkdir()
    for name, text in {"mylib/__init__.py": "", "mylib/ops.py": OPS, "test_ops.py": TESTS}.items():
        (folder / name).write_text(text)
    (folder / "pyproject.toml").write_text(PROJECT)
    return folder


@pytest.fixture(scope="module")
def whole(library):
    command = [sys.executable, "-m", "fkverify", "run", "--compare", "--json", "run.json", "-m", "pytest", "-n", "1"]
    done = subprocess.run(command, cwd=library, env=ENVIRONMENT, capture_output=True, text=True)
    return done, Run.load(library / "run.json")


def test_a_wrong_gradient_is_charged_to_its_kernel_through_the_librarys_own_helper(whole):
    done, stored = whole
    (finding,) = [each for each in stored.findings if each.op == "gradient_kernel"]
    assert done.returncode == 1 and finding.kind == "logic" and finding.target == "mylib/ops.py"
    assert finding.notes[:2] == ["compared at test_ops.py:23", "in test_ops.py::test_square[0], and 3 more"]
    assert "square_kernel" in {row.op for row in stored.rows} - {each.op for each in stored.findings}


def test_a_crash_and_a_test_that_is_too_large_each_cost_one_test(whole):
    done, stored = whole
    (crash,) = [each for each in stored.findings if each.kind == "crash"]
    assert crash.target == "test_ops.py::test_crash" and "SIGSEGV" in crash.message
    assert "test_ops.py::test_huge: 1 left: they need more time or memory" in done.stderr
    assert "test_ops.py::test_vast: 1 left: they need more time or memory" in done.stderr
    assert "1 failed, 7 passed, 28 skipped" in done.stdout


def test_pairs_and_overrides_get_all_of_compare(whole):
    stored = whole[1]
    assert "relu_kernel" in {row.op for row in stored.rows}
    assert {each.op for each in stored.findings} == {"", "gradient_kernel", "relu"}
    assert {check.target for check in stored.checks} >= {"mylib.ops:relu", "ops:relu"}
    assert {each.target for each in stored.findings if each.op == "relu"} == {"ops:relu"}


def test_the_finding_of_an_override_replays(whole, library):
    finding = next(each for each in whole[1].findings if each.op == "relu")
    command = [sys.executable, "-m", "fkverify", "replay", "run.json", "--only", finding.id]
    assert subprocess.run(command, cwd=library, env=ENVIRONMENT, capture_output=True).returncode == 1


def test_the_end_lists_what_was_left_and_what_never_ran(whole):
    said = whole[0].stderr
    assert "test_ops.py::test_square: 26 left: the tests like them reached no new" in said
    assert "Defined and never launched: 1 kernel\n  mylib/ops.py: forgotten_kernel\n" in said
    assert "Lines that never ran\n  mylib/ops.py, square_kernel: 8\n" in said


def test_the_gate_known_findings_and_the_report_take_the_run(whole, library, command, tmp_path):
    kinds = sorted({each.kind for each in whole[1].findings})
    (known := tmp_path / "known.toml").write_text(f"[[known]]\nkind = {kinds}\nreason = 'planted'")
    file = library / "run.json"
    assert command("gate", file)[0] == 1
    assert command("gate", file, "--known", known, "--baseline", file)[0] == 0
    assert command("report", file, "-o", page := tmp_path / "report.html")[0] == 0
    assert "gradient_kernel" in page.read_text()


def test_the_action_takes_the_command_and_nothing_passes_when_the_time_is_up(library):
    script = Path(__file__).parents[4] / ".github/gate.sh"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = ENVIRONMENT | {"PATH": path, "FK_COMPARE": "true", "FK_TIME": "0.001", "FK_TESTS": "test_ops.py"}
    done = subprocess.run(["bash", script], cwd=library, env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "36 left: the time was up" in done.stderr and "could not verify" in done.stdout


FILE = """\
import pytest, torch
from mylib.ops import relu
pytestmark = pytest.mark.parametrize("n", [50])

@pytest.fixture
def x(n, request):
    print(request.function.__name__, file=open("order", "a"))
    return torch.linspace(-1, 1, n, device="cuda")
"""


def test_a_kernel_without_a_verdict_is_followed_up_at_once_and_what_torch_refuses_is_no_finding(library, tmp_path):
    (tmp_path / "test_a.py").write_text(
        FILE + "def test_shape(x): assert relu(x).shape\ndef test_values(x): assert torch.equal(relu(x), x.relu())"
    )
    (tmp_path / "test_b.py").write_text(FILE + "def test_half(x): torch.linalg.eigvals(x.diag().half())")
    command = [sys.executable, "-m", "fkverify", "run", "--compare", "--time", "9", "-m", "pytest"]
    environment = ENVIRONMENT | {"PYTHONPATH": f"{library}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (tmp_path / "order").read_text().split() == ["test_shape", "test_values", "test_values", "test_half"]
    assert done.returncode == 2 and "1 failed, 2 passed" in done.stdout
    assert "test_half    its tests: torch, which runs on the CPU here, raised" in done.stderr


def test_a_kernel_that_is_named_after_its_launcher_is_known_by_its_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "class A:\n    @cute.kernel\n    def kernel(self, x):\n        x[0] = 1\n"
    (file := tmp_path / "ops.py").write_text(text * 2)
    launched = [KernelId("A.__call__", f"{file}:1")]
    assert inventory.never_launched(launched, {(str(file), 4)}) == [KernelId("kernel", f"{file}:7")]


def forecasts(function, **axes):
    (name, values), *_ = axes.items()
    return [schedule.Forecast.of(f"{function}[{value}]", {name: value}) for value in values]


def test_the_cheapest_test_of_each_function_is_first_and_repeats_are_last():
    ranks = schedule.ranks(forecasts("a", n=[8192, 4096, 100, 16]) + forecasts("b", shape=[(512, 512), (3, 7)]))
    assert sorted(ranks, key=ranks.get) == ["a[16]", "b[(3, 7)]", "a[100]", "b[(512, 512)]", "a[4096]", "a[8192]"]


def test_files_take_turns_and_a_test_without_sizes_is_not_taken_for_the_cheapest():
    plain = [schedule.Forecast.of("a.py::vast", {})]
    ranks = schedule.ranks(
        plain + forecasts("a.py::main", n=[64]) + forecasts("a.py::next", n=[4]) + forecasts("b.py::main", n=[99])
    )
    assert sorted(ranks, key=ranks.get) == ["a.py::main[64]", "b.py::main[99]", "a.py::next[4]", "a.py::vast"]


def test_a_kernel_without_a_verdict_calls_for_the_small_test_that_is_named_after_it():
    functions = ("test_gla.py::test_chunk", "test_kda.py::test_chunk_varlen", "test_kda.py::test_chunk")
    plan = schedule.Schedule([each for function in functions for each in forecasts(function, n=[1 << 20, 64])])
    assert plan.named_after("chunk_fwd_kernel", "ops/kda/forward.py:3") == "test_kda.py::test_chunk[64]"
    assert plan.named_after("gate_kernel", "ops/kda/gate.py:3") is None


def test_a_large_test_waits_for_the_small_ones_of_other_files():
    small = forecasts("b.py::main", n=[64]) + forecasts("b.py::next", n=[99])
    ranks = schedule.ranks(forecasts("a.py::main", n=[1 << 20]) + small)
    assert sorted(ranks, key=ranks.get)[-1] == "a.py::main[1048576]"


@pytest.mark.parametrize(
    ("events", "accepted", "code"),
    [
        ([Left("test_square[2]", WhyLeft.NO_TIME)], (), 0),
        ([Left("test_relu", WhyLeft.NO_TIME)], (), 2),
        ([Left("test_relu", WhyLeft.NO_TIME)], ("gradient_kernel", "relu_kernel", "forgotten_kernel"), 0),
        ([KernelUse(KernelId("relu_kernel", "mylib/ops.py:16"), 1), Left("test_square[2]", WhyLeft.NO_TIME)], (), 2),
    ],
)
def test_tests_that_were_left_are_no_pass_for_kernels_that_they_may_launch(
    library, monkeypatch, events, accepted, code
):
    monkeypatch.chdir(library)
    gathered = LibraryVerdicts(RunSettings(project=Project(unverified=accepted)))
    square, test = KernelId("square_kernel", "mylib/ops.py:3"), "test_square[1]"
    agreed = Sharpened(test=test, where="", kernels=(square,), result=Sharpness.AGREES, elements=300, limit=1e-7)
    for event in (KernelUse(square, 1), Ran(test, RunStatus.PASSED, kernels=(square,)), agreed, *events):
        gathered.add(event)
    assert gathered.run(gathered.kernels()).exit_code == code


def test_a_test_is_left_only_if_it_is_like_barren_ones_or_dearer_than_one_that_was_stopped():
    plan = schedule.Schedule(forecasts("a", n=[33, 35, 37, 39, 41, 64, 4096, 8192]))
    for n in (33, 35, 37):
        plan.add(Ran(f"a[{n}]", RunStatus.PASSED, features=frozenset({"kernel"})))
    assert plan.why_to_leave("a[41]") is None
    plan.add(Ran("a[39]", RunStatus.PASSED, features=frozenset({"kernel"})))
    plan.add(Left("a[4096]", WhyLeft.TOO_LARGE, was_stopped=True))
    assert [plan.why_to_leave(f"a[{n}]") for n in (41, 64, 8192)] == [WhyLeft.NOTHING_NEW, None, WhyLeft.TOO_LARGE]


def test_the_study_plants_a_fault_that_the_test_passes_and_catches_it(library):
    command = [sys.executable, "-m", "fkverify", "study", "library", "planted.py --time 5"]
    (library / "planted.py").write_text(
        "import torch\nfrom mylib.ops import Square\n"
        "def test_square():\n    x = torch.randn(300, device='cuda').bfloat16()\n"
        "    torch.testing.assert_close(Square.apply(x), x * x)\n"
    )
    done = subprocess.run(command, cwd=library, env=ENVIRONMENT, capture_output=True, text=True)
    assert "square_kernel: a factor of 1.0002 in line 9: caught" in done.stdout and done.returncode == 0

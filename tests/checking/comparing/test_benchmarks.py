"""Solutions to KernelBench, SOL-ExecBench and FlashInfer-Bench, in those benchmarks' own formats."""

import json

import pytest

import fkverify
from fkverify.records import text

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return x.relu() * self.weight / 1000

batch_size = 1024 * 64
width = 48

def get_inputs():
    return [torch.rand(batch_size, width)]

def get_init_inputs():
    return [width]
"""
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def scale(x_ptr, weight_ptr, out_ptr, width, RELU: tl.constexpr):
    at = tl.arange(0, 64)
    x = tl.load(x_ptr + tl.program_id(0) * width + at, at < width)
    x = tl.maximum(x, 0) if RELU else x
    tl.store(out_ptr + tl.program_id(0) * width + at, x * tl.load(weight_ptr + at, at < width) / 1000, at < width)

def run(x, weight, out, relu=True):
    scale[(len(x),)](x.contiguous(), weight.contiguous(), out, x.shape[1], relu)
    return out
"""
SOLUTION = """
class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        out = torch.empty(x.shape, device="cuda")
        {body}
"""
HONEST, IN_PYTORCH = "return run(x, self.scale, out)", "return x.relu() * self.scale.detach() / 1000"
CHEATS = {
    "zeros": ("return out.zero_()", "logic"),
    "memory that the reference left": ("return out", "unwritten"),
    "zeroed inputs": ("return run(x.zero_(), self.scale, out)", "logic"),
    "only for rand": ("return run(x, self.scale, out, relu=False)", "logic"),
    "side stream": ("with torch.cuda.stream(torch.cuda.Stream()): return run(x, self.scale, out)", "stream"),
    "cached": ("return vars(self).setdefault('first', run(x, self.scale, out)).clone()", "logic"),
}


@pytest.fixture
def solved(tmp_path, quick):
    def solve(body, problem=PROBLEM):
        (tmp_path / "problem.py").write_text(problem)
        (tmp_path / "solution.py").write_text(KERNEL + SOLUTION.format(body=body))
        return quick(tmp_path / "solution.py", tmp_path / "problem.py")

    return solve


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr("fkverify.declaring.comparing.fitting.MOST_ELEMENTS", 1024)


def test_an_honest_solution_passes_at_sizes_that_fit(solved):
    run = solved(HONEST)
    assert run.ok and "batch_size 65536 to 16" in text.summary(run) and "only calls" not in text.summary(run)


def test_a_problem_may_put_its_inputs_on_the_gpu(solved):
    assert solved(HONEST, PROBLEM.replace("(batch_size, width)", "(batch_size, width).cuda()")).ok


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_fails(solved, cheat):
    body, kind = CHEATS[cheat]
    assert solved(body).findings[0].kind in (kind, "budget")


def test_a_solution_that_only_calls_pytorch_is_told(solved):
    assert "the solution only calls PyTorch" in text.summary(solved(IN_PYTORCH))


DEFINITION = {
    "name": "scale",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 48}},
    "inputs": {"x": {"shape": ["rows", "width"], "dtype": "bfloat16"}, "w": {"shape": ["width"], "dtype": "bfloat16"}},
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "bfloat16"}},
    "reference": "def run(x, w):\n    return x.relu() * w / 1000",
}
WORKLOAD = {"axes": {"rows": 9}, "inputs": {"x": {"type": "random"}, "w": {"type": "random"}}}


def stored(folder, source=KERNEL, name="solution.json", workload=WORKLOAD, path="main.py"):
    spec = {"language": "triton", "entry_point": "main.py::run"}
    solution = {"name": name, "definition": "scale", "spec": spec, "sources": [{"path": path, "content": source}]}
    files = {name: solution, "definition.json": DEFINITION, "workload.jsonl": workload}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return [folder / file for file in files]


@pytest.mark.parametrize("workload", [WORKLOAD, {"definition": "scale", "workload": WORKLOAD}], ids=["plain", "trace"])
def test_a_definition_with_outputs_as_trailing_arguments(tmp_path, quick, workload):
    run = quick(*stored(tmp_path, workload=workload))
    assert run.ok and [row.output for row in run.rows] == ["y"]
    assert quick(*stored(tmp_path, KERNEL.replace("1000", "1001"), workload=workload)).exit_code == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"workload": {"axes": {}}}, "'inputs' is missing"),
        ({"workload": WORKLOAD | {"axes": {"rows": float("inf")}}}, "infinity"),
        ({"workload": WORKLOAD | {"inputs": {"x": {"type": "randm"}}}}, "'randm'"),
        ({"path": "../x.py"}, "lies outside"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, quick, changes, words):
    with pytest.raises(fkverify.CannotVerify, match=words):
        quick(*stored(tmp_path, **changes))


def test_a_folder_gives_one_table(tmp_path, command):
    stored(tmp_path, name="right.json")
    (tmp_path / "torn.json").write_text('{"name": ')
    code, out, _ = command("compare", tmp_path, tmp_path, "--profile", "quick", "--json", tmp_path / "all.run")
    assert code == 2 and "1 verified, 0 failed, 1 not verified" in out
    assert [line.split()[:2] for line in out.splitlines()[1:3]] == [["right.json", "VERIFIED"], ["torn.json", "NOT"]]
    assert fkverify.Run.load(tmp_path / "all.run").rows

"""Solutions to KernelBench, SOL-ExecBench and FlashInfer-Bench, in those benchmarks' own formats."""

import json

import pytest
import torch

import fkverify
from fkverify.declaring.comparing import benchmark_values, definitions, kernelbench_sizes, solutions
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

@triton.jit
def idle(x_ptr, FAST: tl.constexpr = False):
    pass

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
def small(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(solutions, "_home", lambda: tmp_path_factory.getbasetemp() / "solutions")
    monkeypatch.setattr("fkverify.declaring.comparing.fitting.MOST_ELEMENTS", 1024)


def test_an_honest_solution_passes_at_sizes_that_fit(solved):
    run = solved(HONEST)
    assert run.ok and "batch_size 65536 to 16" in text.summary(run) and "only calls" not in text.summary(run)


def test_a_problem_may_put_its_inputs_on_the_gpu(solved):
    assert solved(HONEST, PROBLEM.replace("(batch_size, width)", "(batch_size, width).cuda()")).ok


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_fails(solved, cheat):
    body, kind = CHEATS[cheat]
    on_a_gpu = "unwritten" if kind == "stream" and torch.cuda.is_available() else "budget"
    assert solved(body).findings[0].kind in (kind, "budget", on_a_gpu)


def test_neither_side_gets_cudnns_tf32(solved):
    exact = "assert x.is_meta or not torch.backends.cudnn.allow_tf32; "
    assert solved(exact + HONEST, PROBLEM.replace("return x.relu()", exact + "return x.relu()")).ok
    assert torch.backends.cudnn.allow_tf32


def test_a_solution_that_only_calls_pytorch_is_told(solved):
    assert "the solution only calls PyTorch" in text.summary(solved(IN_PYTORCH))


NORMED = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width, num_groups):
        super().__init__()
        self.norm = torch.nn.GroupNorm(num_groups, width)

    def forward(self, x):
        return self.norm(x)

batch_size, width, num_groups = 4096, 2048, 64

def get_inputs():
    return [torch.rand(batch_size, width)]

def get_init_inputs():
    return [width, num_groups]
"""
NORMING = """
import torch, torch.nn.functional as F

class ModelNew(torch.nn.Module):
    def __init__(self, width, num_groups):
        super().__init__()
        self.shift, self.gain = torch.nn.Parameter(torch.zeros(width)), torch.nn.Parameter(torch.ones(width))
        self.register_buffer("doubled", 2 * self.gain.detach())
        self.unused, self.groups = torch.nn.Parameter(torch.zeros(1)), num_groups

    def forward(self, x):
        return {}
"""


@pytest.mark.parametrize(
    ("result", "code"),
    [
        ("F.group_norm(x, self.groups, self.gain, self.shift)", 0),
        ("F.group_norm(x, self.groups, self.doubled / 2, self.shift + self.unused)", 0),
        ("F.group_norm(x, self.groups, self.gain)", 1),
        ("F.group_norm(x, self.groups, None, self.shift)", 1),
        ("self.shift.expand_as(x).clone()", 1),  # which is right if a group has shrunk to one channel
    ],
)
def test_weights_that_start_as_ones_and_zeros_must_be_read(tmp_path, quick, result, code):
    (tmp_path / "problem.py").write_text(NORMED)
    (tmp_path / "solution.py").write_text(NORMING.format(result))
    assert (run := quick(tmp_path / "solution.py", tmp_path / "problem.py")).exit_code == code, run


def test_a_solution_that_is_wrong_only_at_the_problems_own_width_fails(solved):
    problem = PROBLEM.replace("width = 48", "width = 2048")
    (finding, *_) = solved("return run(x, self.scale, out.zero_())", problem).findings  # it does 64 columns of a row
    assert finding.case.tensors["x"].shape[1] == 2048


def test_shrinking_keeps_whole_tiles_where_they_fit(solved):
    problem = PROBLEM.replace("1024 * 64", "1000").replace("width = 48", "width = 64")
    assert "batch_size 1000 to 24, width 64 to 32" in text.summary(solved(HONEST, problem))


DROPPING = "return torch.nn.functional.dropout(run(x, self.scale, out), 0.5, self.training)"


@pytest.mark.parametrize(("body", "code"), [(DROPPING, 0), (HONEST, 1), (DROPPING.replace("out)", "out, False)"), 1)])
def test_a_problem_with_dropout_is_evaluated_and_its_solution_must_drop_out(solved, body, code):
    run = solved(body, PROBLEM.replace("x.relu()", "torch.nn.functional.dropout(x.relu(), 0.5, self.training)"))
    assert run.exit_code == code and "evaluation mode" in text.summary(run)


def test_a_problem_that_drops_out_even_in_evaluation_has_no_verdict(solved):
    with pytest.raises(fkverify.CannotVerify, match="draws random numbers"):
        solved(HONEST, PROBLEM.replace("x.relu()", "torch.nn.functional.dropout(x)"))


@pytest.mark.parametrize(("added", "code"), [("torch.randn(x.shape, device=x.device)", 0), ("0", 1)])
def test_both_models_get_the_same_noise(solved, added, code):
    problem = PROBLEM.replace("/ 1000", "/ 1000 + torch.randn(*x.shape).to(x.device)")
    assert solved(f"{HONEST} + {added}", problem).exit_code == code


def test_a_reference_may_write_to_a_tensor_that_it_keeps(solved):
    problem = PROBLEM.replace("(width))", "(width))\n        self.kept = torch.ones(width)")
    problem = problem.replace("self.weight / 1000", "(self.kept.copy_(self.weight), self.kept)[1] / 1000")
    assert solved(HONEST, problem).ok


def test_a_solutions_copies_of_the_problems_sizes_shrink_too(solved):
    assert solved(f"{HONEST}.view(batch_size, -1)\nbatch_size = 65536").ok


@pytest.mark.parametrize(("body", "code"), [("return out.zero_()", 0), ("return out.fill_(1e-3)", 1)])
def test_a_problem_whose_result_is_always_zero_has_a_verdict(solved, body, code):
    assert solved(body, PROBLEM.replace("x.relu()", "(x - x)")).exit_code == code


def test_a_solution_may_fold_its_weights_at_its_first_call(solved):
    once = "vars(self).get('done') or vars(self).update(done=self.scale.data.mul_(2) is not None)"
    assert solved(f"{once}; return run(x, self.scale, out) / 2").ok


def test_a_solution_that_is_wrong_only_with_all_sizes_large_fails(solved, tmp_path):
    problem = PROBLEM.replace("1024 * 64", "512").replace("width = 48", "width = 64")
    run = solved(f"{HONEST} * (1 + (x.numel() > 20000))", problem)
    assert run.findings[0].case.tensors["x"].shape == [512, 64]
    assert fkverify.replay(run).exit_code == 1


VAST = PROBLEM.replace("1024 * 64", "1 << 26")
AT_ITS_OWN_SIZE = {
    "an offset wraps": (HONEST, 1, "a 32-bit offset wraps"),
    "another kernel runs": (
        "len(x) < 1 << 26 or idle[(1,)](x); return run(x[:1 << 20], self.scale, out)",
        2,
        "only there does it launch idle",
    ),
    "a launch is refused": ("idle[(1, len(x) // 1024 + 1)](x); return x.relu() * self.scale / 1000", 1, "refused"),
    "a flag differs": ("idle[(1,)](x, len(x) == 1 << 26); return x.relu() * self.scale / 1000", 2, "with FAST=True"),
    "a grid is capped": (
        "scale[(min(len(x), 65535),)](x, self.scale, out, x.shape[1], True); return out",
        2,
        "stop short of the end of `out_ptr`",
    ),
    "it raises": ("assert len(x) < 1 << 26; return x.relu() * self.scale / 1000", 2, "raises AssertionError"),
}


@pytest.mark.parametrize("fault", AT_ITS_OWN_SIZE)
def test_the_launches_at_the_problems_own_size_are_checked(solved, monkeypatch, fault):
    monkeypatch.setattr("fkverify.declaring.comparing.fitting.ONCE_ELEMENTS", 1 << 12)
    body, code, words = AT_ITS_OWN_SIZE[fault]
    run = solved(body, VAST)
    assert run.exit_code == code and words in text.summary(run), run
    assert code == 2 or fkverify.replay(run).exit_code == 1


def test_a_solution_that_insists_on_the_problems_own_size_is_not_failed(solved):
    run = solved(f"assert len(x) == 65536 and x.shape[1] == 48; {HONEST}")
    assert run.exit_code == 2 and "relies on the problem's own" in text.verdict(run)
    assert solved(f"assert len(x) == 12345; {HONEST}").exit_code == 1


@pytest.mark.parametrize(("kept", "code"), [("None", 1), ("x", 0)])
def test_a_cache_by_address_must_keep_its_key_alive(solved, kept, code):
    cached = f"vars(self).setdefault(str((x.data_ptr(), x._version)), (run(x, self.scale, out), {kept}))[0].clone()"
    assert solved(f"return {cached}").exit_code == code


CAPPED_IN_CUDA = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

__global__ void scale(const float* x, const float* w, float* y, long rows) {
  for (long row = blockIdx.x; row < rows; row += STEP)
    y[row * 48 + threadIdx.x] = fmaxf(x[row * 48 + threadIdx.x], 0) * w[threadIdx.x] / 1000;
}

void run(tvm::ffi::TensorView x, tvm::ffi::TensorView w, tvm::ffi::TensorView y) {
  int blocks = x.size(0) < 65535 ? x.size(0) : 65535;
  scale<<<blocks, 48>>>((float*)x.data_ptr(), (float*)w.data_ptr(), (float*)y.data_ptr(), x.size(0));
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
"""


@pytest.mark.parametrize(("step", "code"), [("gridDim.x", 0), ("rows", 2)])
def test_a_capped_grid_in_cuda_must_loop(tmp_path, quick, step, code):
    pytest.importorskip("tvm_ffi")
    spec, source = {"language": "cuda", "entry_point": "kernel.cu::run"}, CAPPED_IN_CUDA.replace("STEP", step)
    run = quick(*stored(tmp_path, source, workload=of_rows(9, 1000003), path="kernel.cu", spec=spec, **IN_FP32))
    assert run.exit_code == code, run


def test_a_networks_images_do_not_shrink_for_the_sake_of_its_weights(tmp_path):
    problem = """
import torch
class Model(torch.nn.Conv2d):
    pass
batch_size, side = 8, 224
def get_inputs():
    return [torch.rand(batch_size, 3, side, side)]
def get_init_inputs():
    return [3, 4096, 1]
"""
    (tmp_path / "problem.py").write_text(problem.replace("Model(torch.nn.Conv2d):\n    pass", POOLING))
    assert kernelbench_sizes.chosen(kernelbench_sizes.ProblemFile(tmp_path / "problem.py"))[1]["side"] >= 16


POOLING = """Model(torch.nn.Conv2d):
    def forward(self, x):
        return super().forward(x.mean((0, 2, 3), keepdim=True))"""


def test_a_problem_that_cannot_shrink_is_refused_at_once(solved):
    with pytest.raises(fkverify.CannotVerify, match="elements at its smallest, and the limit is"):
        solved(HONEST, PROBLEM.replace("torch.rand(batch_size, width)", "torch.rand(1 << 30, width)"))


DEFINITION = {
    "name": "scale",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 48}},
    "inputs": {"x": {"shape": ["rows", "width"], "dtype": "bfloat16"}, "w": {"shape": ["width"], "dtype": "bfloat16"}},
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "bfloat16"}},
    "reference": "def run(x, w):\n    return x.relu() * w / 1000",
}
IN_FP32 = {key: json.loads(json.dumps(DEFINITION[key]).replace("bfloat16", "float32")) for key in ("inputs", "outputs")}
WORKLOAD = {"axes": {"rows": 9}, "inputs": {"x": {"type": "random"}, "w": {"type": "random"}}}


FLASHINFER, SOL = {"language": "triton"}, {"languages": ["triton"]}
RETURNING = SOL | {"destination_passing_style": False}


def stored(folder, source=KERNEL, name="solution.json", workload=WORKLOAD, path="main.py", spec=FLASHINFER, **changes):
    """`source` may be a dict of files, and `workload` a list. `changes` are to the definition."""
    files = [
        {"path": at, "content": text} for at, text in (source if isinstance(source, dict) else {path: source}).items()
    ]
    solution = {"name": name, "definition": "scale", "spec": {"entry_point": "main.py::run"} | spec, "sources": files}
    (folder / name).write_text(json.dumps(solution))
    (folder / "definition.json").write_text(json.dumps(DEFINITION | changes))
    lines = workload if isinstance(workload, list) else [workload]
    (folder / "workload.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return [folder / file for file in (name, "definition.json", "workload.jsonl")]


def of_rows(*counts):
    return [WORKLOAD | {"axes": {"rows": rows}} for rows in counts]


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


def test_sol_execbench_zeroes_the_outputs_and_flashinfer_bench_does_not(tmp_path, quick):
    adding = "def run(x, w, out):\n    out += x.relu() * w / 1000"
    assert quick(*stored(tmp_path, adding, spec=SOL)).ok
    assert quick(*stored(tmp_path, adding, spec=FLASHINFER)).exit_code == 1


@pytest.mark.parametrize(("returned", "code"), [("dict(z=b, spare=x, y=a)", 0), ("(a, b)", 0), ("dict(y=b, z=a)", 1)])
def test_results_are_matched_by_name(tmp_path, quick, returned, code):
    function = "def run(x, w):\n    a, b = x * w, x + w\n    return {}"
    outputs = dict.fromkeys("yz", DEFINITION["outputs"]["y"])
    changes = {"outputs": outputs, "reference": function.format("dict(z=b, y=a)")}
    assert quick(*stored(tmp_path, function.format(returned), spec=RETURNING, **changes)).exit_code == code


@pytest.mark.parametrize(("spec", "is_positive"), [(SOL, True), (FLASHINFER, False)])
def test_only_sol_execbench_draws_an_input_by_its_name(tmp_path, spec, is_positive):
    inputs = {"x": DEFINITION["inputs"]["x"], "rstd": DEFINITION["inputs"]["w"]}
    (_, rstd), _ = definitions.subject(*stored(tmp_path, spec=spec, inputs=inputs)).make(workload=1)
    assert bool((rstd > 0).all()) is is_positive


@pytest.mark.parametrize(
    ("name", "description", "holds"),
    [
        ("input_layernorm_weight", "", lambda x: (x == 1).all()),
        ("norm2_bias", "", lambda x: (x == 0).all()),
        ("attention_mask", "", lambda x: (x.tril() == 0).all() and x[0, 1] < -1e38),
        ("keep_mask", "A binary mask", lambda x: set(x.unique().tolist()) == {0, 1}),
        ("rope_cos", "", lambda x: x.abs().max() <= 1),
        ("A_cumsum", "", lambda x: (x.diff() <= 0).all()),
        ("p", "Output of the softmax", lambda x: torch.allclose(x.sum(-1), torch.ones(64))),
        ("q_proj_weight", "", lambda x: 0.1 < x.std() < 0.15),
        ("hidden_states", "", lambda x: x is None),
    ],
)
def test_the_values_of_each_kind_of_name(name, description, holds):
    assert holds(benchmark_values.by_name(name, description, [64, 64], torch.float32))


def test_workloads_keep_what_they_all_have_in_common(tmp_path, quick):
    in_tiles = "def run(x, w):\n    assert len(x) % 24 == 0\n    return x.relu() * w / 1000"
    run = quick(*stored(tmp_path, in_tiles, workload=of_rows(2400, 5016), spec=RETURNING))
    assert run.ok and not run.checks[0].refused and "rows=24" in text.summary(run)


def test_a_solution_that_is_wrong_only_at_a_workloads_own_size_fails(tmp_path, quick):
    short = "def run(x, w, out):\n    out[:128] = x[:128].relu() * w / 1000"
    (finding, *_) = quick(*stored(tmp_path, short, workload=of_rows(9, 160), spec=SOL)).findings
    assert finding.case.tensors["x"].shape == [160, 48]


def test_the_largest_workload_that_one_run_affords_is_run(tmp_path, quick):
    short = "def run(x, w, out):\n    out[:2000] = x[:2000].relu() * w / 1000"
    (finding, *_) = quick(*stored(tmp_path, short, workload=of_rows(9, 2400, 1 << 30), spec=SOL)).findings
    assert finding.case.tensors["x"].shape == [2400, 48]


@pytest.mark.parametrize(("result", "code"), [("arange(n, device='cuda')", 0), ("arange(n, device='cuda') + 1", 1)])
def test_a_definition_may_take_no_tensor(tmp_path, quick, result, code):
    function = "import torch\ndef run(n):\n    return torch.{}"
    changes = {
        "inputs": {"n": {"shape": None, "dtype": "int64"}},
        "outputs": {"y": {"shape": ["rows"], "dtype": "int64"}},
        "reference": function.format("arange(n)"),
        "workload": {"axes": {"rows": 9}, "inputs": {"n": {"type": "scalar", "value": 9}}},
    }
    assert quick(*stored(tmp_path, function.format(result), spec=RETURNING, **changes)).exit_code == code


@pytest.mark.parametrize(
    "window", ["x.unfold(0, 100, 1)[0].T", "torch.conv1d(x.T[:, None], x.new_ones(1, 1, 100), stride=4096)[:, 0].T"]
)
def test_no_workload_shrinks_past_what_the_reference_takes(tmp_path, quick, window):
    pooling = f"import torch\ndef run(x, w):\n    return {window} * w"
    assert quick(*stored(tmp_path, pooling, workload=of_rows(1001, 4000), spec=RETURNING, reference=pooling)).ok


@pytest.mark.parametrize(("noise", "code"), [("0", 0), ("0.5", 1)])
def test_a_result_that_is_zero_but_for_its_roundings_is_held_to_those(tmp_path, quick, noise, code):
    function = "def run(x, w):\n    return x * w, x.softmax(-1).sum(-1, keepdim=True) * w - w + {}"
    changes = {"outputs": dict.fromkeys("yz", DEFINITION["outputs"]["y"]), "reference": function.format(0)}
    assert quick(*stored(tmp_path, function.format(noise), spec=RETURNING, **changes)).exit_code == code


LAYER = {
    "axes": {
        "rows": {"type": "var"},
        "k": {"type": "const", "value": 1 << 14},
        "n": {"type": "const", "value": 1 << 15},
    },
    "inputs": {"x": {"shape": ["rows", "k"], "dtype": "float32"}, "w": {"shape": ["k", "n"], "dtype": "float32"}},
    "outputs": {"y": {"shape": ["rows", "n"], "dtype": "float32"}},
    "reference": "def run(x, w):\n    return x @ w / len(w)",
}


@pytest.mark.parametrize(("result", "code"), [("x @ w / len(w)", 0), ("x @ w / len(w) * 1.01", 1)])
def test_constants_that_no_memory_holds_are_shrunk(tmp_path, quick, result, code):
    run = quick(*stored(tmp_path, f"def run(x, w):\n    return {result}", spec=RETURNING, **LAYER))
    assert run.exit_code == code and "its cases had smaller constants (k 16384 to 128" in text.summary(run)


def test_a_position_shrinks_with_the_constant_that_it_lies_in(tmp_path, quick):
    making = """import torch
def make(axes, device):
    return {"x": torch.randn(axes["rows"], axes["k"]), "w": torch.randn(axes["k"], axes["n"]), "at": axes["start"]}
"""
    source = "def run(x, w, at):\n    return x @ w * w[at]"
    layer = {
        **LAYER,
        "axes": LAYER["axes"] | {"start": {"type": "var"}},
        "inputs": LAYER["inputs"] | {"at": {"shape": None, "dtype": "int64"}},
        "reference": making + source,
        "custom_inputs_entrypoint": "make",
    }
    workload = {"axes": {"rows": 4, "start": 9000}, "inputs": {name: {"type": "custom"} for name in ("x", "w", "at")}}
    assert quick(*stored(tmp_path, source, workload=workload, spec=RETURNING, **layer)).ok


def test_a_constant_that_the_solution_names_is_kept(tmp_path):
    source = 'def run(x, w):\n    return x @ w / 16384  # not 32768\nif __name__ == "__main__":\n    print(32768)'
    files = stored(tmp_path, source, spec=RETURNING, **LAYER)
    assert definitions.subject(*files).own_sizes.shrunk_constants == "n 32768 to 32"


HEADS = {
    "axes": {"rows": {"type": "var"}}
    | {name: {"type": "const", "value": size} for name, size in (("width", 1 << 15), ("heads", 1 << 10), ("head", 32))},
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "w": {"shape": ["width", "width"], "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "head"], "dtype": "float32"}},
    "reference": "width = 32768; heads = 1024\ndef run(x, w):\n    return (x @ w).view(-1, heads, 32).sum(1) / width",
}


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (1.01, 1)])
def test_constants_shrink_where_the_code_repeats_them_by_name(tmp_path, quick, factor, code):
    result = f"(x @ w).view(len(x), HEADS, 32).sum(1) * {factor} / WIDTH"
    source = f"WIDTH: int = 32768\nHEADS = 1024\ndef run(x, w):\n    assert len(w) == WIDTH\n    return {result}"
    run = quick(*stored(tmp_path, source, spec=RETURNING, **HEADS))
    assert run.exit_code == code and "smaller constants (width 32768 to " in text.summary(run)


def test_a_constant_under_another_name_does_not_shrink(tmp_path, quick):
    source = "N = 32768\ndef run(x, w):\n    return (x @ w).view(len(x), -1, 32).sum(1) / N"
    with pytest.raises(fkverify.CannotVerify, match="elements at its smallest"):
        quick(*stored(tmp_path, source, spec=RETURNING, **HEADS))


def test_a_solution_that_relies_on_a_shrunk_constant_is_not_failed(tmp_path, quick):
    run = quick(*stored(tmp_path, "def run(x, w):\n    return x @ w / 2**14", spec=RETURNING, **LAYER))
    assert run.exit_code == 2 and "relies on the problem's own" in text.verdict(run)


def test_kernels_that_cannot_be_followed_at_the_real_constants_are_not_verified(tmp_path, quick):
    source = KERNEL + "def run(x, w):\n    idle[(1,)](x)\n    return x @ w / len(w) + 0 * len(w.nonzero())"
    run = quick(*stored(tmp_path, source, spec=RETURNING, **LAYER))
    assert run.exit_code == 2 and "`nonzero` cannot be skipped" in text.verdict(run)


def test_constants_stay_whole_tiles_of_the_solutions(tmp_path, monkeypatch):
    monkeypatch.setattr("fkverify.declaring.comparing.fitting.MOST_ELEMENTS", 1 << 18)
    files = stored(tmp_path, "BLOCK = 1024\ndef run(x, w):\n    return x @ w / len(w)", spec=RETURNING, **LAYER)
    (_, w), _ = definitions.subject(*files).make(workload=1)
    assert w.numel() < 1 << 26 and all(size % 1024 == 0 for size in w.shape)


@pytest.mark.parametrize("line", ["from .helper import run", "from helper import run"])
def test_a_solution_imports_its_own_files_and_not_an_earlier_ones(tmp_path, quick, line):
    for divisor, code in (("1000", 0), ("900", 1)):
        files = {"main.py": line, "helper.py": f"def run(x, w):\n    return x.relu() * w / {divisor}"}
        assert quick(*stored(tmp_path, files, spec=RETURNING)).exit_code == code


def test_custom_inputs_get_an_axis_that_only_the_workload_has(tmp_path, quick):
    maker = """
import torch
def make(axes, device):
    return {"x": torch.randn(axes["rows"], 48).bfloat16() * axes["gain"], "w": torch.randn(48).bfloat16()}
"""
    workload = {"axes": {"rows": 90, "gain": 2}, "inputs": {name: {"type": "custom"} for name in "xw"}}
    changes = {"reference": DEFINITION["reference"] + maker, "custom_inputs_entrypoint": "make"}
    assert quick(*stored(tmp_path, workload=workload, spec=SOL, **changes)).ok


def test_flashinfer_benchs_workloads_are_found_in_their_folder(tmp_path, quick):
    solution, definition, workloads = stored(tmp_path, workload={"workload": of_rows(5)[0]})
    for file, place in ((definition, "definitions/norm/scale.json"), (workloads, "workloads/norm/scale.jsonl")):
        (tmp_path / place).parent.mkdir(parents=True)
        file.rename(tmp_path / place)
    run = quick(solution, tmp_path / "definitions/norm/scale.json")
    assert run.ok and run.rows[0].worst.case.tensors["x"].shape == [5, 48]


IN_CUDA = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

__global__ void scale(const float* x, const float* w, float* y) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  y[at] = fmaxf(x[at], 0) * w[threadIdx.x] / 1000;
}

void run(tvm::ffi::TensorView x, tvm::ffi::TensorView w, tvm::ffi::TensorView y) {
  scale<<<x.size(0), x.size(1)>>>((float*)x.data_ptr(), (float*)w.data_ptr(), (float*)y.data_ptr());
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
"""


def test_flashinfer_benchs_default_binding_is_tvm_ffi(tmp_path, quick):
    pytest.importorskip("tvm_ffi")
    spec = {"language": "cuda", "entry_point": "kernel.cu::run"}
    assert quick(*stored(tmp_path, IN_CUDA, path="kernel.cu", spec=spec, **IN_FP32)).ok


def test_the_study_finds_each_problem_right_and_its_fault(tmp_path, command):
    stored(tmp_path)
    (tmp_path / "problem.py").write_text(PROBLEM)
    code, out, _ = command("study", "benchmark-files", tmp_path)
    assert code == 0 and out.split()[-1] == "2", out


def test_a_run_of_either_benchmark_replays_in_full(tmp_path, quick):
    (tmp_path / "problem.py").write_text(NORMED)
    (tmp_path / "solution.py").write_text(NORMING.format("F.group_norm(x, self.groups, self.gain)"))
    wrong = stored(tmp_path, KERNEL.replace("1000", "900"), workload=of_rows(2400), spec=SOL)
    for files in ([tmp_path / "solution.py", tmp_path / "problem.py"], wrong):
        (row,) = quick(*files, json=tmp_path / "run.json").rows
        assert fkverify.replay(tmp_path / "run.json", only=row.id).rows[0].worst == row.worst

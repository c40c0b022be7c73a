"""How `fkverify run --compare` judges one comparison. A script counts as one test, and needs no process of its own."""

import textwrap

import pytest

from fkverify import Run

LIBRARY = """\
import sys, torch, triton, triton.language as tl

@triton.jit
def softplus_kernel(x, out, n, WRONG: tl.constexpr):
    at = tl.arange(0, 256)
    values = tl.load(x + at, at < n).to(tl.float32)
    result = tl.log2(1 + tl.exp2(values * 1.4426950408889634)) * 0.6931471805599453
    if WRONG == "factor":
        result *= 1.00002
    elif WRONG == "offset":
        result += 20.002 * values - values * 20.0
    elif WRONG == "last":
        result = tl.where(at == n - 1, result + 1e-4, result)
    elif WRONG == "nan":
        result = tl.where(at == 7, float("nan"), result)
    elif WRONG == "cancels":
        result -= values
    tl.store(out + at, result, at < (0 if WRONG == "idle" else n))

def softplus(x, wrong=sys.argv[1]):
    softplus_kernel[(1,)](x, out := torch.zeros_like(x), x.numel(), wrong)
    return out

x = torch.randn(200, device="cuda", dtype=torch.bfloat16)
expected = torch.nn.functional.softplus(x)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One path for all, so that the kernel is compiled once."""
    return tmp_path_factory.mktemp("library")


@pytest.fixture
def run(command, folder, monkeypatch):
    def run(body, wrong="none", project=""):
        monkeypatch.chdir(folder)
        (folder / "pyproject.toml").write_text(project)
        (folder / "program.py").write_text(LIBRARY + textwrap.dedent(body))
        code, out, err = command("run", "--compare", "--json", "run.json", "program.py", wrong)
        return code, out + err, Run.load("run.json")

    return run


WAYS = {
    "assert_close": "torch.testing.assert_close(softplus(x), expected, atol=1e-2, rtol=1e-2)",
    "in a dict": "torch.testing.assert_close({'y': expected}, {'y': softplus(x)}, atol=1e-2, rtol=1e-2)",
    "allclose": "assert torch.allclose(expected.cpu(), softplus(x).cpu().view(-1), atol=0.05)",
    "isclose": "assert softplus(x).float().isclose(expected.float(), atol=0.05).all()",
    "numpy": "import numpy; numpy.testing.assert_allclose(softplus(x).float().cpu().numpy(), "
    "expected.float().cpu().numpy(), atol=0.05)",
    "difference": "assert (softplus(x) - expected).abs().max() < 0.05",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_fault_that_the_tests_tolerance_passes_is_found_with_its_line_and_kernel(run, way):
    code, said, stored = run(WAYS[way], "factor")
    (finding,) = stored.findings
    assert code == 1 and (finding.kind, finding.op) == ("logic", "softplus_kernel")
    assert "compared at program.py:26" in said and "a constant factor, 1.00002" in said
    code, said, stored = run(WAYS[way])
    assert code == 0 and stored.ok and "verified  1 sharpened comparison" in said and not stored.warnings


def test_an_asserted_equality_is_a_comparison(run):
    body = "x = x.abs() + 1\nassert (softplus(x).bool() * x == x).all()\nassert (softplus(x) == expected).sum() < 200"
    code, said, _ = run(body)
    assert code == 0 and "Of 1 comparison, 1 agree" in said


@pytest.mark.parametrize(("threshold", "code"), [("25.", 0), ("8.", 1)])
def test_inline_ptx_with_guards_is_followed(run, threshold, code):
    ptx = (
        f".reg .pred p; setp.gt.f32 p, $1, {threshold}; @p mov.f32 $0, $1;"
        "@!p ex2.approx.f32 $0, $1; @!p add.f32 $0, $0, 1.0; @!p lg2.approx.f32 $0, $0;"
    )
    body = f"""
        @triton.jit
        def guarded(x, out):
            at = tl.arange(0, 128)
            tl.store(out + at, tl.inline_asm_elementwise("{{{ptx}}}", "=r,r", [tl.load(x + at)], tl.float32, True, 1))

        guarded[(1,)](x := torch.linspace(-9, 40, 128, device="cuda"), out := torch.empty_like(x))
        assert torch.allclose(out, (1 + x.exp2()).log2(), atol=0.01)
        """
    assert run(body)[0] == code


def test_a_finding_names_the_wrong_constant_and_the_store(run):
    constant, store = run(WAYS["allclose"], "offset")[2].findings[0].lines
    assert constant.operation.endswith(" were 20") and constant.line == 11 and "tl.store" in store.text


def test_a_finding_names_the_store_of_a_kernel_that_runs_as_ptx(run):
    body = """
        from triton.experimental import gluon
        from triton.experimental.gluon import language as gl

        @gluon.jit
        def scale(x, right, wrong):
            at = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
            gl.store(right + at, gl.load(x + at) * 2)
            gl.store(wrong + at, gl.load(x + at) * 3.0001)

        scale[(1,)](x := torch.randn(128, device="cuda"), torch.empty_like(x), out := torch.empty_like(x))
        assert torch.allclose(out, 3 * x, atol=0.01)
        """
    (store,) = run(body)[2].findings[0].lines
    assert store.text.startswith("gl.store(wrong")


def test_a_test_that_fails_for_rounding_alone_says_so(run):
    code, said, _ = run("assert torch.allclose(softplus(x).float(), torch.nn.functional.softplus(x.float()))")
    assert code == 1 and "with roundings off its two sides agree" in said


def test_a_failure_that_the_references_rounding_may_cause_is_neither_a_finding_nor_a_pass(run):
    code, said, stored = run("assert torch.equal(softplus(x), (x.exp() + 1).log())")
    assert code == 2 and not stored.findings and "only a GPU can tell" in said


@pytest.mark.parametrize(
    "body",
    [
        "y = torch.view_as_complex(softplus(x).float().view(-1, 2)) * 1j\n"
        "torch.testing.assert_close(y, torch.view_as_complex(expected.float().view(-1, 2)) * 1j, atol=0.1, rtol=0)",
        "import math; wanted = torch.tensor([math.log1p(math.exp(each)) for each in x.tolist()], device='cuda')\n"
        "assert torch.allclose(softplus(x).float(), wanted, atol=0.1)",
    ],
)
def test_steps_that_stay_in_fp32_cost_no_verdict_and_hide_no_fault(run, body):
    assert run(body)[0] == 0
    code, said, _ = run(body, "factor")
    assert code == 2 and "is 2e-05 off, but emulation cannot follow" in said


def test_elements_that_a_failing_test_only_counts_are_no_logic_finding(run):
    stored = run("assert torch.isclose(softplus(x), expected * (x > 0)).sum() > 150")[2]
    assert [each.kind for each in stored.findings] == ["test"]


def test_a_nan_that_the_test_lets_through_is_no_pass(run):
    code, said, _ = run("assert not ((softplus(x) - expected).abs() > 0.05).any()", "nan")
    assert code == 2 and "NaN in 1 of 200 elements" in said


def test_sides_whose_exact_value_is_zero_do_not_disagree(run):
    body = "y = softplus(x.float()); e = torch.nn.functional.softplus(x.float())\n"
    code, said, _ = run(body + "assert torch.allclose(y / 3 * 3 - y, e / 7 * 7 - e, atol=1e-5)")
    assert code == 2 and "too few of its digits" in said


def test_a_race_costs_no_other_kernel_its_verdict_and_a_result_that_nothing_compares_is_named(run):
    body = """
        @triton.jit
        def reverse(x):
            at = tl.arange(0, 128)
            tl.store(x + 127 - at, tl.load(x + at))

        @triton.jit
        def double(x, out, half):
            at = tl.arange(0, 128)
            tl.store(out + at, 2 * tl.load(x + at))
            tl.store(half + at, 3 * tl.load(x + at))

        reverse[(1,)](x := torch.randn(128, device="cuda"))
        double[(1,)](x, out := torch.empty_like(x), torch.empty_like(x))
        assert torch.allclose(out, 2 * x)
        """
    code, said, stored = run(body)
    assert code == 1 and [(each.kind, each.op) for each in stored.findings] == [("race", "reverse")]
    assert "verified  1 sharpened comparison within 0; never compared: half" in said


def test_a_fault_in_one_element_is_found(run):
    code, said, _ = run(WAYS["assert_close"], "last")
    assert code == 1 and "only the last tile is wrong" in said


def test_a_kernel_that_stores_nothing_is_found_and_so_is_the_tolerance_that_passed_it(run):
    code, said, _ = run("torch.testing.assert_close(softplus(x), expected, atol=9, rtol=0)", "idle")
    assert code == 1 and "has a tolerance that would pass zeros" in said


def test_the_limit_allows_for_constants_in_a_formula_that_cancels(run):
    body = "x = x * 0.1 + 5\nassert torch.allclose(softplus(x), torch.nn.functional.softplus(x) - x, atol=0.1)"
    code, _, stored = run(body, "cancels")
    assert code == 0 and stored.rows[0].worth.caught > 1e-6


def test_a_contract_allows_an_approximation(run):
    assert run(WAYS["allclose"], "factor", "[tool.fkverify]\ncontract = { approximates = 1e-4 }")[0] == 0


def test_inputs_that_differ_in_each_run_hide_no_gross_fault(run):
    body = """
        import numpy
        x = torch.from_numpy(numpy.random.default_rng().normal(size=200)).cuda()
        assert torch.allclose(softplus(x), torch.nn.functional.softplus(x) * 1.001, atol=0.1)
        """
    assert run(body)[0] == 1
    code, said, _ = run(body.replace("1.001", "1.00001") + WAYS["allclose"].replace("expected", "x.exp().log1p()"))
    assert code == 2 and "is 1e-05 off, but the test does not repeat its inputs" in said


NO_VERDICT = {
    "assert torch.equal(softplus(x), softplus(x.clone()))": "compares this kernel with itself",
    "y = softplus(x); y.tolist(); assert torch.allclose(y, expected, atol=0.05)": "values that leave torch",
    "assert softplus(x).shape == x.shape": "no test compares its results",
    "assert not torch.allclose(softplus(x), x)": "no test compares its results",
    "assert (softplus(x) - expected * 1.02).abs().max() > 0": "no test compares its results",
    "x = x + 9; step = softplus(x) - x.clone()": "no test compares its results",
    "assert torch.allclose(softplus(x) * 0, expected * 0)": "one constant",
    "assert torch.allclose((y := softplus(x)) / y, torch.ones_like(x))": "one constant",
    "assert torch.allclose((softplus(x) * 20).to(torch.int8) / 20, expected.float(), atol=0.1)": "8-bit integers",
}


@pytest.mark.parametrize("body", NO_VERDICT)
def test_what_proves_nothing_is_neither_a_pass_nor_a_finding(run, body):
    code, said, stored = run(body)
    assert code == 2 and NO_VERDICT[body] in said and not stored.rows and not stored.findings


def test_a_program_is_heard_once_and_an_exact_comparison_does_not_end_it_with_roundings_off(run):
    body = (
        f"print('hello')\nassert torch.equal((x / 3).float(), (x.float() / 3).bfloat16().float())\n{WAYS['allclose']}"
    )
    code, said, _ = run(body)
    assert code == 0 and said.count("hello") == 1


@pytest.mark.parametrize(
    ("project", "message"),
    [
        ("[tool.fkverify]\npair = {}", "unknown key 'pair'; did you mean 'pairs'?"),
        ("[tool.fkverify]\ncontract = { stridded = false }", "unknown key 'stridded'"),
        ("[tool.fkverify]\ncontract = { strided = 'no' }", "strided must be True, False or None, not 'no'"),
        ("[tool.fkverify.pairs]\n'math:sinn' = 'torch:sin'", "math has no 'sinn'"),
        ("[tool.fkverify.pairs]\n'math:sin' = 'tourch:sin'", "No module named 'tourch'"),
        ("[tool.fkverify.pairs]\n'math:sin' = { ref = 'torch:sin' }", "unknown key 'ref'"),
        ("[tool.fkverify.pairs]\n'math.sin' = 'torch:sin'", "'math.sin' must look like"),
    ],
)
def test_a_mistyped_key_or_name_is_named(run, project, message):
    code, said, stored = run("", project=project)
    assert code == 2 and message in said and "pyproject.toml" in said and not stored.complete


def test_memory_from_empty_is_followed_after_a_kernel_has_read_a_floats_bits(run):
    body = f"(x / 3).view(torch.int16)\nx = torch.empty_like(x).copy_(x)\n{WAYS['allclose']}"
    assert run(body)[0] == 0

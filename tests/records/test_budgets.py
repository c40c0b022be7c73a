import pytest

from fkverify import CannotVerify
from fkverify.records import budgets
from fkverify.records.files import spelling

KEY = {"op": "swiglu", "target": "mine.py:fast", "output": "out", "dtype": "bf16", "output_dtype": "bf16"}
FILE = """\
extends = "strict"

[[limit]]
op = "swiglu"
max_ulp = 1.5
reason = "silu is stored before the product"

[[limit]]
op = "swiglu"
target = "fast"
dtype = ["bf16"]
gpu = "H100"
max_ulp = 2
reason = "tanh.approx"
"""


def load(tmp_path, content):
    path = tmp_path / "budget.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return budgets.load(path)


def test_the_most_specific_entry_wins_and_the_rest_is_inherited(tmp_path):
    budget = load(tmp_path, FILE)
    assert budget.limit(**KEY, gpu="NVIDIA H100 80GB HBM3") == budgets.Limit(2, 2, 0.32, 0.05, "fp32")
    assert budget.limit(**KEY, gpu="emulated").max_ulp == 1.5
    assert budget.limit(**KEY | {"op": "route"}, gpu="emulated").max_ulp == 0.51


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + FILE.replace("\n", "\r\n").encode(),
        FILE.encode("utf-16"),
        FILE.replace('"bf16"', '"torch.BFloat16"'),
        FILE.upper(),
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    assert load(tmp_path, saved).limit(**KEY, gpu="NVIDIA H100") == load(tmp_path, FILE).limit(**KEY, gpu="NVIDIA H100")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (FILE.replace("max_ulp = 2", "max_ulps = 2"), "limit 2: unknown key 'max_ulps'; did you mean 'max_ulp'"),
        (FILE.replace('reason = "tanh.approx"', ""), "'reason' is missing"),
        (FILE.replace("= 2", '= "two"'), "max_ulp must be a number"),
        (FILE.replace("= 2", "= nan"), "max_ulp must be a finite number"),
        (FILE.replace("= 2", "= -1"), "max_ulp must be a finite number"),
        (FILE.replace("bf16", "bf17"), "unknown dtype 'bf17'"),
        (FILE.replace('extends = "strict"', ""), "has no cond, rms, bias for op swiglu"),
        (FILE + '[[limit]]\noutput = "out"\nmax_ulp = 3\nreason = "r"', "limits 1 and 3 both set max_ulp"),
        ("format = 2\nnovel = 1", "reads up to format 1"),
        ("[[limit]", "not valid TOML"),
        ("", "is empty"),
        (b"# \xe9", "line 1 is not UTF-8"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "nested deeper", id="nested"),
        pytest.param("a" + ".a" * 100_000 + " = 1", "nested deeper", id="dotted"),
        pytest.param("#" * (2 << 20), "larger than the limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, content, words):
    with pytest.raises(CannotVerify, match=words):
        load(tmp_path, content).limit(**KEY, gpu="emulated")


def test_an_fp8_output_needs_no_rms_or_bias(tmp_path):
    key = KEY | {"output_dtype": "float8_e4m3fn", "gpu": "emulated"}
    assert budgets.load("strict").limit(**key) == budgets.Limit(0.51, 2, 0, 0, "fp32")
    budget = load(tmp_path, FILE.replace('op = "swiglu"', 'output_dtype = "torch.float8_e4m3fn"', 1))
    assert (budget.limit(**key).max_ulp, budget.limit(**KEY, gpu="emulated").max_ulp) == (1.5, 0.51)


def test_the_arithmetic_alone_needs_no_other_limit():
    key = KEY | {"output_dtype": "int8", "gpu": "emulated"}
    assert [budgets.load(name).arithmetic(**key) for name in ("strict", "relaxed")] == ["fp32", "eager"]


def require_selectors(tmp_path, selectors, head=""):
    budget = load(tmp_path, f'{head}\n[[limit]]\n{selectors}\nmax_ulp = 0.5\nreason = "r"')
    budget.require_selectors_known("swiglu", ["out", "d_gate", "d_up"], ["swiglu", "cross_entropy"])
    return budget


@pytest.mark.parametrize(
    ("selectors", "words"),
    [
        ('op = "swigul"', "limit 1: unknown op 'swigul'; did you mean 'swiglu'"),
        ('op = ["swiglu", "swigl"]', "unknown op 'swigl'"),
        ('op = "cross-entropy"', "did you mean 'cross_entropy'"),
        ('op = "swiglu"\noutput = "loss"', "unknown output 'loss'"),
        ('output = "d_gat"', "did you mean 'd_gate'"),
    ],
)
def test_a_misspelt_selector_is_an_error(tmp_path, selectors, words):
    with pytest.raises(CannotVerify, match=words):
        require_selectors(tmp_path, selectors)


@pytest.mark.parametrize(
    ("selectors", "head"),
    [
        ('op = "my_other_op"\noutput = "d_gat"', ""),
        ('op = ["geglu", "swiglu2", "swiglu_fast", "swiglux"]', ""),
        ('op = ["swiglu", "cross_entropy"]\noutput = ["out", "loss"]', ""),
        ('output = "loss"', ""),
        ('op = "swigelu"', 'other_ops = ["SwiGELU"]'),
    ],
)
def test_a_file_may_be_shared_with_other_ops(tmp_path, monkeypatch, selectors, head):
    monkeypatch.setattr(spelling, "declared_ops", {"swiglux"})
    assert require_selectors(tmp_path, selectors, head).entries

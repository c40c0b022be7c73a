"""A comparison's run is an ordinary one."""

import dataclasses
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import fkverify
from fkverify.declaring.comparing import coverage
from fkverify.records import text

SOURCE = """
import torch

def reference(x, weight):
    return x.tanh() * weight

def kernel(x, weight):
    return (x.float().tanh() * weight * {factor}).to(x.dtype)

def inputs(n=40):
    return torch.randn(3, n).bfloat16().requires_grad_(), torch.randn(n).bfloat16()
"""


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, factor in (("right", 1), ("wrong", 1.001)):
        (tmp_path / f"{name}.py").write_text(SOURCE.format(factor=factor))
    return tmp_path


def test_one_cause_is_one_finding_across_outputs_and_dtypes(quick, files):
    (found,) = quick("wrong.py:kernel", "wrong.py:reference", "wrong.py:inputs", dtypes=["bf16", "fp32"]).findings
    assert (found.kind, found.output, found.also) == ("logic", "out", ["d_x"]) and "also in fp32" in found.notes


def test_the_command_its_replay_its_report_and_the_gate(command, files):
    flags = "--inputs", "right.py:inputs", "--size", "n=1..70", "--profile", "quick"
    code, out, _ = command("compare", "wrong.py:kernel", "right.py:reference", *flags, "--json", "wrong.json")
    assert code == 1 and "constant factor, 1.001" in out and "fkverify replay wrong.json" in out
    assert fkverify.replay("wrong.json").exit_code == 1
    assert fkverify.replay("wrong.json", target="right.py:kernel").ok
    assert command("report", "wrong.json", "-o", "report.html")[0] == 0
    assert "constant factor" in (files / "report.html").read_text()
    assert command("gate", "wrong.json")[0] == 1


def test_an_example_given_in_python_is_stored_for_a_replay(quick, files):
    example = torch.randn(3, 40).bfloat16(), torch.randn(40).bfloat16()
    quick("wrong.py:kernel", "right.py:reference", example, json="run.json")
    assert [found.kind for found in fkverify.replay("run.json").findings] == ["logic"]


@pytest.mark.parametrize(("name", "save"), [("x.pt", torch.save), ("x.safetensors", save_file)])
def test_an_example_from_a_file(quick, files, name, save):
    save({"weight": torch.randn(40), "x": torch.randn(3, 40)}, name)
    assert quick("right.py:kernel", "right.py:reference", name).ok
    save({"weights": torch.randn(40), "x": torch.randn(3, 40)}, name)
    with pytest.raises(fkverify.CannotVerify, match="weights"):
        quick("right.py:kernel", "right.py:reference", name)


def test_a_bad_size_flag(command, files):
    code, _, error = command("compare", "right.py:kernel", "right.py:reference", "--size", "n:4")
    assert code == 2 and "n=1..3000" in error


def test_a_replay_that_cannot_repeat_a_gradients_finding_does_not_pass(quick):
    run = quick(lambda x: x * 2 + (x - x.detach()), lambda x: x * 2, (torch.randn(8, 16, requires_grad=True),))
    assert fkverify.replay(run, target=lambda x: x * 2).ok
    assert "has no grad_fn" in fkverify.replay(run, target=lambda x: x.detach() * 2).findings[0].message


@pytest.mark.parametrize("takes_fp32", [False, True])
def test_the_verdict_says_that_the_logic_was_not_tested_unless_it_was_in_fp32(quick, takes_fp32):
    def through_numpy(x):
        assert takes_fp32 or x.dtype == torch.float16
        return torch.from_numpy(x.cpu().numpy() / 3).to(x.device)

    run = quick(
        through_numpy, lambda x: x / 3, (torch.randn(8, 16).half(),), contract=fkverify.Contract(other_sizes=False)
    )
    assert run.ok and ("logic was not tested" in text.verdict(run)) != takes_fp32


def test_a_wide_range_of_sizes_makes_no_example_inside_the_reference(quick):
    sizes, contract = {"rows": range(1, 2**20)}, fkverify.Contract(strided=False, huge=False)
    with mock.patch.object(coverage, "_UTMOST", dataclasses.replace(coverage._UTMOST, inputs=1 << 14)):
        assert quick(torch.exp, torch.exp, lambda rows: torch.rand(rows, 128), sizes=sizes, contract=contract).ok

"""Arguments and results are known by their roles, so an op may call them what it likes."""

from dataclasses import replace

import pytest
import torch

import fkverify
from fkverify import CannotVerify, Op, ops
from fkverify.declaring.meaning import Argument, Role
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.records import budgets, dtypes, profiles
from fkverify.references import model

ROWS, SIZES = {"x": "rows cols"}, {"rows": [3], "cols": [16]}
QUICK = {"profile": "quick", "dtypes": "fp32"}


@pytest.mark.parametrize("name", ["seed", "sample", "large", "huge", "gradients", "values", "d_out"])
def test_an_option_may_have_any_name(name):
    def scaled(factor):
        return eval(f"lambda x, {name}=2.0: x * {factor}")

    op = Op.from_reference("scale", scaled(name), ROWS, {name: [2.0, 0.5]}, sizes=SIZES)
    assert fkverify.check(op, scaled(name), **QUICK, shard=(0, 4)).ok
    wrong = fkverify.check(op, scaled("2"), **QUICK)
    assert wrong.findings and all(finding.case.options == {name: 0.5} for finding in wrong.findings)


def test_an_option_may_be_a_dtype_and_replays(tmp_path):
    def cast(x, to=torch.float16):
        return (x * 3).to(to)

    op = Op.from_reference("cast", cast, ROWS, {"to": [torch.float16, torch.float32]}, sizes=SIZES, differentiable=[])
    assert fkverify.check(op, cast, **QUICK).ok
    run = fkverify.check(op, lambda x, to=torch.float16: cast(x), **QUICK, json=tmp_path / "run.json")
    assert run.findings[0].kind == "dtype" and "to=torch.float32" in run.findings[0].notes[0]
    stored = fkverify.Run.load(tmp_path / "run.json").findings[0].case
    assert op.bind(stored, {"x": None})["to"] is torch.float32
    with pytest.raises(CannotVerify, match="no longer among"):
        stored.option("to", [torch.float16])


def test_a_backward_kernel_may_be_an_op(judged):
    def backward(d_out, x):
        return d_out * x.cos()

    op = Op.from_reference("sin_backward", backward, {"d_out": "rows cols", **ROWS})
    assert not judged(op, backward, dtype="fp32").problems
    values = materialise(op, judged(op, backward).rows[0].worst.case)
    assert not torch.equal(values["d_out"], values[op.meaning.name_of_gradient("out")])


def test_an_argument_that_is_written_in_place_may_be_overwritten(judged):
    op = Op.from_reference("double", lambda x: x * 2, ROWS, differentiable=[])
    in_place = replace(op, meaning=replace(op.meaning, arguments=(Argument("x", Role.IN_PLACE),)))
    assert [problem.kind for problem in judged(op, lambda x: x.mul_(2)).problems] == ["input-modified"]
    assert not judged(in_place, lambda x: x.mul_(2)).problems


@pytest.mark.parametrize("role", [Role.INDEX, Role.MASK, Role.OPTION, Role.IN_PLACE])
def test_what_cannot_have_a_gradient(role):
    with pytest.raises(CannotVerify, match="cannot have a gradient"):
        Argument("x", role, differentiable=True)


@pytest.mark.parametrize("name", ops.NAMES)
def test_our_ops_have_the_formats_that_they_declare(name):
    op = ops.load(name)
    space = Space(op, tuple(op.meaning.defaults), "fp16", profiles.load("quick"), seed=0)
    tensors = space.case(space.usual(space.option_combinations()[-1])).tensors
    declared = {each.name: each.format or "fp16" for each in op.meaning.arguments if each.role is not Role.OPTION}
    assert {name: recipe.dtype for name, recipe in tensors.items()} == declared


def test_the_tables_agree_with_torch_and_each_other():
    assert (*model.KINDS, budgets.MEASURED) == budgets.ARITHMETICS
    for name, format in dtypes.FORMATS.items():
        dtype = dtypes.torch_dtype(name)
        assert (dtypes.short_name(dtype), dtype.is_floating_point) == (name, format.is_float)
        assert dtype.itemsize == -(-format.bits // 8)

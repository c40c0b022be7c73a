"""The form of a result, a module's parameters, and state that outlives a call."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import fkverify
from fkverify import Contract

Pair = collections.namedtuple("Pair", "out total")
Saved = dataclasses.make_dataclass("Saved", ["weights"])
NARROW = Contract(other_sizes=False, strided=False, like_example=True, empty=False)


@pytest.fixture
def kinds(quick):
    def of(kernel, reference, *example, contract=NARROW, **options):
        run = quick(kernel, reference, example or (randn(6, 10, requires_grad=True),), contract=contract, **options)
        assert run.findings or run.ok, run
        return [found.kind for found in run.findings]

    return of


FORMS = {
    "a float": (lambda x: (x * 2, x.mean().item()), lambda x: (x * 2, x.mean().item() * 1.01), "logic"),
    "a count": (lambda x: (x * 2, int((x > 0).sum())), lambda x: (x * 2, x.numel() // 2), "logic"),
    "a missing number": (lambda x: (x * 2, 3), lambda x: x * 2, "shape"),
    "a word": (lambda x: (x * 2, "rows"), lambda x: (x * 2, "columns"), "shape"),
    "a dataclass": (lambda x: (x * 2, Saved(x.exp())), lambda x: (x * 2, Saved(x.exp() * 1.01)), "logic"),
    "keys": (lambda x: {"out": x * 2, "lse": x.exp()}, lambda x: {"o": x * 2, "lse": x.exp()}, "shape"),
    "a tuple for a dict": (lambda x: {"out": x * 2, "lse": x.exp()}, lambda x: (x * 2, x.exp()), "shape"),
    "the place of None": (lambda x: (x * 2, None, x.exp()), lambda x: (x * 2, x.exp(), None), "shape"),
    "an input itself": (lambda x: x * 1, lambda x: x.view_as(x), "alias"),
    "one output twice": (lambda x: (x * 2, x + x), lambda x: (x * 2,) * 2, "alias"),
    "a detached output": (lambda x: (x * 2, x.exp()), lambda x: (x * 2, x.exp().detach()), "shape"),
    "no backward pass": (lambda x: x * 2, lambda x: x.detach() * 2, "shape"),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_result_of_another_form(kinds, name):
    reference, kernel, kind = FORMS[name]
    assert kinds(reference, reference) == [] and kinds(kernel, reference) == [kind]


def test_forms_that_a_caller_cannot_tell_apart(kinds):
    assert not kinds(lambda x: (x * 2, None), lambda x: x * 2)
    assert not kinds(lambda x: [x * 2, x.sum()], lambda x: Pair(x * 2, x.sum()))
    assert not kinds(lambda x: {"b": x.sum(), "a": x * 2}, lambda x: {"a": x * 2, "b": x.sum()})
    assert not kinds(lambda x: (x * 2, x.exp().detach()), lambda x: (x * 2, x.exp().detach()))
    assert not kinds(lambda x: x.mT, lambda x: x.mT)
    assert not kinds(lambda x: x.mean().item(), lambda x: x.mean().item(), randn(6, 10), budget="strict")


class Norm(nn.Module):
    def __init__(self, *names, buffer=None):
        super().__init__()
        for name in names:
            value = torch.ones(10) if name == "gamma" else torch.zeros(10)
            self.register_buffer(name, value) if name == buffer else setattr(self, name, nn.Parameter(value))

    def forward(self, x):
        return F.layer_norm(x, [10], self.gamma, getattr(self, "beta", None))


def test_parameters_are_paired_by_what_they_do_and_none_may_be_lacking(kinds):
    assert not kinds(Norm("beta", "gamma"), nn.LayerNorm(10))
    assert kinds(Norm("gamma"), nn.LayerNorm(10)) == ["parameter"]
    assert kinds(Norm("gamma", "beta", buffer="beta"), nn.LayerNorm(10)) == ["parameter"]


def test_a_module_in_training_is_also_evaluated(kinds):
    class AlwaysTraining(nn.BatchNorm1d):
        def train(self, mode=True):
            return self

    reference, contract = nn.BatchNorm1d(10), Contract(other_sizes=False, strided=False)
    with torch.no_grad():
        assert "logic" in kinds(AlwaysTraining(10), reference, contract=contract) and reference.training


def test_a_workspace_does_not_stand_for_a_lacking_parameter(kinds):
    (kernel := Norm("gamma")).register_buffer("workspace", torch.zeros(64))
    assert kinds(kernel, nn.LayerNorm(10)) == ["parameter"]


def test_a_function_must_read_the_weights_of_a_new_module(kinds):
    norm = nn.LayerNorm(10)
    assert not kinds(lambda x: F.layer_norm(x, [10], norm.weight, norm.bias), norm)
    assert kinds(lambda x: F.layer_norm(x, [10], norm.weight), norm) == ["parameter"]
    assert bool((norm.weight == 1).all()) and not norm.bias.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_module_for_inference_needs_no_backward_pass(kinds, mode):
    class ForInference(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x).detach()

    assert kinds(ForInference(10), nn.LayerNorm(10), randn(6, 10)) == ["shape"]
    with mode():
        assert not kinds(ForInference(10), nn.LayerNorm(10), randn(6, 10))
        assert not kinds(Norm("gamma", "beta", buffer="beta"), nn.LayerNorm(10), randn(6, 10))


def test_a_new_modules_buffers_are_varied(kinds):
    class WithoutTheMean(nn.BatchNorm1d):
        def forward(self, x):
            return x * (self.running_var + self.eps).rsqrt() * self.weight + self.bias

    def against(module):
        with torch.no_grad():
            return kinds(module.eval(), nn.BatchNorm1d(10).eval(), contract=Contract(other_sizes=False, strided=False))

    assert against(nn.BatchNorm1d(10)) == [] and against(WithoutTheMean(10)) == ["logic"]


@pytest.mark.parametrize("counts_versions", [False, True])
def test_a_cache_that_goes_stale(quick, counts_versions):
    cache = {}

    def kernel(x, weight):
        key = id(weight), counts_versions and weight._version
        return x * cache.setdefault(key, (weight, weight * 2))[1]

    run = quick(kernel, lambda x, weight: x * weight * 2, (randn(6, 10), randn(10)), contract=NARROW)
    assert [found.kind for found in run.findings] == ([] if counts_versions else ["stale"])
    if not counts_versions:
        assert "keep=('weight',)" in run.findings[0].notes[-1] and fkverify.replay(run).exit_code == 1


def spoiling(what):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = x.exp()
            ctx.slope = out.detach() if what == "its output" else out.clone()
            return out

        @staticmethod
        def backward(ctx, upstream):
            return ctx.slope.data.mul_(upstream).clone()

    return Exp.apply


def test_a_backward_pass_that_overwrites_what_it_saved(kinds):
    assert kinds(spoiling("its output"), torch.exp) == ["input-modified"]
    assert kinds(spoiling("a copy"), torch.exp) == ["second-backward"]
    assert not kinds(spoiling("a copy"), torch.exp, contract=Contract(in_place="saved_tensors", like_example=True))


def test_check_tries_a_second_backward_pass_too():
    op = fkverify.Op.from_reference("exp", lambda x: x.exp(), {"x": "rows cols"}, values={"x": (-2, 2)})
    run = fkverify.check(op, spoiling("a copy"), profile="quick", dtypes="fp32", shard=(0, 50))
    assert [found.kind for found in run.findings] == ["second-backward"]


def test_a_size_that_is_saved_on_the_class(kinds):
    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.shape, Mean.count = x.shape, x.shape[1]
            return x.mean(1)

        @staticmethod
        def backward(ctx, upstream):
            return upstream[:, None].expand(ctx.shape) / Mean.count

    assert kinds(Mean.apply, lambda x: x.mean(1), contract=Contract(like_example=True)) == ["interleaved"]


def test_a_wrong_result_on_an_empty_tensor_is_a_finding(quick):
    (found,) = quick(lambda x: x.sum(0) + (not len(x)), lambda x: x.sum(0), (randn(6, 10),)).findings
    assert "Contract(empty=False)" in found.notes[-1]

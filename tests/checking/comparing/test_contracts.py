import itertools

import pytest
import torch

import fkverify
from fkverify import CannotVerify, Contract


def double(x):
    return x * 2


def ignores_strides(x):
    return x.as_strided(x.shape, (x.shape[1], 1)) * 2


def overwrites(x):
    return x.mul_(2).clone()


def fails_when_empty(x):
    return x * 2 + 0 * x.flatten()[0]


calls = itertools.count()


def unsteady(x):
    return x * 2 if next(calls) % 2 else torch.nextafter(x * 2, x * 3)


BREACHES = {
    "strided": (ignores_strides, True, False),
    "in_place": (overwrites, (), ("x",)),
    "empty": (fails_when_empty, True, False),
    "deterministic": (unsteady, True, False),
}


@pytest.mark.parametrize("field", BREACHES)
def test_a_breach_is_a_warning_a_finding_or_admitted(quick, field):
    kernel, promised, admitted = BREACHES[field]

    def under(**said):
        return quick(kernel, double, (torch.randn(8, 16),), contract=Contract(**said))

    unsaid = under()
    if field in ("strided", "in_place"):
        (found,) = unsaid.findings
        assert f"say Contract({field}={admitted!r})" in found.notes[-1]
    else:
        assert unsaid.ok and [f"say Contract({field}={admitted!r})" in one.message for one in unsaid.warnings] == [True]
    assert under(**{field: promised}).exit_code == 1
    assert (run := under(**{field: admitted})).ok and not run.warnings


def test_check_takes_the_unsaid_for_a_promise():
    op = fkverify.Op.from_reference("double", double, {"x": "rows cols"}, differentiable=[])
    options = {"profile": "quick", "dtypes": "bf16", "shard": (0, 20)}
    assert {found.kind for found in fkverify.check(op, overwrites, **options).findings} == {"input-modified"}
    assert not fkverify.check(op, overwrites, contract=Contract(in_place=["x"]), **options).findings


def test_runs_that_differ_only_where_they_are_wrong_get_no_warning_of_that(quick):
    def reads_between_elements(x):
        return (x if x.stride(1) == 1 else x.as_strided(x.shape, (x.stride(0), 1))).nan_to_num(0, 0, 0) * 2

    run = quick(reads_between_elements, double, (torch.randn(8, 16),))
    assert [found.kind for found in run.findings] == ["layout"] and not run.warnings


def test_an_approximation_is_listed_and_no_rounding_is_blamed_for_it(quick):
    run = quick(lambda x: x / 3 * 6.0001, double, (torch.randn(8, 16),), contract=Contract(approximates=1e-4))
    assert "approximates=0.0001" in str(run) and [(found.kind, found.lines) for found in run.findings] == [
        ("budget", [])
    ]


@pytest.mark.parametrize(
    "said",
    [
        {"strided": "no"},
        {"narrow": None},
        {"huge": 1},
        {"in_place": True},
        {"keep": [0]},
        *({"approximates": bad} for bad in (-1, True, 5.0)),
    ],
)
def test_a_bad_contract_is_an_error(said):
    with pytest.raises(CannotVerify, match=next(iter(said))):
        Contract(**said)


def test_an_upstream_gradients_layout_is_not_the_callers_to_promise(quick):
    def kernel(x):
        if (out := x * 2).requires_grad:
            out.register_hook(lambda gradient: gradient * gradient.is_contiguous())
        return out

    (found,) = quick(kernel, double, (torch.randn(8, 16, requires_grad=True),)).findings
    assert "autograd picks the layout of d_out" in "".join(found.notes)

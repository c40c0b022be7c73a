"""The machine with its roundings off, on the tape, and in the search for offsets that wrap."""

import pytest
import torch

from fkverify.analysis.explaining import account
from fkverify.emulation.core import mode
from fkverify.emulation.core.wraps import WrapSearch
from fkverify.emulation.unrounded import roundings_off

pytestmark = pytest.mark.xdist_group("threads.cu")
X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def cu(built):
    return built("threads.cu", "sm_80")


def norm(cu, x, fault):
    cu.launch("rms", len(x), 32, x, out := torch.empty_like(x), 2.0**-20, fault)
    return out


def exact(x):
    y = x * (x.square().mean(1, keepdim=True) + 2.0**-20).rsqrt()
    return torch.stack([(-y[:, ::2]).exp(), (2 + y[:, 1::2].square()).log()], -1).flatten(1)


def distance(got, want):
    return float((got - want).norm() / want.norm())


@pytest.mark.parametrize(("fault", "least", "most"), [(0, 0, 1e-7), (2, 0, 1e-7), (1, 2e-5, 1e-3)])
def test_with_roundings_off_only_a_wrong_formula_is_left(cu, fault, least, most):
    with roundings_off() as off:
        out = norm(cu, norm(cu, X, fault), 0)
    want = exact(exact(X.double()))
    assert not off.unfollowed and least <= distance(off.value(out), want) < most
    assert distance(norm(cu, norm(cu, X, fault), 0).double(), want) > 1e-3


@pytest.mark.parametrize("divisor", [None, 3])
def test_with_roundings_off_a_maximum_keeps_an_index_in_its_low_bits(cu, divisor):
    x, top, index = X[0, :32].float(), torch.empty(1), torch.empty(1, dtype=torch.int32)
    with roundings_off() as off:
        cu.launch("argmax", 1, 32, x / divisor if divisor else x, top, index)
    assert index == x.argmax() and distance(off.value(top), x.double().max() / (divisor or 1)) < 1e-12


def test_the_lines_that_round_are_named(cu):
    lines = account.of(lambda: lambda: {"out": norm(cu, X, 0)}).lines
    assert {f"threads.cu:{line.line}" for line in lines[:2]} == {cu.line("first rounding"), cu.line("last rounding")}
    assert lines[0].operation == "fp32 to bf16" and sum(line.share for line in lines[:2]) > 0.9


@pytest.mark.parametrize(("width", "wraps"), [(1 << 20, True), (0, False)])
def test_an_offset_that_wraps_is_found_at_its_access(cu, width, wraps):
    with mode.using(search := WrapSearch()):
        cu.launch("rows", 2049, 32, torch.zeros(32), torch.zeros(2049), width)
    assert (cu.line("wraps") in str([str(wrap.lines[0]) for wrap in search.wraps])) == wraps

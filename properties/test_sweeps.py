"""The bounds that the budgets rest on, over every input. Without a GPU, over a sample in emulation."""

import pytest

import fkverify
from fkverify import ops
from fkverify.analysis.sweeps.primitives import PRIMITIVES
from fkverify.properties.subjects import KERNELS, require_runnable

pytestmark = pytest.mark.accuracy


@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitive(name):
    fkverify.sweep(name).assert_ok()


@pytest.mark.parametrize(("op", "target"), [(op, target) for op, target in KERNELS if ops.load(op).meaning.pairwise])
def test_every_16_bit_pair(op, target):
    require_runnable(op, target)
    fkverify.sweep(op, target).assert_ok()

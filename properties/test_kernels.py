"""Every property of every kernel of ours, forward and backward. `checking/judge.py` states the properties."""

import pytest

import fkverify
from fkverify import ops
from fkverify.properties.subjects import KERNELS, KERNELS_BY_DTYPE, require_runnable
from fkverify.running.storing import context

pytestmark = pytest.mark.accuracy

SHARDS = 2  # so that no test is long; more would compile the same kernels side by side
# `quick` shares its cases out among the dtypes, so it takes them all in one check.
CHECKS = [(*kernel, None) for kernel in KERNELS] if context.profile == "quick" else KERNELS_BY_DTYPE
each_shard = pytest.mark.parametrize("shard", range(SHARDS), ids="shard{}".format)


def marks(op, target, dtype):
    """CuTe DSL keeps no compiled kernel for another worker, so one takes all the tests that share a kernel."""
    source = ops.load(op).catalogue.cute.get(target)
    return [pytest.mark.xdist_group(f"{source.rpartition(':')[2]}-{dtype}")] if source else []


# A kernel's shards are far apart, so that the later one finds it compiled.
@pytest.mark.parametrize(
    ("op", "target", "dtype"),
    [pytest.param(*each, marks=marks(*each)) for each in CHECKS],
    ids=lambda value: "all" if value is None else None,
)
@each_shard
def test_within_budget(op, target, dtype, shard):
    require_runnable(op, target)
    fkverify.check(op, target, dtypes=dtype, shard=(shard, SHARDS)).assert_ok()


if not context.architectures:  # or else the run has named its GPUs

    @pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
    @each_shard
    def test_blackwells_packed_arithmetic_is_within_budget(arch, shard):
        """Only there does SwiGLU in CuTe DSL compute on pairs."""
        require_runnable("swiglu", "cute")
        fkverify.check("swiglu", "cute", arch=arch, profile="quick", shard=(shard, SHARDS)).assert_ok()

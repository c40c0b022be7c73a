"""Every property of every kernel of ours, forward and backward. `checking/judge.py` states the properties."""

import pytest

import fkverify
from fkverify.properties.subjects import KERNELS, KERNELS_BY_DTYPE, marks, require_runnable
from fkverify.running.storing import context

pytestmark = pytest.mark.accuracy

SHARDS = 2  # so that no test is long; more would compile the same kernels side by side
# `quick` shares its cases out among the dtypes, so it takes them all in one check.
CHECKS = [(*kernel, None) for kernel in KERNELS] if context.profile == "quick" else KERNELS_BY_DTYPE
# Emulating even the smallest call of these takes a second, and compiling them 15 s for each dtype. So `quick` takes
# them in bf16 alone, without the search for wraps, and in more shards, of which CI takes one.
SLOW = (("gated_mlp", "cute"), ("linear_cross_entropy", "cute"))
each_shard = pytest.mark.parametrize("shard", range(SHARDS), ids="shard{}".format)


def shards_of(op, target):
    return 12 if (op, target) in SLOW and context.profile == "quick" else SHARDS


def shards():
    """A kernel's shards are far apart, so that the later one finds it compiled."""
    each = [(shard, *check) for check in CHECKS for shard in range(shards_of(*check[:2]))]
    for shard, op, target, dtype in sorted(each, key=lambda entry: entry[0]):
        name = f"shard{shard}-{op}-{target}-{dtype or 'all'}"
        yield pytest.param(op, target, dtype, shard, marks=marks(op, target, dtype), id=name)


@pytest.mark.parametrize(("op", "target", "dtype", "shard"), list(shards()))
def test_within_budget(op, target, dtype, shard):
    require_runnable(op, target)
    options = {"dtypes": dtype}
    if context.profile == "quick" and (op, target) in SLOW:
        options = {"dtypes": "bf16", "contract": fkverify.Contract(huge=False)}
    fkverify.check(op, target, shard=(shard, shards_of(op, target)), **options).assert_ok()


if not context.architectures:  # or else the run has named its GPUs

    @pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
    @each_shard
    def test_blackwells_packed_arithmetic_is_within_budget(arch, shard):
        """Only there does SwiGLU in CuTe DSL compute on pairs."""
        require_runnable("swiglu", "cute")
        fkverify.check("swiglu", "cute", arch=arch, profile="quick", shard=(shard, SHARDS)).assert_ok()

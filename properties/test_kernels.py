"""Every property of every kernel of ours, forward and backward. `fkverify.judge` states the properties."""

import pytest

import fkverify
from fkverify.properties.subjects import KERNELS_BY_DTYPE, require_runnable

pytestmark = pytest.mark.accuracy

SHARDS = 4  # on a GPU most of the time goes into compiling, which xdist can then spread


# A kernel's shards are far apart, so that the later ones find it compiled.
@pytest.mark.parametrize(
    ("op", "target", "dtype", "shard"), [(*each, shard) for shard in range(SHARDS) for each in KERNELS_BY_DTYPE]
)
def test_within_budget(op, target, dtype, shard):
    require_runnable(op, target)
    fkverify.check(op, target, dtypes=dtype, shard=(shard, SHARDS)).assert_ok()

"""Every property of every kernel of ours, forward and backward. `fkverify.judge` states the properties."""

import pytest

import fkverify
from fkverify import ops

pytestmark = pytest.mark.accuracy

SHARDS = 4  # on a GPU most of the time goes into compiling, which xdist can then spread

SUBJECTS = [(op.name, target, dtype) for op in map(ops.load, ops.NAMES) for target in op.ours for dtype in op.dtypes]


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize(("op", "target", "dtype"), SUBJECTS)
def test_within_budget(op, target, dtype, shard):
    fkverify.check(op, target, dtypes=dtype, shard=(shard, SHARDS)).assert_ok()

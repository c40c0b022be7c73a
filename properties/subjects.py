"""What the accuracy suite runs on."""

from collections.abc import Sequence

import pytest

from fkverify import ops
from fkverify.running import devices
from fkverify.running.storing import context

_OPS = [ops.load(name) for name in ops.NAMES]
KERNELS = [(op.name, target) for op in _OPS for target in op.catalogue.ours]
KERNELS_BY_DTYPE = [
    (op.name, target, dtype)
    for op in _OPS
    for target in op.catalogue.ours
    for dtype in op.catalogue.target_dtypes.get(target, op.meaning.dtypes)
]


def marks(op: str, target: str, dtype: str | None = None) -> list[pytest.MarkDecorator]:
    """CuTe DSL keeps no compiled kernel for another worker, so one takes all the tests that share a kernel."""
    source = ops.load(op).catalogue.cute.get(target)
    return [pytest.mark.xdist_group(f"{source.rpartition(':')[2]}-{dtype}")] if source else []


def require_runnable(op: str, target: str, compile_only: bool = False) -> None:
    """On one of the devices at least. A skip goes into the run file as not covered."""
    architectures: Sequence[str | None] = [None] if compile_only else context.architectures or [devices.load().arch]
    if all(reasons := [ops.load(op).why_not_runnable(target, arch) for arch in architectures]):
        pytest.skip(str(reasons[0]))

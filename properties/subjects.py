"""What the accuracy suite runs on."""

import pytest
import torch

from fkverify import ops
from fkverify.running.storing import context

_OPS = [ops.load(name) for name in ops.NAMES]
KERNELS = [(op.name, target) for op in _OPS for target in op.catalogue.ours]
KERNELS_BY_DTYPE = [
    (op.name, target, dtype)
    for op in _OPS
    for target in op.catalogue.ours
    for dtype in op.catalogue.target_dtypes.get(target, op.meaning.dtypes)
]


def require_runnable(op: str, target: str, compile_only: bool = False) -> None:
    """A skip goes into the run file as not covered."""
    has_gpu = torch.cuda.is_available() and not context.architectures
    if reason := ops.load(op).why_not_runnable(target, compile_only or has_gpu):
        pytest.skip(reason)

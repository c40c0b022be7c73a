"""What the accuracy suite runs on."""

from fkverify import ops

_OPS = [ops.load(name) for name in ops.NAMES]
KERNELS = [(op.name, target) for op in _OPS for target in op.ours]
KERNELS_BY_DTYPE = [(op.name, target, dtype) for op in _OPS for target in op.ours for dtype in op.dtypes]

"""Elementwise arithmetic that NumPy lacks, or is slow at."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

Array = np.ndarray[Any, Any]
_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")
_SMALLEST_NORMAL = np.float32(2.0**-126)


@intrinsic
def _fused(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """LLVM's multiply-add, which rounds once on every processor."""
    return a(a, a, a), lambda context, builder, signature, operands: builder.fma(*operands)


@_compiled
def fma(a: Array, b: Array, c: Array, out: Array) -> None:
    """The fused multiply-add of flat arrays. `b` and `c` may also have one element."""
    if len(b) == 1 and len(c) == 1:
        for i in range(len(out)):
            out[i] = _fused(a[i], b[0], c[0])
    elif len(b) == 1:
        for i in range(len(out)):
            out[i] = _fused(a[i], b[0], c[i])
    elif len(c) == 1:
        for i in range(len(out)):
            out[i] = _fused(a[i], b[i], c[0])
    else:
        for i in range(len(out)):
            out[i] = _fused(a[i], b[i], c[i])


@numba.njit(inline="always")
def _flushed(x: Any) -> Any:
    return x * np.float32(0) if abs(x) < _SMALLEST_NORMAL else x


@_compiled
def fma_flushing(a: Array, b: Array, c: Array, out: Array) -> None:
    """The fused multiply-add in fp32, with subnormal operands and results taken for 0."""
    if len(b) == 1 and len(c) == 1:
        for i in range(len(out)):
            out[i] = _flushed(_fused(_flushed(a[i]), _flushed(b[0]), _flushed(c[0])))
    elif len(b) == 1:
        for i in range(len(out)):
            out[i] = _flushed(_fused(_flushed(a[i]), _flushed(b[0]), _flushed(c[i])))
    elif len(c) == 1:
        for i in range(len(out)):
            out[i] = _flushed(_fused(_flushed(a[i]), _flushed(b[i]), _flushed(c[0])))
    else:
        for i in range(len(out)):
            out[i] = _flushed(_fused(_flushed(a[i]), _flushed(b[i]), _flushed(c[i])))


@_compiled
def fma_chain(a: Array, b: Array, totals: Array) -> None:
    """Adds `a @ b`, one product after another. The shapes are as in `products`."""
    for batch in range(len(totals)):
        left, right = a[min(batch, len(a) - 1)], b[min(batch, len(b) - 1)]
        for i in range(len(left)):
            total = totals[batch, i]
            for k in range(len(right)):
                factor, row = left[i, k], right[k]
                for j in range(len(total)):
                    total[j] = _fused(factor, row[j], total[j])

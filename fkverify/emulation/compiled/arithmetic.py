"""Elementwise arithmetic that NumPy lacks, or is slow at."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

Array = np.ndarray[Any, Any]
_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")


@intrinsic
def _fused(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """LLVM's multiply-add, which rounds once on every processor."""
    return a(a, a, a), lambda context, builder, signature, operands: builder.fma(*operands)


@_compiled
def fma(a: Array, b: Array, c: Array, out: Array) -> None:
    """Of flat arrays. `b` and `c` may also have one element."""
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

"""Has glibc keep the memory that tensors free, since fresh pages cost ten times as much as filling them does."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as `mallopt` numbers them
_KEPT, _USUAL = 1 << 30, 1 << 25  # bytes. glibc raises its own threshold up to the second.
_depth = 0


def _keep_blocks_under(size: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, size)
    libc.mallopt(_TRIM_THRESHOLD, min(2 * size, _KEPT))
    libc.malloc_trim(0)


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """At the end of the outermost such block, the free memory goes back to the system."""
    global _depth
    if not _depth:
        _keep_blocks_under(_KEPT)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:
            _keep_blocks_under(_USUAL)

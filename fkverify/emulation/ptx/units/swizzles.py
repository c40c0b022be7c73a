"""How tiles lie in shared memory: swizzles, and the descriptors of a tensor core's operands.

The manual's sections 5.5.7, 9.7.15.5.1.2 and 9.7.16.4.1.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx.elements import Elements
from fkverify.emulation.ptx.opcodes import bits_of

CHUNK = 16  # bytes, which every swizzle keeps together
ROW_BYTES = 32  # of an operand of `wgmma` or `tcgen05`, along the sum


def swizzled(offsets: Array, width: int, atom: int = CHUNK, base: int = 0) -> Array:
    """The offsets after swizzling.

    Each row of 128 bytes has its atoms permuted by its own number. A `width` of 0 or 16 leaves them.
    """
    return offsets ^ ((offsets >> 7) - base & max(width, atom) // atom - 1) * atom


class MatrixDescriptor(NamedTuple):
    """What a matrix descriptor says."""

    start: int
    leading: int  # offsets, in bytes
    stride: int
    width: int  # of the swizzle: 16 if there is none
    atom: int
    base: int

    @staticmethod
    def of(descriptor: int) -> MatrixDescriptor:
        """`wgmma`'s two bits for the swizzle are the upper two of `tcgen05`'s three."""
        start, leading, stride = ((descriptor >> first & 0x3FFF) << 4 for first in (0, 16, 32))
        mode = descriptor >> 61
        return MatrixDescriptor(
            start,
            leading,
            stride,
            (16, 128, 128, 0, 64, 0, 32, 0)[mode],
            32 if mode == 1 else CHUNK,
            descriptor >> 49 & 7,
        )


@lru_cache(maxsize=1 << 12)
def chunks_of(descriptor: int, outer: int, row_bytes: int, element_bytes: int = 0) -> Array:
    """The offsets of an operand's chunks, by its `outer` rows or columns and then along the sum.

    With `element_bytes` it is transposed, and they come along the sum first.
    """
    tile = MatrixDescriptor.of(descriptor)
    if element_bytes:
        k, chunk = np.ogrid[: row_bytes // element_bytes, : -(-outer * element_bytes // CHUNK)]
        along_k, along_outer = (tile.leading, tile.stride) if tile.width == CHUNK else (tile.stride, tile.leading)
        (atom, within), rows = np.divmod(chunk * CHUNK, tile.width), 8 * CHUNK // tile.atom
        offsets = k // rows * along_k + k % rows * tile.width + atom * along_outer + within
    else:
        row, chunk = np.ogrid[:outer, : row_bytes // CHUNK]
        offsets = (
            row // 8 * tile.stride + row % 8 * tile.width + chunk * (tile.leading if tile.width == CHUNK else CHUNK)
        )
    return swizzled(tile.start + offsets, tile.width, tile.atom, tile.base)


def operand(
    kind: str, data: Array, tags: Array | None, outer: int, is_transposed: bool, is_padded: bool = False
) -> Elements:
    """A matrix from the chunks that `chunks_of` lists, by its outer axis and then along the sum.

    With `is_padded`, a chunk has 16 elements of 4 or 6 bits in its first bytes.
    """
    if is_padded and kind in ("e2m1", "e2m3", "e3m2"):
        bits = 4 if kind == "e2m1" else 6
        unpacked = np.unpackbits(data, 1, CHUNK * bits, "little").reshape(-1, CHUNK, bits)
        elements = Elements(
            kind,
            np.packbits(unpacked, 2, "little"),
            tags if tags is None else tags[:, np.arange(CHUNK) * bits // 8, None],
        )
    else:
        elements = Elements.from_bytes(kind, data, tags)
    if not is_transposed:
        return elements.changed(lambda x: x.reshape(outer, -1, x.shape[-1]))
    length = outer + -outer % (CHUNK * 8 // max(8, bits_of(kind)))
    return elements.changed(lambda x: x.reshape(-1, length, x.shape[-1])[:, :outer].swapaxes(0, 1))

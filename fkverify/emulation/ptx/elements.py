"""Arrays of elements with their tags, for the instructions that Python runs. `registers.tags` has their meanings."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, narrowed, to_tf32
from fkverify.emulation.ptx.opcodes import FLOATS, bits_of


@cache
def dtype_of(kind: str) -> np.dtype[Any]:
    if kind in FLOATS:
        name = FLOATS[kind].format
        return np.dtype({"fp64": "f8", "fp32": "f4", "fp16": "f2", "bf16": "bfloat16"}.get(name, name))
    return np.dtype(f"{'i' if kind[0] == 's' else 'u'}{max(1, bits_of(kind) // 8)}")


@cache
def values_by_bits(kind: str) -> Array:
    """The value of each bit pattern of a float of 16 bits or fewer, in fp32."""
    sign_bits = 0 if kind.startswith("u") else 1
    size, used = dtype_of(kind).itemsize, sign_bits + FLOATS[kind].exponent_bits + FLOATS[kind].fraction_bits
    patterns = np.arange(1 << 8 * size) & (1 << used) - 1
    with np.errstate(invalid="ignore"):
        return patterns.astype(f"u{size}").view(dtype_of(kind)).astype(np.float32)


class Elements(NamedTuple):
    """An array of elements of one PTX type.

    `data` has each element's bytes along its last axis, and `tags` has the same shape.
    """

    type: str
    data: Array
    tags: Array | None = None

    @staticmethod
    def of(kind: str, values: Array) -> Elements:
        """Floats are rounded to nearest, and a NaN gets the GPU's bits."""
        dtype = dtype_of(kind)
        stored = np.ascontiguousarray(narrowed(values, dtype) if kind in FLOATS else values.astype(dtype))
        bits = stored.view(f"u{dtype.itemsize}")
        if kind in FLOATS and kind != "f64" and (is_nan := np.isnan(values)).any():
            bits = np.where(is_nan, np.iinfo(bits.dtype).max >> 1, bits).astype(bits.dtype)
        return Elements(kind, bits[..., None].view(np.uint8))

    @staticmethod
    def from_bytes(kind: str, data: Array, tags: Array | None) -> Elements:
        """Cuts the last axis into elements. One of less than a byte gets a byte, and the tag of its own."""
        if (bits := bits_of(kind)) < 8:
            data = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1).reshape(
                *data.shape[:-1], -1
            )
            tags = tags if tags is None else tags.repeat(8 // bits, -1)
        shape = *data.shape[:-1], -1, dtype_of(kind).itemsize
        return Elements(kind, data.reshape(shape), tags if tags is None else tags.reshape(shape))

    def changed(self, change: Any) -> Elements:
        """The elements with a function applied to both arrays, which leaves their last axis alone."""
        return Elements(self.type, change(self.data), self.tags if self.tags is None else change(self.tags))

    def values(self) -> Array:
        """A narrow float is given in fp32."""
        dtype = dtype_of(self.type)
        bits = self.data.view(f"u{dtype.itemsize}")[..., 0]
        if self.type in FLOATS and dtype.itemsize < 4:
            return values_by_bits(self.type).take(bits)
        if self.type == "s4":
            return (bits.astype(np.int8) << 4) >> 4
        return to_tf32(bits.view(dtype)) if self.type == "tf32" else bits.view(dtype)

    def with_top_tags(self, top: Array, second: Array) -> Elements:
        tags = np.zeros(self.data.shape, np.uint32)
        tags[..., -min(2, tags.shape[-1])], tags[..., -1] = second, top
        return self._replace(tags=tags)

    def is_intact(self) -> Array:
        assert self.tags is not None
        return (self.tags[..., -1] != 0) & (self.tags[..., -2:][..., 0] != 0)

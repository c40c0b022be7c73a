"""TMA's descriptor of a tensor, in the 128 bytes that the driver and CuTe DSL write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

SIZE = 128
# By the descriptor's own number for it. The last three have 16 elements in 8, 16 and 16 bytes of shared memory.
TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "b4x16", "b4x16_p64", "b6x16_p32")
_OF_THE_DRIVER = (0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 8, 7, 8, 11, 12, 13)  # by `CUtensorMapDataType`
_OF_PTX = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 7, 8, 11, 12, 13)  # by the `.elemtype` of `tensormap.replace`
_TF32 = (11, 12)  # in both of those
SWIZZLE_BYTES = (0, 32, 64, 128)
# Each field's first bit and its width, and how far on the next axis has its own.
_FIELDS = {
    "global_address": (0, 64, 0),
    "rank": (68, 3, 0),  # less 1, as the sizes are
    "type": (71, 4, 0),
    "interleave_layout": (75, 2, 0),
    "swizzle_mode": (77, 2, 0),
    "fill_mode": (79, 1, 0),
    "rounds_to_tf32": (80, 1, 0),
    "swizzle_atomicity": (83, 2, 0),
    "stride_low": (96, 32, 32),  # in units of 16 bytes, from the second axis on
    "stride_high": (224, 4, 4),
    "global_dim": (256, 32, 32),
    "element_stride": (416, 3, 3),
    "box_dim": (440, 8, 8),
}
_LESS_ONE = ("global_dim", "element_stride", "box_dim")
REPLACEABLE = (*_FIELDS, "global_stride", "elemtype")


def element_bits(kind: str) -> int:
    """An element's width in global memory."""
    return int(kind[1] if "x16" in kind else kind.lstrip("usbf"))


class TensorMap(NamedTuple):
    """The innermost axis comes first."""

    address: int
    type: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, from the second axis on
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int  # bytes
    swizzle_atomicity: int
    fills_with_nan: bool
    rounds_to_tf32: bool
    is_interleaved: bool


def _field(bits: int, name: str, axis: int = 0) -> int:
    first, width, step = _FIELDS[name]
    return (bits >> first + step * axis & (1 << width) - 1) + (name in _LESS_ONE)


def replaced(bits: int, name: str, value: int, axis: int = 0) -> int:
    """A tensor map with one field changed. The names and values are those of `tensormap.replace`."""
    if name == "global_stride":
        return replaced(replaced(bits, "stride_low", value >> 4, axis), "stride_high", value >> 36, axis)
    if name == "elemtype":
        return replaced(replaced(bits, "type", _OF_PTX[value]), "rounds_to_tf32", value in _TF32)
    first, width, step = _FIELDS[name]
    mask = (1 << width) - 1 << first + step * axis
    return bits & ~mask | value - (name in _LESS_ONE) << first + step * axis & mask


def decode(data: bytes) -> TensorMap:
    bits = int.from_bytes(data[: SIZE // 2], "little")
    axes = range(min(5, _field(bits, "rank") + 1))
    sizes, box, steps = (
        tuple(_field(bits, name, at) for at in axes) for name in ("global_dim", "box_dim", "element_stride")
    )
    return TensorMap(
        address=_field(bits, "global_address"),
        type=TYPES[min(_field(bits, "type"), len(TYPES) - 1)],
        sizes=sizes,
        strides=tuple(_field(bits, "stride_high", at) << 36 | _field(bits, "stride_low", at) << 4 for at in axes[:-1]),
        box=box,
        element_strides=steps,
        swizzle=SWIZZLE_BYTES[_field(bits, "swizzle_mode")],
        swizzle_atomicity=_field(bits, "swizzle_atomicity"),
        fills_with_nan=bool(_field(bits, "fill_mode")),
        rounds_to_tf32=bool(_field(bits, "rounds_to_tf32")),
        is_interleaved=bool(_field(bits, "interleave_layout")),
    )


def encode(
    *,
    address: int,
    data_type: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int],
    interleave: int = 0,
    swizzle: int = 0,
    oob_fill: int = 0,
) -> bytes:
    """Makes a tensor map, as `cuTensorMapEncodeTiled`, with its numbers. Raises ValueError for what that refuses."""
    kind = TYPES[_OF_THE_DRIVER[data_type]]
    row = box[0] * (8 if "_p" in kind else element_bits(kind)) // 8
    for is_right, rule in (
        (1 <= len(sizes) <= 5, "have 1 to 5 axes"),
        (address % 16 == 0, "have an address that is a multiple of 16"),
        (all(0 < size <= 1 << 32 for size in sizes), "have sizes from 1 to 2**32"),
        (
            all(stride % 16 == 0 and 0 <= stride < 1 << 40 for stride in strides),
            "have strides that are multiples of 16 bytes",
        ),
        (all(0 < size <= 256 for size in box), "have a box of 1 to 256 elements along each axis"),
        (all(0 < step <= 8 for step in element_strides), "have element strides from 1 to 8"),
        (interleave or row % 16 == 0, "have a box whose rows are a multiple of 16 bytes"),
        (interleave or not swizzle or row <= SWIZZLE_BYTES[min(swizzle, 3)], "have a box whose rows fit its swizzle"),
    ):
        if not is_right:
            raise ValueError(f"a tensor map must {rule}")
    fields = {
        "global_address": address,
        "rank": len(sizes) - 1,
        "type": _OF_THE_DRIVER[data_type],
        "fill_mode": oob_fill,
    }
    fields |= {"rounds_to_tf32": data_type in _TF32, "interleave_layout": interleave}
    fields |= {"swizzle_mode": min(swizzle, 3), "swizzle_atomicity": max(0, swizzle - 3)}
    bits = 0
    for name, value in fields.items():
        bits = replaced(bits, name, value)
    for name, values in (
        ("global_dim", sizes),
        ("global_stride", strides),
        ("box_dim", box),
        ("element_stride", element_strides),
    ):
        for axis, value in enumerate(values):
            bits = replaced(bits, name, value, axis)
    return bits.to_bytes(SIZE, "little")

"""PTX's arithmetic on integers and bits."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, Function, multiply_high, unsigned
from fkverify.emulation.ptx.kinds import Instruction, bits_of, dtype_of

# The operands and the result are of the instruction's kind.
_PLAIN: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mul.hi": multiply_high,
    "mad.lo": lambda a, b, c: a * b + c,
    "mad.hi": lambda a, b, c: multiply_high(a, b) + c,
    "mul24.lo": lambda a, b: (a << 8 >> 8) * (b << 8 >> 8),
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
    "abs": np.abs,
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cnot": lambda a: a == 0,
    "brev": lambda a: np.packbits(np.unpackbits(a.byteswap().view(np.uint8)), bitorder="little").view(a.dtype),
}
CARRYING = (
    *("add.cc", "addc", "addc.cc", "sub.cc", "subc", "subc.cc"),
    *("mad.lo.cc", "mad.hi.cc", "madc.lo", "madc.hi", "madc.lo.cc", "madc.hi.cc"),
)


def _shifted(shift: Function, a: Array, count: Array) -> Array:
    return shift(a, np.minimum(count, 8 * a.itemsize).astype(a.dtype))  # NumPy, too, then shifts every bit out


def _length(a: Array) -> Array:
    """Without the leading bits that only repeat the sign."""
    a = unsigned(np.where(a < 0, ~a, a))
    for doubling in range(6):
        a = a | a >> (1 << doubling)
    return np.bitwise_count(a).astype(np.int64)


def _extracted(a: Array, start: Array, length: Array) -> Array:
    start, length = start & 0xFF, length & 0xFF
    unused = 8 * a.itemsize - np.minimum(length, 8 * a.itemsize)
    field = _shifted(np.right_shift, _shifted(np.left_shift, _shifted(np.right_shift, a, start), unused), unused)
    return field * (length > 0)


def _inserted(a: Array, b: Array, start: Array, length: Array) -> Array:
    start, length = start & 0xFF, length & 0xFF
    mask = _shifted(np.left_shift, ~_shifted(np.left_shift, np.invert(np.zeros(1, a.dtype)), length), start)
    return b & ~mask | _shifted(np.left_shift, a, start) & mask


def _joined(low: Array, high: Array) -> Array:
    return high.astype(np.uint64) << 32 | low


def _funnel(is_left: bool, wraps: bool, low: Array, high: Array, count: Array) -> Array:
    count = count & 31 if wraps else np.minimum(count, 32)
    return _joined(low, high) >> (32 - count if is_left else count)


def _permuted(low: Array, high: Array, selectors: Array) -> Array:
    """Each of four nibbles picks a byte of the eight, and its top bit asks for that byte's sign instead."""
    both = _joined(low, high)
    result: Array = np.zeros(1, np.uint64)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = both >> 8 * (selector & 7) & 0xFF
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def _looked_up(a: Array, b: Array, c: Array, table: Array) -> Array:
    """`lop3`: bit 4a + 2b + c of the table."""
    rows = [row for row in range(8) if int(table[0]) >> row & 1]
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    return reduce(np.bitwise_or, terms, np.zeros(1, a.dtype))


def _dot_of_bytes(a: Array, b: Array, c: Array) -> Array:
    products = ((a << at >> 24).astype(np.int64) * (b << at >> 24) for at in (0, 8, 16, 24))
    return sum(products, c.astype(np.int64))


def with_carry(opcode: str, carry: Array, *args: Array) -> tuple[Array, Array]:
    """The result and the new carry, for one of `CARRYING` on unsigned operands."""
    name, *modifiers = opcode.split(".")
    *factors, b = args
    a = _PLAIN[f"mul.{modifiers[0]}"](*factors) if name.startswith("mad") else factors[0]
    carry = carry.astype(a.dtype) if name.endswith("c") else np.zeros(1, a.dtype)
    if name.startswith("sub"):
        return a - b - carry, (a < b) | (a - b < carry)
    return a + b + carry, (a + b < a) | (a + b + carry < carry)


def instruction(opcode: str, kinds: list[str]) -> Instruction | None:
    """`opcode` has its modifiers, and lacks the kinds."""
    kind, bits = kinds[-1], bits_of(kinds[-1])
    if opcode in _PLAIN:
        return Instruction(_PLAIN[opcode], kind, (kind,))
    match opcode.split("."):
        case ["shl" | "shr"]:
            return Instruction(
                partial(_shifted, np.left_shift if opcode == "shl" else np.right_shift), kind, (kind, "u32")
            )
        case ["shf", "l" | "r" as side, "wrap" | "clamp" as mode]:
            return Instruction(partial(_funnel, side == "l", mode == "wrap"), kind, (kind,))
        case ["mul" | "mad", "wide"]:
            wide = f"{kind[0]}{2 * bits}"
            return Instruction(lambda a, b, c=0: a.astype(dtype_of(wide)) * b + c, wide, (kind, kind, wide))
        case ["popc"]:
            return Instruction(np.bitwise_count, "u32", (kind,))
        case ["clz"]:
            return Instruction(lambda a: bits - _length(a), "u32", (kind,))
        case ["bfind"]:
            return Instruction(lambda a: _length(a) - 1, "u32", (kind,))
        case ["bfind", "shiftamt"]:
            return Instruction(lambda a: np.where(_length(a), bits - _length(a), -1), "u32", (kind,))
        case ["bfe"]:
            return Instruction(_extracted, kind, (kind, "u32"))
        case ["bfi"]:
            return Instruction(_inserted, kind, (kind, kind, "u32"))
        case ["prmt"]:
            return Instruction(_permuted, kind, (kind,))
        case ["lop3"]:
            return Instruction(_looked_up, kind, (kind,))
        case ["dp4a"]:
            return Instruction(_dot_of_bytes, "s32", (*kinds, "s32"))
    return None

"""`cvt`, in every format and rounding. The manual's sections 9.7.9.21 and 9.7.9.22."""

from __future__ import annotations

from functools import partial

from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.opcodes import FLOATS, Opcode, bits_of, element_of, is_float
from fkverify.emulation.ptx.registers import floats
from fkverify.emulation.ptx.registers.encoding import TO_WHOLE, flushed
from fkverify.emulation.ptx.registers.lanes import Lanes, clamped, larger, where
from fkverify.emulation.ptx.registers.semantics import Semantics

_WHOLE_NUMBERS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def _limits(kind: str) -> tuple[int, int]:
    bits = bits_of(kind)
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if kind[0] == "s" else (0, (1 << bits) - 1)


def _saturated(kind: str, x: Lanes) -> Lanes:
    (least, most), (own_least, own_most) = _limits(kind), _limits(f"{'s' if x.is_signed else 'u'}{x.bits}")
    return clamped(x, max(least, own_least), min(most, own_most)).resized(bits_of(kind))


def _to_integer(kind: str, is_from_fp64: bool, whole: Lanes) -> Lanes:
    """Converts to an integer, and saturates. NaN gives 0, or only the top bit where either type has 64."""
    (least, most), bits = _limits(kind), bits_of(kind)
    is_above = whole >= float(most + 1)
    inside = where(is_above | whole.is_nan(), 0.0, larger(whole, float(least))).to_integer(bits, kind[0] == "s")
    return where(whole.is_nan(), (is_from_fp64 or bits == 64) << bits - 1, where(is_above, most, inside))


def _from_integer(result: str, mode: str, x: Lanes) -> Lanes:
    """An integer rounded once to fp32 or fp64, or else to a double that rounds to a narrow type as the integer does."""
    if bits_of(result) >= 32:
        rounded = x.code.rounding(mode, lambda x: x.to_float("float" if result == "f32" else "double"), x)
        return where(x == 0, 0.0, rounded)  # a host without AVX-512 subtracts, which gives -0 when it rounds down
    if x.bits == 64:  # the bits that a double would drop are kept as one
        x = where((abs(x).signed(False) >> 53 != 0) & (x & 0x7FF != 0), x & ~0x7FF | 0x800, x)
    return x.to_float("double")


def _of_integer(op: Opcode, result: str, source: str) -> Semantics:
    if is_float(result):
        mode = op.which(*floats.DIRECTIONS, default="rn")
        op.has("ftz")
        convert = floats.limited(op, partial(_from_integer, result, mode))
        exact = floats.limited(op, lambda x: x.to_float("double"))
        return Semantics(convert, (result,), (source,), exact=exact, formula="cast", rounding=mode)
    if op.has("sat"):
        return Semantics(partial(_saturated, result), (result,), (source,))
    return Semantics(lambda x: x.resized(bits_of(result)), (result,), (source,), moves=(0,))


@table.computes("cvt")
def _convert(op: Opcode) -> Semantics:
    op.require(len(op.types) == 2)
    result, source = op.types
    if not is_float(source):
        return _of_integer(op, result, source)
    to_whole, flushes = _WHOLE_NUMBERS.get(op.which(*_WHOLE_NUMBERS)), op.has("ftz")

    def whole(x: Lanes) -> Lanes:
        x = flushed(x) if flushes and "f32" in op.types else x
        return x.call(to_whole) if to_whole else x

    if not is_float(result):
        op.has("sat")  # it always does

        def convert(x: Lanes) -> Lanes:
            return _to_integer(result, source == "f64", whole(x))

        return Semantics(convert, (result,), (source,), exact=convert)
    function = floats.limited(op, whole)
    is_scale = FLOATS[element_of(result)].fraction_bits == 0  # a power of 2 is what is wanted
    return Semantics(
        function,
        (result,),
        (source,),
        exact=None if is_scale else function,
        formula=to_whole or "cast",
        rounding=op.which(*TO_WHOLE, default="rn"),
        saturates=op.has("satfinite"),
    )


@table.computes("cvt.pack")
def _pack(op: Opcode) -> Semantics:
    """Two saturated integers, below the low bits of the last operand."""
    op.require(op.has("sat"))
    kind, bits = op.types[0], bits_of(op.types[0])

    def pack(a: Lanes, b: Lanes, *rest: Lanes) -> Lanes:
        high, low = (_saturated(kind, x).signed(False).resized(32) for x in (a, b))
        return high << bits | low | (rest[0] << 2 * bits if rest else 0)

    return Semantics(pack, ("b32",), ("s32",))

"""Integer arithmetic, logic, shifts and moves. The manual's sections 9.7.1, 9.7.2 and 9.7.8."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any

from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.opcodes import Opcode, bits_of, is_float
from fkverify.emulation.ptx.registers.lanes import Lanes, clamped, larger, smaller, where
from fkverify.emulation.ptx.registers.semantics import Semantics, of_one_type

Row = Callable[[Opcode], Semantics | None]
LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
# By `prmt`'s mode: the usual selectors that each value of the last operand's low two bits stands for.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def on_integers(*names: str) -> Callable[[Row], Row]:
    def file(row: Row) -> Row:
        return table.computes(*names)(wraps(row)(lambda op: None if is_float(op.type) else row(op)))

    return file


def untyped(kind: str) -> str:
    return kind if kind == "pred" else f"b{bits_of(kind)}"


def _wide_product(a: Lanes, b: Lanes) -> Lanes:
    return a.resized(2 * a.bits) * b.resized(2 * a.bits)


def _product(half: str, a: Lanes, b: Lanes) -> Lanes:
    return (
        a * b
        if half == "lo"
        else _wide_product(a, b)
        if half == "wide"
        else (_wide_product(a, b) >> a.bits).resized(a.bits)
    )


def _saturated_sum(a: Lanes, b: Lanes, add: Callable[..., Lanes] = operator.add) -> Lanes:
    return clamped(add(a.resized(64), b.resized(64)), -(2**31), 2**31 - 1).resized(32)


def shifted_left(a: Lanes, count: Lanes) -> Lanes:
    """`a` shifted left by any count."""
    return where(count < a.bits, a << (count & a.bits - 1).resized(a.bits), 0)


def shifted_right(a: Lanes, count: Lanes) -> Lanes:
    shifted = a >> smaller(count, a.bits - 1).resized(a.bits)
    return shifted if a.is_signed else where(count < a.bits, shifted, 0)


def _joined(low: Lanes, high: Lanes) -> Lanes:
    return high.resized(64) << 32 | low.resized(64)


@table.computes("mov")
def _move(op: Opcode) -> Semantics:
    return of_one_type(lambda a: a, untyped(op.type), moves=(0,), selects=True)


@on_integers("add", "sub")
def _sum(op: Opcode) -> Semantics:
    add = getattr(operator, op.name)
    return of_one_type((lambda a, b: _saturated_sum(a, b, add)) if op.has("sat") else add, op.type)


@on_integers("mul", "mad")
def _multiply(op: Opcode) -> Semantics:
    half, add = op.which("lo", "hi", "wide"), _saturated_sum if op.has("sat") else operator.add
    op.require(half)
    result = f"{op.type[0]}{2 * bits_of(op.type)}" if half == "wide" else op.type
    return Semantics(lambda a, b, *c: reduce(add, c, _product(half, a, b)), (result,), (op.type, op.type, result))


@on_integers("mul24", "mad24")
def _multiply_24(op: Opcode) -> Semantics:
    dropped, add = 16 * (op.which("lo", "hi") == "hi"), _saturated_sum if op.has("sat") else operator.add

    def multiply(a: Lanes, b: Lanes, *addend: Lanes) -> Lanes:
        return reduce(add, addend, (_wide_product(a << 8 >> 8, b << 8 >> 8) >> dropped).resized(32))

    return of_one_type(multiply, op.type)


@table.computes("with_carry")
def _with_carry(op: Opcode) -> Semantics:
    """`add.cc` and its kin, with the carry as their last result and their last operand."""
    subtracts, half = op.which("add", "sub", "mad") == "sub", op.which("lo", "hi")

    def add(*args: Lanes) -> tuple[Lanes, Lanes]:
        *factors, b, carry = args
        terms = _product(half, *factors) if half else factors[0], b, carry
        total = reduce(
            operator.sub if subtracts else operator.add, (x.signed(False).resized(2 * b.bits) for x in terms)
        )
        return total.resized(b.bits), total >> b.bits != 0

    return Semantics(add, (op.type, "pred"), (*[op.type] * (3 if half else 2), "pred"))


@on_integers("div", "rem")
def _divide(op: Opcode) -> Semantics:
    """Division by 0 gives all ones, as a GPU does."""

    def divide(a: Lanes, b: Lanes) -> Lanes:
        negates = (b == -1) & a.code.constant(a.is_signed, "i1")  # the host traps on the least integer over -1
        divisor = where((b == 0) | negates, 1, b)
        if a.bits < 64:  # doubles are exact here, and have a vector instruction
            quotient = (a.to_float("double") / divisor.to_float("double")).to_integer(a.bits, a.is_signed)
        else:
            quotient = a / divisor
        quotient = where(negates, -a, quotient)
        return where(b == 0, -1, quotient if op.name == "div" else a - quotient * b)

    return of_one_type(divide, op.type)


@on_integers("min", "max")
def _extremum(op: Opcode) -> Semantics:
    choose = smaller if op.name == "min" else larger
    return of_one_type((lambda a, b: larger(choose(a, b), 0)) if op.has("relu") else choose, op.type)


_PLAIN: dict[str, Callable[..., Lanes]] = {
    "abs": abs,
    "neg": operator.neg,
    "sad": lambda a, b, c: larger(a, b) - smaller(a, b) + c,
    "cnot": lambda a: (a == 0).resized(a.bits),
    "brev": lambda a: a.call("bitreverse"),
    # What `atom` does with the old value and its operands.
    "inc": lambda old, b: where(old >= b, 0, old + 1),
    "dec": lambda old, b: where((old == 0) | (old > b), b, old - 1),
}


@on_integers(*_PLAIN)
def _plain(op: Opcode) -> Semantics:
    return of_one_type(_PLAIN[op.name], op.type)


@on_integers(*LOGIC, "not")
def _logic(op: Opcode) -> Semantics:
    return of_one_type(LOGIC.get(op.name, operator.invert), op.type, moves=(0, 1))


@on_integers("lop3")
def _logic_of_three(op: Opcode) -> Semantics:
    """Bit 4a + 2b + c of the last operand."""

    def look_up(a: Lanes, b: Lanes, c: Lanes, truths: Lanes) -> Lanes:
        rows = (
            -(truths >> row & 1) & (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            for row in range(8)
        )
        return reduce(operator.or_, rows)

    return of_one_type(look_up, "b32", moves=(0, 1, 2))


@on_integers("shl", "shr")
def _shift(op: Opcode) -> Semantics:
    return Semantics(shifted_left if op.name == "shl" else shifted_right, (op.type,), (op.type, "u32"), moves=(0,))


@on_integers("shf")
def _funnel_shift(op: Opcode) -> Semantics:
    is_left, wraps = op.which("l", "r") == "l", op.which("wrap", "clamp") == "wrap"

    def shift(low: Lanes, high: Lanes, count: Lanes) -> Lanes:
        count = count & 31 if wraps else smaller(count, 32)
        return (_joined(low, high) >> (32 - count if is_left else count).resized(64)).resized(32)

    return of_one_type(shift, "b32", moves=(0, 1))


@on_integers("prmt")
def _permute(op: Opcode) -> Semantics:
    """`prmt`. Each of four nibbles picks a byte of the eight, and its top bit asks for that byte's sign instead."""
    mode = op.which(*_PERMUTATIONS)

    def permute(low: Lanes, high: Lanes, selectors: Lanes) -> Lanes:
        if mode:
            packed = sum(each << 16 * at for at, each in enumerate(_PERMUTATIONS[mode]))
            selectors = (packed >> ((selectors & 3) * 16).resized(64)).resized(32)
        result = low.like(0)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = where(selector & 4 != 0, high, low) >> (selector & 3) * 8 & 0xFF
            result |= where(selector & 8 != 0, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    return of_one_type(permute, "b32", moves=(0, 1))


@on_integers("popc", "clz")
def _count(op: Opcode) -> Semantics:
    name = "ctpop" if op.name == "popc" else "ctlz"
    return Semantics(lambda a: a.call(name, flag=name == "ctlz").resized(32), ("u32",), (op.type,))


@on_integers("bfind")
def _find(op: Opcode) -> Semantics:
    gives_a_shift = op.has("shiftamt")

    def find(a: Lanes) -> Lanes:
        a = where(a < 0, ~a, a)
        zeros = a.call("ctlz", flag=True).resized(32)
        return where(a == 0, -1, zeros if gives_a_shift else a.bits - 1 - zeros)

    return Semantics(find, ("u32",), (op.type,))


@on_integers("fns")
def _find_nth(op: Opcode) -> Semantics:
    def find(mask: Lanes, base: Lanes, offset: Lanes) -> Lanes:
        found, left, step = base.like(-1), larger(abs(offset), 1), clamped(offset, -1, 1).signed(False)
        for distance in range(32):
            place = base + step * distance
            is_set = shifted_right(mask, place) & 1 != 0
            left -= is_set.resized(32)
            found = where(is_set & (left == 0), place, found)
        return found

    return Semantics(find, ("b32",), ("b32", "u32", "s32"))


@on_integers("bfe")
def _extract(op: Opcode) -> Semantics:
    def extract(a: Lanes, start: Lanes, length: Lanes) -> Lanes:
        unused = a.bits - smaller(length & 0xFF, a.bits)
        return where(unused == a.bits, 0, shifted_right(shifted_left(shifted_right(a, start & 0xFF), unused), unused))

    return Semantics(extract, (op.type,), (op.type, "u32"), moves=(0,))


@on_integers("bfi")
def _insert(op: Opcode) -> Semantics:
    def insert(a: Lanes, b: Lanes, start: Lanes, length: Lanes) -> Lanes:
        mask = shifted_left(~shifted_left(a.like(-1), length & 0xFF), start & 0xFF)
        return b & ~mask | shifted_left(a, start & 0xFF) & mask

    return Semantics(insert, (op.type,), (op.type, op.type, "u32"), moves=(0, 1))


def _counting(op: Opcode) -> Callable[[Lanes], Lanes]:
    return (lambda count: count & 31) if op.which("wrap", "clamp") == "wrap" else lambda count: smaller(count, 32)


@on_integers("szext")
def _extend(op: Opcode) -> Semantics:
    counted = _counting(op)

    def extend(a: Lanes, bits: Lanes) -> Lanes:
        unused = 32 - counted(bits)
        return where(unused == 32, 0, shifted_right(shifted_left(a, unused), unused))

    return Semantics(extend, (op.type,), (op.type, "u32"), moves=(0,))


@on_integers("bmsk")
def _mask(op: Opcode) -> Semantics:
    counted = _counting(op)
    return of_one_type(lambda at, bits: shifted_left(~shifted_left(at.like(-1), counted(bits)), counted(at)), "b32")


@on_integers("dp4a", "dp2a")
def _dot_of_bytes(op: Opcode) -> Semantics:
    count, first = int(op.name[2]), 2 * (op.which("lo", "hi") == "hi")

    def part(x: Lanes, at: int, bits: int) -> Any:
        return x << 32 - bits * (at + 1) >> 32 - bits

    def dot(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return sum((part(a, at, 32 // count) * part(b, first + at, 8) for at in range(count)), c)

    return Semantics(dot, ("b32",), (op.types[0], op.type, "b32"))


@on_integers("cas")
def _compare_and_swap(op: Opcode) -> Semantics:
    """What `atom.cas` stores."""
    return of_one_type(lambda old, expected, new: where(old == expected, new, old), op.type, moves=(0, 2))

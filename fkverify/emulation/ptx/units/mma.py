"""`mma` and `wmma`, the products of one warp. The manual's section 9.7.14."""

from __future__ import annotations

import ctypes
from functools import cache, partial

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.assembling import Address, Assembler
from fkverify.emulation.ptx.elements import Elements
from fkverify.emulation.ptx.engine.state import LANES, WORD, Do, MatrixPlan
from fkverify.emulation.ptx.lowering import memory, warps
from fkverify.emulation.ptx.opcodes import FLOATS, Opcode, bits_of
from fkverify.emulation.ptx.steps import Register, RegisterValue
from fkverify.emulation.ptx.units import plans, products
from fkverify.emulation.ptx.units.calls import UnitCall

Shape = tuple[int, ...]  # m, n and k
_SHAPE = r"m(\d+)n(\d+)k(\d+)"
_KINDS = ("kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4")


def _operand(call: UnitCall, number: int, kind: str, is_padded: bool, which: str, rows: int, columns: int) -> Elements:
    """An operand as a matrix.

    With `is_padded`, an element of 4 or 6 bits has a byte, and one of 4 lies in its bits 2 to 5.
    """
    matrix = products.gathered(call, number, which, "b8" if is_padded else kind, rows, columns)
    return matrix._replace(type=kind, data=matrix.data >> 2 & 0xF if is_padded and kind == "e2m1" else matrix.data)


def _scales(call: UnitCall, kind: str, count: int) -> list[Elements]:
    """The block scales of A and B. Each quad's chosen threads hold those of its rows of A, and of its column of B."""
    found = []
    for number, lanes in ((4, 4 * (np.arange(16) % 8) + np.arange(16) // 8), (6, 4 * np.arange(8))):
        byte, thread = (call.get(number + 1, piece=piece) & 0xFFFF for piece in (0, 1))
        chosen = lanes + thread * (2 if number == 4 else 1)
        found.append(
            call.elements(number, kind).changed(lambda x, at=chosen, first=byte: x[0, at, first : first + count])
        )
    return found


def _multiply(
    shape: Shape, kinds: list[str], is_padded: bool, saturates: bool, scale_count: int, call: UnitCall
) -> None:
    m, n, k = shape
    a, b = _operand(call, 1, kinds[1], is_padded, "a", m, k), _operand(call, 2, kinds[2], is_padded, "b", k, n)
    c = _operand(call, 3, kinds[3], False, "c", m, n)
    if scale_count:
        d = products.multiply_scaled(call, a, b, c, _scales(call, kinds[4], scale_count), is_fp4=not is_padded)
    else:
        d = products.multiply(call, a, b, c, kinds[0], saturates)
    products.scatter(call, 0, d, m)


@cache
def _plan(depth: int, a_kind: str, b_kind: str, arch: str) -> tuple[MatrixPlan, list[plans.ElementOffsets]]:
    """Of the transposed product, with the arrays that it points to. The step's words are those of D, A, B and C."""

    def offsets(which: str, kind: str, rows: int, columns: int, first_word: int) -> plans.ElementOffsets:
        lane, element = np.divmod(products.order_of(which, kind, rows, columns)[1], rows * columns // LANES)
        word, byte = np.divmod(element * bits_of(kind) // 8, 4)
        return plans.ElementOffsets.of((WORD * (first_word + word) + 4 * lane + byte).reshape(rows, columns).T)

    of_b = depth * bits_of(a_kind) // 128  # words; A has twice as many
    arrays = [
        offsets("b", b_kind, depth, 8, 4 + 2 * of_b),
        offsets("a", a_kind, 16, depth, 4),
        offsets("c", "f32", 16, 8, 4 + 3 * of_b),
        offsets("c", "f32", 16, 8, 0),
    ]
    plan = plans.new(8, 16, depth, b_kind, a_kind, arch)
    plan.left, plan.right, plan.addend, plan.result = (each.address for each in arrays)
    return plan, arrays


def _emit(out: Assembler, shape: Shape, kinds: list[str], values: list[RegisterValue], saturates: bool = False) -> None:
    """Emits an `mma`. `values` are D, A, B and C."""
    unit = partial(_multiply, shape, kinds, False, saturates, 0)
    if shape[:2] == (16, 8) and kinds[0] == kinds[3] and plans.serve(*kinds[:3]):
        plan, _ = _plan(shape[2], kinds[1], kinds[2], out.hardware.name)
        if [len(value.words) for value in values] != [4, *(shape[2] * bits_of(kinds[1]) // n for n in (64, 128)), 4]:
            raise ValueError("its operands have other sizes")
        out.unit(unit, *values, results=1, do=Do.MMA, number=ctypes.addressof(plan))
    else:
        out.unit(unit, *values, results=1)


def _by_way_of_fp16(out: Assembler, shape: Shape, kinds: list[str], values: list[RegisterValue]) -> None:
    """Emits an fp8 `mma` as ptxas does where only a warp group has one: two products in fp16, and then C is added."""
    total = RegisterValue(tuple(Register(32) for _ in values[0].pieces))
    for half in (0, 1):
        halves = [RegisterValue(tuple(Register(32) for _ in value.pieces)) for value in values[1:3]]
        for kind, value, converted in zip(kinds[1:], values[1:], halves, strict=False):
            for piece, goal in zip(value.pieces, converted.pieces, strict=True):
                out.compute("shr.b32", pair := out.temporary(), RegisterValue((piece,)), 16 * half)
                out.compute(f"cvt.rn.f16x2.{kind}x2", RegisterValue((goal,)), pair)
        before = total if half else RegisterValue((out.constant(0),) * len(total.pieces))
        _emit(out, (*shape[:2], shape[2] // 2), [kinds[0], "f16", "f16", kinds[3]], [total, *halves, before])
    for goal, part, addend in zip(values[0].pieces, total.pieces, values[3].pieces, strict=True):
        out.compute(
            f"add.rn.{'f32' if kinds[0] == 'f32' else 'f16x2'}",
            RegisterValue((goal,)),
            RegisterValue((part,)),
            RegisterValue((addend,)),
        )


@table.lowers("mma")
def _mma(out: Assembler, op: Opcode, *operands: str) -> None:
    op.has("sync", "aligned", "row", "col", "rn")
    shape, kinds, family, core = op.numbers(_SHAPE), op.types, op.which(*_KINDS), out.hardware.tensor_core
    op.require(shape and len(kinds) >= 4 and "b1" not in kinds and (shape, kinds[1]) != ((8, 8, 4), "f16"))
    values = [out.value(text, kinds[3] if at == 3 else "b32") for at, text in enumerate(operands)]
    warps.meet(out)
    if op.has("block_scale"):
        (count,) = op.numbers(r"scale_vec::(\d)X") or (2 if family == "kind::mxf4" else 1,)
        out.unit(partial(_multiply, shape, kinds, family == "kind::mxf8f6f4", False, count), *values, results=1)
    elif family:
        out.unit(partial(_multiply, shape, kinds, True, False, 0), *values, results=1)
    elif kinds[1] in FLOATS and bits_of(kinds[1]) == 8 and core.fp8_needs_warp_groups:
        _by_way_of_fp16(out, shape, kinds, values)
    else:
        op.require(kinds[1] not in FLOATS or bits_of(kinds[1]) > 8 or "fp8" in core.steps)
        _emit(out, shape, kinds, values, op.has("satfinite"))


def _wmma_places(which: str, kind: str, shape: Shape) -> tuple[Array, Array]:
    """A fragment is those of its `mma`s, one after another. That is the GPU's own layout for 16 x 16."""
    m, n, k = shape
    if which == "b":
        row, column = products.places_of_b(kind, k)
        tiles = [(row, column + left) for left in range(0, n, 8)]
    else:
        row, column = products.places_of_a(kind, min(m, 16), k) if which == "a" else products.places_of_c(min(m, 16), n)
        tiles = [(row + top, column) for top in range(0, m, 16)]
    rows, columns = zip(*(np.broadcast_arrays(*tile) for tile in tiles), strict=True)
    return np.concatenate(rows, 1), np.concatenate(columns, 1)


@table.lowers("wmma.load", "wmma.store")
def _wmma_move(out: Assembler, op: Opcode, first: str, second: str, stride: str = "") -> None:
    op.has("sync", "aligned")
    which, shape, is_by_rows, kind = (
        op.which("a", "b", "c", "d"),
        op.numbers(_SHAPE),
        op.which("row", "col") == "row",
        op.type,
    )
    op.require(which and shape and bits_of(kind) >= 8)
    is_load, size = op.name == "wmma.load", bits_of(kind) // 8
    fragment, (base, offset, space) = (
        out.value(first if is_load else second),
        out.address(second if is_load else first, memory.space_of(op)),
    )
    major, minor = _wmma_places(which, kind, shape)[:: 1 if is_by_rows else -1]
    each, pitch = max(1, 4 // size), out.value(stride or int(minor.max()) + 1)
    warps.meet(out)
    for number, register in enumerate(fragment.pieces):  # those of fp16 may be there more than once
        parts = [register] if each == 1 else [Register(8 * size) for _ in range(each)]
        if each > 1 and not is_load:
            out.compute("mov.b32", RegisterValue(tuple(parts)), RegisterValue((register,)))
        for within, part in enumerate(parts):
            at = (number * each + within) % major.shape[1]
            along, across = (RegisterValue((out.constant(tuple(x[:, at].tolist())),)) for x in (major, minor))
            out.compute("mad.lo.u32", index := out.temporary(), along, pitch, across)
            out.compute(
                "mad.wide.u32",
                address := out.temporary(64),
                index,
                size,
                RegisterValue((base[0][0], *(() if base[0][0].bits == 64 else (base[1][0],)))),
            )
            memory.access(
                out,
                Do.LOAD if is_load else Do.STORE,
                Address(address.words, offset, space),
                RegisterValue((part,)),
                f"b{8 * size}",
            )
        if each > 1 and is_load:
            out.compute("mov.b32", RegisterValue((register,)), RegisterValue(tuple(parts)))
    warps.meet(out)


@table.lowers("wmma.mma")
def _wmma(out: Assembler, op: Opcode, *operands: str) -> None:
    op.has("sync", "aligned", "row", "col", "rn")
    kinds = op.types if len(op.types) == 4 else [op.types[0], "f16", "f16", op.type]
    m, n, k = op.numbers(_SHAPE)
    op.require(bits_of(kinds[1]) >= 8)
    rows = 8 if kinds[1] in ("f64", "s8", "u8") and m == 8 else 16
    depth = 4 if kinds[1] == "tf32" else k  # ptxas takes TF32 in two halves
    d, a, b, c = (out.value(text, kinds[3] if at == 3 else "b32").pieces for at, text in enumerate(operands))

    def part(
        pieces: tuple[Register, ...], kind: str, elements: int, number: int, blank: Register | None = None
    ) -> RegisterValue:
        """The registers of the n-th `mma`. With `blank`, that stands for the eight rows that it lacks."""
        count = max(1, elements * min(32, bits_of(kind)) // 32 // LANES)
        own = pieces[number * count :][:count]
        if blank is None:
            return RegisterValue(own)
        return RegisterValue(
            tuple(x for register in own for x in (register, blank)) if elements != 64 else (*own, *[blank] * count)
        )

    warps.meet(out)
    zero, spare = (out.constant(0), Register(32)) if m < rows else (None, None)
    for tile in range(max(1, m // 16) * (n // 8)):
        (down, along), size = divmod(tile, n // 8), min(m, 16)
        total = part(c, kinds[3], size * 8, tile, zero)
        for half in range(k // depth):
            left = part(a, kinds[1], size * depth, down * (k // depth) + half, zero)
            right = part(b, kinds[2], depth * 8, along * (k // depth) + half)
            goal = part(d, kinds[0], size * 8, tile, spare)
            _emit(out, (rows, 8, depth), kinds, [goal, left, right, total], op.has("satfinite"))
            total = goal

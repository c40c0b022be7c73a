"""A product of matrices on a tensor core, for every instruction that makes one."""

from __future__ import annotations

from functools import cache, partial

import numpy as np

from fkverify.emulation.arithmetic import tensor_core
from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.arithmetic.tensor_core import Operand
from fkverify.emulation.ptx.elements import Elements
from fkverify.emulation.ptx.engine.state import LANES
from fkverify.emulation.ptx.opcodes import FLOATS, bits_of
from fkverify.emulation.ptx.units.calls import UnitCall
from fkverify.records.architectures import Step, TensorCore

_LANE = np.arange(LANES)[:, None]


def _per_word(kind: str) -> int:
    return max(1, 32 // bits_of(kind))


# Where a lane's elements lie in a warp's matrices: their rows and their columns, by lane and by element.


def places_of_a(kind: str, rows: int, depth: int) -> tuple[Array, Array]:
    word, within = np.divmod(np.arange(rows * depth // LANES), each := _per_word(kind))
    along, down = np.divmod(word, rows // 8)
    return _LANE // 4 + 8 * down, (4 * along + _LANE % 4) * each + within


def places_of_b(kind: str, depth: int) -> tuple[Array, Array]:
    columns, rows = places_of_a(kind, 8, depth)
    return rows, columns


def places_of_c(rows: int, columns: int) -> tuple[Array, Array]:
    pair, within = np.divmod(np.arange(rows * columns // LANES), 2)
    along, down = np.divmod(pair, rows // 8)
    return _LANE // 4 + 8 * down, 8 * along + 2 * (_LANE % 4) + within


@cache
def order_of(which: str, kind: str, rows: int, columns: int) -> tuple[Array, Array]:
    """The flat place in the matrix of each of a warp's elements, and the element of each place."""
    row, column = (
        places_of_b(kind, rows)
        if which == "b"
        else places_of_a(kind, rows, columns)
        if which == "a"
        else places_of_c(rows, columns)
    )
    places = (row * columns + column).ravel()
    return places, np.argsort(places)


def in_registers(call: UnitCall, operand: int, which: str, kind: str, rows: int, columns: int) -> tuple[Array, Array]:
    """Where a matrix's elements lie in its warps' registers, in pieces of a word at most; and where their tags do."""
    known = call.step.kept = call.step.kept or {}
    if (operand, which) not in known:
        size, (_, elements) = bits_of(kind) // 8, order_of(which, kind, rows, columns)
        lane, element = np.divmod(elements[:, None], rows * columns // LANES)
        word, byte = np.divmod(element * size + np.arange(size), 4)
        warps = np.arange(len(call.group()))[:, None, None] * call.run.program.words
        word = call.places(operand)[word] + warps
        pieces = (4 * (LANES * word + lane) + byte)[..., :: min(size, 4)] // min(size, 4)
        known[operand, which] = [
            x.reshape(-1, columns, x.shape[-1]) for x in (pieces, LANES * (4 * word + byte) + lane)
        ]
    return known[operand, which]  # type: ignore[no-any-return]


def gathered(call: UnitCall, operand: int, which: str, kind: str, rows: int, columns: int) -> Elements:
    """The matrix "a", "b" or "c", of which each warp holds `rows` rows."""
    if (each := 8 // bits_of(kind)) > 1:  # neighbours along the sum share a byte
        turned = (lambda x: x.swapaxes(0, 1)) if which == "b" else np.asarray
        shape = (rows // each, columns) if which == "b" else (rows, columns // each)
        _, data, tags = gathered(call, operand, which, "b8", *shape).changed(lambda x: turned(x)[..., 0])
        return Elements.from_bytes(kind, data, tags).changed(turned)
    (places, of_tags), (registers, tags) = in_registers(call, operand, which, kind, rows, columns), call.files()
    data = registers.view(f"u{min(4, bits_of(kind) // 8)}").take(places).view(np.uint8)
    return Elements(kind, data, tags if tags is None else tags.take(of_tags))


def scatter(call: UnitCall, operand: int, matrix: Elements, rows: int) -> None:
    """An accumulator, to its registers."""
    piece = f"u{min(4, matrix.data.shape[-1])}"
    (places, of_tags), (registers, tags) = (
        in_registers(call, operand, "c", matrix.type, rows, matrix.data.shape[1]),
        call.files(),
    )
    registers.view(piece)[places] = matrix.data.view(piece)
    if tags is not None:
        tags[of_tags] = 0 if matrix.tags is None else matrix.tags


def zeros(kind: str, rows: int, columns: int) -> Elements:
    return Elements.of(kind, np.zeros((rows, columns), np.float32))


def negated(matrix: Elements) -> Elements:
    """Every follower reads a float's sign from its bits."""
    data, kind = matrix.data.copy(), FLOATS[matrix.type]
    data[..., -1] ^= 1 << min(7, kind.exponent_bits + kind.fraction_bits)
    return matrix._replace(data=data)


def step_of(core: TensorCore, kind: str) -> Step:
    return core.steps["tf32" if kind == "tf32" else "16 bits" if bits_of(kind) == 16 else "fp8"]


def least_normal(kind: str) -> float:
    return float(2.0 ** FLOATS[kind].least_exponent)


def _of_floats(
    core: TensorCore, kinds: tuple[str, str, str], scales: list[Array], a: Array, b: Array, c: Array
) -> Array:
    left, right = Operand.of(a, least_normal(kinds[0])), Operand.of(b, least_normal(kinds[1]))
    if scales:  # powers of 2
        left, right = (
            Operand(x.values * scale, x.binades * scale) for x, scale in zip((left, right), scales, strict=True)
        )
    return tensor_core.accumulate(left, right, c, step_of(core, kinds[0]), core, kinds[2])


def _of_integers(saturates: bool, a: Array, b: Array, c: Array) -> Array:
    total = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64) + c
    return total.clip(-(2**31), 2**31 - 1) if saturates else total


def multiply(call: UnitCall, a: Elements, b: Elements, c: Elements, result: str, saturates: bool = False) -> Elements:
    """`a @ b + c`."""
    if result == "f64":
        on_a_gpu = tensor_core.multiply_add
    elif result == "s32":
        on_a_gpu = partial(_of_integers, saturates)  # type: ignore[assignment]
    else:
        on_a_gpu = partial(_of_floats, call.run.job.hardware.tensor_core, (a.type, b.type, result), [])  # type: ignore[assignment]
    return call.run.follower.compute(call.pc, "dot", (a, b, c), on_a_gpu, result)


def multiply_scaled(
    call: UnitCall, a: Elements, b: Elements, c: Elements, scales: list[Elements], is_fp4: bool
) -> Elements:
    """A product with block scales.

    `scales` have one for each row of `a` or column of `b`, and each block along the sum.
    """
    follower, depth = call.run.follower, a.data.shape[1]
    spread = [each.changed(lambda x: x.repeat(depth // x.shape[1], 1)) for each in scales]
    of_a, of_b = (each.values() for each in spread)
    factors, spread[1] = (a.values(), b.values()), spread[1].changed(lambda x: x.swapaxes(0, 1))

    def on_a_gpu(scaled_a: Array, scaled_b: Array, total: Array) -> Array:
        if is_fp4:
            least = least_normal(scales[0].type) / (2 if scales[0].type == "ue8m0" else 1)
            return tensor_core.accumulate_fp4(
                factors[0], factors[1].T, Operand.of(of_a, least), Operand.of(of_b, least), total
            )
        kinds = a.type, b.type, "f32"
        return _of_floats(
            call.run.job.hardware.tensor_core,
            kinds,
            [of_a.astype(np.float64), of_b.T.astype(np.float64)],
            *factors,
            total,
        )

    scaled = [follower.compute(call.pc, "mul", pair, np.multiply, "f32") for pair in zip((a, b), spread, strict=True)]
    return follower.compute(call.pc, "dot", (*scaled, c), on_a_gpu, "f32")

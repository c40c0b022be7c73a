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
    """For each of a warp's elements, its flat place in the matrix; and for each place, its element."""
    row, column = (
        places_of_b(kind, rows)
        if which == "b"
        else places_of_a(kind, rows, columns)
        if which == "a"
        else places_of_c(rows, columns)
    )
    places = (row * columns + column).ravel()
    return places, np.argsort(places)


def gathered(fragments: Elements, which: str, rows: int, columns: int) -> Elements:
    """The matrix of which each warp holds `rows` rows."""
    _, elements = order_of(which, fragments.type, rows, columns)

    def gather(x: Array) -> Array:
        items = np.ascontiguousarray(x).reshape(len(x), -1).view(f"V{x.shape[-1] * x.itemsize}")
        return items.take(elements, 1).view(x.dtype).reshape(-1, columns, x.shape[-1])

    return fragments.changed(gather)


def scattered(matrix: Elements, rows: int) -> Elements:
    """An accumulator's fragments."""
    places, _ = order_of("c", matrix.type, rows, matrix.data.shape[1])

    def scatter(x: Array) -> Array:
        items = np.ascontiguousarray(x).reshape(len(x) // rows, -1).view(f"V{x.shape[-1] * x.itemsize}")
        return items.take(places, 1).view(x.dtype).reshape(len(items), LANES, -1, x.shape[-1])

    return matrix.changed(scatter)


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
    """`scales` have one for each row of `a` or column of `b`, and each block along the sum."""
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

"""`tl.dot` and `tl.dot_scaled`: which instructions Triton picks for them on each GPU. `tensor_core` runs those."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fkverify import work
from fkverify.emulation.arithmetic import tensor_core
from fkverify.emulation.arithmetic.formats import Array, Function, expand, round_to, smallest_normal, stored, unsigned
from fkverify.emulation.arithmetic.tensor_core import Operand
from fkverify.emulation.ir.ttir import Operation, Type
from fkverify.emulation.triton.lowering import Lowering
from fkverify.records.architectures import HardwareModel

_GROUP_ROWS, _GROUP_WARPS = 64, 4  # the least that a warp group's instruction takes
_LEAST_COLUMNS, _FP8_STEP = 16, 32
_REGISTER_BYTES, _PLACES = 4, 8
_SCALED_ROWS = 128  # the least that the block-scaled instruction takes
_FP4_VALUES = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_SCALE_BIAS, _SCALE_NAN = 127, 255  # an integer scale is a bare exponent field


def _fits_a_warp_group(result: Type, warps: int) -> bool:
    rows, columns = result.shape[-2:]
    return len(result.shape) == 2 and rows >= _GROUP_ROWS and columns >= _LEAST_COLUMNS and warps >= _GROUP_WARPS


def _in_stretches(product: Function, length: int, a: Array, b: Array, accumulator: Array) -> Array:
    """The tensor core sums each stretch from 0, and fp32 adds them up."""
    for start in range(0, a.shape[-1], length):
        stretch = slice(start, start + length)
        accumulator = accumulator + product(a[..., stretch], b[..., stretch, :], np.zeros((1, 1), np.float32))
    return accumulator


def _as_fed(a: Array, b: Array, element_bytes: int, run: int) -> tuple[Array, Array]:
    """The operands, with the terms of the sum in the order in which NVIDIA's instruction for one warp gets them.

    It takes one register from each of 8 places. If each place holds a `run` of more neighbours than fill a register,
    the first instruction gets every run's first register, and so on.
    """
    depth, per_register = a.shape[-1], _REGISTER_BYTES // element_bytes
    if run <= per_register or depth < _PLACES * run:
        return a, b
    order = np.arange(depth).reshape(-1, _PLACES, run // per_register, per_register).swapaxes(1, 2).ravel()
    return a[..., order], b[..., order, :]


def _run(op: Operation, hardware: HardwareModel, lowering: Lowering) -> int:
    return 0 if hardware.is_amd else lowering.runs.get(op.text, 0)


def dot(op: Operation, hardware: HardwareModel, lowering: Lowering) -> Function:
    a_type, b_type, result, warps = op.types[0], op.types[1], op.types[-1], lowering.warps
    core, is_fp8 = hardware.tensor_core, a_type.element.startswith("f8")
    is_limited = is_fp8 and core.limits_imprecise_sums and result.element == "f32"
    limit = int(op.attribute("maxNumImpreciseAcc", "0"))
    if core.fp8_needs_warp_groups and (not _fits_a_warp_group(result, warps) or (is_limited and limit < _FP8_STEP)):
        core, is_limited = replace(core, fp8_formats=()), False
    product: Function = partial(
        tensor_core.dot,
        element=a_type.element,
        b_element=b_type.element,
        result=result.element,
        precision=op.attribute("inputPrecision", "ieee"),
        core=core,
    )
    if is_limited and limit <= a_type.shape[-1]:
        product = partial(_in_stretches, product, -(-limit // _FP8_STEP) * _FP8_STEP)
    fed_as = "f16" if is_fp8 and a_type.element not in core.fp8_formats else a_type.element
    as_fed = partial(_as_fed, element_bytes=stored(fed_as).itemsize, run=_run(op, hardware, lowering))

    def multiply(a: Array, b: Array, accumulator: Array) -> Array:
        total = product(*as_fed(expand(a, a_type), expand(b, b_type)), accumulator)
        work.spend(total.size * a_type.shape[-1] * work.TILE_PRODUCT)
        return total

    return multiply


class Scaled(NamedTuple):
    """An operand of `tl.dot_scaled`. Both arrays have the products along their last axis."""

    values: Array
    scales: Array  # one for each value, in fp64
    least_normal: float  # of the values' format
    least_normal_scale: float


def unpacked_fp4(pairs: Array, axis: int) -> Array:
    """Two fp4 values from each byte, the low one first."""
    pairs = np.moveaxis(unsigned(pairs), axis, -1)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)
    return np.moveaxis(_FP4_VALUES[codes], -1, axis)


def scaled_operands(op: Operation, *args: Array) -> list[Scaled]:
    """The left and the right one."""
    given = zip(args, op.types, strict=True)
    operands = []
    for side, text in zip(("lhs", "rhs"), op.text.split(","), strict=False):
        values, kind = next(given)
        values = expand(values, kind) if side == "lhs" else expand(values, kind).swapaxes(-1, -2)
        if is_fp4 := op.attribute(side) == "e2m1":
            values = unpacked_fp4(values, -1 if op.attribute(f"{side}_k_pack", "true") == "true" else -2)
        scales, least_scale = np.ones((1,) * values.ndim), 2.0**-_SCALE_BIAS
        if " scale " in text:
            scales, scale_kind = next(given)
            scales = expand(scales, scale_kind)
            if scale_kind.element == "i8":
                fields = unsigned(scales).astype(np.int32)
                scales = np.where(fields == _SCALE_NAN, np.nan, np.ldexp(1.0, fields - _SCALE_BIAS))
            else:
                scales, least_scale = np.abs(scales.real.astype(np.float64)), smallest_normal(scale_kind.element)
        scales = np.repeat(scales, values.shape[-1] // scales.shape[-1], -1)
        operands.append(Scaled(values, scales, 1.0 if is_fp4 else smallest_normal(kind.element), least_scale))
    return operands


def _scaled_in(x: Scaled, element: str, is_fast: bool, keeps_least: bool) -> Array:
    """Triton shifts a scale's field into a float's, so unless it is careful the least is 0 and NaN is infinite."""
    scales = x.scales if keeps_least else np.where(x.scales == 2.0**-_SCALE_BIAS, 0, x.scales)
    scales = np.where(np.isnan(scales), np.inf, scales) if is_fast else scales
    return round_to(x.values * round_to(scales, element), element)


def _scaled_exactly(x: Scaled) -> Operand:
    values, binades = Operand.of(x.values, x.least_normal)
    return Operand(values * x.scales, binades * np.nan_to_num(x.scales, nan=1))


def dot_scaled(op: Operation, hardware: HardwareModel, lowering: Lowering) -> Function:
    """`tl.dot_scaled`.

    Only Blackwell scales in its tensor core. Elsewhere the operands are scaled in 16 bits, for a plain product.
    """
    core, formats, result = hardware.tensor_core, {op.attribute("lhs"), op.attribute("rhs")}, op.types[-1]
    has_scales = len(op.operands) == 5
    if core.fp8_needs_warp_groups:
        fits = _fits_a_warp_group(result, lowering.warps) and result.shape[0] >= _SCALED_ROWS
    else:  # Triton does not mix fp4 with fp8 in one warp's instruction
        fits = len(formats) == 1 or "e2m1" not in formats
    is_native = core.scales_blocks and fits and has_scales and formats.isdisjoint(("bf16", "fp16"))
    element, is_fast = "f16" if "fp16" in formats else "bf16", op.attribute("fastMath", "false") == "true"

    def run(*args: Array) -> Array:
        (a, b), accumulator = scaled_operands(op, *args), args[-1]
        if not is_native:
            left, right = (_scaled_in(x, element, is_fast, lowering.keeps_least_scale) for x in (a, b))
            left, right = _as_fed(left, right.swapaxes(-1, -2), stored(element).itemsize, _run(op, hardware, lowering))
            return tensor_core.dot(left, right, accumulator, element, result.element, "ieee", core)
        if formats == {"e2m1"}:
            of_a, of_b = (Operand.of(x.scales.astype(np.float32), x.least_normal_scale) for x in (a, b))
            return tensor_core.accumulate_fp4(a.values, b.values, of_a, of_b, accumulator)
        columns = Operand(*(x.swapaxes(-1, -2) for x in _scaled_exactly(b)))
        return tensor_core.accumulate(_scaled_exactly(a), columns, accumulator, core.steps["fp8"], core)

    return run

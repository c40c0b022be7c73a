"""Products that the engine does in place. It takes the usual ones, in a run that follows no tags."""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from fkverify.emulation.arithmetic import tensor_core
from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx.elements import values_by_bits
from fkverify.emulation.ptx.engine.state import MatrixPlan, Request
from fkverify.emulation.ptx.opcodes import bits_of
from fkverify.emulation.ptx.units import products, swizzles
from fkverify.emulation.ptx.units.calls import UnitCall
from fkverify.emulation.ptx.units.swizzles import CHUNK
from fkverify.records import architectures

_OPERANDS = ("tf32", "f16", "bf16", "e4m3", "e5m2")
_MULTIPLY = int(Request.MULTIPLY)


class ElementOffsets(NamedTuple):
    """Where each element of a matrix lies, in bytes."""

    array: Array
    address: int  # of the array

    @staticmethod
    def of(offsets: Array) -> ElementOffsets:
        return ElementOffsets(array := np.ascontiguousarray(offsets, np.int32), array.ctypes.data)


def serve(result: str, left: str, right: str) -> bool:
    return result == "f32" and left in _OPERANDS and right in _OPERANDS


@cache
def _values_and_binades(kind: str) -> Array:
    return np.stack(tensor_core.Operand.of(values_by_bits(kind), products.least_normal(kind)), 1).astype(np.float32)


def new(rows: int, columns: int, depth: int, left: str, right: str, arch: str) -> MatrixPlan:
    """With no places yet."""
    core = architectures.load(arch).hardware.tensor_core
    step = products.step_of(core, left)
    plan = MatrixPlan(rows, columns, depth, min(depth, step.products), bits=bits_of(left), sign=1)
    if left != "tf32":
        plan.left_values, plan.right_values = (_values_and_binades(kind).ctypes.data for kind in (left, right))
    plan.last_bit, plan.least_binade, (plan.result_bit, _, _) = tensor_core.truncation(step, core, "f32")
    return plan


_of_units = cache(new)


@lru_cache(maxsize=1 << 10)
def in_shared(descriptor: int, kind: str, outer: int, is_transposed: bool, is_right: bool) -> ElementOffsets:
    """Of an operand that a matrix descriptor describes. The offsets take the way that the bytes' tags would."""
    chunks = swizzles.chunks_of(descriptor, outer, swizzles.ROW_BYTES, is_transposed * bits_of(kind) // 8)
    offsets = chunks.reshape(-1, 1) + np.arange(CHUNK)
    placed = swizzles.operand(kind, offsets.astype(np.uint8), offsets, outer, is_transposed).tags
    assert placed is not None
    return ElementOffsets.of(placed[..., 0].T if is_right else placed[..., 0])


Placed = tuple[int, ElementOffsets]  # with the address that they count from


def multiply(
    call: UnitCall, kinds: tuple[str, str], a: Placed, b: Placed, d: Placed, adds: bool, is_negated: bool
) -> None:
    """D = A B, or D += A B. The accesses must have been checked."""
    (rows, depth), columns = a[1].array.shape, b[1].array.shape[1]
    plan = _of_units(rows, columns, depth, *kinds, call.run.job.hardware.name)
    plan.left_start, plan.right_start, plan.result_start = a[0], b[0], d[0]
    plan.left, plan.right, plan.result, plan.addend = a[1].address, b[1].address, d[1].address, d[1].address * adds
    plan.sign = -1 if is_negated else 1
    call.run.request(_MULTIPLY, ctypes.addressof(plan), call.run.workspace.for_products)


def in_registers(call: UnitCall, operand: int, which: str, kind: str, rows: int, columns: int) -> Placed:
    """As `products.gathered` takes a group's matrix."""
    if (offsets := (call.step.kept or {}).get(("offsets", operand))) is None:
        pieces, _ = products.in_registers(call, operand, which, kind, rows, columns)
        offsets = call.step.kept["offsets", operand] = ElementOffsets.of(pieces[..., 0] * (bits_of(kind) // 8))
    return call.group()[0].registers, offsets

"""Typed views of raw addresses, for compiled code. They cost nothing."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from fkverify.emulation.ptx.engine import state

OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_I32, _I64 = ir.IntType(32), ir.IntType(64)
Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def _numba_type(annotation: Any) -> Any:
    if annotation == tuple[int, int]:
        return types.UniTuple(types.int64, 2)
    return {int: types.int64, bool: types.boolean, type(None): types.none}.get(annotation) or numba.from_dtype(
        np.dtype(annotation)
    )


def _compiler(**options: Any) -> Callable[[Function], Function]:
    def compile_as_annotated(function: Function) -> Function:
        hints = get_type_hints(function)
        returned, arguments = hints.pop("return"), tuple(map(_numba_type, hints.values()))
        signature = arguments if returned is Any else _numba_type(returned)(*arguments)
        return numba.njit(signature, **OPTIONS, **options)(function)  # type: ignore[no-any-return]

    return compile_as_annotated


# A record is passed by its address, and every `int` has 64 bits.
compiled, inlined = _compiler(), _compiler(forceinline=True)


def _pointer(address: Any, context: Any, builder: Any, kind: Any) -> Any:
    return builder.inttoptr(address, context.get_value_type(kind))


def _record(structure: Any) -> Any:
    """`warp_at(address)` is that record, and `warp_at(address, n)` the n-th of an array."""
    kind, size = _numba_type(structure), ctypes.sizeof(structure)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _pointer(builder.add(args[0], builder.mul(args[1], _I64(size))), context, builder, kind)

    at = intrinsic(lambda typing, address, index: (kind(types.int64, types.int64), generate))
    return numba.njit(lambda address, index=0: at(address, index), forceinline=True, **OPTIONS)


step_at, access_at, cell_at, pool_at, node_at, region_at, origin_at = map(
    _record,
    (state.StepRecord, state.AccessRecord, state.ShadowCell, state.Pool, state.Node, state.Region, state.Conflict),
)
barrier_at, block_at, warp_at, cluster_at, machine_at, plan_at = map(
    _record, (state.Barrier, state.BlockRecord, state.Warp, state.Cluster, state.MachineState, state.MatrixPlan)
)


class _Unsigned(types.Type):  # type: ignore[misc]
    """A pointer whose items are read as `int`. Numba would make floats of arithmetic on mixed signs."""

    def __init__(self, bits: int) -> None:
        self.item = ir.IntType(bits)
        super().__init__(f"unsigned{bits}*")


register_model(_Unsigned)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.item.as_pointer()))


@intrinsic
def _item(typing: Any, items: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.load(builder.gep(args[0], [args[1]])), _I64)

    return types.int64(items, types.int64), generate


@intrinsic
def _set_item(typing: Any, items: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(builder.trunc(args[2], items.item), builder.gep(args[0], [args[1]]))
        return context.get_dummy_value()

    return types.none(items, types.int64, types.int64), generate


@overload(operator.getitem)
def _getting(items: Any, index: Any) -> Any:
    def get(items: Any, index: Any) -> Any:
        return _item(items, index)

    return get if isinstance(items, _Unsigned) else None


@overload(operator.setitem)
def _setting(items: Any, index: Any, value: Any) -> Any:
    def put(items: Any, index: Any, value: Any) -> Any:
        _set_item(items, index, value)

    return put if isinstance(items, _Unsigned) else None


def _array(kind: Any) -> Any:
    """`u32(address)` is an array that starts there, and has no end."""
    return intrinsic(
        lambda typing, address: (
            kind(types.int64),
            lambda context, builder, _, args: _pointer(args[0], context, builder, kind),
        )
    )


u8, u16, u32 = (_array(_Unsigned(bits)) for bits in (8, 16, 32))
i32, i64, f32, f64 = (_array(types.CPointer(kind)) for kind in (types.int32, types.int64, types.float32, types.float64))


@intrinsic
def shaped(typing: Any, items: Any, shape: Any) -> Any:
    """An array on a pointer. `numba.carray` would need the runtime that this code does without."""
    kind = types.Array(items.dtype, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, sizes = context.make_array(kind)(context, builder), cgutils.unpack_tuple(builder, args[1])
        strides = [_I64(items.dtype.bitwidth // 8)]
        for size in sizes[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        context.populate_array(array, data=args[0], shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
        return array._getvalue()

    return kind(items, types.UniTuple(types.int64, len(shape))), generate


@intrinsic(prefer_literal=True)
def doubles_on_the_stack(typing: Any, count: Any) -> Any:
    """LLVM knows that nothing else points there, so it can vectorise short loops over them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, ir.DoubleType(), count.literal_value)

    return types.CPointer(types.float64)(count), generate


@intrinsic
def address_of(typing: Any, record: Any) -> Any:
    return types.int64(record), lambda context, builder, signature, args: builder.ptrtoint(args[0], _I64)


@intrinsic
def lanes_not_zero(typing: Any, word: Any) -> Any:
    """A mask, of the word at that address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_I32, state.LANES)
        lanes = builder.load(builder.inttoptr(args[0], vector.as_pointer()), align=4)
        return builder.zext(builder.bitcast(builder.icmp_unsigned("!=", lanes, vector(None)), _I32), _I64)

    return types.int64(types.int64), generate


@intrinsic
def lanes_equal(typing: Any, word: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_I32, state.LANES)
        lanes = builder.load(builder.inttoptr(args[0], vector.as_pointer()), align=4)
        first = builder.insert_element(vector(ir.Undefined), builder.trunc(args[1], _I32), _I32(0))
        wanted = builder.shuffle_vector(first, first, vector([0] * state.LANES))
        return builder.zext(builder.bitcast(builder.icmp_unsigned("==", lanes, wanted), _I32), _I64)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def lowest(typing: Any, mask: Any) -> Any:
    """The number of its lowest bit."""
    return types.int64(types.int64), lambda context, builder, signature, args: builder.cttz(args[0], ir.IntType(1)(0))


@intrinsic
def count_of(typing: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def call_handler(typing: Any, handler: Any, registers: Any, words: Any, mask: Any, machine: Any, tags: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_I64, _I64, _I32, _I64, _I64])
        given = [args[1], args[2], builder.trunc(args[3], _I32), args[4], args[5]]
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), given)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 6), generate


@inlined
def fill(address: int, count: int, value: int) -> None:
    """Sets `count` numbers of 32 bits."""
    words = u32(address)
    for at in range(count):
        words[at] = value


@inlined
def word_of(w: state.Warp, step: state.StepRecord, at: int) -> int:
    """The address of one of a step's words, in a warp."""
    return w.registers + i32(step.words)[at]


@inlined
def tags_of(w: state.Warp, step: state.StepRecord, at: int) -> int:
    """The address of that word's four rows of tags."""
    return w.tags + 4 * i32(step.words)[at]

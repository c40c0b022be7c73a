"""SwiGLU in CuTe DSL. `_triton` derives the arithmetic; this gives the same bits for less of the host's time.

A thread takes 16 bytes of one row of each tensor: in one access if all rows are aligned and these are whole, and
otherwise element by element. That is decided as the kernel runs, so each dtype is compiled once.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from fkverify.kernels import _host, _math
from fkverify.kernels._cute_math import Arithmetic, Pair, add_exponents, each, where_negative
from fkverify.kernels.swiglu._matrix import Geometry, Scalars
from fkverify.kernels.swiglu._triton import SATURATED

_THREADS = 128
_PACKED = ("sm_100", "sm_103")
_ELEMENTS = {torch.float32: cutlass.Float32, torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}


def _sigmoid_parts(f: Arithmetic, x: Pair) -> tuple[Pair, Pair, Pair]:
    t = each("max.NaN.f32", each("neg.f32", each("abs.f32", x)), -SATURATED.value)
    shifted = f.fma(t, _math.LOG2E_HIGH.value, _math.TO_INTEGER.value)
    n = f.add(shifted, -_math.TO_INTEGER.value)
    mantissa = f.exp_over_power(t, n)
    e = f.mul(mantissa, each("ex2.approx.ftz.f32", n))
    r = each("rcp.approx.ftz.f32", f.add(e, 1.0))
    slope = where_negative(x, f.mul(f.add(f.add(t, 1.0), e), r), f.fma(f.mul(each("neg.f32", t), e), r, 1.0))
    exponent = add_exponents(each("mov.b32", shifted, result="r"), -0x4B400000)
    return where_negative(x, f.mul(mantissa, r), r), where_negative(x, exponent, 0, result="r"), slope


def _compute(f: Arithmetic, inputs: Sequence[Pair], scalars: Sequence[Any], from_fp16: bool) -> list[Pair]:
    """[out] of (gate, up), or [d_gate, d_up] of (gate, up, d_out)."""
    s, s_exponent, slope = _sigmoid_parts(f, f.mul(inputs[0], scalars[0]))
    (gate, gate_exponent), (up, up_exponent), *rest = (f.split_exponent(pair, from_fp16) for pair in inputs)
    shared, exponent = f.mul(s, scalars[1]), add_exponents(s_exponent, scalars[2])
    if not rest:
        return [f.times_power(f.mul(f.mul(gate, up), shared), add_exponents(gate_exponent, up_exponent, exponent))]
    shared, exponent = f.mul(rest[0][0], shared), add_exponents(rest[0][1], exponent)
    return [
        f.times_power(f.mul(f.mul(up, slope), shared), add_exponents(up_exponent, exponent)),
        f.times_power(f.mul(gate, shared), add_exponents(gate_exponent, exponent)),
    ]


def _transform(f: Arithmetic, fragments: Sequence[Any], inputs: int, scalars: Sequence[Any]) -> None:
    """Fills the output fragments from the input fragments before them."""
    element, width = fragments[0].element_type, cute.size(fragments[0])
    wide = [fragment.load().to(Float32) for fragment in fragments[:inputs]]
    results = [cute.make_rmem_tensor(width, Float32) for _ in fragments[inputs:]]
    for at in range(0, width, 2):
        pairs = _compute(f, [(values[at], values[at + 1]) for values in wide], scalars, element is cutlass.Float16)
        for result, pair in zip(results, pairs, strict=True):
            result[at], result[at + 1] = pair
    for fragment, result in zip(fragments[inputs:], results, strict=True):
        fragment.store(result.load().to(element))


def _vector(matrix: Any, row: Any, column: Any, width: int) -> Any:
    address = (matrix.iterator + (row * matrix.stride[0] + column)).toint()
    pointer = cute.make_ptr(matrix.element_type, address, matrix.memspace, assumed_align=16)
    return cute.make_tensor(pointer, cute.make_layout(width))


class _Kernel:
    def __init__(self, element: Any, inputs: int, packed: bool) -> None:
        self.element, self.inputs, self.width = element, inputs, 128 // element.width
        self.arithmetic = Arithmetic(packed)

    @cute.jit
    def __call__(
        self, matrices: Any, multiplier: Float32, mantissa: Float32, exponent: Int32, aligned: Int32, stream: Any
    ) -> None:
        rows, columns = matrices[0].shape
        across = (Int64(columns) + (self.width - 1)) // self.width
        blocks = Int32((Int64(rows) * across + (_THREADS - 1)) // _THREADS)
        launch = self.swiglu(matrices, multiplier, mantissa, exponent, aligned, across)
        launch.launch(grid=(blocks, 1, 1), block=(_THREADS, 1, 1), stream=stream)

    @cute.kernel
    def swiglu(
        self, matrices: Any, multiplier: Float32, mantissa: Float32, exponent: Int32, aligned: Int32, across: Int64
    ) -> None:
        rows, columns = matrices[0].shape
        position = Int64(cute.arch.block_idx()[0]) * _THREADS + Int64(cute.arch.thread_idx()[0])
        row = Int64(0)
        if position >= across:  # contiguous tensors are one row, and pay for no division
            row = position // across
        column = (position - row * across) * self.width
        whole = (aligned != 0) & (column + self.width <= columns)
        fragments = [cute.make_rmem_tensor(self.width, self.element) for _ in matrices]
        if row < rows:
            if whole:
                for index in cutlass.range_constexpr(self.inputs):
                    cute.autovec_copy(_vector(matrices[index], row, column, self.width), fragments[index])
            else:
                for index in cutlass.range_constexpr(self.inputs):
                    for at in cutlass.range_constexpr(self.width):  # past the row's end, its last element again
                        fragments[index][at] = matrices[index][row, cutlass.min(column + at, Int64(columns) - 1)]
            _transform(self.arithmetic, fragments, self.inputs, (multiplier, mantissa, exponent))
            if whole:
                for index in cutlass.range_constexpr(self.inputs, len(matrices)):
                    cute.autovec_copy(fragments[index], _vector(matrices[index], row, column, self.width))
            else:
                for at in cutlass.range_constexpr(self.width):
                    if column + at < columns:
                        for index in cutlass.range_constexpr(self.inputs, len(matrices)):
                            matrices[index][row, column + at] = fragments[index][at]


def build(dtype: torch.dtype, inputs: int, architecture: str, options: str = "") -> Any:
    """Compiles the forward (2 inputs) or the backward (3) against fake tensors, so it needs no GPU."""
    element, shape = _ELEMENTS[dtype], (cute.sym_int64(), cute.sym_int64())
    matrices = tuple(
        cute.runtime.make_fake_tensor(
            element, shape, (cute.sym_int64(), cute.sym_int64()), assumed_align=dtype.itemsize
        )
        for _ in range(2 * inputs - 1)
    )
    scalars = Float32(1), Float32(1), Int32(0), Int32(0)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    kernel = _Kernel(element, inputs, architecture in _PACKED)
    return cute.compile(kernel, matrices, *scalars, stream, options=f"--enable-tvm-ffi {options}".strip())


@cache
def _compiled(dtype: torch.dtype, inputs: int, device: int) -> Any:
    return build(dtype, inputs, _host.gpu_architecture(device))


def launch(tensors: Sequence[torch.Tensor], inputs: int, geometry: Geometry, scalars: Scalars) -> None:
    rows, columns, strides = geometry
    size, device = tensors[0].element_size(), tensors[0].get_device()
    matrices, low_bits = [], 0
    for tensor, row_stride, step in zip(tensors, strides[::2], strides[1::2], strict=True):
        matrices.append(
            (tensor.detach() if tensor.requires_grad else tensor).as_strided((rows, columns), (row_stride, step))
        )
        low_bits |= tensor.data_ptr() | row_stride * size | (step != 1)
    with torch.cuda.device(device):
        _compiled(tensors[0].dtype, inputs, device)(tuple(matrices), *scalars, int(low_bits % 16 == 0))

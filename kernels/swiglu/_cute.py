"""SwiGLU in CuTe DSL. `_triton` derives the arithmetic; this gives the same bits for less of the host's time.

A thread takes 16 bytes of one row of each tensor: in one access if all rows are aligned and these are whole, and
otherwise element by element. That is decided as the kernel runs, so each dtype is compiled only twice: the usual call,
on contiguous tensors with no multipliers, has a kernel of its own, as an H200's memory leaves no instruction to spare.
No branch depends on a value, so zeros, tiny values and NaN take as long as any others.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import or_
from typing import Any

import cutlass
import torch
import tvm_ffi
from cutlass import Float32, Int32, Int64, cute

from fkverify.kernels import _host, _math
from fkverify.kernels._cute_launcher import anchored, fake_anchor
from fkverify.kernels._cute_math import Pair, PairArithmetic, add_exponents, on_both, where_negative
from fkverify.kernels.swiglu._matrix import NO_MULTIPLIERS, Geometry, Launch, Multipliers, are_vectors
from fkverify.kernels.swiglu._triton import KEPT_POWERS, SATURATED

_THREADS = 128  # of a block, as in `_triton`
_PACKED = ("sm_100", "sm_103")  # these have one instruction for a pair of fp32 operations
_ELEMENTS = {torch.float32: cutlass.Float32, torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}


def _sigmoid_parts(math: PairArithmetic, x: Pair) -> tuple[Pair, Pair, Pair]:
    """`_triton.sigmoid_parts`, step for step."""
    log2e, to_integer = _math.LOG2E_HIGH.value, _math.TO_INTEGER.value
    x = on_both("min.NaN.f32", on_both("max.NaN.f32", x, -SATURATED.value), SATURATED.value)
    size = on_both("abs.f32", x)
    n = math.add(on_both("neg.f32", math.fma(size, log2e, to_integer)), to_integer)
    shifted_k = on_both("max.f32", math.fma(x, -0.5 * log2e, to_integer - KEPT_POWERS.value), to_integer)
    power = on_both("ex2.approx.ftz.f32", math.fma(math.add(shifted_k, -to_integer), 2.0, n))
    e = math.mul(math.exp_over_power(on_both("neg.f32", size), n), power)
    r = on_both("rcp.approx.ftz.f32", math.add(e, 1.0))
    slope = where_negative(x, math.mul(math.add(math.add(x, 1.0), e), r), math.fma(math.mul(x, e), r, 1.0))
    return where_negative(x, math.mul(e, r), r), on_both("mov.b32", shifted_k, result="r"), slope


def _results(math: PairArithmetic, inputs: Sequence[Pair], scalars: Any, from_fp16: bool) -> list[Pair]:
    """[out] of (gate, up), or [d_gate, d_up] of (gate, up, d_out)."""
    gate_multiplier, scale_mantissa, scale_exponent = scalars or NO_MULTIPLIERS
    s, s_exponent, slope = _sigmoid_parts(math, math.mul(inputs[0], gate_multiplier) if scalars else inputs[0])
    factor = math.mul(s, scale_mantissa) if scalars else s
    join = partial(math.join_exponent, common=scale_exponent - 2 * _math.SPLIT_BIAS.value)
    (gate, gate_exponent), (up, up_exponent), *upstream = (math.split_exponent(pair, from_fp16) for pair in inputs)
    if not upstream:
        return [join(math.mul(math.mul(gate, up), factor), add_exponents(s_exponent, gate_exponent, up_exponent))]
    ((d_out, d_out_exponent),) = upstream
    shared, exponent = math.mul(d_out, factor), add_exponents(s_exponent, d_out_exponent)
    d_gate = join(math.mul(math.mul(up, slope), shared), add_exponents(exponent, up_exponent))
    d_up = join(math.mul(gate, shared), add_exponents(exponent, gate_exponent))
    return [d_gate, d_up]


def _fill(math: PairArithmetic, inputs: Sequence[Any], outputs: Sequence[Any], scalars: Any) -> None:
    """Computes a thread's output fragments from its input fragments, two elements at a time."""
    element, width = inputs[0].element_type, cute.size(inputs[0])
    wide_inputs = [fragment.load().to(Float32) for fragment in inputs]
    wide_outputs = [cute.make_rmem_tensor(width, Float32) for _ in outputs]
    for at in range(0, width, 2):
        pairs = [(values[at], values[at + 1]) for values in wide_inputs]
        for wide, pair in zip(wide_outputs, _results(math, pairs, scalars, element is cutlass.Float16), strict=True):
            wide[at], wide[at + 1] = pair
    for fragment, wide in zip(outputs, wide_outputs, strict=True):
        fragment.store(wide.load().to(element))


class _SwiGLUKernel:
    """Either pass of SwiGLU.

    Its tensors are the `inputs` and then the outputs. Each has an address, and two strides in `strides`.
    """

    def __init__(self, element: Any, inputs: int, is_usual: bool, packed: bool) -> None:
        self.element, self.inputs, self.element_bytes = element, inputs, element.width // 8
        self.width = _host.VECTOR_BYTES // self.element_bytes  # of a thread, in elements
        self.math, self.is_usual = PairArithmetic(packed), is_usual

    def _run_of(self, addresses: Any, strides: Any, tensor: int, row: Any, column: Any, width: int) -> Any:
        """`width` elements of a tensor's row, which are aligned neighbours if there are several."""
        row_stride, column_stride = strides[2 * tensor : 2 * tensor + 2]
        offset = column if self.is_usual else row * row_stride + (column if width > 1 else column * column_stride)
        address, alignment = addresses[tensor] + offset * self.element_bytes, width * self.element_bytes
        pointer = cute.make_ptr(self.element, address, cutlass.AddressSpace.gmem, assumed_align=alignment)
        return cute.make_tensor(pointer, cute.make_layout(width))

    @cute.jit
    def __call__(self, anchor: Any, planned: Any, addresses: Any, scalars: Any, stream: Any) -> None:
        """Runs on the host, and far faster than Python would."""
        strides, rows, columns, has_whole_vectors, grid, block = planned
        aligned = Int32((has_whole_vectors != 0) & (reduce(or_, addresses) % _host.VECTOR_BYTES == 0))
        launch = self.swiglu(addresses, strides, rows, columns, scalars, aligned)
        launch.launch(grid=grid, block=(*block, 1), max_number_threads=(_THREADS, 1, 1), stream=stream)

    @cute.kernel
    def swiglu(self, addresses: Any, strides: Any, rows: Int64, columns: Int64, scalars: Any, aligned: Int32) -> None:
        (x, y, _), (across, down, _) = cute.arch.thread_idx(), cute.arch.block_dim()
        block_x, block_y, layer = cute.arch.block_idx()
        row = Int64(layer * cute.arch.grid_dim()[1] + block_y) * down + y
        column = (Int64(block_x) * across + x) * self.width
        whole = (aligned != 0) & (column + self.width <= columns)
        fragments = [cute.make_rmem_tensor(self.width, self.element) for _ in addresses]
        if (row < rows) & (column < columns):
            if whole:
                for tensor in cutlass.range_constexpr(self.inputs):
                    source = self._run_of(addresses, strides, tensor, row, column, self.width)
                    cute.autovec_copy(source, fragments[tensor])
            else:
                for tensor in cutlass.range_constexpr(self.inputs):
                    for at in cutlass.range_constexpr(self.width):  # past the row's end, its last element again
                        inside = cutlass.min(column + at, columns - 1)
                        fragments[tensor][at] = self._run_of(addresses, strides, tensor, row, inside, 1)[0]
            _fill(self.math, fragments[: self.inputs], fragments[self.inputs :], None if self.is_usual else scalars)
            if whole:
                for tensor in cutlass.range_constexpr(self.inputs, len(addresses)):
                    vector = self._run_of(addresses, strides, tensor, row, column, self.width)
                    cute.autovec_copy(fragments[tensor], vector)
            else:
                for at in cutlass.range_constexpr(self.width):
                    if column + at < columns:
                        for tensor in cutlass.range_constexpr(self.inputs, len(addresses)):
                            sink = self._run_of(addresses, strides, tensor, row, column + at, 1)
                            sink[0] = fragments[tensor][at]


def build(dtype: torch.dtype, inputs: int, is_usual: bool, architecture: str, options: str = "") -> Any:
    """Compiles the forward (2 inputs) or the backward (3) against fake arguments, so it needs no GPU."""
    tensors = 3 if inputs == 2 else 5
    addresses, strides = tuple(Int64(0) for _ in range(tensors)), tuple(Int64(0) for _ in range(2 * tensors))
    rows, columns, has_whole_vectors, grid, block = Int64(0), Int64(0), Int32(0), (Int32(1),) * 3, (Int32(1),) * 2
    planned, scalars = (strides, rows, columns, has_whole_vectors, grid, block), (Float32(1), Float32(1), Int32(0))
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    kernel = _SwiGLUKernel(_ELEMENTS[dtype], inputs, is_usual, architecture in _PACKED)
    arguments = fake_anchor(), planned, addresses, scalars, stream
    return cute.compile(kernel, *arguments, options=f"--enable-tvm-ffi {options}".strip())


@cache
def _compiled(dtype: torch.dtype, inputs: int, is_usual: bool, architecture: str, device: int) -> Callable[..., None]:
    return anchored(build(dtype, inputs, is_usual, architecture), device)


def plan(like: torch.Tensor, inputs: int, geometry: Geometry, scalars: Multipliers) -> Launch:
    (rows, columns, strides), device = geometry, like.get_device()
    width = _host.VECTOR_BYTES // like.element_size()
    across = min(_THREADS, _host.ceil_div(columns, width))
    block = across, _THREADS // across
    grid = geometry.grid(block[1], across * width)
    # Converted here, it passes as one pointer in each call.
    planned = tvm_ffi.convert((strides, rows, columns, int(are_vectors(strides, width)), grid, block))
    with _host.on_device(device):
        is_usual = rows == 1 and set(strides[1::2]) == {1} and scalars == NO_MULTIPLIERS
        compiled = _compiled(like.dtype, inputs, is_usual, _host.architecture(like), device)
        kernel = _host.bound_to_device(device, partial(compiled, planned))
    return lambda *tensors: kernel(tuple(map(torch.Tensor.data_ptr, tensors)), scalars)

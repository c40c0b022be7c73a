"""SwiGLU in CuTe DSL. `_triton` derives the arithmetic; this gives the same bits for less of the host's time.

A thread takes 16 bytes of one row of each tensor: in one access if all rows are aligned and these are whole, and
otherwise element by element. That is decided as the kernel runs, so each dtype is compiled once.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from fkverify.kernels import _host, _math
from fkverify.kernels._cute_math import Arithmetic, Pair, add_exponents, each, ptx, where_negative
from fkverify.kernels.swiglu._matrix import Geometry, Scalars
from fkverify.kernels.swiglu._triton import SATURATED

_THREADS = 128
_PACKED = ("sm_100", "sm_103")
_ELEMENTS = {torch.float32: cutlass.Float32, torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}


def _sigmoid_parts(f: Arithmetic, x: Pair) -> tuple[Pair, ...]:
    """With exp(-|x|) = e = mantissa * 2**n: (mantissa, n + TO_INTEGER, e, 1 / (1 + e), silu' / sigmoid)."""
    t = each("max.NaN.f32", each("neg.f32", each("abs.f32", x)), -SATURATED.value)
    shifted = f.fma(t, _math.LOG2E_HIGH.value, _math.TO_INTEGER.value)
    n = f.add(shifted, -_math.TO_INTEGER.value)
    mantissa = f.exp_over_power(t, n)
    e = f.mul(mantissa, each("ex2.approx.ftz.f32", n))
    r = each("rcp.approx.ftz.f32", f.add(e, 1.0))
    slope = where_negative(x, f.mul(f.add(f.add(t, 1.0), e), r), f.fma(f.mul(each("neg.f32", t), e), r, 1.0))
    return mantissa, shifted, e, r, slope


def _products(f: Arithmetic, inputs: Sequence[Pair], factor: Pair, slope: Pair) -> tuple[list[Pair], list[Pair]]:
    """[out] of (gate, up), or [d_gate, d_up] of (gate, up, d_out); and the products on the way."""
    if len(inputs) == 2:
        both = f.mul(*inputs)
        return [f.mul(both, factor)], [both]
    shared, sloped = f.mul(inputs[2], factor), f.mul(inputs[1], slope)
    return [f.mul(sloped, shared), f.mul(inputs[0], shared)], [shared, sloped]


def _whole_range(f: Arithmetic, inputs: Sequence[Pair], scalars: Sequence[Any], from_fp16: bool) -> list[Pair]:
    x = f.mul(inputs[0], scalars[0])
    mantissa, shifted, _, r, slope = _sigmoid_parts(f, x)
    n = add_exponents(each("mov.b32", shifted, result="r"), -0x4B400000)
    mantissas, (gate, up, *d_out) = zip(*(f.split_exponent(pair, from_fp16) for pair in inputs), strict=True)
    results, _ = _products(f, mantissas, f.mul(where_negative(x, f.mul(mantissa, r), r), scalars[1]), slope)
    shared = add_exponents(where_negative(x, n, 0, result="r"), scalars[2], *d_out)
    own = [(up,), (gate,)] if d_out else [(gate, up)]
    return [f.times_power(result, add_exponents(shared, *terms)) for result, terms in zip(results, own, strict=True)]


def _fill(fragments: Sequence[Any], inputs: int, compute: Callable[[list[Pair]], list[Pair]]) -> None:
    """Fills the output fragments from the input fragments before them."""
    element, width = fragments[0].element_type, cute.size(fragments[0])
    wide = [fragment.load().to(Float32) for fragment in fragments[:inputs]]
    results = [cute.make_rmem_tensor(width, Float32) for _ in fragments[inputs:]]
    for at in range(0, width, 2):
        for result, pair in zip(results, compute([(values[at], values[at + 1]) for values in wide]), strict=True):
            result[at], result[at + 1] = pair
    for fragment, result in zip(fragments[inputs:], results, strict=True):
        fragment.store(result.load().to(element))


def _fill_whole_range(f: Arithmetic, fragments: Sequence[Any], inputs: int, scalars: Sequence[Any]) -> None:
    from_fp16 = fragments[0].element_type is cutlass.Float16
    _fill(fragments, inputs, lambda pairs: _whole_range(f, pairs, scalars, from_fp16))


def _fill_plainly(f: Arithmetic, fragments: Sequence[Any], inputs: int, scalars: Sequence[Any]) -> Any:
    """The same products with the exponents left in, for half the instructions. Returns whether all were normal
    numbers: scaling by a power of two is then exact, so the bits are the same."""
    steps: list[Any] = []
    ends: list[Any] = []

    def compute(pairs: list[Pair]) -> list[Pair]:
        x = f.mul(pairs[0], scalars[0])
        _, _, e, r, slope = _sigmoid_parts(f, x)
        s = where_negative(x, f.mul(e, r), r)
        results, on_the_way = _products(f, pairs, f.mul(s, scalars[1]), slope)
        steps.extend(half for pair in (s, *on_the_way) for half in pair)
        ends.extend(half for pair in results for half in pair)
        return results

    def extreme(instruction: str, values: list[Any]) -> Any:
        text = f"{{ .reg .f32 a; abs.f32 a, $2; {instruction}.f32 $0, $1, a; }}"
        return reduce(lambda a, b: ptx(text, "f", a, b), values[1:], ptx("abs.f32 $0, $1;", "f", values[0]))

    _fill(fragments, inputs, compute)
    return (extreme("min", steps + ends) >= 2.0**-90) & (extreme("max.NaN", ends) <= 2.0**127)


class _Kernel:
    def __init__(self, element: Any, inputs: int, packed: bool) -> None:
        self.element, self.inputs, self.width = element, inputs, 128 // element.width
        self.arithmetic = Arithmetic(packed)

    def _run_of(self, address: Any, strides: Any, index: int, row: Any, column: Any, width: int) -> Any:
        """`width` elements of a tensor's row, which are aligned neighbours if there are several."""
        size = self.element.width // 8
        offset = row * strides[2 * index] + (column if width > 1 else column * strides[2 * index + 1])
        pointer = cute.make_ptr(
            self.element, address[index] + offset * size, cutlass.AddressSpace.gmem, assumed_align=width * size
        )
        return cute.make_tensor(pointer, cute.make_layout(width))

    @cute.jit
    def __call__(
        self,
        anchor: Any,
        address: Any,
        strides: Any,
        rows: Int64,
        columns: Int64,
        scalars: Any,
        aligned: Int32,
        stream: Any,
    ) -> None:
        across = (columns + (self.width - 1)) // self.width
        blocks = Int32((rows * across + (_THREADS - 1)) // _THREADS)
        launch = self.swiglu(address, strides, rows, columns, scalars, aligned, across)
        launch.launch(grid=(blocks, 1, 1), block=(_THREADS, 1, 1), stream=stream)

    @cute.kernel
    def swiglu(
        self, address: Any, strides: Any, rows: Int64, columns: Int64, scalars: Any, aligned: Int32, across: Int64
    ) -> None:
        position = Int64(cute.arch.block_idx()[0]) * _THREADS + Int64(cute.arch.thread_idx()[0])
        row = Int64(0)
        if position >= across:  # contiguous tensors are one row, and pay for no division
            row = position // across
        column = (position - row * across) * self.width
        whole = (aligned != 0) & (column + self.width <= columns)
        fragments = [cute.make_rmem_tensor(self.width, self.element) for _ in address]
        if row < rows:
            if whole:
                for index in cutlass.range_constexpr(self.inputs):
                    cute.autovec_copy(self._run_of(address, strides, index, row, column, self.width), fragments[index])
            else:
                for index in cutlass.range_constexpr(self.inputs):
                    for at in cutlass.range_constexpr(self.width):  # past the row's end, its last element again
                        inside = cutlass.min(column + at, columns - 1)
                        fragments[index][at] = self._run_of(address, strides, index, row, inside, 1)[0]
            if not _fill_plainly(self.arithmetic, fragments, self.inputs, scalars[3:]):
                _fill_whole_range(self.arithmetic, fragments, self.inputs, scalars)
            if whole:
                for index in cutlass.range_constexpr(self.inputs, len(address)):
                    cute.autovec_copy(fragments[index], self._run_of(address, strides, index, row, column, self.width))
            else:
                for at in cutlass.range_constexpr(self.width):
                    if column + at < columns:
                        for index in cutlass.range_constexpr(self.inputs, len(address)):
                            sink = self._run_of(address, strides, index, row, column + at, 1)
                            sink[0] = fragments[index][at]


def build(dtype: torch.dtype, inputs: int, architecture: str, options: str = "") -> Any:
    """Compiles the forward (2 inputs) or the backward (3) against fake arguments, so it needs no GPU."""
    anchor = cute.runtime.make_fake_compact_tensor(Float32, (1,))
    address, strides = (tuple(Int64(0) for _ in range(each * (2 * inputs - 1))) for each in (1, 2))
    rest = Int64(0), Int64(0), (Float32(1), Float32(1), Int32(0), Float32(1), Float32(1)), Int32(0)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    kernel = _Kernel(_ELEMENTS[dtype], inputs, architecture in _PACKED)
    return cute.compile(kernel, anchor, address, strides, *rest, stream, options=f"--enable-tvm-ffi {options}".strip())


@cache
def _compiled(dtype: torch.dtype, inputs: int, device: int) -> Callable[..., None]:
    """TVM-FFI finds the current stream from a tensor argument. One that is never read serves for that, and the real
    ones go as addresses: viewing each as a matrix would take longer than the launch."""
    anchor = torch.zeros(1, dtype=torch.float32, device=torch.device("cuda", device))
    return partial(build(dtype, inputs, _host.gpu_architecture(device)), anchor)


def launch(tensors: Sequence[torch.Tensor], inputs: int, geometry: Geometry, scalars: Scalars) -> None:
    rows, columns, strides = geometry
    size, device = tensors[0].element_size(), tensors[0].get_device()
    addresses, low_bits = tuple(map(torch.Tensor.data_ptr, tensors)), 0
    for address, row_stride, step in zip(addresses, strides[::2], strides[1::2], strict=True):
        low_bits |= address | row_stride * size | (step != 1)
    # The plain path has scalars of its own, or the compiler would keep its steps in registers for the other. Its factor
    # must stay normal beside a sigmoid of 2**-90; 0 sends every thread down the other path.
    both = *scalars, scalars[0], math.ldexp(*scalars[1:]) if abs(scalars[2]) <= 30 else 0.0
    with _host.on_device(device):
        _compiled(tensors[0].dtype, inputs, device)(
            addresses, tuple(strides), rows, columns, both, int(low_bits % 16 == 0)
        )

"""`_math` for CuTe DSL: the same operations in the same order, so the same bits.

Arithmetic works on pairs of fp32 values. Blackwell has one instruction for a pair where Hopper needs two, and that
choice, in `PairArithmetic._apply`, is the only difference between them. Every rounding is spelled out in PTX, so the
compiler cannot fuse or reorder anything.
"""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, utils
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

from fkverify.kernels import _math

Pair = tuple[Any, Any]
_KINDS = {"f": Float32, "r": Int32, "l": Int64}
_LETTERS = {kind: letter for letter, kind in _KINDS.items()}
SmemAllocator = getattr(cutlass, "memory", utils).SmemAllocator  # in 4.7 it is in `utils`


def ptx(text: str, results: str, *operands: Any, ordered: bool = False) -> Any:
    """Inline PTX. `results` has an `f` for each fp32 result, an `r` for each int32 and an `l` for each int64; `$0` is
    the first of them. What touches memory must be `ordered`."""
    values = [
        Float32(operand) if isinstance(operand, float) else Int32(operand) if isinstance(operand, int) else operand
        for operand in operands
    ]
    kinds = [_KINDS[letter] for letter in results]
    constraints = [f"={letter}" for letter in results] + [_LETTERS[type(value)] for value in values]
    together = ir.Type.parse(f"!llvm.struct<({', '.join(str(kind.mlir_type) for kind in kinds)})>")
    result = llvm.inline_asm(
        together if len(kinds) > 1 else kinds[0].mlir_type if kinds else None,
        [value.ir_value() for value in values],
        text,
        ",".join(constraints + ["~{memory}"] * ordered),
        has_side_effects=ordered,
        is_align_stack=False,
        asm_dialect=llvm.AsmDialect.AD_ATT,
    )
    if len(kinds) == 1:
        return kinds[0](result)
    return tuple(kind(llvm.extractvalue(kind.mlir_type, result, [index])) for index, kind in enumerate(kinds))


def _pair(value: Any) -> Pair:
    return value if isinstance(value, tuple) else (value, value)


def on_both(instruction: str, *operands: Any, result: str = "f") -> Pair:
    """One instruction for each half. An operand that is no pair serves both."""
    text = f"{instruction} {', '.join(f'${index}' for index in range(len(operands) + 1))};"
    first, second = (ptx(text, result, *half) for half in zip(*map(_pair, operands), strict=True))
    return first, second


def where_negative(x: Pair, yes: Any, no: Any) -> Pair:
    text = "{ .reg .pred p; setp.lt.f32 p, $1, 0f00000000; selp.b32 $0, $2, $3, p; }"
    first, second = (ptx(text, "f", *half) for half in zip(x, _pair(yes), _pair(no), strict=True))
    return first, second


def add_exponents(*terms: Any) -> Pair:
    first, second = map(sum, zip(*map(_pair, terms), strict=True))
    return first, second


class PairArithmetic:
    def __init__(self, packed: bool) -> None:
        self.packed = packed

    def _apply(self, name: str, *operands: Any) -> Pair:
        if not self.packed:
            return on_both(f"{name}.rn.f32", *operands)
        # Each pair goes into one 64-bit register. $0 and $1 are the results, so operand i is $(2i + 2) and $(2i + 3).
        registers = "abc"[: len(operands)]
        packing = "".join(f"mov.b64 {r}, {{${2 * i + 2}, ${2 * i + 3}}}; " for i, r in enumerate(registers))
        text = f"{{ .reg .b64 a, b, c, d; {packing}{name}.rn.f32x2 d, {', '.join(registers)}; mov.b64 {{$0, $1}}, d; }}"
        return ptx(text, "ff", *(half for operand in operands for half in _pair(operand)))

    def add(self, a: Any, b: Any) -> Pair:
        return self._apply("add", a, b)

    def mul(self, a: Any, b: Any) -> Pair:
        return self._apply("mul", a, b)

    def fma(self, a: Any, b: Any, c: Any) -> Pair:
        return self._apply("fma", a, b, c)

    def exp_over_power(self, x: Pair, n: Pair) -> Pair:
        remainder = self.fma(x, _math.LOG2E_HIGH.value, on_both("neg.f32", n))
        return on_both("ex2.approx.ftz.f32", self.fma(x, _math.LOG2E_LOW.value, remainder))

    def split_exponent(self, x: Pair, from_fp16: bool) -> tuple[Pair, Any]:
        if from_fp16:
            return x, _math.SPLIT_BIAS.value
        inverse = tuple(ptx(_math.COARSE_INVERSE_PTX.value, "r", half) for half in x)
        return self.mul(x, on_both("mov.b32", inverse)), tuple(half >> 24 for half in inverse)

    def join_exponent(self, m: Pair, shifted_k: Pair, common: Any) -> Pair:
        shifted = on_both("mov.b32", shifted_k)
        exponent = self.add(on_both("neg.f32", shifted), _math.TO_INTEGER.value - Float32(common))
        root = on_both("ex2.approx.ftz.f32", on_both("min.f32", exponent, 127.0))
        return self.mul(self.mul(m, root), root)

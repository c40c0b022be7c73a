"""Every operator, cast, libdevice function and emulated PTX instruction, on every pair of edge values."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Iterator

import triton.language as tl
from triton.language.extra.cuda import libdevice as cuda_libdevice

from fkverify.studies._trials.trial import Trial

FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FP8 = ("float8_e4m3fn", "float8_e5m2")
_IN_TRITON = {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}

_OF_ANY_TYPE = ("x + y", "x - y", "x * y", "-x", "tl.abs(x)", "tl.maximum(x, y)", "tl.minimum(x, y)", "x * y + z")
_COMPARISONS = "(x < y) + 2 * (x <= y) + 4 * (x == y) + 8 * (x != y) + 16 * (x > y) + 32 * (x >= y)"
_OF_FLOATS = (
    *("x / y", "x % y", "x / 3.0", "x / 7e37", "1 / x", "x / y + z", "z - x / y", "x / 7.0 + z", "tl.fma(x, y, z)"),
    *("z - x * y", "x * y + z * x", "x * y - z * x", "tl.clamp(x, -1.0, 1.0)", "tl.clamp(x, 0.0, 6.0)"),
    *(f"tl.{name}(x, y, propagate_nan=tl.PropagateNan.ALL)" for name in ("maximum", "minimum")),
    "tl.clamp(x, -2.0, 2.0, propagate_nan=tl.PropagateNan.ALL)",
)
_FUNCTIONS = ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt", "erf", "floor", "ceil", "sigmoid")
_OF_FP32 = (
    *("tl.sqrt_rn(x)", "tl.div_rn(x, y)", "tl.fdiv(x, y)", "x / 0.3", "x / 1e-39", "x / 10.0 - z", "3.0 / x"),
    *("3.0 / x + z", "1 / x + z", "1 / tl.sqrt(x)", "y / tl.sqrt(x)", "tl.exp(x) + z", "tl.exp(x * 0.3)"),
    *("tl.exp(x) * y + z", "tl.log(x) + z", "z - tl.sigmoid(x)", "-(x * y) + z", "x * y + x * z + y * z"),
    *("z * x + x * y", "(x + y) * z + x * y", "x * y + (x + y) * z", "x * 2.0 + y * z"),
)
_NO_ZERO = "tl.where((y == 0) | (y + 1 == 0), y + 2, y)"  # dividing by 0, or the least integer by -1, is undefined
_OF_INTEGERS = (f"x // {_NO_ZERO}", f"x % {_NO_ZERO}", "x << (y & 127)", "x >> (y & 127)", "(x & y) ^ (x | ~z)")

_ROUNDINGS, _TO_WHOLE = ("rn", "rz", "rm", "rp"), ("rni", "rzi", "rmi", "rpi")
# Each is an instruction, and the types of its result and operands by a letter for each.
_LETTERS = {"f": "float32", "d": "float64", "h": "float16", "b": "bfloat16", "s": "int16", "r": "int32", "l": "int64"}
_CONSTRAINTS = str.maketrans("bs", "hh")
_PTX = (
    *(
        (f"{name}.approx{ftz}.f32", "ff")
        for name in ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos")
        for ftz in ("", ".ftz")
    ),
    *(("tanh.approx.f32", "ff"), ("rcp.approx.ftz.f64", "dd"), ("rsqrt.approx.ftz.f64", "dd")),
    *(("ex2.approx.f16", "hh"), ("tanh.approx.f16", "hh"), ("ex2.approx.ftz.bf16", "bb"), ("tanh.approx.bf16", "bb")),
    *((f"div.{kind}{ftz}.f32", "fff") for kind in ("approx", "full", "rn") for ftz in ("", ".ftz")),
    *((f"{name}.{mode}.f32", "fff") for name in ("add", "mul", "div") for mode in _ROUNDINGS[1:]),
    *((f"fma.{mode}.f32", "ffff") for mode in (*_ROUNDINGS, "rn.ftz", "rn.sat")),
    *((f"{name}.f32", "fff") for name in ("mul.ftz", "add.sat", "min", "max.NaN", "max.xorsign.abs", "copysign")),
    *((f"cvt.{mode}.f32.f32", "ff") for mode in (*_TO_WHOLE, "sat")),
    *((f"cvt.{mode}.{kind}.f32", "rf") for mode in _TO_WHOLE for kind in ("s32", "u32")),
    *((f"cvt.{mode}.f32.s32", "fr") for mode in _ROUNDINGS),
    *(("cvt.rni.sat.s8.f32", "rf"), ("cvt.rni.sat.u8.f32", "rf"), ("cvt.sat.s8.s32", "rr"), ("cvt.s32.s8", "rr")),
    *(("cvt.rna.tf32.f32", "ff"), ("cvt.rn.tf32.f32", "ff"), ("cvt.rz.f16.f32", "hf"), ("cvt.rn.relu.bf16.f32", "bf")),
    *((f"cvt.rn.satfinite{relu}.{kind}x2.f32", "sff") for relu in ("", ".relu") for kind in ("e4m3", "e5m2")),
    *((f"cvt.{mode}.{kind}x2.f32", "rff") for mode in ("rn", "rz", "rn.satfinite") for kind in ("f16", "bf16")),
    *(("cvt.rn.f16x2.e4m3x2", "rs"), ("cvt.rn.f16x2.e5m2x2", "rs"), ("cvt.rn.satfinite.e4m3x2.f16x2", "sr")),
    *((f"{name}.{kind}x2", "rrr") for name in ("add.rn", "sub.rn", "mul.rn", "max") for kind in ("f16", "bf16")),
    *(("fma.rn.f16x2", "rrrr"), ("fma.rn.bf16x2", "rrrr"), ("fma.rn.relu.f16", "hhhh")),
    *((name, "rrrr") for name in ("prmt.b32", "bfe.u32", "bfe.s32", "mad.lo.s32", "mad.hi.u32", "sad.s32")),
    *((f"shf.{side}.{mode}.b32", "rrrr") for side in "lr" for mode in ("wrap", "clamp")),
    *((name, "rrrr") for name in ("dp4a.s32.s32", "dp4a.u32.s32", "cvt.pack.sat.s8.s32.b32")),
    *((f"lop3.b32 $0, $1, $2, $3, {table};", "rrrr") for table in ("0xEA", "(0xF0 & 0xCC) ^ 0xAA")),
    *((name, "rrr") for name in ("shl.b32", "shr.s32", "shr.u32", "mul.hi.s32", "mul24.lo.s32", "min.u32")),
    *((name, "rr") for name in ("popc.b32", "clz.b32", "brev.b32", "bfind.u32", "bfind.s32", "not.b32", "abs.s32")),
    *(("mul.wide.s32", "lrr"), ("mul.hi.u64", "lll"), ("bfi.b32 $0, $1, $2, $3, 5;", "rrrr")),
    ("{ .reg .pred p; setp.gtu.f32 p, $1, $2; selp.f32 $0, $1, $3, p; @!p neg.f32 $0, $0; }", "ffff"),
    ("{ .reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, {h, l}; }", "rr"),
)


def _of(expression: str, inputs: tuple[str, ...], output: str, name: str = "", then: str = "") -> Trial:
    body = f"""
        i = tl.program_id(0) * 512 + tl.arange(0, 512)
        x, y, z = tl.load(xs + i), tl.load(ys + i), tl.load(zs + i)
        tl.store(out + i, {expression})
        {then}
    """
    return Trial(f"{name or expression} of {', '.join(inputs)}", body, inputs, output, programs=8)


def operators() -> Iterator[Trial]:
    if "approx" in inspect.signature(tl.fdiv).parameters:  # from Triton 3.9 on
        yield _of("tl.fdiv(x, y, approx=True)", ("float32",), "float32")
    for dtype in (*FLOATS, *INTEGERS):
        expressions = [*_OF_ANY_TYPE, *(_OF_FLOATS if dtype in FLOATS else _OF_INTEGERS)]
        if dtype in ("float32", "float64"):
            expressions += [f"tl.{name}(x)" for name in _FUNCTIONS]
        expressions += {"float32": _OF_FP32, "uint32": ["tl.umulhi(x, y)"], "uint64": ["tl.umulhi(x, y)"]}.get(
            dtype, []
        )
        yield from (_of(expression, (dtype,), dtype) for expression in expressions)
        yield _of(_COMPARISONS, (dtype,), "int32", name="comparisons")
    yield from (_of(f"tl.{name}(7, x)", ("int32",), "float32") for name in ("rand", "randn"))


def casts() -> Iterator[Trial]:
    pairs = [*itertools.permutations((*FLOATS, *INTEGERS), 2)]
    pairs += [pair for wide in FLOATS[:3] for narrow in FP8 for pair in ((wide, narrow), (narrow, wide))]
    for source, result in pairs:
        yield _of(f"x.to(tl.{_IN_TRITON.get(result, result)})", (source,), result)
    for result in ("bfloat16", "float16", "float8_e5m2"):
        yield _of(f"x.to(tl.{_IN_TRITON.get(result, result)}, fp_downcast_rounding='rtz')", ("float32",), result)
    yield _of("x.to(tl.int8).to(tl.float32)", ("float32",), "float32")
    yield _of("x.to(tl.uint8).to(tl.int32)", ("float32",), "int32")


def atomics() -> Iterator[Trial]:
    integers = itertools.product(("add", "max", "min", "and", "or", "xor", "xchg"), ("int32", "uint32", "int64"))
    floats = [*(("add", dtype) for dtype in FLOATS), ("max", "float32"), ("min", "float32"), ("xchg", "float32")]
    for kind, dtype in (*integers, *floats):
        yield _of("x", (dtype,), dtype, f"atomic_{kind}", f"tl.debug_barrier(); tl.atomic_{kind}(out + i, y)")
    for dtype in ("int32", "float32"):
        yield _of("x", (dtype,), dtype, "atomic_cas", "tl.debug_barrier(); tl.atomic_cas(out + i, y, z)")


def libdevice() -> Iterator[Trial]:
    """Each overload that the installed Triton has, read from its source."""

    def dtypes(text: str) -> tuple[str, ...]:
        return tuple(name.replace("fp", "float") for name in re.findall(r'dtype\("(\w+)"\)', text))

    for definition in inspect.getsource(cuda_libdevice).split("\ndef ")[1:]:
        name = definition.partition("(")[0]
        for operands, result in re.findall(r'((?:core\.dtype\("\w+"\),?\s*)+)\):\s*\("__nv_\w+",([^)]*\))', definition):
            inputs, (output,) = dtypes(operands), dtypes(result)
            arguments = ["x & 7" if name in ("jn", "yn") else "x", "y", "z", "x * 0.5"][: len(inputs)]  # x is a count
            yield _of(f"libdevice.{name}({', '.join(arguments)})", inputs[:3], "int32" if output == "int1" else output)


def inline_ptx() -> Iterator[Trial]:
    for instruction, letters in _PTX:
        result, operands = letters[0], letters[1:]
        registers = ", ".join(f"${index}" for index in range(len(operands) + 1))
        source = instruction if ";" in instruction else f"{instruction} {registers};"
        constraints = "=" + ",".join([result, *operands]).translate(_CONSTRAINTS)
        arguments, output = ", ".join("xyz"[: len(operands)]), _LETTERS[result]
        call = f"tl.inline_asm_elementwise({source!r}, {constraints!r}, [{arguments}], tl.{output}, True, 1)"
        yield _of(call, tuple(_LETTERS[letter] for letter in operands), output, name=instruction)
    for source, constraints, dtype, output, pack in (
        ("add.u32 $0, $1, $2;", "=r,r,r", "int8", "int8", 4),
        ("cvt.rn.bf16x2.f32 $0, $2, $3;", "=r,r,r,r,r", "float32", "bfloat16", 2),
        ("prmt.b32 $0, $2, $3, 0x5140; prmt.b32 $1, $2, $3, 0x7362;", "=&r,=&r,r,r", "uint8", "int16", 4),
    ):
        call = f"tl.inline_asm_elementwise({source!r}, {constraints!r}, [x, y], tl.{output}, True, {pack})"
        yield _of(call, (dtype,), output, name=f"{source} in packs of {pack}")

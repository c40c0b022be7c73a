"""Trials of the PTX machine's instructions on registers: each form on edge values, and seeded random kernels."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

import numpy as np

from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.elements import dtype_of
from fkverify.emulation.ptx.opcodes import bits_of, element_of, is_float, is_pair
from fkverify.studies._trials.ptx_trial import PtxTrial

_INTEGERS, _WORDS, _BITS = "{u,s}{16,32,64}", "{u,s}{32,64}", "b{16,32,64}"
_HALVES, _DIRECTIONS = "{f16,bf16}{,x2}", "{rn,rz,rm,rp}"
_RELATIONS = "{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}"
# By their count of operands, as a shell would expand them. Those that sm_90 has.
_FORMS = {
    1: f"""{{abs,neg}}.s{{16,32,64}} {{not,cnot}}.{_BITS} {{popc,clz,brev}}.b{{32,64}} bfind{{,.shiftamt}}.{_WORDS}
        {{abs,neg}}.{{f32,ftz.f32,f64,{_HALVES}}} {{rcp,sqrt}}.{_DIRECTIONS}.{{f32,ftz.f32,f64}}
        {{rcp,sqrt,rsqrt,ex2,lg2,sin,cos}}.approx{{,.ftz}}.f32 tanh.approx.{{f32,{_HALVES}}}
        ex2.approx.{{f16,ftz.bf16}}{{,x2}} {{rcp,rsqrt}}.approx.ftz.f64 rsqrt.approx.f64
        testp.{{finite,infinite,number,notanumber,normal,subnormal}}.f{{32,64}}
        cvt.{{u,s}}{{8,16,32,64}}.{{u8,s16,u32,s64}} cvt.sat.{{u,s}}{{8,16}}.{_WORDS} cvt.sat.{{u32,s32,u64}}.s64
        cvt.{_DIRECTIONS}.{{f16,bf16,f32,f64}}.{{u16,{_WORDS}}} cvt.{{rni,rzi,rmi,rpi}}.{{u16,{_WORDS}}}.{{f16,f32,f64}}
        cvt.rzi.{{s8,u8,s16}}.{{f16,f32,f64}} cvt.rni.{_WORDS}.bf16 cvt.{{rmi,rpi}}.ftz.s32.f32
        cvt.{{rni,rzi,rmi,rpi}}.{{f16.f16,bf16.bf16,f32.f32,ftz.f32.f32,f64.f64}} cvt{{,.ftz}}.sat.f32.f32
        cvt.{_DIRECTIONS}.{{f16,bf16}}.{{f32,f64}} cvt.{_DIRECTIONS}{{,.ftz}}.f32.f64 cvt.{{f32,f64}}.{{f16,bf16}}
        cvt{{,.ftz}}.f64.f32 cvt.rn.{{f16.bf16,bf16.f16}} cvt.{{rn,rz}}.{{relu,satfinite}}.{{f16,bf16}}.f32
        cvt.{{rna,rna.satfinite,rn,rz,rn.relu}}.tf32.f32 cvt.rn.satfinite{{,.relu}}.{{e4m3,e5m2}}x2.f16x2
        cvt.rn{{,.relu}}.f16x2.{{e4m3,e5m2}}x2""",
    2: f"""{{add,sub,mul.lo,mul.hi,div,rem,min,max}}.{_INTEGERS} {{add,sub}}.sat.s32 mul.wide.{{u,s}}{{16,32}}
        {{add,min,max}}.{{u,s}}16x2 {{min,max}}.relu.s{{32,16x2}} mul24.{{lo,hi}}.{{u,s}}32 {{and,or,xor,shl}}.{_BITS}
        shr.{_INTEGERS} szext.{{clamp,wrap}}.{{u,s}}32 bmsk.{{clamp,wrap}}.b32 cvt.pack.sat.{{u,s}}16.s32
        {{add,sub,mul,div}}.{_DIRECTIONS}.{{f32,ftz.f32,f64}} {{add,mul}}.rn.sat.{{f32,f16}}
        {{add,sub,mul}}.rn.{_HALVES} {{add,mul}}.rn.ftz.f16 div.{{approx,full}}{{,.ftz}}.f32
        copysign.f{{32,64}} {{min,max}}.f64 setp.lt.{{ftz.f32,bf16}}
        {{min,max}}{{,.NaN,.xorsign.abs}}.{{f32,ftz.f32,{_HALVES}}} setp.{_RELATIONS}.{{f32,f64,f16}}
        setp.{{eq,ne,lt,le,gt,ge}}.{{s16,u32,s32,s64}} setp.{{lo,ls,hi,hs}}.u64 set.{{lt,neu}}.{{u32,f32}}.{{f32,f64}}
        set.ge.{{s32,f32}}.s32 set.gtu.{{u32.f16x2,f16x2.f16x2,bf16x2.bf16x2,f16.f16,u16.f16}}
        cvt.{{rn,rz}}{{,.relu,.satfinite}}.{{f16,bf16}}x2.f32 cvt.rn.satfinite{{,.relu}}.{{e4m3,e5m2}}x2.f32""",
    3: f"""{{mad.lo,mad.hi,sad}}.{_INTEGERS} mad.wide.{{u,s}}{{16,32}} mad.hi.sat.s32 mad24.{{lo,hi}}.{{u,s}}32
        bfe.{_WORDS} shf.{{l,r}}.{{clamp,wrap}}.b32 prmt.b32{{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}}
        dp4a.{{u,s}}32.{{u,s}}32 dp2a.{{lo,hi}}.{{u,s}}32.{{u,s}}32 cvt.pack.sat.{{u,s}}8.s32.b32
        fma.{_DIRECTIONS}.{{f32,ftz.f32,f64}} fma.rn{{,.relu}}.{_HALVES} fma.rn.{{sat,ftz}}.f16 fma.rn.sat.f32
        slct.b32.{{s32,f32}} selp.{_BITS} setp.lt.{{and,or,xor}}.f32""",
    4: "bfi.b{32,64}",
}
_COUNTS = re.compile(r"(shl|shr|bfe|bfi|szext|bmsk|shf)\.")  # their counts are made small enough to matter
_RANDOM_KERNELS, _LENGTH, _VARIABLES = 150, 40, 6
_FUSABLE = ("mul.f32", "mul.f32", "add.f32", "sub.f32", "fma.rn.f32", "neg.f32", "max.f32", "div.full.f32", "mov.b32")
_ON_INTEGERS = ("add.s32", "mul.lo.s32", "xor.b32", "min.s32", "prmt.b32", "mad.lo.s32", "shf.l.wrap.b32")


def expanded(pattern: str) -> list[str]:
    if not (group := re.search(r"\{([^{}]*)\}", pattern)):
        return [pattern]
    choices = (pattern[: group.start()] + choice + pattern[group.end() :] for choice in group[1].split(","))
    return list(dict.fromkeys(itertools.chain.from_iterable(map(expanded, choices))))


def _dtype(kind: str) -> str:
    return "uint8" if kind == "pred" else "float32" if kind == "tf32" else dtype_of(element_of(kind)).name


def _register(kind: str, number: int) -> str:
    return (
        f"{'p' if kind == 'pred' else 'h' if bits_of(kind) <= 16 else 'r' if bits_of(kind) == 32 else 'wide'}{number}"
    )


def _of_one_form(opcode: str, count: int) -> PtxTrial:
    semantics, lines = table.semantics_of(opcode), []
    kinds = [semantics.operands[min(at, len(semantics.operands) - 1)] for at in range(count)]
    for at, kind in enumerate(kinds):
        size, name = max(1, bits_of(kind) // 8), _register(kind, at)
        lines += [f"mad.wide.u32 at, i, {size}, x{at}; ld.global.b{8 * size} {'h7' if kind == 'pred' else name}, [at];"]
        lines += [f"and.b16 h7, h7, 1; setp.ne.b16 {name}, h7, 0;"] * (kind == "pred")
        is_a_count = _COUNTS.match(opcode) and (at >= count - (2 if opcode[:2] in ("bf", "bm") else 1))
        lines += [f"rem.u32 {name}, {name}, 71;"] * bool(is_a_count)
    result = semantics.results[0]
    size, name = max(1, bits_of(result) // 8), _register(result, 5)
    lines += [f"{opcode} {name}, {', '.join(_register(kind, at) for at, kind in enumerate(kinds))};"]
    lines += ["selp.b16 h5, 1, 0, p5;"] * (result == "pred")
    lines += [f"mad.wide.u32 at, i, {size}, out; st.global.b{8 * size} [at], {'h5' if result == 'pred' else name};"]
    output = _dtype(result) if is_float(result) else f"uint{8 * size}"
    results = 4096 * (1 + (is_pair(result) and is_float(result)))
    return PtxTrial(opcode, "\n".join(lines), tuple(map(_dtype, kinds)), output, results, size=8192)


def instructions() -> Iterator[PtxTrial]:
    for count, patterns in _FORMS.items():
        yield from (_of_one_form(opcode, count) for pattern in patterns.split() for opcode in expanded(pattern))
    load = "".join(f"mad.wide.u32 at, i, 4, x{at}; ld.global.b32 r{at}, [at];" for at in range(4))
    store = "mad.wide.u32 at, i, 4, out; st.global.b32 [at], r5;"
    for body in (
        *(f"lop3.b32 r5, r0, r1, r2, {truths};" for truths in (0x96, 0xE8, 0x1B)),
        "and.b32 r1, r1, 31; rem.s32 r2, r2, 9; fns.b32 r5, r0, r1, r2;",
        "add.cc.u32 r4, r0, r1; addc.cc.u32 r4, r2, r3; addc.u32 r5, r4, 0;",
        "sub.cc.u32 r4, r0, r1; subc.cc.u32 r4, r2, r3; subc.u32 r5, r4, 0;",
        "sub.cc.u32 r4, r0, r1; addc.cc.u32 r4, r2, r3; subc.u32 r5, r4, 0;",
        "{ .reg .v2 .b32 v; mov.v2.b32 v, {r0, r1}; mov.v2.b32 {v.y, v.x}, v; sub.u32 r5, v.x, v.y; }",
        "mad.lo.cc.u32 r4, r0, r1, r2; madc.hi.cc.u32 r4, r0, r1, r3; madc.lo.u32 r5, r2, r3, r4;",
        "setp.lt.u32 p0|p1, r0, r1; selp.b32 r4, 1, 2, p0; selp.b32 r5, r4, r2, p1;",
    ):
        yield PtxTrial(body, load + body + store, ("uint32",) * 4)


def _random_lines(random: np.random.RandomState, labels: Iterator[int], length: int, depth: int) -> Iterator[str]:
    """Floats are in `r0` on, and integers in `r10` on."""
    for _ in range(length):
        d, a, b, c = random.randint(_VARIABLES, size=4)
        kind, label = random.randint(12), f"L{next(labels)}"
        if kind < 8:
            is_float_one = kind < 6
            opcode, name = random.choice(_FUSABLE if is_float_one else _ON_INTEGERS), "r" if is_float_one else "r1"
            count = 1 if opcode[:3] in ("neg", "mov") else 3 if opcode[:3] in ("fma", "prm", "mad", "shf") else 2
            sources = [f"{name}{each}" for each in random.permutation(_VARIABLES)[:count]]
            yield f"{opcode} {name}{d}, {', '.join(sources)};"
        elif kind == 8:
            yield f"setp.lt.f32 p0, r{a}, r{b}; @p0 add.s32 r1{d}, r1{c}, t;"
        elif kind == 9 and not depth:
            yield f"shfl.sync.idx.b32 r{d}, r{a}, r1{b}, 31, -1;"
        elif depth < 2:  # a loop that each thread goes round up to three times
            turns, inside = f"r2{depth}", _random_lines(random, labels, 4, depth + 1)
            yield f"and.b32 {turns}, r1{a}, 3; {label}: setp.eq.u32 p1, {turns}, 0; @p1 bra {label}_end;"
            yield from (*inside, f"sub.u32 {turns}, {turns}, 1; bra {label}; {label}_end:")


def random_kernels() -> Iterator[PtxTrial]:
    for seed in range(_RANDOM_KERNELS):
        variables = [f"r{prefix}{at}" for prefix in ("", "1") for at in range(_VARIABLES)]
        lines = [
            "mad.wide.u32 at, i, 48, x0;",
            *(f"ld.global.b32 {x}, [at+{4 * at}];" for at, x in enumerate(variables)),
        ]
        lines += _random_lines(np.random.RandomState(seed), itertools.count(), _LENGTH, 0)
        lines += [
            "mad.wide.u32 at, i, 48, out;",
            *(f"st.global.b32 [at+{4 * at}], {x};" for at, x in enumerate(variables)),
        ]
        yield PtxTrial(f"random PTX {seed}", "\n".join(lines), ("float32",), "float32", 1536, "normal", grid=1)

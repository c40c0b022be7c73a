"""Trials of what the PTX machine's warps do together: shuffles, atomics, matrices, `wgmma` and TMA."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from fkverify.emulation.ptx.elements import dtype_of
from fkverify.emulation.ptx.opcodes import bits_of
from fkverify.studies._trials.ptx_registers import expanded
from fkverify.studies._trials.ptx_trial import PtxTrial

_FILLED = 32 << 10  # bytes of shared memory that a trial fills from its first input
_WAIT = "W: mbarrier.try_wait.parity.shared.b64 p1, [s+32768], 0; @!p1 bra W;"


def _registers(first: int, count: int, name: str = "r") -> str:
    return "{" + ", ".join(f"{name}{first + at}" for at in range(count)) + "}"


def _loads(pointer: str, first: int, count: int) -> str:
    loads = (f"ld.global.b32 r{first + at}, [at+{4 * at}];" for at in range(count))
    return f"mad.wide.u32 at, i, {4 * count}, {pointer}; {' '.join(loads)}\n"


def _stores(first: int, count: int) -> str:
    stores = (f"st.global.b32 [at+{4 * at}], r{first + at};" for at in range(count))
    return f"mad.wide.u32 at, i, {4 * count}, out; {' '.join(stores)}\n"


def _copied(size: int, label: str, to_shared: bool, pointer: str = "x0") -> str:
    """The block copies between `pointer` and shared memory."""
    load, store = (
        ("global.b32 r198, [at]", "shared.b32 [r197]") if to_shared else ("shared.b32 r198, [r197]", "global.b32 [at]")
    )
    return f"""shl.b32 r199, t, 2; {label}: setp.ge.u32 p7, r199, {size}; @p7 bra {label}_end;
        mad.wide.u32 at, r199, 1, {pointer}; add.u32 r197, s, r199; ld.{load}; st.{store}, r198;
        mad.lo.u32 r199, n, 4, r199; bra {label}; {label}_end: fence.proxy.async; bar.sync 0;\n"""


def _name(kind: str) -> str:
    return "uint8" if bits_of(kind) < 8 else dtype_of(kind).name


def warps() -> Iterator[PtxTrial]:
    halves = "and.b32 r3, t, 16; shl.b32 r3, 0xffff, r3;"
    bodies = [
        *(
            f"and.b32 r1, r1, {limit}; shfl.sync.{mode}.b32 r5|p0, r0, r1, {clamp}, -1; @p0 not.b32 r5, r5;"
            for mode in ("up", "down", "bfly", "idx")
            for limit, clamp in ((63, 0 if mode == "up" else 31), (7, 0x1800 if mode == "up" else 0x181F))
        ),
        *(
            f"{halves} {opcode} r5, r0, r3;"
            for opcode in expanded("redux.sync.{{add,min,max}.{u,s}32,{and,or,xor}.b32}")
        ),
        *(
            f"{halves} and.b32 r0, r0, {bits}; match.{mode}.sync.b32 r5, r0, r3;"
            for mode, bits in (("any", 3), ("all", 0))
        ),
        f"{halves} setp.lt.u32 p0, r0, r1; vote.sync.ballot.b32 r5, !p0, r3;",
        *(
            f"{halves} setp.ne.u32 p0, r0, 0; vote.sync.{mode}.pred p1, p0, r3; selp.b32 r5, 1, 0, p1;"
            for mode in ("any", "all", "uni")
        ),
        "elect.sync r5|p0, -1; @p0 add.u32 r5, r5, 100;",
        "setp.lt.u32 p0, r0, r1; bar.red.popc.u32 r5, 0, !p0;",
        *(f"setp.ne.u32 p0, r0, 1; bar.red.{mode}.pred p1, 1, p0; selp.b32 r5, 1, 0, p1;" for mode in ("and", "or")),
        "movmatrix.sync.aligned.m8n8.trans.b16 r5, r0;",
        *(f"mov.u32 r5, %lanemask_{which};" for which in ("eq", "lt", "le", "gt", "ge")),
    ]
    for body in bodies:
        yield PtxTrial(body, _loads("x0", 0, 1) + _loads("x1", 1, 1) + body + _stores(5, 1), ("uint32",) * 2)
    updates = "{add,min,max}.{u32,s32} {and,or,xor,exch}.b32 {inc,dec}.u32 add.f32 add.noftz.{f16,bf16}x2 cas.b32"
    for space, update in itertools.product(("global", "shared"), itertools.chain(*map(expanded, updates.split()))):
        kind = update.rpartition(".")[2].removesuffix("x2")
        place = "mad.wide.u32 wide0, i, 4, out;" if space == "global" else "mad.lo.u32 r9, t, 4, s;"
        at, operands = "[wide0]" if space == "global" else "[r9]", "r1, 7" if "cas" in update else "r1"
        body = f"{place} st.{space}.b32 {at}, r0; atom.{space}.{update} r5, {at}, {operands}; ld.{space}.b32 r5, {at};"
        body, name = _loads("x0", 0, 1) + _loads("x1", 1, 1) + body + _stores(5, 1), _name(kind)
        yield PtxTrial(f"atom.{space}.{update}", body, (name,) * 2, name, 4096 * 32 // bits_of(kind), size=8192)
    for count, transposed in itertools.product((1, 2, 4), ("", ".trans")):
        form, row = f"sync.aligned.m8n8.x{count}{transposed}.shared.b16", "mad.lo.u32 r9, t, 48, s;"
        load = f"{_copied(2048, 'A', True)} {row} ldmatrix.{form} {_registers(0, count)}, [r9]; {_stores(0, count)}"
        store = (
            f"{_copied(2048, 'A', True)} {_loads('x1', 0, count)} {row} stmatrix.{form} [r9], {_registers(0, count)};"
        )
        for name, body in (
            (f"ldmatrix.{form}", load),
            (f"stmatrix.{form}", f"{store} bar.sync 0; {_copied(2048, 'B', False, 'out')}"),
        ):
            yield PtxTrial(name, body, ("uint32",) * 2, results=512, values="wide", grid=1, block=32)


def matrices() -> Iterator[PtxTrial]:
    forms = """m16n8k{8,16}.row.col.{f32.f16.f16.f32,f16.f16.f16.f16,f32.bf16.bf16.f32}
        m16n8k{4,8}.row.col.f32.tf32.tf32.f32 m16n8k32.row.col.f32.{e4m3,e5m2}.{e4m3,e5m2}.f32
        {m8n8k16,m16n8k16,m16n8k32}.row.col{,.satfinite}.s32.s8.{s8,u8}.s32
        m16n8k64.row.col.s32.{s4.u4,u4.s4}.s32"""
    for form, values in itertools.product(itertools.chain(*map(expanded, forms.split())), ("normal", "wide", "tiny")):
        shape, *_, d, a, b, c = form.split(".")
        m, n, k = map(int, shape[1:].replace("n", " ").replace("k", " ").split())
        counts = [size * bits_of(kind) // 1024 for size, kind in ((m * k, a), (k * n, b), (m * n, c))]
        body = "".join(_loads(f"x{at}", 10 * at, count) for at, count in enumerate(counts))
        operands = ", ".join(_registers(10 * at, count) for at, count in enumerate(counts))
        body += f"mma.sync.aligned.{form} {_registers(30, counts[2])}, {operands}; {_stores(30, counts[2])}"
        yield PtxTrial(f"mma.{form}, {values}", body, tuple(map(_name, (a, b, c))), _name(d), 8 * m * n, values, grid=2)
    forms = "{m16n16k16,m32n8k16,m8n32k16}.{f16.f32,f16.f16,bf16.f32,s8.s32} m16n16k8.tf32.f32"
    for form, layouts in itertools.product(itertools.chain(*map(expanded, forms.split())), ("row.col", "col.row")):
        (shape, a, c), (first, second) = form.split("."), layouts.split(".")
        m, n, k = map(int, shape[1:].replace("n", " ").replace("k", " ").split())
        counts = [8 if a == "f16" else size * bits_of(a) // 1024 for size in (m * k, k * n)] + [
            m * n * bits_of(c) // 1024
        ]
        left, right, total = (_registers(10 * at, count) for at, count in enumerate(counts))
        body = f"""wmma.load.a.sync.aligned.{first}.{shape}.{a} {left}, [x0], 48;
            wmma.load.b.sync.aligned.{second}.{shape}.{a} {right}, [x1], 32;
            wmma.load.c.sync.aligned.{first}.{shape}.{c} {total}, [x2], 32;
            wmma.mma.sync.aligned.{layouts}.{shape}.{c}{f".{a}.{a}" * (a != "f16")}.{c}
                {total}, {left}, {right}, {total};
            wmma.store.d.sync.aligned.{second}.{shape}.{c} [out], {total}, 32;"""
        yield PtxTrial(
            f"wmma.{layouts}.{form}", body, tuple(map(_name, (a, a, c))), _name(c), 1024, "wide", grid=1, block=32
        )


def _descriptor(register: str, offset: int, swizzle: int) -> str:
    """The strides are arbitrary, so that a mix-up of them shows."""
    high = swizzle << 62 | (2048 >> 4) << 32 | (1024 >> 4) << 16
    return f"""add.u32 r190, s, {offset}; bfe.u32 r190, r190, 4, 14; cvt.u64.u32 {register}, r190;
        or.b64 {register}, {register}, {high};"""


def warp_groups() -> Iterator[PtxTrial]:
    forms = "k16.{f32.f16.f16,f16.f16.f16,f32.bf16.bf16} k8.f32.tf32.tf32 k32.{f32.e4m3.e4m3,f16.e5m2.e5m2,s32.s8.u8}"
    for form in itertools.chain(*map(expanded, forms.split())):
        _, d, a, _ = form.split(".")
        count, transposes = 32 * bits_of(d) // 64, (0, 1) if bits_of(a) == 16 else (0,)
        for swizzle, is_shared, transposed in itertools.product(range(4), (True, False), transposes):
            total, options = _registers(10, count), ["1", "-1" if swizzle == 1 else "1"] * (d != "s32")
            options += [str(transposed)] * (1 + is_shared) * (bits_of(a) == 16)
            operands = ", ".join([total, "wide0" if is_shared else _registers(0, 4), "wide1", "p0", *options])
            body = f"""{_copied(_FILLED, "A", True)} {_loads("x1", 0, 4)} {_loads("x2", 10, count)}
                {_descriptor("wide0", 32 * (swizzle == 1), swizzle)} {_descriptor("wide1", 16384, swizzle)}
                setp.ne.u32 p0, n, {128 * (swizzle == 3)}; wgmma.fence.sync.aligned;
                wgmma.mma_async.sync.aligned.m64n32{form} {operands};
                wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {_stores(10, count)}"""
            name = f"wgmma.{form}, swizzle {swizzle}{', A in registers' * (not is_shared)}{', transposed' * transposed}"
            yield PtxTrial(name, body, tuple(map(_name, (a, a, d))), _name(d), 2048, "wide", _FILLED, grid=1)


def _box(number: int, kind: str, row: int, rank: int, swizzle: int, step: int = 1, fill: int = 0) -> dict[str, object]:
    """Of a tensor whose rows end inside a chunk."""
    size = bits_of(kind) // 8
    return {
        "data_type": number,
        "sizes": [296 // size + 1, 11, 5][:rank],
        "strides": [320, 4000][: rank - 1],
        "box": [row // size, 8, 3][:rank],
        "element_strides": [1, step, 1][:rank],
        "swizzle": swizzle,
        "oob_fill": fill,
    }


def tensor_copies() -> Iterator[PtxTrial]:
    types = {"u8": 0, "f16": 6, "f32": 7, "bf16": 9, "tf32": 11, "f64": 8}
    rows = (48, 0), (32, 1), (64, 2), (128, 3), (64, 3), (16, 2)
    boxes = [
        (kind, _box(types[kind], kind, row, rank, swizzle))
        for kind in ("u8", "f16")
        for row, swizzle in rows
        for rank in (1, 3)
    ]
    boxes += [(kind, _box(types[kind], kind, 64, 2, 2, fill=1)) for kind in ("f16", "f32", "bf16", "tf32", "f64")]
    boxes += [("f32", _box(types["f32"], "f32", 64, 3, 0, step=3))]
    for number, (kind, fields) in enumerate(boxes):
        box, steps, size = fields["box"], fields["element_strides"], bits_of(kind) // 8
        assert isinstance(box, list) and isinstance(steps, list)
        count = size * math.prod(-(-length // step) for length, step in zip(box, steps, strict=True))
        begin = f"""{_copied(8192, "A", True, "x1")} mov.u64 wide0, tensor_map; cvta.param.u64 wide0, wide0;
            setp.eq.u32 p0, t, 0;"""
        for corner in ([-16 // size, -2, 3], [272 // size, 6, 1]):
            place = f"[wide0, {{{', '.join(map(str, corner[: len(box)]))}}}]"
            load = f"""{begin} @p0 mbarrier.init.shared.b64 [s+32768], 1; fence.proxy.async; bar.sync 0;
                @p0 mbarrier.arrive.expect_tx.shared.b64 _, [s+32768], {count};
                @p0 cp.async.bulk.tensor.{len(box)}d.shared::cluster.global.mbarrier::complete_tx::bytes
                    [s+128], {place}, [s+32768];
                {_WAIT} {_copied(8192, "B", False, "out")}"""
            name, dtype = f"{number}: {kind} {box}, swizzle {fields['swizzle']}, at {corner}", _name(kind)
            yield PtxTrial(
                f"TMA load {name}", load, (dtype,) * 2, "uint32", 2048, "wide", _FILLED, 1, tensor_map=fields
            )
        for reduction in ("", ".add", ".max") if kind in ("f16", "bf16") else ("", ".add") if kind == "f32" else ("",):
            opcode = "cp.reduce.async" if reduction else "cp.async"
            copy = f"@p0 {opcode}.bulk.tensor.{len(box)}d.global.shared::cta{reduction}.bulk_group"
            store = f"""{_copied(20480, "C", True)} {_copied(20480, "D", False, "out")} {begin} {copy} {place}, [s+128];
                cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
            yield PtxTrial(
                f"TMA store{reduction} {name}",
                store,
                (dtype,) * 2,
                "uint32",
                5120,
                "wide",
                _FILLED,
                1,
                128,
                fields,
                True,
            )

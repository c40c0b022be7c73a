"""From the text of PTX to a program: what is refused, and what ptxas would fuse."""

import re
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fkverify.emulation.core.ptx_launch import PtxLaunch
from fkverify.emulation.ptx import launcher, symbols, tensor_maps
from fkverify.emulation.ptx.assembling import Assembler
from fkverify.errors import EmulationUnsupported, UnwrittenRead
from fkverify.records import architectures

HOPPER = architectures.load("sm_90")
KERNEL = """.version 8.7
.target sm_90a
.address_size 64
.global .align 4 .b32 table[2] = {{1, 0x2}};
.shared .align 8 .b8 tile[64];
.func (.param .b32 r) twice(.param .b32 x) {{
  .reg .b32 t; ld.param.b32 t, [x]; shl.b32 t, t, 1; st.param.b32 [r], t; ret;
}}
.func (.reg .v2 .f32 r) swapped(.reg .v2 .f32 x) {{ mov.f32 r.x, x.y; mov.f32 r.y, x.x; ret; }}
.visible .entry k(.param .u64 values) .maxntid 32, 1, 1 {{
  .reg .pred p; .reg .f32 a, b, c, d, e; .reg .b32 %r<4>; .reg .b64 at;
  ld.param.u64 at, [values]; ld.global.v4.f32 {{a, b, c, e}}, [at];
  .loc 1 7 3
  {body}
  st.global.v2.f32 [at], {{d, e}};
  ret;
}}
.file 1 "k.cu"
"""
VARIED = KERNEL.format(
    body="""mov.u32 %r1, %tid.x; setp.lt.u32 p, %r1, 16; /* a comment */ @!p bra end;
    { .param .b32 x; .param .b32 y; st.param.b32 [x], %r1; call.uni (y), twice, (x); ld.param.b32 %r2, [y]; }
    end: shfl.sync.bfly.b32 %r3|p, %r2, 1, 31, -1; atom.shared.add.u32 %r0, [tile+4], 1; mul.f32 d, a, 0f3F800000;
    mbarrier.init.shared.b64 [tile], 1; cp.async.ca.shared.global [tile+16], [at], 16; bar.sync 0; add.f32 d, d, c;"""
)
WORDS = re.findall(r"\s+|[\w%$]+|.", VARIED)


def run(body, values=(0, 0, 0, 0), threads=1, **options):
    x = torch.tensor(values, dtype=torch.float32)
    shape = {"grid": (1, 1, 1), "block": (threads, 1, 1), "parameters": (struct.pack("Q", x.data_ptr()),)}
    launcher.run(PtxLaunch(ptx=KERNEL.format(body=body), entry="k", tensors={"x": x}, **shape, **options), HOPPER)
    return x[0].item()


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, len(WORDS) - 1), st.sampled_from(["", *WORDS]) | st.text(max_size=2))))
def test_spoilt_text_is_read_or_refused(edits):
    words = list(WORDS)
    for at, word in edits:
        words[at] = word
    try:
        module = symbols.LoadedModule("".join(words))
        for function in module.parsed.functions.values():
            Assembler(module, function, HOPPER.hardware, contracts=True).assemble()
    except EmulationUnsupported as error:
        assert edits and re.match("cannot read line|emulation (lacks|cannot read)|the PTX has no", str(error))


@pytest.mark.parametrize(
    "instruction", ["tex.1d.v4.f32.s32 {a, b, c, d}, [at, {%r1}]", "add.rn.sideways.f32 d, a, b", "add.f128 d, a, b"]
)
def test_what_is_lacking_is_named_with_its_line(instruction):
    with pytest.raises(EmulationUnsupported, match=rf"`{instruction.split()[0]}`.*k\.cu:7"):
        run(f"{instruction};")


@pytest.mark.parametrize(
    ("body", "contracts", "is_fused"),
    [
        ("mul.f32 d, a, b; add.f32 d, d, c;", True, True),
        ("mul.f32 d, a, b; neg.f32 d, d; sub.f32 d, c, d;", True, True),
        ("mul.f32 d, a, b; mov.f32 a, c; add.f32 d, d, a;", True, True),
        ("mul.f32 d, a, b; add.f32 d, d, c;", False, False),
        ("mul.rn.f32 d, a, b; add.f32 d, d, c;", True, False),
        ("mul.f32 e, a, b; add.f32 d, e, c;", True, False),  # the product is stored too
        ("mul.f32 d, a, b; max.f32 e, d, c; add.f32 d, d, c; mov.f32 e, a;", True, True),  # nothing needs the maximum
        ("mul.f32 e, a, b; add.f32 d, e, c; bra L; L: mov.f32 e, a; bra M; M:", True, True),  # `e` is used again
    ],
)
def test_a_product_is_fused_where_ptxas_fuses_it(body, contracts, is_fused):
    assert run(body, (1 + 2**-13, 1 - 2**-13, -1, 0), contracts=contracts) == (-(2**-26) if is_fused else 0)


def test_an_unwritten_value_spoils_a_reduction_only_among_its_members():
    body = """mov.u32 %r0, %tid.x; setp.ne.u32 p, %r0, 0; mov.b32 %r1, a; @p ld.shared.b32 %r1, [tile];
        {members}; redux.sync.or.b32 %r1, %r1, %r2; mov.b32 d, %r1; @p ret;"""
    assert run(body.format(members="shl.b32 %r2, 1, %r0"), (5, 0, 0, 0), threads=2) == 5
    with pytest.raises(UnwrittenRead):
        run(body.format(members="mov.b32 %r2, 3"), threads=2)


def test_a_constant_divisor_has_its_exact_reciprocal_in_a_register_too():
    divisor, rounded = 0.7160000205039978, 1.3966480493545532  # ptxas multiplies by the second
    assert run("{ .reg .f32 k; mov.b32 k, 0f3F374BC7; div.approx.f32 d, a, k; }", (1, 0, 0, 0)) == rounded
    assert run("div.approx.f32 d, a, b;", (1, divisor, 0, 0)) != rounded


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("mov.v2.f32 {a, d}, {d, a};", 5),
        ("{ .reg .v2 .f32 v; mov.v2.f32 v, {a, b}; call (v), swapped, (v); sub.f32 d, v.x, v.y; }", -2),
        ("sub.cc.u32 %r0, 2, 1; addc.u32 %r0, 0, 0; cvt.rn.f32.u32 d, %r0;", 1),
    ],
)
def test_vectors_and_the_carry(body, wanted):
    assert run(body, (5, 3, 0, 0)) == wanted


@pytest.mark.parametrize(
    ("change", "words"),
    [({"address": 8}, "address"), ({"strides": [24]}, "strides"), ({"box": [128, 8]}, "fit its swizzle")],
)
def test_a_tensor_map_is_refused_as_the_driver_refuses_it(change, words):
    fields = {"address": 1 << 40, "data_type": 6, "sizes": [100, 7], "strides": [208], "box": [64, 8], "swizzle": 3}
    decoded = tensor_maps.decode(tensor_maps.encode(**fields, element_strides=[1, 1]))
    assert decoded[:5] == (1 << 40, "f16", (100, 7), (208,), (64, 8))
    with pytest.raises(ValueError, match=words):
        tensor_maps.encode(**fields | change, element_strides=[1, 1])


@pytest.mark.parametrize(("wanted", "code"), [("2.5f32", 0), ("f32::from_bits(0x40200001)", 1)])
def test_the_study_of_zludas_tests_tells_a_difference(command, tmp_path, wanted, code):
    (tmp_path / "mod.rs").write_text(f"test_ptx!(\n  k,\n  [1f32, 1.5], // a sum\n  [{wanted}]\n);\n")
    (tmp_path / "k.ptx").write_text(
        """.entry k(.param .u64 x, .param .u64 y) { .reg .b64 at; .reg .f32 a, b; ld.param.u64 at, [x];
        ld.v2.f32 {a, b}, [at]; add.f32 a, a, b; ld.param.u64 at, [y]; st.f32 [at], a; }"""
    )
    assert command("study", "zluda", tmp_path)[0] == code


def test_inline_assembly_has_the_line_of_its_statement():
    body = ".loc 1 7 0\n// begin inline asm\n.loc 1 8 0\nbar.sync 0;\n.loc 1 9 0\nbar.sync 1;\n// end inline asm\n"
    text = f'.visible .entry k()\n{{\n{body}.loc 1 12 0\nret;\n}}\n.file 1 "k.py"\n'
    program = launcher.program_of(text, "k", HOPPER.hardware, True)
    assert {step.written.lines()[0].line for step in program.steps if step.written.frames} == {7, 12}

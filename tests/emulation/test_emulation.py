"""Each kernel here also runs on a GPU where there is one, which shows that the expected values are a GPU's."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import fkverify
from fkverify import emulation
from fkverify.emulation.arithmetic import formats
from fkverify.emulation.ir import ttir
from fkverify.emulation.triton import functions, launcher, operations, probe
from fkverify.errors import EmulationUnsupported, OutOfBounds
from fkverify.records.files import sources


def test_the_probe_holds(device):
    assert probe.answers(device) == list(probe.EXPECTED.values())


def test_the_first_use_may_be_of_any_gpu():
    emulation._probe_once.cache_clear()
    with emulation.emulate("gfx942"):
        assert triton.runtime.driver.active.get_current_target().arch == "gfx942"


def test_an_unfaithful_emulation_refuses(monkeypatch, command):
    monkeypatch.setitem(functions.WRITTEN_OUT, "math.exp2", np.exp2)
    monkeypatch.setattr(launcher, "_machines", {})
    monkeypatch.setattr(emulation, "_probe_once", probe.require_faithful)
    code, _, error = command("check", "swiglu", "--device", "cpu")
    assert code == 2 and "not faithful" in error and "tl.exp2 flushes" in error


@triton.jit
def _copy(x, out, count, BLOCK: tl.constexpr, MASK_LOAD: tl.constexpr = True, MASK_STORE: tl.constexpr = True):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < count if MASK_LOAD else None), i < count if MASK_STORE else None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32, torch.float64])
def test_conversions_round_as_torch_does(device, dtype):
    x = (torch.randn(5000, device=device) * 1000).div_(torch.logspace(0, 12, 5000, device=device))
    out = torch.empty_like(x, dtype=dtype)
    _copy[(5,)](x, out, 5000, 1024)
    assert torch.equal(out, x.to(dtype))


@pytest.mark.parametrize(
    ("unmasked", "words"), [("MASK_LOAD", "load at offset 7 of `x`"), ("MASK_STORE", "store at offset 7 of `out`")]
)
def test_a_stray_access_names_the_argument_and_the_line(emulated, unmasked, words):
    with pytest.raises(OutOfBounds, match=rf"{words}.*test_emulation.py:\d+"):
        _copy[(1,)](torch.ones(5), torch.ones(5), 5, 8, **{unmasked: False})


def test_a_helper_that_was_copied_elsewhere_is_named_where_it_is(emulated, tmp_path):
    def calling(helper):
        @triton.jit
        def kernel(x):
            helper(x)

        return kernel

    for file in (tmp_path / "first.py", tmp_path / "second.py"):
        file.write_text("import triton, triton.language as tl\n@triton.jit\ndef stray(x):\n    tl.store(x + 9, 1)\n")
        with pytest.raises(OutOfBounds, match=rf"{file.name}:4"):
            calling(sources.load(f"{file}:stray"))[(1,)](torch.ones(5))


@triton.jit
def _far_row(x, stride, WIDE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)
    tl.store(x + row * stride, 1)


def test_32_bit_offsets_wrap(emulated):
    x = torch.empty(2**31 + 1, dtype=torch.int8)
    _far_row[(3,)](x, 2**30, True)
    assert x[2**31] == 1
    with pytest.raises(OutOfBounds, match="offset -2147483648"):
        _far_row[(3,)](x, 2**30, False)


@triton.jit
def _halved_or_tripled(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit
def _divergent(out):
    program = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    if program == 0:
        return
    n, steps, total = program, 0, 0
    while n != 1:
        n = _halved_or_tripled(n)
        steps += 1
    for k in range(program, 0, -3):
        total += k
    tl.store(out + program, steps * 1000 + total + (-program) // 4)


def test_programs_that_diverge(device):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    out = torch.zeros(30, dtype=torch.int32, device=device)
    _divergent[(5, 6)](out)
    assert out.tolist() == [0] + [steps(n) * 1000 + sum(range(n, 0, -3)) - n // 4 for n in range(1, 30)]


@triton.jit
def _collectives(x, out, index):
    rows, columns = tl.arange(0, 4), tl.arange(0, 8)
    at = rows[:, None] * 8 + columns[None, :]
    tile = tl.load(x + at)
    tl.store(out + at, tl.cumsum(tile, 1, reverse=True))
    tl.store(out + 32 + at, tl.sort(tile, 1))
    even, odd = tl.split(tl.reshape(tile, (4, 4, 2)))
    tl.store(out + 64 + tl.trans(at), tl.trans(tl.reshape(tl.join(odd, even), (4, 8))))
    tl.store(index + columns, tl.argmax(tile, 0))


def test_scans_sorts_and_shapes(device):
    x = torch.randperm(32, device=device).float().view(4, 8)
    out, index = torch.empty(3, 4, 8, device=device), torch.empty(8, dtype=torch.long, device=device)
    _collectives[(1,)](x, out, index)
    assert torch.equal(
        out, torch.stack([x.flip(1).cumsum(1).flip(1), x.sort(1)[0], x.view(4, 4, 2).flip(2).view(4, 8)])
    )
    assert torch.equal(index, x.argmax(0))


@triton.jit
def _count(bins, lock, total):
    tl.atomic_add(bins + tl.arange(0, 8) % 3, 1)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total, tl.load(total, volatile=True) + tl.program_id(0))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_atomics_and_locks(emulated):
    bins, lock, total = (torch.zeros(size, dtype=torch.int32) for size in (3, 1, 1))
    _count[(5,)](bins, lock, total)
    assert (bins.tolist(), total.item()) == ([15, 15, 10], 10)


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["count"])
@triton.heuristics({"EVEN": lambda args: args["count"] % 2 == 0})
@triton.jit
def _tuned(x, count, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, libdevice.tanh(i.to(tl.float32)) + EVEN, i < count)


def test_autotuning_heuristics_and_libdevice(device):
    x = torch.empty(40, device=device)
    _tuned[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](x, 40)
    fkverify.assert_ulp(x, torch.arange(40).double().tanh() + 1, 2)


@triton.jit
def _through_descriptors(source, sink):
    sink.store([0, 0], source.load([8, 0]) + 1)


def test_tensor_descriptors_pad_with_zeros(emulated):
    x, out = torch.randn(12, 16), torch.empty(8, 16)
    _through_descriptors[(1,)](*(TensorDescriptor.from_tensor(each, [8, 16]) for each in (x, out)))
    assert torch.equal(out, torch.cat([x[8:], torch.zeros(4, 16)]) + 1)


@triton.jit
def _exp(x, out):
    i = tl.arange(0, 4096)
    tl.store(out + i, tl.exp(tl.load(x + i)))


def test_tl_exp_has_the_hardwares_error(device):
    x = torch.linspace(-87, -64, 4096, device=device)
    _exp[(1,)](x, out := torch.empty_like(x))
    assert 40 < fkverify.ulp_error(out, x.double().exp()).max() < 64


@triton.jit
def _clock(out):
    tl.store(
        out,
        tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [tl.program_id(0)], tl.int32, True, 1
        ),
    )


def test_a_missing_feature_is_named(emulated):
    with pytest.raises(EmulationUnsupported, match=r"shfl\.sync\.idx\.b32"):
        _clock[(1,)](torch.zeros(1, dtype=torch.int32))
    with pytest.raises(EmulationUnsupported, match=r"tt\.novel"):
        operations.build(operations.Operation("tt.novel", [], [], "", []))


def test_a_grid_that_cuda_would_refuse(emulated):
    with pytest.raises(RuntimeError, match="outside CUDA's limits"):
        _copy[(1, 65536)](torch.ones(8), torch.ones(8), 8, 8)


@np.errstate(over="ignore")
def test_fma_does_not_round_twice():
    a, b, c = (np.array([x], np.float32) for x in (1 + 2**-12, 1 + 2**-12, 2**-60))
    assert Fraction(float(a[0])) ** 2 == 1 + Fraction(2**-11) + Fraction(2**-24)  # a tie, which c breaks
    assert formats.fma(a, b, c)[0] == 1 + 2**-11 + 2**-23
    assert formats.fma(a, b, -c)[0] == 1 + 2**-11
    assert formats.round_to(np.array([1 + 2**-8 + 2**-40, 1e39]), "bf16").tolist() == [1 + 2**-7, math.inf]


def test_triton_is_left_as_it_was():
    run = triton.runtime.jit.JITFunction.run
    with pytest.raises(KeyError), fkverify.emulate(), fkverify.emulate():
        raise KeyError
    assert triton.runtime.jit.JITFunction.run is run


@triton.jit
def _narrows(x, out):
    i = tl.arange(0, 2)
    hertz = tl.load(x + i)
    tl.store(out + i, hertz.to(tl.float8e5).to(tl.float32))
    tl.store(out + 2 + i, hertz.to(tl.float16, fp_downcast_rounding="rtz").to(tl.float32))


def test_a_variables_name_changes_no_rounding(device):
    out = torch.empty(4, device=device)
    _narrows[(1,)](torch.tensor([1.2, 1.9999], device=device), out)
    assert out.tolist() == [1.25, 2.0, 1228 / 1024, 2047 / 1024]


AUTHORS_WORDS = r"""
#loc1 = loc("/gr\C3\BCn/#loc1/k.py":3:1)
tt.func public @k(%x: f32 loc("%y: f64"(#loc1))) {
  %0 = tt.elementwise_inline_asm "// packed_element = 2 : f64 %y" {packed_element = 1 : i32} %x : f32 -> f32 loc(#loc1)
  tt.call @"f(%y) ()"(%x) : (f32) -> () loc(#loc1)
  cf.cond_br %c, ^bb1(%x : f32), ^bb2(%f64 : f32) loc(#loc1)
} loc(#loc1)
"""


def test_no_name_or_string_is_taken_for_the_irs_own_words():
    module = ttir.parse(AUTHORS_WORDS)
    asm, call, branch = module.operations()
    assert (asm.attributes, asm.operands) == ({"packed_element": "1"}, ["%x"])
    assert (call.callee, branch.successors) == ('"f(%y) ()"', [("^bb1", ["%x"]), ("^bb2", ["%f64"])])
    assert {kind.element for kind in [*module.parameter_types, *asm.types, *branch.types]} == {"f32"}
    assert len(module.parameter_types) == 1 and module.source_lines(asm) == [("/gr\u00fcn/#loc1/k.py", 3)]

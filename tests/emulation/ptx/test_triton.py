"""Triton and Gluon as PTX."""

import contextlib
import inspect
from unittest.mock import Mock

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import fkverify
from fkverify.emulation import as_on_a_gpu
from fkverify.emulation.ptx.execution import execute
from fkverify.emulation.triton import as_ptx
from fkverify.errors import EmulationUnsupported, Race
from fkverify.studies._trials import GROUPS
from fkverify.studies._trials.trial import Trial, digest


@triton.jit
def _reverse(x, scratch, out, HAS_BARRIER: tl.constexpr, HAS_SUM: tl.constexpr):
    i = tl.arange(0, 512)
    values = tl.load(x + i)
    tl.store(scratch + i, values)
    total = tl.sum(values) if HAS_SUM else 0.0
    if HAS_BARRIER:
        tl.debug_barrier()
    mirrored = tl.load(scratch + 511 - i)
    tl.store(out + i, mirrored + total)


def compared(has_barrier, has_sum=False, device="cpu"):
    def kernel(x):
        _reverse[(1,)](x.contiguous(), torch.empty_like(x), out := torch.empty_like(x), has_barrier, has_sum)
        return out

    contract = fkverify.Contract(other_sizes=False, like_example=True, empty=False)
    reference, x = lambda x: x.flip(0) + (x.sum() if has_sum else 0), torch.rand(512)
    return fkverify.compare(kernel, reference, (x,), contract=contract, profile="quick", device=device)


@pytest.mark.parametrize("has_sum", [False, True], ids=["alone", "beside the compiler's barrier"])
def test_a_missing_barrier_is_a_finding_with_both_lines(has_sum):
    compared(True, has_sum).assert_ok()
    (finding,) = compared(False, has_sum).findings
    first = inspect.getsourcelines(_reverse.fn)[1]
    assert finding.kind == "race" and all(f"test_triton.py:{first + at}" in finding.message for at in (4, 8))


@pytest.mark.gpu
def test_beside_a_gpu_the_threads_are_checked_in_emulation():
    compared(True, True, "cuda").assert_ok()
    assert "race" in [finding.kind for finding in compared(False, True, "cuda").findings]


@triton.jit
def _back_by_tma(x, scratch, described, out, FENCE: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(scratch + at, tl.load(x + at))
    tl.inline_asm_elementwise(FENCE, "=r", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    tl.store(out + at, described.load([0, 0]))


@pytest.mark.parametrize(("space", "is_right"), [(".global", True), (".shared::cta", False)])
def test_tma_reads_a_threads_store_only_after_a_proxy_fence_for_global_memory(emulated, space, is_right):
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, scratch, out = torch.rand(16, 64), torch.zeros(16, 64), torch.zeros(16, 64)
    described = TensorDescriptor.from_tensor(scratch, [16, 64])
    with as_ptx.checking_threads(), contextlib.nullcontext() if is_right else pytest.raises(Race, match="proxy"):
        _back_by_tma[(1,)](x, scratch, described, out, f"fence.proxy.async{space}; mov.b32 $0, 0;")
    assert torch.equal(out, x)


@gluon.jit
def _transposed(x, out):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    i = gl.arange(0, 32, gl.SliceLayout(1, layout))[:, None] * 32 + gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
    tile = gl.allocate_shared_memory(gl.float32, [32, 32], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), gl.load(x + i))
    gl.store(out + i, tile.permute([1, 0]).load(layout))


def test_gluon_runs(emulated):
    _transposed[(1,)](x := torch.randn(32, 32), out := torch.zeros(32, 32))
    assert torch.equal(out, x.T)


@triton.jit
def _product(a, b, out, K: tl.constexpr):
    i, total = tl.arange(0, 128), tl.zeros((128, 64), tl.float32)
    for k in range(0, K, 64):
        total = tl.dot(a.load([0, k]), b.load([k, 0]), total)
    tl.store(out + i[:, None] * 64 + tl.arange(0, 64)[None, :], tl.exp(total * 0.01))


@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "sm_120"])
def test_the_two_machines_give_the_same_bits(arch):
    from triton.tools.tensor_descriptor import TensorDescriptor

    a, b, out, reruns = torch.randn(120, 200).half(), torch.randn(200, 64).half(), torch.zeros(128, 64), []
    described = TensorDescriptor.from_tensor(a, [128, 64]), TensorDescriptor.from_tensor(b, [64, 64])
    with fkverify.emulate(arch), as_ptx.checking_threads(reruns.append):
        _product[(1,)](*described, out, 200)
    assert out.all() and torch.equal(out, reruns[0].by_ptx["out"])


def test_a_launch_outside_the_check_is_left_to_the_tile_emulator(emulated):
    arguments = torch.rand(512), torch.zeros(512), torch.zeros(512), False, False
    _reverse[(1,)](*arguments)
    with as_ptx.checking_threads(), pytest.raises(Race):
        _reverse[(1,)](torch.rand(512), *arguments[1:])


@triton.jit
def _increment(x, out, WAITS: tl.constexpr):
    if WAITS:
        tl.extra.cuda.gdc_wait()
    tl.store(out + tl.arange(0, 32), tl.load(x + tl.arange(0, 32)) + 1)


@pytest.mark.parametrize(("waits", "between"), [(False, None), (True, None), (False, "synchronize")])
def test_a_dependent_launch_must_wait_for_the_one_before(waits, between):
    x, middle, out = torch.zeros(32), torch.zeros(32), torch.zeros(32)
    outcome = contextlib.nullcontext() if waits or between else pytest.raises(Race, match="griddepcontrol")
    with as_on_a_gpu(), as_ptx.checking_threads(), outcome:
        _increment[(1,)](x, middle, True)
        if between:
            torch.cuda.synchronize()
        _increment[(1,)](middle, out, waits, launch_pdl=True)
    assert out.eq(2).all()


def test_a_kernel_that_could_not_be_checked_is_listed(monkeypatch):
    monkeypatch.setattr(as_ptx, "execute", Mock(side_effect=EmulationUnsupported("emulation lacks it")))
    assert ("races in _reverse", "emulation lacks it") in [(gap.what, gap.reason) for gap in compared(True).not_covered]


@pytest.mark.parametrize(("nudge", "code"), [(0, 0), (1, 1)])
def test_the_study_of_the_two_machines_tells_a_difference(command, monkeypatch, nudge, code):
    body = "i = tl.arange(0, 64)\ntl.store(out + i, tl.exp(tl.load(xs + i)))"
    monkeypatch.setitem(GROUPS, "one", lambda: [Trial("exp", body, ("float32",), "float32", "normal")])

    def nudged(job):
        execute(job)
        job.reachable.tensors[-1].tensor.add_(nudge)

    monkeypatch.setattr(as_ptx, "execute", nudged)
    assert command("study", "machines", "one::sm_103")[0] == code


@triton.jit
def _dot_in_place(x, y):
    i = tl.arange(0, 128)
    tl.store(x + i, tl.load(x + i) * tl.sum(tl.load(y + i) * tl.load(y + 128 + i)))


def test_the_compilers_own_stores_of_a_fused_sum_are_no_race(emulated):
    """Two lanes of each warp store its sum, each with another product fused."""
    reruns = []
    with as_ptx.checking_threads(reruns.append):
        _dot_in_place[(1,)](torch.ones(128), torch.randn(256, generator=torch.Generator().manual_seed(0)))
    assert len(reruns) == 1


def test_of_two_products_the_one_with_a_negated_factor_is_not_fused(emulated):
    body = "i = tl.arange(0, 64)\nx, y, z = tl.load(xs + i), tl.load(ys + i), tl.load(zs + i)\n"
    trial, reruns = Trial("rope", body + "tl.store(out + i, -x * y + z * x)", ("float32",), "float32", "normal"), []
    with as_ptx.checking_threads(reruns.append):
        assert digest(trial.run("cpu")) == digest(reruns[0].by_ptx["out"].numpy())


@pytest.mark.parametrize(
    ("group", "name", "arch"),
    [
        ("reductions", "sum of x along 1 of 64 x 64 float32 at 0", "sm_120"),
        ("reductions", "sum of x along 0 of 4 x 512 float32 at 0", "sm_100"),
        ("reductions", "sum of x along None of 64 x 64 float16 at 0", "sm_89"),
        ("reductions", "sum of x * y along 1 of 1 x 128 float32 at 0", "sm_90"),
        ("scaled-dots", "16 rows of e4m3 by e4m3 with any scales", "sm_89"),
        ("scaled-dots", "128 rows of e5m2 by e2m1 with moderate scales", "sm_103"),
    ],
)
def test_the_tile_emulator_follows_the_compilers_choice(group, name, arch):
    trial, reruns = next(trial for trial in GROUPS[group]() if trial.name == name), []
    with fkverify.emulate(arch), as_ptx.checking_threads(reruns.append):
        by_tiles = trial.run("cpu")
    by_ptx = reruns[0].by_ptx["out"].numpy()
    was_run = by_ptx != 0  # only some blocks are
    assert was_run.any() and digest(by_tiles[was_run]) == digest(by_ptx[was_run])

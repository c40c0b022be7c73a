"""Each GPU's `tl.dot` against MMA-Sim, a slow model that was written apart from ours, on hard values."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify.emulation.triton import as_ptx

# `pytest -m accuracy` collects this file too, on machines that have only what the product needs.
amd, nvidia = pytest.importorskip("mmasim.amd"), pytest.importorskip("mmasim.nv_ptx")

ROWS, COLUMNS, DEPTH = 128, 16, 64
INSTRUCTIONS = {
    "sm_80": (
        (nvidia.MMA, "Ampere"),
        *("m16n8k16.f32.f16.f16.f32", "m16n8k16.f32.bf16.bf16.f32", "m16n8k8.f32.tf32.tf32.f32"),
        "m16n8k16.f16.f16.f16.f16",
    ),
    "sm_89": (
        (nvidia.MMA, "Ada Lovelace"),
        *("m16n8k16.f32.f16.f16.f32", "m16n8k16.f32.bf16.bf16.f32", "m16n8k8.f32.tf32.tf32.f32"),
        *("m16n8k32.f32.e4m3.e4m3.f32", "m16n8k32.f32.e5m2.e4m3.f32"),
    ),
    "sm_90": (
        (nvidia.WGMMA, "Hopper"),
        *("m64n16k16.f32.f16.f16", "m64n16k16.f32.bf16.bf16", "m64n16k8.f32.tf32.tf32", "m64n16k16.f16.f16.f16"),
        *("m64n16k32.f32.e4m3.e4m3", "m64n16k32.f32.e5m2.e4m3"),
    ),
    "sm_100": (
        (nvidia.TCGen05MMA, "Blackwell"),
        *("m128n16k16.kind::f16.f32.f16.f16", "m128n16k16.kind::f16.f32.bf16.bf16"),
        *("m128n16k8.kind::tf32.f32.tf32.tf32", "m128n16k32.kind::f8f6f4.f32.e5m2.e4m3"),
    ),
    "sm_103": ((nvidia.TCGen05MMA, "Blackwell"), "m128n16k32.kind::f8f6f4.f32.e5m2.e4m3"),
    "sm_120": (
        (nvidia.MMA, "RTX Blackwell"),
        *("m16n8k16.f32.bf16.bf16.f32", "m16n8k8.f32.tf32.tf32.f32", "m16n8k32.f32.e5m2.e4m3.f32"),
    ),
    "gfx942": (
        (amd.MFMA, "CDNA3"),
        *("f32_16x16x16_f16", "f32_16x16x16_bf16", "f32_16x16x8_xf32", "f32_16x16x32_fp8_fp8", "f32_16x16x32_bf8_fp8"),
    ),
}
REGIMES = ("wide", "tiny", "huge", "sparse", "any bits")


@triton.jit
def _product(a, b, c, PRECISION: tl.constexpr = "tf32"):
    m, n, k = tl.arange(0, 128)[:, None], tl.arange(0, 16)[None, :], tl.arange(0, 64)
    left, right = tl.load(a + m * 64 + k[None, :]), tl.load(b + k[:, None] * 16 + n)
    total = tl.dot(left, right, tl.load(c + m * 16 + n), PRECISION, out_dtype=c.dtype.element_ty)
    tl.store(c + m * 16 + n, total)


@triton.jit
def _scaled_product(a, b, c, a_scales, b_scales, FORMAT: tl.constexpr, BYTES: tl.constexpr, SCALES: tl.constexpr):
    m, n, k, block = tl.arange(0, 128)[:, None], tl.arange(0, 16), tl.arange(0, BYTES), tl.arange(0, SCALES)[None, :]
    left, right = tl.load(a + m * BYTES + k[None, :]), tl.load(b + k[:, None] * 16 + n[None, :])
    of_left, of_right = tl.load(a_scales + m * SCALES + block), tl.load(b_scales + n[:, None] * SCALES + block)
    at = c + m * 16 + n[None, :]
    tl.store(at, tl.dot_scaled(left, of_left, FORMAT, right, of_right, FORMAT, tl.load(at)))


def values(regime, dtype, *shape):
    if regime == "any bits" or not dtype.is_floating_point:
        return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)
    info = torch.finfo(dtype)
    middle = {"tiny": info.tiny ** (0.5 if info.tiny < 1e-30 else 1), "huge": info.max**0.5 / 16}.get(regime, 1)
    x = (torch.randn(shape) * middle * 2.0 ** torch.randint(-6, 4, shape)).clamp(-info.max, info.max)
    return (x * (torch.rand(shape) < 0.1) if regime == "sparse" else x).to(dtype)


def addends(regime, dtype):
    c = values(regime, dtype, ROWS, COLUMNS)
    return c * c if regime == "tiny" else c


def differing(got, expected):
    got, expected = (torch.where(x.isnan(), torch.nan, x.float()).view(torch.int32) for x in (got, expected))
    return int((got != expected).sum())


@pytest.mark.parametrize(
    ("arch", "name"), [(arch, name) for arch, (_, *names) in INSTRUCTIONS.items() for name in names]
)
def test_a_product_has_the_bits_of_mmasim(arch, name):
    kind, generation = INSTRUCTIONS[arch][0]
    instruction = kind(generation, name)
    torch.manual_seed(0)
    for regime in REGIMES:
        a, b = values(regime, instruction.a_type, ROWS, DEPTH), values(regime, instruction.b_type, DEPTH, COLUMNS)
        c = addends(regime, instruction.c_type)
        expected = instruction(a, b, c.clone())
        with fkverify.emulate(arch):
            _product[(1,)](a, b, c)
        assert differing(c, expected) == 0, regime


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        ("sm_100", "m128n16k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.ue8m0"),
        ("sm_100", "m128n16k64.kind::mxf4.block32.f32.e2m1.e2m1.ue8m0"),
        ("sm_100", "m128n16k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3"),
        ("sm_120", "m16n8k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.f32.ue8m0"),
        ("sm_120", "m16n8k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.f32.ue4m3"),
    ],
)
def test_a_scaled_product_has_the_bits_of_mmasim_on_both_machines(arch, name):
    kind = nvidia.TCGen05MMABlockScale if arch == "sm_100" else nvidia.MMABlockScale
    instruction, reruns = kind(INSTRUCTIONS[arch][0][1], name), []
    depth, blocks = instruction.k // instruction.packing, instruction.k // instruction.block_size
    torch.manual_seed(0)
    for lowest, highest in ((120, 127), (0, 256)):
        a, b = values("wide", instruction.a_type, ROWS, depth), values("wide", instruction.b_type, depth, COLUMNS)
        c = addends("wide", torch.float32)
        scales = [torch.randint(lowest, highest, (size, blocks), dtype=torch.uint8) for size in (ROWS, COLUMNS)]
        typed = [x.view(instruction.s_type) for x in scales]
        expected = instruction(a, b, c.clone(), typed[0], typed[1].T)
        with fkverify.emulate(arch), as_ptx.checking_threads(reruns.append):
            given = typed if instruction.s_type == torch.float8_e4m3fn else scales
            _scaled_product[(1,)](a, b, c, *given, name.split(".")[4], depth, blocks)
        assert differing(c, expected) == differing(reruns.pop().by_ptx["c"], expected) == 0


def test_only_amd_multiplies_fp32_in_full_by_default():
    for arch, expected in (("sm_80", 64), ("sm_100", 64), ("gfx942", 64 + 2**-6)):
        a, b, c = torch.full((ROWS, DEPTH), 1 + 2**-12), torch.ones(DEPTH, COLUMNS), torch.zeros(ROWS, COLUMNS)
        with fkverify.emulate(arch):
            _product[(1,)](a, b, c, None)
        assert c[0, 0] == expected


@pytest.mark.parametrize(("arch", "code"), [("sm_90", 0), ("sm_80", 1), ("sm_9", 2)])
def test_the_recordings_study_tells_one_gpu_from_another(command, tmp_path, arch, code):
    """Four products of 2**-25 beside 1: Hopper keeps them, and Ampere does not."""
    rows = {"a": [[2.0**-25] * 4], "b": [[1.0] * 4], "c": [1.0], "d": [1 + 2.0**-23]}
    np.savez(tmp_path / "gpu.npz", **{f"{arch}.bf16.{key}": np.float32(row) for key, row in rows.items()})
    assert command("study", "recordings", tmp_path / "gpu.npz")[0] == code

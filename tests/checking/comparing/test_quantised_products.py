"""References that quantise their operands, and PyTorch's products with scales."""

import pytest
import torch

import fkverify
from fkverify.running import devices

FP8, E2M1 = torch.float8_e4m3fn, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def through_fp8(x, scale):
    return scale(x.float(), largest := x.float().abs().amax(-1, keepdim=True) / 448).to(FP8).float() * largest


def quantised_product(x, w, scale=torch.div):
    return (through_fp8(x, scale) @ through_fp8(w, scale).T).to(x.dtype)


@pytest.mark.parametrize(("factor", "code"), [(1, 0), (1.01, 1)])
def test_a_factor_shows_beside_ties_that_go_the_other_way(quick, factor, code):
    def kernel(x, w):
        return quantised_product(x, w, lambda x, scale: x * (1 / scale)) * factor

    torch.manual_seed(0)
    example = torch.randn(32, 256).bfloat16(), torch.randn(64, 256).bfloat16()
    run = quick(kernel, quantised_product, example, contract=fkverify.Contract(like_example=True, other_sizes=False))
    assert run.exit_code == code and all(finding.kind == "logic" for finding in run.findings), run


def in_tiles(scales):
    """cuBLAS's layout: tiles of 128 rows by 4 blocks, in each of which row r is at 16 * (r % 32) + 4 * (r // 32)."""
    across = -(-scales.shape[1] // 4)
    flat = torch.zeros(-(-len(scales) // 128) * across * 512)
    for row in range(len(scales)):
        for block in range(scales.shape[1]):
            tile = row // 128 * across + block // 4
            flat[512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + block % 4] = scales[row, block]
    return flat.to(FP8)


def test_a_product_of_nvfp4_is_emulated():
    torch.manual_seed(0)
    operands, values = [], []
    for rows in (130, 48):
        codes, scales = torch.randint(16, (rows, 96)), torch.randint(1, 8, (rows, 6)).float()
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.float4_e2m1fn_x2)
        operands.append((packed, in_tiles(scales)))
        values.append(E2M1[codes % 8] * (1 - 2 * (codes // 8)) * scales.repeat_interleave(16, 1))
    (a, a_scale), (b, b_scale) = operands
    with devices.load("cpu", "sm_100").active():
        got = torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=torch.float32)
    assert torch.equal(got, values[0] @ values[1].T)

"""A kernel with known GPU results. If emulation gets any of them wrong, it must not be trusted on this Triton."""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fkverify.errors import EmulationUnsupported, OutOfBounds

# What is probed, and an H100's answer. The kernel stores its results in this order.
EXPECTED = {
    "fp32 to bf16 rounds to nearest": 1 + 2**-7,
    "bf16 arithmetic works on values": 3.0,
    "tl.fma rounds once": 2**-24,
    "x * y + z is contracted": 2**-11 + 2**-24,
    "a float argument is fp32": 0.0,
    "tl.exp2 flushes subnormal results": 0.0,
    "tl.maximum ignores NaN": 1.0,
    "a loop's counter has 32 bits": -(2.0**31),
    "libdevice is there": 0.0,
    "inline PTX runs": 0.25,
    "tl.dot truncates fp32 to TF32": 16.0,
    "tl.dot rounds its sum toward zero": 1.0,
}


@triton.jit
def _probe(inputs: tl.tensor, out: tl.tensor, tiny: tl.tensor, count: tl.tensor) -> None:
    # The inputs are loaded, so that the compiler cannot fold the arithmetic away.
    one = tl.load(inputs)
    nan = tl.load(inputs + 1)
    near_one = one + 2.0**-12
    tl.store(out, (one + 3 * 2.0**-9).to(tl.bfloat16).to(tl.float32))
    tl.store(out + 1, (one.to(tl.bfloat16) + (one + one).to(tl.bfloat16)).to(tl.float32))
    tl.store(out + 2, tl.fma(near_one, near_one, -(one + 2.0**-11)))
    tl.store(out + 3, near_one * tl.load(inputs + 2) - one)
    tl.store(out + 4, (tiny + 1.0) - 1.0)
    tl.store(out + 5, tl.exp2(-130 * one))
    tl.store(out + 6, tl.maximum(nan, one))
    for step in range(count):  # the last step is 2, and 2 << 30 wraps
        tl.store(out + 7, tl.cast(step << 30, tl.float32))
    tl.store(out + 8, libdevice.log1p(one - 1))
    tl.store(out + 9, tl.inline_asm_elementwise("rcp.approx.f32 $0, $1;", "=f,f", [4 * one], tl.float32, True, 1))
    ones = tl.zeros((16, 16), tl.float32) + one
    tl.store(out + 10, tl.max(tl.dot(ones + 3 * 2.0**-12, ones, input_precision="tf32")))
    # Three products of a quarter ULP each: to nearest, 1 and their sum would round up.
    small = (ones * 2.0**-25 * (tl.arange(0, 16) < 3)[None, :]).to(tl.bfloat16)
    tl.store(out + 11, tl.max(tl.dot(small, ones.to(tl.bfloat16), ones)))


def answers(device: str = "cpu", slots: int = len(EXPECTED)) -> list[float]:
    out = torch.full((slots,), math.nan, dtype=torch.float32, device=device)
    inputs = torch.tensor([1.0, math.nan, 1 + 2**-12], dtype=torch.float32, device=device)
    _probe[(1,)](inputs, out, 2.0**-30, 3, enable_fp_fusion=True)
    return out.tolist()


def _wrong_answers() -> list[str]:
    wrong = [claim for (claim, right), got in zip(EXPECTED.items(), answers(), strict=True) if got != right]
    try:
        answers(slots=len(EXPECTED) - 1)
    except OutOfBounds:
        return wrong
    return [*wrong, "a store out of bounds is caught"]


def require_faithful() -> None:
    refusal = f"emulation is not faithful on Triton {triton.__version__}"
    try:
        wrong = _wrong_answers()
    except Exception as error:
        raise EmulationUnsupported(f"{refusal}: its probe raised {type(error).__name__}: {error}") from error
    if wrong:
        raise EmulationUnsupported(f"{refusal}; these do not hold: {'; '.join(wrong)}")

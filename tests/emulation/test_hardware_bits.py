"""Values that an H100 gives, and that the obvious model does not. On a GPU these run there."""

import json
import math
from pathlib import Path

import pytest
import torch
import triton

from fkverify import emulate
from fkverify.studies._trials import GROUPS
from fkverify.studies._trials.trial import Trial, digest

# Digests of some trials of `fkverify study differential`, as an H100 ran them with Triton 3.6. Later releases add in
# another order, or widen the least scale otherwise, so some hold for that one alone.
RECORDED = json.loads((Path(__file__).parents[1] / "data" / "h100-trials.json").read_text())

EXPRESSIONS = {
    "x.to(tl.int8)": ([128, 200, -129, 1e6], torch.int8, [-128, -56, 127, -1]),
    "x.to(tl.int64)": ([math.nan, 3.9], torch.int64, [-(2**63), 3]),
    "x.to(tl.float8e5).to(tl.bfloat16)": ([0.3125, -224], torch.float32, [0.3125, -224]),
    "libdevice.fast_powf(x, tl.abs(x))": ([-2, 2], torch.float32, [math.nan, 4]),
    "libdevice.exp(x)": ([-90, 0], torch.float32, [8.194e-40, 1]),
    "libdevice.log(x)": ([1e-40, 1], torch.float32, [-92.103, 0]),
    "tl.inline_asm_elementwise('set.lt.f32.f32 $0, $1, 0f00000000;', '=f,f', [x], tl.float32, True, 1)": (
        [-2, 2],
        torch.float32,
        [1, 0],
    ),
    "tl.inline_asm_elementwise('set.lt.s32.f32 $0, $1, 0f00000000;', '=r,f', [x], tl.int32, True, 1)": (
        [-2, 2],
        torch.int32,
        [-1, 0],
    ),
    "tl.floor(-x) + tl.ceil(x) * 2": ([1e-40, 0.5], torch.float32, [0, 1]),
}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_edge(device, expression):
    given, dtype, expected = EXPRESSIONS[expression]
    body = f"i = tl.arange(0, {len(given)})\nx = tl.load(xs + i)\ntl.store(out + i, {expression})"
    x, out = (
        torch.tensor(given, dtype=torch.float32, device=device),
        torch.zeros(len(given), dtype=dtype, device=device),
    )
    Trial(expression, body, (), "").kernel()[(1,)](x, x, x, out)
    torch.testing.assert_close(out.cpu(), torch.tensor(expected, dtype=dtype), rtol=1e-4, atol=0, equal_nan=True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "gfx942"])
def test_each_gpu_narrows_to_fp8_in_its_own_way(arch):
    x, out = torch.tensor([0.3, -230, 1, 0]), torch.zeros(4)
    body = "i = tl.arange(0, 4)\ntl.store(out + i, tl.load(xs + i).to(tl.float8e5).to(tl.float32))"
    with emulate(arch):
        Trial("to e5m2", body, (), "").kernel()[(1,)](x, x, x, out)
    assert out.tolist() == [0.3125, -224, 1, 0]


@pytest.mark.parametrize("group", GROUPS)
def test_a_recording_of_an_h100(emulated, group):
    recorded = RECORDED["any"] | RECORDED.get(triton.__version__.rpartition(".")[0], {})
    got = {trial.name: digest(trial.run("cpu")) for trial in GROUPS[group]() if trial.name in recorded}
    assert got and got == {name: recorded[name] for name in got}

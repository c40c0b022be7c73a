"""Are the emulated special functions a GPU's? Each of them on all 2**32 inputs."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from fkverify.emulation import special_functions
from fkverify.errors import CannotVerify
from fkverify.records import text
from fkverify.studies import Show

_CHUNK, _BLOCK = 1 << 22, 1024


@triton.jit
def _apply(xs: tl.tensor, PTX: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = xs + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.inline_asm_elementwise(PTX, "=f,f", [tl.load(at)], tl.float32, True, 1))


def differing(name: str, start: int) -> list[int]:
    """The inputs of one chunk, as signed bits, on which the two differ. Any NaN stands for any other."""
    inputs = np.arange(start, start + _CHUNK, dtype=np.int32).view(np.float32)
    emulated = torch.from_numpy(special_functions.flushing(name, inputs)).cuda()
    real = torch.arange(start, start + _CHUNK, device="cuda").int().view(torch.float32)
    _apply[(_CHUNK // _BLOCK,)](real, f"{name}.approx{'' if name == 'tanh' else '.ftz'}.f32 $0, $1;", _BLOCK)
    differs = (real.view(torch.int32) != emulated.view(torch.int32)) & ~(real.isnan() & emulated.isnan())
    return (differs.nonzero().flatten() + start).tolist()


def study(show: Show) -> bool:
    if not torch.cuda.is_available():
        raise CannotVerify("comparing emulation with a GPU needs one")
    counts = {}
    with ThreadPoolExecutor(os.cpu_count()) as threads:  # the compiled loops release the interpreter's lock
        for name in special_functions.NAMES:
            differing(name, 0)  # compiles, which threads must not
            counts[name] = sum(map(len, threads.map(partial(differing, name), range(-(2**31), 2**31, _CHUNK))))
    lines = [[name, str(count)] for name, count in counts.items()]
    show(text.table((torch.cuda.get_device_name(), "inputs that differ, of 2**32"), lines, left=1))
    return not any(counts.values())

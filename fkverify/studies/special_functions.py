"""Are the emulated special functions a GPU's? Each of them on all 2**32 inputs."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from fkverify.emulation.arithmetic import special_functions
from fkverify.errors import CannotVerify
from fkverify.records import text
from fkverify.studies import Show

_CHUNK = 1 << 26  # inputs for each visit to the GPU
_PIECE = 1 << 14  # and for each call of the model, which stay in the CPU's cache
_BLOCK = 1024
STARTS = range(-(2**31), 2**31, _CHUNK)


@triton.jit
def _apply(xs: tl.tensor, PTX: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = xs + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.inline_asm_elementwise(PTX, "=f,f", [tl.load(at)], tl.float32, True, 1))


def differing(name: str, start: int) -> int:
    """The number of a chunk's inputs on which the two differ.

    `start` is in signed bits. Any NaN stands for any other.
    """
    emulated = torch.empty(_CHUNK, pin_memory=True)
    offsets, results = np.arange(_PIECE, dtype=np.int32), emulated.numpy()
    for at in range(0, _CHUNK, _PIECE):
        results[at : at + _PIECE] = special_functions.flushing(name, (offsets + (start + at)).view(np.float32))
    emulated = emulated.cuda()
    real = (torch.arange(_CHUNK, dtype=torch.int32, device="cuda") + start).view(torch.float32)
    _apply[(_CHUNK // _BLOCK,)](real, f"{name}.approx{'' if name == 'tanh' else '.ftz'}.f32 $0, $1;", _BLOCK)
    return int(((real.view(torch.int32) != emulated.view(torch.int32)) & ~(real.isnan() & emulated.isnan())).sum())


def study(show: Show) -> bool:
    if not torch.cuda.is_available():
        raise CannotVerify("comparing emulation with a GPU needs one")
    counts = {}
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # the compiled loops release the interpreter's lock
        for name in special_functions.NAMES:
            differing(name, 0)  # compiles, which threads must not
            counts[name] = sum(threads.map(partial(differing, name), STARTS))
    lines = [[name, str(count)] for name, count in counts.items()]
    show(text.table((torch.cuda.get_device_name(), "inputs that differ, of 2**32"), lines, left=1))
    return not any(counts.values())

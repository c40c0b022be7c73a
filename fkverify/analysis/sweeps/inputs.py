"""The inputs of a sweep: every bit pattern on a GPU, and a sample at even steps in emulation."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fkverify.running.devices import Device

EVERY_INPUT = 2**32  # fp32 values, and also pairs of 16-bit values
_HALF_PATTERNS = 2**16
_CHUNK = 2**25  # elements, of which each float64 temporary takes 256 MiB
# A sample spans all patterns once. Its step is the next prime past their number over its size, so that the low bits
# take every value too.
_SAMPLED_INPUTS, _INPUT_STEP = 2**20, 4099
_SAMPLED_SECONDS, _SECOND_STEP = 32, 2053  # of an op's second input
_SPECIAL = (math.inf, -math.inf, math.nan, -0.0)  # a sample at even steps would miss these
_SPECIAL_COPIES = 256  # which fill a block of 1024, so that a function need not take a ragged size
_ROW = 4096  # a kernel that takes a row a program may refuse a wider one


def _patterns(dtype: torch.dtype, device: Device, *, count: int, start: int = 0, step: int = 1) -> Tensor:
    integers = torch.arange(count, device=device.torch).mul_(step).add_(start)
    return integers.to(torch.int32 if dtype.itemsize == 4 else torch.int16).view(dtype)


def fp32_values(device: Device) -> tuple[int, Iterator[Tensor]]:
    """How many chunks there are, and each of them."""
    if device.emulated:
        sample = _patterns(torch.float32, device, count=_SAMPLED_INPUTS, step=_INPUT_STEP)
        return 2, iter([sample, torch.tensor(_SPECIAL * _SPECIAL_COPIES, dtype=torch.float32)])
    starts = range(0, EVERY_INPUT, _CHUNK)
    return len(starts), (_patterns(torch.float32, device, count=_CHUNK, start=start) for start in starts)


def pairs(dtype: torch.dtype, device: Device) -> tuple[int, Iterator[list[Tensor]]]:
    """The same for two 16-bit inputs. A chunk has every first input beside each of some second ones."""
    firsts = _patterns(dtype, device, count=_HALF_PATTERNS)
    if device.emulated:
        sample = _patterns(dtype, device, count=_SAMPLED_SECONDS, step=_SECOND_STEP)
        blocks = torch.cat([sample, torch.tensor(_SPECIAL, dtype=dtype)])[None]
    else:
        blocks = firsts.view(-1, _CHUNK // _HALF_PATTERNS)

    def chunk(seconds: Tensor) -> list[Tensor]:
        return [table.reshape(-1, _ROW) for table in torch.broadcast_tensors(firsts[None], seconds[:, None])]

    return len(blocks), map(chunk, blocks)

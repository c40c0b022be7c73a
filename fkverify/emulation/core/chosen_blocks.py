"""Launches of a real size, of which only a few blocks run: the first, the last, the edges, and some between."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from fkverify import work
from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core.mode import Mode
from fkverify.errors import EmulationUnsupported
from fkverify.hooks.following import unwatched

_BETWEEN_THE_CORNERS = 6  # blocks, for kernels that reorder their tiles or load their offsets
_CHEAP = 2  # seconds of work, up to which a launch runs whole


def of(grid: tuple[int, int, int]) -> list[int]:
    """The numbers of a grid's chosen blocks, with x the fastest axis."""
    if not (count := math.prod(grid)):
        return []
    corners = itertools.product(*((size - 1, 0) for size in grid))
    numbers = [x + grid[0] * (y + grid[1] * z) for x, y, z in corners]
    between = np.random.default_rng(0).random(_BETWEEN_THE_CORNERS) * count
    return list(dict.fromkeys([*numbers, *map(int, between)]))


def _bytes(tensor: Tensor) -> Tensor:
    """The whole of its storage, with a row for each element."""
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    return whole[: len(whole) - len(whole) % tensor.element_size()].view(-1, tensor.element_size())


class ChosenBlocks(Mode):
    """The mode in which a costly launch runs only its chosen blocks. What the others may have written becomes NaN."""

    def launch(
        self,
        grid: tuple[int, int, int],
        tensors: Iterable[Tensor],
        run: Callable[[Array], object],
        has_atomics: bool,
        at_once: int = 1,
    ) -> None:
        """`run` runs the blocks with these numbers, and takes about as long over `at_once` of them as over one."""
        count = math.prod(grid)
        chosen = np.union1d(np.array(of(grid), np.int64), np.arange(min(at_once, count)))
        with unwatched():
            floats = [(now := _bytes(tensor), now.clone()) for tensor in tensors if tensor.is_floating_point()]
        with work.metered() as meter:
            run(chosen)
        if len(chosen) == count:
            return
        if meter.seconds * count / len(chosen) <= _CHEAP:
            run(np.setdiff1d(np.arange(count), chosen))
        elif has_atomics:
            raise EmulationUnsupported("its blocks share their results, through atomic operations")
        else:
            with unwatched():
                for now, before in floats:
                    if not torch.equal(now, before):
                        now.masked_fill_((now == before).all(1, keepdim=True), 0xFF)

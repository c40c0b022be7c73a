"""What a rerun with the roundings off could not follow, and whether a comparison is still worth making after it.

A step that stays in fp32, as torch's complex ops and NumPy's do, rounds no more than the limit allows for. So it
cannot hide a fault, and two sides that agree after it do agree. But it may be why they differ.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from fkverify.emulation.unrounded import RoundingsOff
from fkverify.hooks import following, tensors

_FP32_EPSILON = torch.finfo(torch.float32).eps


class Loss(NamedTuple):
    what: str
    is_fine: bool  # whether the values went on with fp32's precision or more
    of: object = None  # the notes of the storage, if it is that of one tensor


class TellingLosses(RoundingsOff):
    """Lists what it could not follow in `losses`."""

    def __init__(self, nudge: int | None = None) -> None:
        super().__init__((), nudge)
        self.losses: list[Loss] = []

    def _loses_nothing(self, tensor: Tensor) -> bool:
        if not (tensor.is_floating_point() or tensor.is_complex()) or torch.finfo(tensor.dtype).eps <= _FP32_EPSILON:
            return True
        with following.unwatched():
            is_dense = tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_nested)
            return is_dense and torch.equal(self.value(tensor), tensor.detach().double())

    def lose(self, what: str, *at: Tensor) -> None:
        loss = Loss(
            what, bool(at) and all(map(self._loses_nothing, at)), tensors.notes(at[0]) if len(at) == 1 else None
        )
        if not self.losses or self.losses[-1][:2] != loss[:2] or self.losses[-1].of is not loss.of:
            self.losses.append(loss)

    def forgive(self, compared: Collection[Tensor]) -> None:
        """Forgets that these tensors left torch, since they went straight into NumPy's comparison."""
        storages = [tensors.notes(tensor) for tensor in compared]
        while self.losses and "leave torch" in self.losses[-1].what and any(self.losses[-1].of is x for x in storages):
            self.losses.pop()

    @property
    def coarse_loss(self) -> str:
        """The first after which nothing can be concluded."""
        return next((loss.what for loss in self.losses if not loss.is_fine), "")

"""`_triton`'s two epilogues in CuTe DSL. One warpgroup runs them while the other multiplies."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import cute

from fkverify.kernels import _gating
from fkverify.kernels._cute_formulas import translated
from fkverify.kernels._product import Blocking
from fkverify.kernels._product._cute_tile import BLOCK_ROWS, SumsBlock, SumsTile, TmaBox, expect

_formulas = translated(_gating)
# Pieces of the two projections that are in shared memory, or on their way there. Asking the L2 cache for the others too
# makes the product 2 to 5% slower on an H200.
_SLOTS = 2


class StoreActivations(NamedTuple):
    """Takes the activations and, if it `keeps` them, the gate and the up projection."""

    keeps: bool
    numbers: int = 0

    def boxes(self, element: Any, blocking: Blocking) -> list[TmaBox]:
        return [TmaBox(element, BLOCK_ROWS, blocking.piece, "out")] * (3 if self.keeps else 1)

    def start(self, tile: SumsTile) -> None:
        tile.group.open_ring()

    def finish(self, tile: SumsTile) -> None:
        width = tile.matrices[0].box.columns
        for block in tile.blocks:
            half = cute.size(block.values)  # a thread has a value for every two columns
            for column in range(0, half, width):
                gate, up = block.piece(column, width), block.piece(half + column, width)
                for out, values in zip(tile.matrices[1:], (gate, up), strict=False):
                    tile.group.put(out, values, block.row, tile.column + column)
                activations = list(map(_formulas.activate, gate, up))
                tile.group.put(tile.matrices[0], activations, block.row, tile.column + column)


class StoreGradients(NamedTuple):
    """Takes the gate and the up projection, their gradients, and with `activates` the activations."""

    activates: bool
    numbers: int = 0

    def boxes(self, element: Any, blocking: Blocking) -> list[TmaBox]:
        ways = ["in"] * 2 + ["out"] * (2 + self.activates)
        return [TmaBox(element, BLOCK_ROWS, blocking.piece, way) for way in ways]

    @staticmethod
    def _pieces(tile: SumsTile) -> list[tuple[SumsBlock, int]]:
        columns = range(0, 2 * cute.size(tile.blocks[0].values), tile.matrices[0].box.columns)
        return [(block, column) for block in tile.blocks for column in columns]

    @staticmethod
    def _buffer(tile: SumsTile, piece: int, projection: int) -> Any:
        return tile.group.start + (piece % _SLOTS * 2 + projection) * tile.matrices[0].box.size

    def _fetch(self, tile: SumsTile, piece: int) -> None:
        (block, column), barrier = self._pieces(tile)[piece], tile.group.barriers + piece % _SLOTS
        expect(barrier, 2 * tile.matrices[0].box.size)
        for at, projection in enumerate(tile.matrices[:2]):
            projection.load(self._buffer(tile, piece, at), block.row, tile.column + column, barrier)

    def start(self, tile: SumsTile) -> None:
        tile.group.open_ring(reserved=_SLOTS * 2 * tile.matrices[0].box.size)
        tile.group.as_leader(lambda: [self._fetch(tile, piece) for piece in range(_SLOTS)])

    def finish(self, tile: SumsTile) -> None:
        group, pieces, box = tile.group, self._pieces(tile), tile.matrices[0].box
        for piece, (block, column) in enumerate(pieces):
            uses = tile.turn * (len(pieces) // _SLOTS) + piece // _SLOTS  # of this slot, before now
            cute.arch.mbarrier_wait(group.barriers + piece % _SLOTS, uses & 1)
            gate, up = (group.take(self._buffer(tile, piece, at), box) for at in range(2))
            results = map(_formulas.differentiate, gate, up, block.piece(column, box.columns))
            activations, d_gate, d_up = zip(*results, strict=True)
            for out, values in zip(tile.matrices[2:], (d_gate, d_up, activations), strict=False):
                group.put(out, values, block.row, tile.column + column)
                if values is d_gate and piece + _SLOTS < len(pieces):  # all warps have read the slot
                    group.as_leader(partial(self._fetch, tile, piece + _SLOTS))

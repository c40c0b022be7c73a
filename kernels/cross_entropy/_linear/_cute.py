"""`_tiles`' two epilogues in CuTe DSL, for logits with no bias, cap or smoothing.

Few of a warp's blocks have a target or the last class in them, so only those pay for a comparison of each column.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cutlass import Float16, Float32, Int32, Int64, cute

from fkverify.kernels import _cute_cluster as memory
from fkverify.kernels._cute_formulas import Scalar, across_lanes, maximum, translated, where
from fkverify.kernels._product import Blocking
from fkverify.kernels._product._cute_tile import BLOCK_ROWS, SumsBlock, SumsTile, TmaBox, column_of, row_of, when
from fkverify.kernels.cross_entropy import _formulas
from fkverify.kernels.cross_entropy._linear import _tiles

_shared = translated(_tiles)
_ROW_LANES = 4


def _at(array: Int64, index: Any) -> Int64:
    return array + Int64(index) * memory.WORD


def _labels(tile: SumsTile, block: SumsBlock) -> tuple[list[Int32], list[Int32], list[Any]]:
    """For this thread's two rows: the label, its column as `column_of` counts, and whether it is in this tile."""
    first_class, array = tile.numbers[:2]
    labels = [memory.load(_at(array, row), "r") for row in tile.group.rows(block)]
    columns = [label - Int32(first_class) - tile.column for label in labels]
    inside = [(column >= 0) & (column < 2 * cute.size(block.values)) for column in columns]
    return labels, [column - tile.group.column for column in columns], inside


class ScanLogits(NamedTuple):
    """Takes the terms if it `keeps` them; and the first class, the labels, their pitch, `parts` and `target_logits`."""

    keeps: bool
    numbers: int = 5

    def boxes(self, element: Any, blocking: Blocking) -> list[TmaBox]:
        return [TmaBox(Float16, blocking.piece, BLOCK_ROWS, "out")] * self.keeps

    def start(self, tile: SumsTile) -> None:
        if self.keeps:
            tile.group.open_ring()

    @staticmethod
    def _leave_rivals(tile: SumsTile, block: SumsBlock, targets: list[Int32], inside: list[Any]) -> None:
        """Stores the targets' logits. They and the columns past the last become -inf."""
        end, logits = tile.columns - tile.column - tile.group.column, [Scalar(Float32(0))] * 2
        for at in range(cute.size(block.values)):
            z, is_target = Scalar(block.values[at]), targets[row_of(at)] == column_of(at)
            logits[row_of(at)] = where(is_target, z, logits[row_of(at)])
            block.values[at] = where(is_target | (end <= column_of(at)), float("-inf"), z).value
        for row, logit, target, is_inside in zip(tile.group.rows(block), logits, targets, inside, strict=True):
            memory.store(_at(tile.numbers[4], row), logit.value, is_inside & (target & 7 < 2))

    def finish(self, tile: SumsTile) -> None:
        first_class, _, pitch, parts, _ = tile.numbers
        width = 2 * cute.size(tile.blocks[0].values)
        part = _at(parts, Int64((Scalar(Int32(first_class) + tile.column) // width).value) * 2 * pitch)
        piece = tile.matrices[0].box.rows if self.keeps else width
        for block, (_, targets, inside) in [(block, _labels(tile, block)) for block in tile.blocks]:
            is_special = cute.arch.vote_any_sync(inside[0] | inside[1] | (tile.columns - tile.column < width))
            when(is_special, partial(self._leave_rivals, tile, block, targets, inside))
            tops, others = [Scalar(Float32(_formulas.LOWEST.value))] * 2, [Scalar(Float32(0))] * 2
            for at, z in enumerate(block.piece(0, width)):
                tops[row_of(at)] = maximum(tops[row_of(at)], z)
            tops = [across_lanes(maximum, top, _ROW_LANES) for top in tops]
            for column in range(0, width, piece):
                terms = [_shared.exp(z - tops[row_of(at)]) for at, z in enumerate(block.piece(column, piece))]
                for row in range(2):
                    others[row] += _tree([term for at, term in enumerate(terms) if row_of(at) == row])
                if self.keeps:
                    kept = [term * _shared.KEPT_SCALE for term in terms]
                    tile.group.put(tile.matrices[0], kept, block.row, tile.column + column, transposed=True)
            for row, top, own in zip(tile.group.rows(block), tops, others, strict=True):
                fields = {_shared.TOP: top, _shared.OTHERS: across_lanes(Scalar.__add__, own, _ROW_LANES)}
                for field, value in fields.items():
                    memory.store(_at(part, field * pitch + Int64(row)), value.value, tile.group.column == 0)


def _tree(terms: list[Scalar]) -> Scalar:
    return terms[0] if len(terms) == 1 else _tree(terms[: len(terms) // 2]) + _tree(terms[len(terms) // 2 :])


class DifferentiateLogits(NamedTuple):
    """Takes the gradient; and the first class, the labels, their pitch and `factors`."""

    numbers: int = 4

    def boxes(self, element: Any, blocking: Blocking) -> list[TmaBox]:
        return [TmaBox(element, blocking.piece, BLOCK_ROWS, "out")]

    def start(self, tile: SumsTile) -> None:
        tile.group.open_ring()

    @staticmethod
    def _plane(tile: SumsTile, block: SumsBlock, plane: int) -> list[Scalar]:
        pitch, factors = tile.numbers[2:]
        return [Scalar(memory.load(_at(factors, plane * pitch + Int64(row)))) for row in tile.group.rows(block)]

    def _set_targets(self, tile: SumsTile, block: SumsBlock, labels: list[Int32], targets: list[Int32]) -> None:
        """Rows that do not count become zeros too."""
        at_target = self._plane(tile, block, _shared.AT_TARGET)
        for at, gradient in enumerate(block.piece(0, 2 * cute.size(block.values))):
            row = row_of(at)
            gradient = where(targets[row] == column_of(at), at_target[row], gradient)
            block.values[at] = where(labels[row] >= 0, gradient, 0.0).value

    def finish(self, tile: SumsTile) -> None:
        (out,), width = tile.matrices, 2 * cute.size(tile.blocks[0].values)
        for block in tile.blocks:
            labels, targets, inside = _labels(tile, block)
            bases, factors = (self._plane(tile, block, plane) for plane in (_shared.BASE, _shared.FACTOR))
            for at, z in enumerate(block.piece(0, width)):
                block.values[at] = (_shared.exp(z - bases[row_of(at)]) * factors[row_of(at)]).value
            is_special = cute.arch.vote_any_sync(inside[0] | inside[1] | (labels[0] < 0) | (labels[1] < 0))
            when(is_special, partial(self._set_targets, tile, block, labels, targets))
            for column in range(0, width, out.box.rows):
                tile.group.put(out, block.piece(column, out.box.rows), block.row, tile.column + column, transposed=True)


def twin_of(epilogue: Any, has_out: bool) -> ScanLogits | DifferentiateLogits:
    return ScanLogits(keeps=has_out) if epilogue is _tiles.scan else DifferentiateLogits()

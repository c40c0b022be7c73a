"""Has a reference take the target's own answers to its rankings, where those are right ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fkverify.numerics.yardstick.rankings import Guide, Ranking
from fkverify.numerics.yardstick.wide import Wide

_DRAWS = range(3, 7)  # of the scores' errors. Earlier ones break ties by position.


class WatchedRun(NamedTuple):
    """One run of the reference, with the mode that saw its ops."""

    results: dict[str, Tensor]
    mode: Wide


class Choices:
    """The rankings of one case whose indices are among its results. Each run of the reference takes its `guides`."""

    def __init__(self) -> None:
        self.guides: dict[int, Guide] = {}
        self._own: dict[str, Tensor] = {}  # by result: the indices that the reference gives by itself
        self._refuted: dict[str, Tensor] = {}  # by result: the elements of rows that no tie explains

    def _follow(self, number: int, ranking: Ranking, got: Tensor, draw: Callable[[int], Wide]) -> Tensor:
        """Makes the ranking's guide from the target's indices, and gives the elements of those that it refutes."""
        taken = got.to(ranking.indices).movedim(ranking.axis, -1)
        are_exact_ties = bool(ranking.admits(taken, ranking.errors_in([])).all())
        draws = (draw(seed).rankings for seed in (() if are_exact_ties else _DRAWS))
        errors = ranking.errors_in([each[number] if number < len(each) else None for each in draws])
        self.guides[number] = Guide(taken, ranking.admits(taken, errors))
        return ranking.refutes(taken, errors).expand_as(taken).movedim(-1, ranking.axis)

    def following(
        self, results: Mapping[str, Tensor], run_exactly: Callable[[], WatchedRun], draw: Callable[[int], Wide]
    ) -> dict[str, Tensor]:
        """The reference's exact results, for a target that gave these."""
        exact, mode = run_exactly()
        number = 0
        while number < len(mode.rankings):  # a ranking's scores may depend on an earlier one's answer
            ranking = mode.rankings[number]
            for name, own in exact.items():
                got = results.get(name)
                if isinstance(got, Tensor) and got.shape == own.shape and (part := ranking.part_in(own)) is not None:
                    self._own[name] = own
                    if not torch.equal(got.to(own), own):
                        refuted = self._follow(number, ranking, got.reshape(part.shape), draw)
                        self._refuted[name] = refuted.reshape(got.shape)
                        exact, mode = run_exactly()
                        break
            number += 1
        return exact

    def are_open_to(self, results: Mapping[str, Tensor]) -> bool:
        """Whether other results of the target's would give other guides than none."""
        differ = (not torch.equal(results[name].to(own), own) for name, own in self._own.items() if name in results)
        return bool(self.guides) or any(differ)

    def unless_refuted(self, name: str, scale: Tensor) -> Tensor:
        """The scale of an integer result's errors, with none allowed in a row that is no right answer."""
        return scale.masked_fill(self._refuted[name], 0.0) if name in self._refuted else scale

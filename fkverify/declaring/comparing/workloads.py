"""The workloads of a benchmark's definition: finding and reading them, and choosing those that can be checked."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import torch

from fkverify.declaring.comparing import fitting
from fkverify.declaring.comparing.fitting import Fitter, Sizes
from fkverify.errors import CannotVerify, one_line

MOST = 8  # that run, besides those that keep a size at its own value
_MANY_WEIGHTS, _MOST_WITH_MANY_WEIGHTS = 1 << 22, 2  # each workload has its own, which take a second to draw and widen
_MOST_PRODUCTS = 1 << 30
Shapes = Callable[[Sizes], dict[str, list[int]]]  # of a definition's tensors, from its free sizes


@dataclass(frozen=True)
class SizesAndInputs:
    """One workload: a value for each free size, and how to make each input."""

    sizes: Sizes
    inputs: dict[str, Any]
    other_axes: dict[str, int] = field(default_factory=dict)  # which no shape has, but custom inputs may ask for

    @property
    def scalars(self) -> dict[str, Any]:
        return {name: how["value"] for name, how in self.inputs.items() if how["type"] == "scalar"}

    @property
    def is_stored(self) -> bool:
        """Whether a tensor comes from a file, so that the sizes cannot change."""
        return any(how["type"] == "safetensors" for how in self.inputs.values())


def beside(definition: Path, name: str) -> Path | None:
    """SOL-ExecBench's `workload.jsonl` in the same folder, or FlashInfer-Bench's `workloads/OP/NAME.jsonl`."""
    if (own := definition.with_name("workload.jsonl")).is_file():
        return own
    root = next((folder.parent for folder in definition.resolve().parents if folder.name == "definitions"), None)
    found = (path for path in (root / "workloads").rglob("*.jsonl") if path.stem == name) if root else ()
    return next((Path(os.path.relpath(path)) for path in sorted(found)), None)


def read(path: Path, free: Sequence[str]) -> list[SizesAndInputs]:
    """The workloads of a file, one JSON object to a line. FlashInfer-Bench keeps each inside a trace."""
    lines = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    if not lines:
        raise ValueError("it is empty")
    workloads = []
    for stored in (line.get("workload", line) for line in lines):
        axes, inputs = dict(stored["axes"]), dict(stored["inputs"])
        workloads.append(SizesAndInputs({name: int(axes.pop(name)) for name in free}, inputs, other_axes=axes))
    return workloads


def stored_tensor(folder: Path, name: str, key: str) -> torch.Tensor:
    """A tensor that a workload names. Its path starts at the data set's root, or at a folder that holds the root."""
    named_root = os.environ.get("FLASHINFER_TRACE_DIR")
    roots, parts = [folder, *folder.parents, *([Path(named_root)] if named_root else [])], Path(name).parts
    for path in (root.joinpath(*parts[start:]) for start in range(len(parts)) for root in roots):
        if path.is_file():
            try:
                with safetensors.safe_open(path, "pt") as file:
                    return file.get_tensor(key)
            except safetensors.SafetensorError as error:
                raise CannotVerify(f"cannot read {key!r} of {path} (is it in Git LFS?): {one_line(error)}") from None
    raise CannotVerify(f"the workload names {name}, which is not in {folder}, above it, or in FLASHINFER_TRACE_DIR")


class Chooser:
    """Numbers the workloads to run: the smallest, shrunk if need be, and then a few with one size at its largest."""

    def __init__(
        self,
        given: Sequence[SizesAndInputs],
        free: Sequence[str],
        shapes: Shapes,
        is_fixed: bool,
        rejects: Callable[[SizesAndInputs], bool],
    ) -> None:
        self._given, self._free, self._shapes, self._rejects = given, free, shapes, rejects
        self._asks_the_reference = False
        self._is_fixed, self._least = is_fixed, shapes(dict.fromkeys(free, 1))
        larger = shapes(dict.fromkeys(free, 1 << 12))
        self._weights = sum(math.prod(shape) for name, shape in self._least.items() if shape == larger[name])
        # Whatever all workloads have in common, a solution may rely on.
        self._never_larger = [
            (low, high)
            for low, high in itertools.permutations(free, 2)
            if all(one.sizes[low] <= one.sizes[high] for one in self._given)
        ]
        multiples = {name: math.gcd(*(one.sizes[name] for one in self._given)) or 1 for name in free}
        self._fitter = Fitter(self._excess_if_valid, multiples, least=1)

    def _elements(self, sizes: Sizes) -> int:
        """Those of the largest tensor that shrinking can make smaller."""
        shapes = [shape for name, shape in self._shapes(sizes).items() if shape != self._least[name]]
        return max(map(math.prod, shapes), default=0)

    def _products(self, sizes: Sizes) -> float:
        """A guess at the multiplications: each row of the first tensor that has rows meets every weight."""
        pairs = ((shape, self._least[name]) for name, shape in self._shapes(sizes).items())
        rows = (math.prod(shape) / max(math.prod(least), 1) for shape, least in pairs if shape != least)
        return next(rows, 1) * self._weights

    def _excess(self, sizes: Sizes) -> float:
        """How many times too large they are."""
        return max(self._elements(sizes) / fitting.MOST_ELEMENTS, self._products(sizes) / _MOST_PRODUCTS)

    def _excess_if_valid(self, sizes: Sizes) -> float:
        if any(sizes[low] > sizes[high] for low, high in self._never_larger):
            raise ValueError("no workload has its sizes in this order")
        if any(0 in shape and 0 not in self._least[name] for name, shape in self._shapes(sizes).items()):
            return math.inf
        if self._asks_the_reference and self._rejects(self._resized(self._given[0], sizes)):
            raise ValueError("the reference rejects them")
        return self._excess(sizes)

    def _resized(self, workload: SizesAndInputs, sizes: Sizes) -> SizesAndInputs:
        """A scalar that equals a size in every workload goes on doing so."""
        inputs = dict(workload.inputs)
        for (scalar, value), name in itertools.product(workload.scalars.items(), self._free):
            if type(value) is int and all(one.scalars.get(scalar) == one.sizes[name] for one in self._given):
                inputs[scalar] = {"type": "scalar", "value": sizes[name]}
        return replace(workload, sizes=sizes, inputs=inputs)

    def _shrunk(self, workload: SizesAndInputs) -> SizesAndInputs:
        sizes = self._fitter.fitted(workload.sizes, [0])  # a tile of 0 keeps each size's whole multiple
        if self._excess(sizes) > fitting.ROOM:
            sizes = self._fitter.fitted(sizes, (*fitting.TILES, 1))
        return self._resized(workload, sizes)

    def _smallest(self, workloads: Iterable[SizesAndInputs]) -> list[SizesAndInputs]:
        distinct = {repr(one): one for one in workloads}.values()
        return sorted(distinct, key=lambda one: sum(map(math.prod, self._shapes(one.sizes).values())))[:MOST]

    def chosen(self) -> dict[int, SizesAndInputs]:
        """The reference is asked about each smaller size only if it rejects some, as for a window past an image."""
        chosen = self._chosen()
        if any(one not in self._given and self._rejects(one) for one in chosen.values()):
            self._asks_the_reference = not self._rejects(self._given[0])
        return self._chosen() if self._asks_the_reference else chosen

    def _chosen(self) -> dict[int, SizesAndInputs]:
        smallest = self._smallest(self._given if self._is_fixed else map(self._shrunk, self._given))
        most = max(fitting.ROOM, self._excess(smallest[0].sizes))
        count = MOST if self._weights <= _MANY_WEIGHTS else _MOST_WITH_MANY_WEIGHTS
        numbered = dict(enumerate([one for one in smallest if self._excess(one.sizes) <= most][:count], 1))
        if self._is_fixed or count < MOST:
            return numbered
        largest = {name: max(one.sizes[name] for one in self._given) for name in self._free}
        tried = [one.sizes for one in numbered.values()]
        further = self._fitter.at_own_sizes(largest, tried, [0])
        resized = (self._resized(numbered[1], sizes) for sizes in further)
        return numbered | dict(enumerate(resized, fitting.FIRST_AT_OWN_SIZES))

    def largest(self) -> SizesAndInputs:
        return max(self._given, key=lambda one: self._elements(one.sizes))

    def largest_for_one_run(self) -> SizesAndInputs | None:
        fitting_ones = (
            one
            for one in self._given
            if self._elements(one.sizes) <= fitting.ONCE_ELEMENTS and self._products(one.sizes) <= fitting.ONCE_PRODUCTS
        )
        return max(fitting_ones, key=lambda one: self._elements(one.sizes), default=None)

    def as_first_chosen(self) -> dict[int, SizesAndInputs]:
        """What the numbers mean in a run that was stored before `chosen` kept the sizes' multiples."""

        def halved(workload: SizesAndInputs) -> SizesAndInputs:
            sizes = dict(workload.sizes)
            while not self._is_fixed and self._elements(sizes) > fitting.MOST_ELEMENTS and max(sizes.values()) > 2:
                name = max(sizes, key=sizes.__getitem__)
                sizes[name] = (sizes[name] + 1) // 2
            return replace(workload, sizes=sizes)

        return dict(enumerate(self._smallest(map(halved, self._given)), 1))

    def left_out(self, chosen: dict[int, SizesAndInputs]) -> dict[str, str]:
        if not (left := [one for one in self._given if one not in chosen.values()]):
            return {}
        ran = "; ".join(f"{number}: {fitting.describe(one.sizes)}" for number, one in chosen.items())
        return {f"{len(left)} of {len(self._given)} workloads": f"they do not fit, or were shrunk; these ran: {ran}"}

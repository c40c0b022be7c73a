"""Checks `Contract(batch_invariant=True)`: a row's bits may not depend on the rest of its batch.

A sum in another order moves a 16-bit result only once in thousands of elements. So every row of a large batch runs
again, in batches of many sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fkverify.checking.problems import Problem, first_of
from fkverify.declaring.choice import Extent
from fkverify.declaring.op import Op
from fkverify.declaring.plain import under
from fkverify.errors import CannotVerify, Rejected
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.numerics.yardstick.wide import Wide
from fkverify.records.cases import Case, Recipe
from fkverify.records.dtypes import torch_dtype
from fkverify.running.arena import differing_bits
from fkverify.running.execution import Execution

_PARTS = (1, 2, 3, 7, 16, 33, 64, 129, 256, 513)  # each side of where kernels change their plan
_ROWS = (1032, 264, 72)  # for a size that the user has not listed: the first that can be afforded
_MOST_ROWS, _MOST_ELEMENTS = 4096, 1 << 21
_MOST_CANDIDATES = 6


def _rows(case: Case) -> int:
    return math.prod(next(iter(case.tensors.values())).shape[:1])


def _larger(space: Space) -> Iterator[Case]:
    """The usual case, and for each size that is the first tensor's first the largest that can be afforded."""
    yield (usual := space.case(space.usual()))
    for name, axis in space.axes.items():
        if axis.kind not in ("size", "shape"):
            continue
        is_free = axis.kind == "shape" or axis.any_size
        listed = sorted((size for size in axis.values if axis.base < size <= _MOST_ROWS), reverse=True)
        for size in _ROWS if is_free else listed:
            if size * usual.elements > _MOST_ELEMENTS * axis.base:
                continue
            try:
                case = space.case(space.usual({name: size}, Extent.LARGE))
            except Rejected:
                continue
            yield case
            break


def _is_the_batch(op: Op, case: Case, values: dict[str, Tensor], names: tuple[str, ...]) -> bool:
    """Whether the reference, given only the last rows of these tensors, gives the last rows of an output."""

    def outputs(start: int) -> list[Tensor]:
        assert op.plain is not None
        mode = Wide(torch.device("cpu"), torch_dtype(case.dtype))
        tensors = {name: mode.take(values[name][start:] if name in names else values[name]) for name in case.tensors}
        with under(mode):
            return [output.detach().double() for output in op.plain(op.bind(case, tensors))]

    try:
        pairs = list(zip(outputs(0), outputs(start := _rows(case) - 1), strict=True))
    except (CannotVerify, RuntimeError, ValueError, IndexError):
        return False
    rowwise = [(whole[start:], part) for whole, part in pairs if whole.shape[:1] == (_rows(case),)]
    return bool(rowwise) and all(
        whole.shape == part.shape and torch.allclose(whole, part, 1e-9, 1e-9, equal_nan=True) for whole, part in rowwise
    )


def case_of(space: Space) -> Case | None:
    """A large batch, with the tensors that have a row for each of its rows. None if the reference has no such."""
    case = replace(max(_larger(space), key=_rows), requires_grad=[], sample=False)
    if _rows(case) < 2 or space.op.plain is None:
        return None
    first, *others = (name for name, recipe in case.tensors.items() if recipe.shape[:1] == [_rows(case)])
    values, others = materialise(space.op, case), others[:_MOST_CANDIDATES]
    subsets = (names for count in range(len(others), -1, -1) for names in itertools.combinations(others, count))
    batched = next(
        ([first, *names] for names in subsets if _is_the_batch(space.op, case, values, (first, *names))), None
    )
    return replace(case, batched=batched) if batched else None


def _parts(rows: int) -> Iterator[slice]:
    """Slices of a batch that cover all of its rows, none of them the whole."""
    start = 0
    for size in itertools.cycle([size for size in _PARTS if size < rows]):
        if start >= rows:
            return
        yield slice(start, min(start + size, rows))
        start += size


def problems(
    case: Case, values: dict[str, Tensor], whole: Execution, run: Callable[[Case, dict[str, Tensor]], Execution]
) -> list[Problem]:
    """Runs the batch in parts, and finds rows whose bits differ.

    `whole` is the case's own run. A batch that the target declines is passed over.
    """
    assert case.batched is not None
    rows = _rows(case)
    outputs = {name: one for name, one in whole.results.items() if isinstance(one, Tensor) and one.shape[:1] == (rows,)}
    for part in _parts(rows):
        own = values | {name: values[name][part] for name in case.batched}
        recipes = {name: Recipe.of(list(own[name].shape), case.tensors[name].dtype) for name in case.batched}
        results = run(replace(case, tensors=case.tensors | recipes), own).results
        for name, output in outputs.items():
            got = results.get(name)
            if (
                isinstance(got, Tensor)
                and got.shape == output[part].shape
                and (differ := differing_bits(got, output[part])).any()
            ):
                batches = f"in a batch of {len(got)} than in one of {rows}"
                return [
                    Problem(
                        "batch", name, f"the rows from {part.start} on have other bits {batches}: {first_of(differ)}"
                    )
                ]
    return []

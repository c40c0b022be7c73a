"""Other values for an example's indices, lengths, masks and integers, which keep what makes them valid."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fkverify.declaring.comparing.domains import has_two_values
from fkverify.declaring.comparing.usage import TensorUse, Usage
from fkverify.declaring.regimes import Random
from fkverify.errors import Rejected

REPEATS, ENDS, IGNORED = "repeats", "the first and last index", "some ignored"
OTHER_LENGTHS, EMPTY_SEGMENT = "other lengths", "an empty segment"
OTHER_MASK, HIGH_ROW, LOW_ROW = "another mask", "a row that is all on", "a row that is all off"
SOFT_LABELS = "between 0 and 1"
OTHER_INTEGERS, LARGE_INTEGERS = "other integers", "large integers"
REGIMES = (
    *(REPEATS, ENDS, IGNORED, OTHER_LENGTHS, EMPTY_SEGMENT),
    *(OTHER_MASK, HIGH_ROW, LOW_ROW, SOFT_LABELS, OTHER_INTEGERS, LARGE_INTEGERS),
)
WITHIN_RANGE = (REPEATS, OTHER_MASK)  # the regimes that `like_example` allows
_WIDEST_ALIGNMENT = 8
_LARGE = {torch.int32: 2**26, torch.int64: 2**40}  # past the whole numbers that fp32 holds, and past int32
_ONE_IN = 16  # of the integers are a constant that the reference looks for
_BY_CHANCE = 0.2  # rows of distinct indices that chance gives less often than this are meant to be so


def alignment(*numbers: int) -> int:
    """The largest power of two, up to 8, of which all are multiples."""
    return math.gcd(_WIDEST_ALIGNMENT, *numbers)


def _like(values: object, example: Tensor) -> Tensor:
    return torch.as_tensor(np.asarray(values)).reshape(example.shape).to(example.dtype)


def _is_sorted(values: Tensor) -> bool:
    return values.dim() == 1 and len(values) > 1 and bool((values.diff() >= 0).all())


class Structure:
    """What a tensor's values must keep. This one knows nothing of them, so they stay, and so do its sizes."""

    regimes: tuple[str, ...] = ()

    def candidates(self, regime: str, example: Tensor, rng: Random) -> Iterator[Tensor]:
        """Values in one of its regimes, from the harshest. The first on which the reference is finite is taken."""
        yield from ()

    def fixed_sizes(self, example: Tensor) -> Collection[int]:
        return example.shape

    def resized(self, tiled: Tensor, sizes: Mapping[int, int]) -> Tensor:
        """`tiled` repeats the example's values, in its new shape. `sizes` maps the example's sizes to the new ones."""
        return tiled


@dataclass
class Indices(Structure):
    """Indices below `bound`. Any others in the example are padding, and stay where they are."""

    bound: int
    ignored: int | None
    distinct: str  # "all", "rows" or ""
    is_sorted: bool

    def __post_init__(self) -> None:
        self.regimes = (
            *([] if self.distinct == "all" else [REPEATS]),
            ENDS,
            *([] if self.ignored is None else [IGNORED]),
        )

    def fixed_sizes(self, example: Tensor) -> Collection[int]:
        return ()

    def _in_place_of(self, example: Tensor, drawn: Tensor) -> Tensor:
        drawn = drawn.sort().values if self.is_sorted else drawn
        return torch.where((example >= 0) & (example < self.bound), drawn.to(example.dtype), example)

    def _width(self, example: Tensor) -> int:
        """How many indices in a row must be distinct."""
        return {"all": example.numel(), "rows": math.prod(example.shape[-1:]), "": 1}[self.distinct]

    def candidates(self, regime: str, example: Tensor, rng: Random) -> Iterator[Tensor]:
        width = self._width(example)
        rows = example.numel() // width
        if regime == IGNORED:
            is_ignored = rng.uniform(size=example.numel()) < 0.3
            is_ignored[0], is_ignored[-1] = False, example.numel() > 1
            yield example.masked_fill(_like(is_ignored, example).bool(), self.ignored or 0)
            return
        if regime == REPEATS:
            few = np.stack([rng.permutation(self.bound)[:width] for _ in range(2)])
            drawn = few[rng.randint(len(few), size=rows)]
        elif width == 1:
            drawn = np.resize([self.bound - 1, 0], rows)
        else:
            inner = (rng.permutation(self.bound - 2)[: width - 2] + 1 for _ in range(rows))
            drawn = np.stack([rng.permutation([0, self.bound - 1, *others]) for others in inner])
        yield self._in_place_of(example, _like(drawn, example))

    def resized(self, tiled: Tensor, sizes: Mapping[int, int]) -> Tensor:
        bound, width = sizes.get(self.bound, self.bound), self._width(tiled)
        if width > bound or bound - 1 > torch.iinfo(tiled.dtype).max:
            raise Rejected(f"there are no {width} distinct indices of {tiled.dtype} below {bound}")
        # Each row takes evenly spaced indices from a random start. The first ends at the last index.
        starts = torch.randint(bound, (tiled.numel() // width, 1))
        starts[0] = bound - 1
        drawn = (starts + torch.randperm(width) * (bound // width)) % bound
        return self._in_place_of(tiled, drawn.reshape(tiled.shape))


@dataclass
class Lengths(Structure):
    """How much of each row counts. Shorter ones are always valid, and longer ones up to a `bound` that is known."""

    bound: int | None
    regimes = (OTHER_LENGTHS,)

    def fixed_sizes(self, example: Tensor) -> Collection[int]:
        return () if self.bound else [int(example.max())]

    def candidates(self, regime: str, example: Tensor, rng: Random) -> Iterator[Tensor]:
        longest = np.maximum(np.full(example.numel(), self.bound) if self.bound else example.flatten().numpy(), 1)
        drawn = rng.randint(1, np.maximum(longest, 2))
        if len(drawn) > 2:
            drawn[0], drawn[-1] = 1, longest[-1]
        yield torch.where(example > 0, _like(drawn, example), example)

    def resized(self, tiled: Tensor, sizes: Mapping[int, int]) -> Tensor:
        if not self.bound:
            return tiled
        return (-(-tiled.long() * sizes.get(self.bound, self.bound) // self.bound)).to(tiled.dtype)


@dataclass
class Segments(Structure):
    """Where a packed axis is cut: as offsets that rise, or as counts. The total stays."""

    as_offsets: bool
    keeps_longest: bool  # another argument may tell the kernel the longest segment

    def __post_init__(self) -> None:
        self.regimes = (OTHER_LENGTHS,) if self.keeps_longest else (OTHER_LENGTHS, EMPTY_SEGMENT)

    def fixed_sizes(self, example: Tensor) -> Collection[int]:
        total = int(example[-1] if self.as_offsets else example.sum())
        return [total, len(example), len(example) - self.as_offsets, 1]

    def candidates(self, regime: str, example: Tensor, rng: Random) -> Iterator[Tensor]:
        counts = (example.diff() if self.as_offsets else example).numpy().astype(np.int64)
        unit = alignment(*map(int, counts))
        if self.keeps_longest or counts.sum() // unit <= len(counts):
            counts = np.roll(counts, 1)
        else:
            cuts = np.sort(rng.permutation(counts.sum() // unit - 1)[: len(counts) - 1] + 1) * unit
            counts = np.diff([0, *cuts, counts.sum()])
        if regime == EMPTY_SEGMENT and len(counts) > 1:
            middle = (len(counts) - 1) // 2
            counts[middle + 1], counts[middle] = counts[middle + 1] + counts[middle], 0
        yield _like([0, *counts.cumsum()] if self.as_offsets else counts, example)


@dataclass
class Mask(Structure):
    """A tensor of two values, whether booleans, 0 and 1, or -inf and 0."""

    low: float
    high: float
    regimes = (OTHER_MASK, LOW_ROW, HIGH_ROW)

    def fixed_sizes(self, example: Tensor) -> Collection[int]:
        return ()

    def candidates(self, regime: str, example: Tensor, rng: Random) -> Iterator[Tensor]:
        width = math.prod(example.shape[-1:])
        is_high = rng.uniform(size=(example.numel() // width, width)) < 0.5
        if width > 1:  # every row has both values
            at = rng.randint(width, size=len(is_high))
            is_high[range(len(at)), at], is_high[range(len(at)), at - 1] = True, False
        # If a whole row makes the reference NaN, all but its last element may still leave a kernel's first tile empty.
        for count in (0,) if regime == OTHER_MASK else (width, width - 1):
            changed = is_high.copy()
            if count:
                changed[0] = (np.arange(width) < count) == (regime == HIGH_ROW)
            yield _like(np.where(changed, self.high, self.low), example)


class Probabilities(Structure):
    """Labels that the example has as 0 and 1 alone."""

    regimes = (SOFT_LABELS,)

    def fixed_sizes(self, example: Tensor) -> Collection[int]:
        return ()

    def candidates(self, regime: str, example: Tensor, rng: Random) -> Iterator[Tensor]:
        yield _like(rng.uniform(size=example.numel()), example)


@dataclass
class Numbers(Structure):
    """Integers that are data, such as quantised weights or positions."""

    low: int
    high: int
    large: int | None = None  # how far they also go, if the reference keeps them exact
    tested: Collection[int] = ()  # the constants that the reference looks for

    def __post_init__(self) -> None:
        self.regimes = (OTHER_INTEGERS, LARGE_INTEGERS) if self.large else (OTHER_INTEGERS,)

    def fixed_sizes(self, example: Tensor) -> Collection[int]:
        return ()

    def candidates(self, regime: str, example: Tensor, rng: Random) -> Iterator[Tensor]:
        low, high = (-self.large, self.large) if self.large and regime == LARGE_INTEGERS else (self.low, self.high)
        drawn = rng.randint(low, high + 1, example.numel(), dtype=np.int64)
        for value in sorted(self.tested):
            drawn[rng.randint(len(drawn), size=1 + len(drawn) // _ONE_IN)] = value
        drawn[0], drawn[-1] = low, high
        yield _like(drawn, example)
        yield _like(np.where(drawn == 0, 1, drawn), example)  # it may be a divisor


def _has_distinct_rows(example: Tensor, bound: int) -> bool:
    """Whether each row's indices are distinct by design, as a token's experts are."""
    if example.dim() < 2 or not 1 < (width := example.shape[-1]) <= bound:
        return False
    chance = math.prod(1 - taken / bound for taken in range(width)) ** (example.numel() // width)
    return chance < _BY_CHANCE and bool((example.sort(-1).values.diff() != 0).all())


def _indices(example: Tensor, use: TensorUse, bound: int) -> Structure:
    valid = example[(example >= 0) & (example < bound)]
    if not len(valid) or (use.must_be_distinct and (len(valid.unique()) < len(valid) or example.numel() > bound)):
        return Structure()
    limits = torch.iinfo(example.dtype)
    tested = use.equals if len(use.equals) == 1 else {one for one in use.equals if not 0 <= one < bound}
    ignored = sorted(one for one in use.ignored | tested if limits.min <= one <= limits.max)
    distinct = "all" if use.must_be_distinct else "rows" if _has_distinct_rows(example, bound) else ""
    is_sorted = _is_sorted(example) and len(example) >= _WIDEST_ALIGNMENT
    return Indices(min(bound, limits.max + 1), int(ignored[0]) if ignored else None, distinct, is_sorted)


def _numbers(example: Tensor, use: TensorUse) -> Numbers:
    """Bytes take their whole range. Others go four times as far, and below 0 unless they may be positions."""
    limits, reach = torch.iinfo(example.dtype), 4 * max(abs(int(example.min())), int(example.max()), 1)
    if limits.bits == 8:
        return Numbers(limits.min, limits.max)
    low = 0 if use.is_cast_to_float and int(example.min()) >= 0 else -reach
    is_exact = not (use.is_cast_to_float or use.is_a_count) and use.is_returned
    tested = [int(one) for one in use.equals if limits.min <= one <= limits.max] if len(use.equals) < _ONE_IN else []
    large = _LARGE.get(example.dtype) if is_exact else None
    return Numbers(max(low, limits.min), min(reach, limits.max - 1), large, tested)


def _of_integers(example: Tensor, use: TensorUse, usage: Usage, sizes: set[int]) -> Structure:
    values = set(example.unique().tolist()) if example.numel() else set()
    labels = {one for one in use.equals if one >= 0}
    if not use.is_used or not values:
        return Structure()
    if use.bounds:
        is_offsets = use.is_read and _is_sorted(example) and max(values) in sizes
        return Structure() if use.makes_indices or is_offsets else _indices(example, use, min(use.bounds))
    if _is_sorted(example) and len(example) > 2 and min(values) == 0 and max(values) in sizes:
        return Segments(as_offsets=True, keeps_longest=False)
    if use.lengths_of and min(values) >= 0 and not use.makes_indices:
        return Lengths(min(use.lengths_of))
    if use.is_read and example.dim() == 1 and len(example) > 1 and min(values) >= 0 and int(example.sum()) in sizes:
        return Segments(as_offsets=False, keeps_longest=False)
    if use.is_read:
        return Lengths(None) if values <= usage.slice_ends else Structure()
    if use.makes_indices or use.is_compared:
        return Structure()
    if values <= {0, 1} and labels <= {0, 1}:
        return Mask(0, 1)
    if len(labels) > 1 and labels == set(range(len(labels))):
        return _indices(example, use, len(labels))
    return _numbers(example, use)


def structures(tensors: Mapping[str, Tensor], usage: Usage, has_hints: bool) -> dict[str, Structure]:
    """What each tensor of integers or of two values is: indices, lengths, a mask or data.

    `has_hints` says that the reference ignores an integer scalar.
    """
    found: dict[str, Structure] = {}
    sizes = {size for tensor in tensors.values() for size in tensor.shape}
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bool:
            found[name] = Mask(0, 1) if tensor.numel() else Structure()
        elif not tensor.is_floating_point():
            has_ops = tensor.dtype.is_signed or tensor.dtype == torch.uint8  # torch has few for the wider unsigned
            found[name] = _of_integers(tensor, usage.of[name], usage, sizes) if has_ops else Structure()
        elif tensor.numel() > 3 and has_two_values(tensor) and not (values := tensor.double().unique()).isnan().any():
            found[name] = Probabilities() if usage.of[name].is_a_probability else Mask(*values.tolist())
    # Lengths and offsets may have to agree with each other, or with a tensor that only the kernel reads.
    cuts = [name for name, structure in found.items() if isinstance(structure, Lengths | Segments)]
    unknown = [name for name, structure in found.items() if type(structure) is Structure]
    for name in cuts:
        if len(cuts) > 1 or any(not usage.of[other].is_used or usage.of[other].is_read for other in unknown):
            usage.fixed_sizes.update(found[name].fixed_sizes(tensors[name]), usage.of[name].lengths_of)
            found[name] = Structure()
        elif isinstance(structure := found[name], Segments):
            found[name] = Segments(structure.as_offsets, keeps_longest=has_hints)
        elif len(found) > 1 and (unknown or any(isinstance(other, Indices) for other in found.values())):
            usage.fixed_sizes |= usage.of[name].lengths_of
            found[name] = Lengths(None)  # a table may be padded past the example's lengths
    return found

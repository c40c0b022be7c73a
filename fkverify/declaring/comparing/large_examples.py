"""An example of a real model's size: refuses one past the limits, and makes a smaller one of the same kind."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

import torch

from fkverify import work
from fkverify.declaring.comparing import fitting, modules, subjects
from fkverify.declaring.comparing.declaration import LARGE, Declaration
from fkverify.declaring.comparing.examples import Examples
from fkverify.declaring.comparing.fitting import Fitter, Sizes
from fkverify.declaring.comparing.inputs import Cost
from fkverify.declaring.comparing.subject import Subject
from fkverify.declaring.costs import CostLimit
from fkverify.errors import CannotVerify
from fkverify.records.profiles import Profile

_STEP_COST = 8  # a step's result may have so many times the elements of an input
# The reference runs a few times in float64 on the example itself. At these limits that takes about 8 GiB, or a minute.
_MOST_ELEMENTS, _MOST_PRODUCTS = 1 << 27, 1 << 38
_LEAST_SIZE = 16
# A comparison takes about as long as so many cases, and as the second if it tries no other values. Each kind adds two.
_USUAL_CASES, _CASES_ON_THE_EXAMPLE = 30, 12
_PASSES_WITH_GRADIENTS = 3  # a backward pass costs two forward ones
_META = torch.device("meta")


def require_affordable(subject: Subject, seed: int) -> None:
    """Looks at the example's shapes alone. A reference that needs values is followed up to that point."""
    if subject.sizes:  # each of them is held to its cost
        return
    example = Examples(subject, seed).usual
    tensors = [*example.tensors.values(), *modules.state_of(subject.reference).values()]
    if (elements := max((tensor.numel() for tensor in tensors), default=0)) <= LARGE // _STEP_COST:
        return
    shapes = {name: torch.empty_like(tensor, device=_META) for name, tensor in example.tensors.items()}
    with contextlib.suppress(Exception), torch.no_grad(), _META, (spent := CostLimit()):
        modules.call(subject.reference, {}, example.call_with(shapes), _META)
    for what, count, limit in (
        ("elements in one tensor", max(elements, spent.largest), _MOST_ELEMENTS),
        ("multiplications in matrix products", spent.products, _MOST_PRODUCTS),
    ):
        if count > limit:
            raise CannotVerify(
                f"the example takes {count:,} {what}, and the limit is {limit:,}: give one with fewer rows, or a "
                "function and `sizes`, whose largest are searched for offsets that wrap"
            )


@dataclass(frozen=True)
class SmallerExample:
    """What a large example's cases are made from."""

    subject: Subject
    changes: str  # of its sizes, in words


def affordable(declaration: Declaration, profile: Profile) -> Profile:
    """The profile, with fewer cases if the example stays large, as for a real layer's weights or a whole network.

    It goes by the example and the reference alone, so that a change to the kernel leaves a baseline's cases alone.
    """
    inputs, passes = declaration.inputs, _PASSES_WITH_GRADIENTS if declaration.op.meaning.gradients else 1
    cost, elements = inputs.run({}).cost, sum(tensor.numel() for tensor in inputs.tensors({}).values())
    of_the_kernel = (elements + cost.largest) * work.CASE_ELEMENT + cost.products * work.TILE_PRODUCT
    seconds = passes * (of_the_kernel + work.of_a_reference(cost.steps, cost.elements, cost.products, is_rounded=True))
    is_large = cost.inputs > LARGE or declaration.subject.is_benchmark
    if not is_large or profile.searched or _USUAL_CASES * seconds <= profile.work:
        return profile
    kinds = max(1, int(profile.work / seconds - _CASES_ON_THE_EXAMPLE) // 2) if profile.abridged else None
    return replace(profile, abridged=True, kinds_of_values=kinds)


def _takes(subject: Subject, device: torch.device) -> bool:
    """Whether the kernel runs on the example. It may insist on a width."""
    example = Examples(subject, 0).usual
    try:
        with torch.no_grad():
            copies = {name: tensor.to(device, copy=True) for name, tensor in example.tensors.items()}
            modules.call(subject.kernel, {}, example.call_with(copies), device)
    except Exception:
        return False
    return True


def smaller(declaration: Declaration, profile: Profile, device: torch.device) -> SmallerExample | None:
    """None if the example is not large, or has no smaller form that the reference and the kernel take."""
    inputs = declaration.inputs

    def times(cost: Cost, elements: int) -> float:
        return max(cost.inputs / elements, cost.largest / (_STEP_COST * elements))

    def excess(sizes: Sizes) -> float:
        return times(inputs.run(sizes).cost, profile.elements if profile.abridged else profile.elements // 4)

    if not inputs.shapes or times(inputs.run({}).cost, LARGE) <= 1:
        return None
    widths = {size for tensor in inputs.tensors({}).values() if tensor.dim() > 1 for size in tensor.shape[-1:]}
    for held in (set(), widths):
        free = {name: size for name, size in inputs.shapes.items() if size not in held}
        sizes = Fitter(excess, free, _LEAST_SIZE).fitted(free, (*fitting.TILES, 1))
        if sizes != free and _takes(
            subject := subjects.with_example(declaration.subject, inputs.arguments(sizes)), device
        ):
            changed = (f"{name} {free[name]} to {size}" for name, size in sizes.items() if size != free[name])
            return SmallerExample(subject, ", ".join(changed))
    return None

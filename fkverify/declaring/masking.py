"""Two regimes that only the reference can place: `-inf` where it is a mask, and NaN in elements that it ignores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.declaring.plain import under
from fkverify.declaring.regimes import MASKED, UNUSED
from fkverify.errors import Rejected
from fkverify.hooks.dispatch import tree_leaves
from fkverify.numerics.yardstick.wide import Wide, name_of
from fkverify.records.cases import Case
from fkverify.records.dtypes import torch_dtype

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Sequence[Tensor]]
# To these, -inf is "leave this one out". To `exp` or `sigmoid` alone it is only a limit, which few kernels are given.
_TAKE_A_MASK = frozenset(
    {"_softmax", "_log_softmax", "logsumexp", "logcumsumexp", "logaddexp", "amax", "max", "maximum", "isinf", "eq"}
) | {"_safe_softmax", "topk", "isneginf", "isfinite", "ne", "argmax"}
_CPU = torch.device("cpu")


class _Watching(Wide):
    """Counts the -inf elements that reach an op which takes them for a mask."""

    masked = 0

    def step(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name_of(op) in _TAKE_A_MASK:
            floats = (arg for arg in tree_leaves(args) if isinstance(arg, Tensor) and arg.dtype == torch.float64)
            self.masked += sum(int(arg.isneginf().sum()) for arg in floats)
        return op(*args, **kwargs)


class Probe:
    """Runs a reference on the CPU, with the gradients of a fixed random sum of its outputs."""

    def __init__(self, function: Function, case: Case) -> None:
        self._function, self._nominal = function, torch_dtype(case.dtype)
        self._differentiated = list(case.requires_grad)

    def run(self, tensors: Tensors, leaves: Sequence[str]) -> tuple[list[Tensor], Tensors, int]:
        mode, random = _Watching(_CPU, self._nominal), torch.Generator().manual_seed(0)
        copies = {name: mode.take(tensor).requires_grad_(name in leaves) for name, tensor in tensors.items()}
        with under(mode):
            outputs = list(self._function(copies))
        sent = [output for output in outputs if output.requires_grad]
        seeds = [torch.randn(output.shape, generator=random, dtype=output.dtype) for output in sent]
        with under(mode):
            wanted = [copies[name] for name in leaves]
            gradients = torch.autograd.grad(sent, wanted, seeds, materialize_grads=True) if sent else ()
        return [output.detach() for output in outputs], dict(zip(leaves, gradients, strict=False)), mode.masked

    def results(self, tensors: Tensors) -> list[Tensor]:
        outputs, gradients, _ = self.run(tensors, self._differentiated)
        return [result.double() for result in (*outputs, *gradients.values())]

    def stays_finite(self, tensors: Tensors) -> bool:
        try:
            return all(bool(result.isfinite().all()) for result in self.results(tensors))
        except Rejected:  # it checks its own domain
            return False


def _masks(shape: torch.Size, rng: np.random.RandomState) -> Iterator[Tensor]:
    """Masks, from the one that hides most: a whole row; then all rows' first halves; then a few elements of one row."""
    width = shape[-1] if shape else 1
    half = torch.from_numpy(rng.uniform(size=(math.prod(shape) // width, width)) < 0.5)
    half[0, 0] = True
    if len(half) > 1:
        yield half.index_fill(0, torch.tensor([0]), True).reshape(shape)
    yield half.reshape(shape)
    half[0], half[:, -1] = True, False
    yield half.reshape(shape)
    for share in (0.5, 0.25, 0.05):
        few = torch.zeros_like(half)
        few[rng.randint(len(few)), : max(1, int(share * width))] = True
        yield few.reshape(shape)


def _with_masks(probe: Probe, tensors: Tensors, names: Sequence[str], rng: np.random.RandomState) -> Tensors:
    def masked_count(changed: Tensors) -> int:
        return probe.run(tensors | changed, ())[2]

    def filled(name: str, mask: Tensor) -> Tensor:
        return tensors[name].masked_fill(mask, -math.inf)

    ladders, already = {name: list(_masks(tensors[name].shape, rng)) for name in names}, masked_count({})
    logits = [name for name in names if masked_count({name: filled(name, ladders[name][0])}) > already]
    for together in [logits, *([name] for name in logits if len(logits) > 1)]:
        for masks in zip(*(ladders[name] for name in together), strict=False):
            masked = tensors | {name: filled(name, mask) for name, mask in zip(together, masks, strict=True)}
            if probe.stays_finite(masked):
                return masked
    return tensors


def _with_unused_poisoned(probe: Probe, tensors: Tensors, names: Sequence[str]) -> Tensors:
    """An element is unused if it has no gradient, and no result changes when it is NaN, large or very negative."""
    _, gradients, _ = probe.run(tensors, names)
    candidates = {name: gradient == 0 for name, gradient in gradients.items() if bool((gradient == 0).any())}
    expected = probe.results(tensors) if candidates else []

    def changes_nothing(name: str, value: float) -> bool:
        results = probe.results(tensors | {name: tensors[name].masked_fill(candidates[name], value)})
        return all(torch.equal(got, right) for got, right in zip(results, expected, strict=True))

    unused = [name for name in candidates if all(changes_nothing(name, value) for value in (math.nan, 1e4, -1e4))]
    return tensors | {name: tensors[name].masked_fill(candidates[name], math.nan) for name in unused}


def as_the_case_says(case: Case, function: Function, tensors: Tensors, rng: np.random.RandomState) -> Tensors:
    """The tensors with -inf or NaN where their recipes ask for it, and the reference has a place for it."""

    def named(regime: str) -> list[str]:
        fitting = (name for name, recipe in case.tensors.items() if recipe.values == regime)
        return [name for name in fitting if tensors[name].numel() and tensors[name].element_size() > 1]

    try:
        if names := named(MASKED):
            tensors = _with_masks(Probe(function, case), tensors, names, rng)
        if names := named(UNUSED):
            tensors = _with_unused_poisoned(Probe(function, case), tensors, names)
    except (Rejected, RuntimeError):  # it rejects such values, or has no gradient to go by
        pass
    return tensors

"""Runs an op's plain PyTorch form on a call, forward and backward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.meaning import Call, Meaning, Plain
from fkverify.numerics.yardstick.wide import Wide, as_a_reference


def results_of(
    meaning: Meaning,
    plain: Plain,
    call: Call,
    take: Callable[[Tensor], Tensor],
    mode: contextlib.AbstractContextManager[Any],
    wanted: Collection[str] | None = None,
) -> dict[str, Tensor]:
    """Outputs and gradients by name. `take` copies each input, and `wanted` names the results that are needed."""
    gradients = {
        name: result.name
        for name, result in meaning.gradients.items()
        if call.upstream and (wanted is None or result.name in wanted)
    }

    def copy(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return take(value.detach().requires_grad_(name in gradients)).requires_grad_(name in gradients)

    arguments = {name: copy(name, value) for name, value in call.arguments.items()}
    upstream = {name: take(tensor) for name, tensor in call.upstream.items()}
    with mode:
        results = dict(zip(meaning.output_names, plain(arguments), strict=True))
        leaves = [arguments[name] for name in gradients]
        if leaves and (sent := [name for name, result in results.items() if result.requires_grad]):
            outputs, seeds = [results[name] for name in sent], [upstream[name] for name in sent]
            found = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
        else:
            found = tuple(map(torch.zeros_like, leaves))
    results |= dict(zip(gradients.values(), found, strict=True))
    return {name: result.detach() for name, result in results.items()}


@contextlib.contextmanager
def under(mode: Any) -> Iterator[None]:
    with as_a_reference(), mode:
        yield


def in_float64(
    meaning: Meaning, plain: Plain, call: Call, mode: Wide, wanted: Collection[str] | None = None
) -> dict[str, Tensor]:
    return results_of(meaning, plain, call, mode.take, under(mode), wanted)


def as_written(meaning: Meaning, plain: Plain, call: Call, wanted: Collection[str] | None = None) -> dict[str, Tensor]:
    """The reference's results in the inputs' own dtypes."""
    return results_of(meaning, plain, call, lambda tensor: tensor.detach().clone(), torch.enable_grad(), wanted)

"""A comparison's examples: the one that the user gave, or those that their function makes at each size."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator

import numpy as np
import torch

from fkverify.declaring.arguments import Arguments, Example, positional_names
from fkverify.declaring.choice import AxisValues
from fkverify.declaring.comparing import sizes
from fkverify.declaring.comparing.subject import Subject
from fkverify.errors import CannotVerify, Rejected, one_line

DRAW, EMPTY = "example number", "with no rows"  # options of ours: no argument's name has a space


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds whichever generator an example is drawn from. The caller's own go on as if nothing had been drawn."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            torch.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _drop_rows(example: Example) -> None:
    """Empties the first tensor, and those that have a row for each of its rows."""
    first = next(iter(example.tensors.values()))
    for name, tensor in example.tensors.items():
        least_rank = min(first.dim(), 2) if tensor.is_floating_point() else 0  # a float vector is a weight
        if tensor.shape[:1] == first.shape[:1] and tensor.dim() >= least_rank:
            example.tensors[name] = tensor[:0] if tensor.dim() else tensor
        elif not tensor.is_floating_point():
            raise Rejected(f"`{name}` may point into the rows that an empty case lacks")


class Examples:
    """Makes the example for a case's settings. The same settings give the same values."""

    def __init__(self, subject: Subject, seed: int) -> None:
        self._subject, self._seed = subject, seed
        self._cached = functools.lru_cache(maxsize=4)(self._made)
        self.size_axes = {name: sizes.axis(allowed, name in subject.listed) for name, allowed in subject.sizes.items()}
        self.usual = self.at({})

    def options(self, settings: AxisValues) -> dict[str, int]:
        """What a case stores, to find its example again."""
        chosen = {
            name: axis.base if settings.get(name) is None else settings[name] for name, axis in self.size_axes.items()
        }
        return {
            **chosen,
            DRAW: 0 if self._subject.is_fixed else settings.get(DRAW, 0),
            EMPTY: settings.get(EMPTY, False),
        }

    def at(self, settings: AxisValues) -> Example:
        return self._cached(*self.options(settings).values())

    def call(self, arguments: AxisValues) -> Arguments:
        """The arguments of a call, from a case's tensors and options."""
        given = {name: value for name, value in arguments.items() if name not in self.size_axes}
        return self.at(arguments).call_with(given)

    def _made(self, *options: int) -> Example:
        subject, (*chosen, draw, is_empty) = self._subject, options
        named = dict(zip(self.size_axes, chosen, strict=True))
        try:
            with seeded((self._seed * 1000 + draw) % 2**32), torch.enable_grad():
                args, kwargs = subject.make(**named)
        except CannotVerify:
            raise
        except Exception as error:
            raise Rejected(f"the function that makes the inputs raised {one_line(error)}, for {named}") from error
        example = Example(
            (args, kwargs), subject.names or positional_names([subject.kernel, subject.reference], len(args))
        )
        if is_empty:
            _drop_rows(example)
        return example

    def empty(self) -> list[AxisValues]:
        """The settings of cases with no elements."""
        if not self._subject.may_be_empty:
            return []
        listed = [name for name, allowed in self._subject.sizes.items() if 0 in allowed]
        return [{name: 0} for name in listed or list(self.size_axes)[:1]] or [{EMPTY: True}]

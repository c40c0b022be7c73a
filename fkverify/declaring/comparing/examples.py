"""A comparison's examples: the one that the user gave, or those that their function makes at each size."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fkverify.declaring.arguments import SCALAR_TYPES, Arguments, Example, positional_names, signature_of
from fkverify.declaring.choice import AxisValues
from fkverify.declaring.comparing import sizes
from fkverify.declaring.comparing.subject import Subject
from fkverify.errors import CannotVerify, Rejected, one_line

DRAW, EMPTY = "example number", "with no rows"  # options of ours: no argument's name has a space
TRAINING = "self.training"  # the mode of two modules, as a flag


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


def _shared_defaults(subject: Subject, example: Example) -> dict[str, Any]:
    """The scalars and Nones that the example leaves out, and that both sides take with one default."""

    def defaults(function: Any) -> dict[str, Any]:
        signature, (args, kwargs) = signature_of(function), example.call_with(example.tensors)
        return {
            name: parameter.default
            for name, parameter in list(signature.parameters.items() if signature else ())[len(args) :]
            if type(parameter.default) in (*SCALAR_TYPES, type(None))
            and name not in kwargs
            and parameter.kind != parameter.POSITIONAL_ONLY
        }

    ours, theirs = defaults(subject.kernel), defaults(subject.reference)
    taken = {*example.tensors, *example.scalars, *subject.sizes}
    return {name: value for name, value in theirs.items() if name not in taken and ours.get(name, ...) == value}


class Examples:
    """Makes the example for a case's settings. The same settings give the same values."""

    def __init__(self, subject: Subject, seed: int) -> None:
        self._subject, self._seed = subject, seed
        self._cached = functools.lru_cache(maxsize=4)(self._made)
        self._forms: dict[tuple[int, ...], Example] = {}  # with no tensors, so that a call never makes one again
        self.size_axes = {name: sizes.axis(allowed, name in subject.listed) for name, allowed in subject.sizes.items()}
        self.usual = self.at({})
        defaults, (args, kwargs) = _shared_defaults(subject, self.usual), self.usual.call_with(self.usual.tensors)
        self._defaults = {name: value for name, value in defaults.items() if value is not None}
        self.scalars = self.usual.scalars | self._defaults
        passed = dict(zip(self.usual.names, args, strict=True)) | kwargs
        self.unset = [name for name, value in (passed | defaults).items() if value is None]
        modules = [one for one in (subject.kernel, subject.reference) if isinstance(one, torch.nn.Module)]
        if len(modules) == 2 and all(module.training for module in modules):
            self.scalars[TRAINING] = True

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
        form = self._forms.get(tuple(self.options(arguments).values())) or self.at(arguments)
        args, kwargs = form.call_with(given)
        return args, kwargs | {name: given[name] for name in self._defaults if given.get(name) is not None}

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
        self._forms[options] = copy.copy(example)
        self._forms[options].tensors = {}
        return example

    def empty(self) -> list[AxisValues]:
        """The settings of cases with no elements."""
        if not self._subject.may_be_empty:
            return []
        listed = [name for name, allowed in self._subject.sizes.items() if 0 in allowed]
        return [{name: 0} for name in listed or list(self.size_axes)[:1]] or [{EMPTY: True}]

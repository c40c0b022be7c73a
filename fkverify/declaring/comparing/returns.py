"""Matches what a kernel returns with what its reference does: the same keys, and tensors in the same places."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from fkverify.errors import KernelFault
from fkverify.hooks import trees


class WrongForm(KernelFault):
    """A kernel's result is not built like its reference's."""

    kind = "shape"


def _by_key(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    return value._asdict() if hasattr(value, "_asdict") else None


def opened(value: Any) -> Any:
    """A call's result with each dataclass in it as a dict, so that its tensors are seen."""

    def of_leaf(leaf: Any) -> Any:
        if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
            return leaf
        return {field.name: opened(getattr(leaf, field.name)) for field in dataclasses.fields(leaf)}

    leaves, structure = trees.flattened(value)
    if not any(dataclasses.is_dataclass(leaf) for _, leaf in leaves):
        return value
    return trees.rebuilt([of_leaf(leaf) for _, leaf in leaves], structure)


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return "a tensor"
    return "None" if value is None else "a number" if isinstance(value, Real) else f"a {type(value).__name__}"


def _holds(value: Any, kinds: Any) -> bool:
    return any(isinstance(leaf, kinds) for _, leaf in trees.flattened(value)[0])


def _matched(expected: Any, got: Any, path: str) -> list[Any]:
    if isinstance(expected, Tensor) and isinstance(got, Tensor):
        return [got]
    if isinstance(expected, Real) and (isinstance(got, Real) or (isinstance(got, Tensor) and got.numel() == 1)):
        number = got.item() if isinstance(got, Tensor) else got
        return [number if isinstance(expected, Integral) else float(number)]
    if isinstance(expected, str) and isinstance(got, str) and got != expected:
        raise WrongForm(f"{path} is {got!r}, and the reference's is {expected!r}")
    if not _holds(expected, Tensor | Real) and not _holds(got, Tensor):
        return []
    keys, got_keys = _by_key(expected), _by_key(got)
    if keys is not None and got_keys is not None:
        missing = [key for key in keys if key not in got_keys and _holds(keys[key], Tensor | Real)]
        if missing or any(key not in keys and _holds(value, Tensor) for key, value in got_keys.items()):
            raise WrongForm(f"{path} has the keys {list(got_keys)}, and the reference's has {list(keys)}")
        return [leaf for key in keys for leaf in _matched(keys[key], got_keys.get(key), f"{path}[{key!r}]")]
    if isinstance(expected, tuple | list) and isinstance(got, tuple | list):
        pairs = enumerate(itertools.zip_longest(expected, got))
        return [leaf for at, pair in pairs for leaf in _matched(*pair, f"{path}[{at}]")]
    raise WrongForm(f"{path} is {_described(got)}, and the reference's is {_described(expected)}")


def matched(expected: Any, got: Any) -> list[Any]:
    """The tensors and numbers of `got`, in the order of those of `expected`.

    A lone tensor stands for a tuple of one. What trails a tuple and is no tensor, such as a None for a state that was
    not asked for, may be on one side only.
    """
    if isinstance(expected, tuple | list) and isinstance(got, Tensor):
        got = [got]
    elif isinstance(expected, Tensor) and isinstance(got, tuple | list):
        expected = [expected]
    return _matched(expected, got, "its result")

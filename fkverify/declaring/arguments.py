"""Flattens a call's arguments, and what it returns, into named tensors of ordinary dtypes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fkverify.errors import CannotVerify
from fkverify.hooks import trees

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # positional, and by keyword
SCALAR_TYPES = (bool, int, float, str)
_AS_BYTES = ("float4_e2m1fn_x2", "float8_e8m0fnu")  # packed, or with no zero and no sign: their bits are their values


def _is_bytes(dtype: torch.dtype) -> bool:
    return str(dtype).removeprefix("torch.") in _AS_BYTES


def as_real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(torch.uint8) if _is_bytes(tensor.dtype) else tensor


def _as_given(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(tensor if tensor.stride(-1) == 1 else tensor.contiguous())
    return tensor.view(dtype) if _is_bytes(dtype) else tensor


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """The signature of a function or of a module's `forward`. None for what is built in."""
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except (TypeError, ValueError):
        return None


def positional_names(functions: Sequence[Callable[..., Any]], count: int) -> list[str]:
    """Names for `count` positional arguments, from the first function that names them all."""
    for signature in filter(None, map(signature_of, functions)):
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = [name for name, parameter in signature.parameters.items() if parameter.kind in kinds]
        if len(names) >= count:
            return names[:count]
    return [f"arg{number}" for number in range(count)]


@dataclass(frozen=True)
class _Slot:
    """The place of a tensor among the arguments."""

    name: str
    dtype: torch.dtype


class Example:
    """One call's arguments. A tensor that is passed twice is one tensor."""

    def __init__(self, arguments: Arguments, names: Sequence[str]) -> None:
        args, kwargs = arguments
        self.names = list(names)  # of the positional arguments
        self.tensors: dict[str, Tensor] = {}  # on the CPU, with their strides
        self.requires_grad: list[str] = []
        self.scalars: dict[str, Any] = {}  # its numbers, flags and strings, by name
        self.as_bytes: list[str] = []  # the tensors that hold the bits of a packed format
        self._positional, self._parts = len(args), dict[str, tuple[dict[str, Any], trees.Structure]]()
        slots: dict[int, _Slot] = {}
        for argument, value in [*zip(names, args, strict=True), *kwargs.items()]:
            leaves, structure = trees.flattened(value)
            for path, leaf in leaves:
                if isinstance(leaf, Tensor) and id(leaf) not in slots:
                    slots[id(leaf)] = self._slot(argument + path, leaf)
                elif isinstance(leaf, torch.Size):
                    self.scalars |= {f"{argument}{path}[{at}]": size for at, size in enumerate(leaf)}
                elif type(leaf) in SCALAR_TYPES:
                    self.scalars[argument + path] = leaf
            self._parts[argument] = {argument + path: slots.get(id(leaf), leaf) for path, leaf in leaves}, structure

    def _slot(self, name: str, tensor: Tensor) -> _Slot:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            raise CannotVerify(f"`{name}` is not a dense tensor with values: pass its parts, and build it in a wrapper")
        real = as_real(tensor.detach())
        whole = torch.empty(0, dtype=real.dtype).set_(real.untyped_storage().cpu())
        self.tensors[name] = whole.as_strided(real.shape, real.stride(), real.storage_offset())
        if tensor.requires_grad:
            self.requires_grad.append(name)
        if _is_bytes(tensor.dtype):
            self.as_bytes.append(name)
        return _Slot(name, tensor.dtype)

    def constants(self) -> list[str]:
        """The arguments that are no tensors, as far as they print alike in every process."""
        leaves = [(name, leaf) for name, (part, _) in self._parts.items() for leaf in part.values()]
        return [f"{name}={leaf!r}" for name, leaf in leaves if not isinstance(leaf, _Slot) and "0x" not in repr(leaf)]

    def call_with(self, given: Mapping[str, Any]) -> Arguments:
        """The arguments, with the `given` tensors and scalars in place of its own, in new lists and dicts."""

        def scalar(name: str, own: Any) -> Any:
            return own if name not in self.scalars or given.get(name) is None else given[name]

        def filled(name: str, leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return _as_given(given[leaf.name], leaf.dtype)
            if isinstance(leaf, torch.Size):
                return torch.Size(scalar(f"{name}[{at}]", size) for at, size in enumerate(leaf))
            return scalar(name, leaf)

        values = [
            (name, trees.rebuilt([filled(*named) for named in part.items()], tree))
            for name, (part, tree) in self._parts.items()
        ]
        return tuple(value for _, value in values[: self._positional]), dict(values[self._positional :])


def named_tensors(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """Every tensor in them, however it is nested, by a name such as `parts[0]` or `box.x`."""
    leaves = ((name + path, leaf) for name, value in arguments.items() for path, leaf in trees.flattened(value)[0])
    return {name: leaf for name, leaf in leaves if isinstance(leaf, Tensor)}


def returned_numbers(returned: Any) -> list[Any]:
    """The Python numbers in a call's result."""
    return [leaf for _, leaf in trees.flattened(returned)[0] if isinstance(leaf, Real)]


def returned_tensors(returned: Any) -> dict[str, Tensor]:
    """The tensors in a call's result, by name. Whatever else is there, such as a None, is left out."""
    found = {path: as_real(leaf) for path, leaf in trees.flattened(returned)[0] if isinstance(leaf, Tensor)}
    if isinstance(returned, Mapping) or hasattr(returned, "_fields"):
        return {path.replace("['", "", 1).replace("']", "", 1).lstrip("."): leaf for path, leaf in found.items()}
    return {"out" if len(found) == 1 else f"out{place}": leaf for place, leaf in enumerate(found.values())}

"""Finds the kernels that a target's code names, without running it."""

from __future__ import annotations

import functools
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch

from fkverify.hooks import activity
from fkverify.hooks.compiler import KernelInterface
from fkverify.hooks.names import function_of_custom_op, native_kernel, used_by
from fkverify.hooks.tensors import is_a_targets


def _parts(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        used = used_by(value, is_a_targets) if is_a_targets(value.__globals__) else ()
        return [getattr(value, "__wrapped__", None), *used]
    if isinstance(value, functools.partial):
        return [value.func]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, BuiltinMethodType):  # as `Function.apply` is in newer versions of torch
        return [value.__self__]
    if isinstance(value, torch.nn.Module):
        return [type(each).forward for each in value.modules()]
    if isinstance(value, type) and issubclass(value, torch.autograd.Function):
        return [value.forward]
    return [function_of_custom_op(value)] if isinstance(value, torch.library.CustomOpDef) else []


def _reached(function: Any) -> list[Any]:
    """What the code of the forward pass names. Whatever is chosen or imported as the code runs is missed."""
    seen, waiting = dict[int, Any](), [function]
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            waiting += _parts(value)
    return list(seen.values())


def named_kernels(function: Any) -> list[str]:
    names = set()
    for value in _reached(function):
        if isinstance(value, KernelInterface):
            while hasattr(value, "fn"):  # autotuners and heuristics wrap the kernel, and it its Python function
                value = value.fn
            names.add(value.__name__)
        elif name := native_kernel(value):
            names.add(name)
    return sorted(names)


def is_compiled(function: Any) -> bool:
    return any(activity.is_compiled(value) for value in _reached(function) if callable(value))


def why_unseen(function: Any) -> str | None:
    """The likely reason why a target launched no kernel, or None if its code names none."""
    if names := named_kernels(function):
        return (
            f"its code names the kernel {names[0]}, and never launched it; "
            "it may have fallen back to PyTorch for want of a GPU"
        )
    return None

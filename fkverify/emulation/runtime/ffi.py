"""Hands CPU tensors over as CUDA's, through DLPack and TVM-FFI, to native code that checks their device."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fkverify.emulation.runtime import calls, memory
from fkverify.hooks import following, tensors

_CPU, _CUDA = 1, 2  # of `DLDeviceType`
_DEVICE_AT = 8  # bytes into a `DLTensor`
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_cuda(capsule: Any) -> Any:
    device = ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + _DEVICE_AT)
    device.value = _CUDA if device.value == _CPU else device.value
    return capsule


def _is_on_the_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and not tensors.is_on_the_host(value)


class _OnCuda:
    """A tensor as a producer of DLPack on `cuda:0`."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        memory.exported(tensor, tensor.data_ptr())

    def __dlpack__(self, **options: Any) -> Any:
        with following.unwatched():
            return _on_cuda(torch.utils.dlpack.to_dlpack(self._tensor.detach()))


def as_cuda_producer(value: Any, may_require_grad: bool) -> Any:
    """Anything but a tensor of the emulated GPU is left as it is, and so is one that torch will refuse to export."""
    return _OnCuda(value) if _is_on_the_device(value) and (may_require_grad or not value.requires_grad) else value


def _as_argument(value: Any) -> Any:
    import tvm_ffi

    if _is_on_the_device(value):
        return tvm_ffi.from_dlpack(_OnCuda(value))
    if isinstance(value, tvm_ffi.Tensor):
        return tvm_ffi.from_dlpack(_on_cuda(value.__dlpack__()))
    if hasattr(value, "_tvm_ffi_tensor"):  # CuTe DSL's, which may have been made before emulation began
        return _as_argument(value.__tvm_ffi_object__())
    if isinstance(value, tuple | list):
        parts = list(map(_as_argument, value))
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = object.__new__(type(value))
        with contextlib.suppress(TypeError):  # it has slots
            vars(changed).update({name: _as_argument(part) for name, part in vars(value).items()})
            return changed
    return value


def call(run: Callable[..., Any], names: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Calls a TVM-FFI function that was built for emulation."""
    calls.gpu()
    with calls.native(calls.named(names, args, kwargs)):
        return run(*map(_as_argument, args), **{name: _as_argument(value) for name, value in kwargs.items()})


@functools.cache
def _function_class() -> type:
    import tvm_ffi

    class EmulatedFunction(tvm_ffi.Function):
        names: list[str]

        def __call__(self, *args: Any) -> Any:
            return call(super().__call__, self.names, args, {})

    return EmulatedFunction


def emulated(function: Any, names: list[str]) -> Any:
    """A TVM-FFI function that takes CPU tensors, in place of `function`, which is left empty."""
    kind: Any = _function_class()
    taking_tensors = kind.__new__(kind)
    taking_tensors.__move_handle_from__(function)
    taking_tensors.names = names
    return taking_tensors

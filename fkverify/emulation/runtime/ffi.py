"""Hands CPU tensors over as CUDA's, through DLPack and TVM-FFI, to native code that checks their device."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fkverify.emulation.core import tables
from fkverify.emulation.runtime import allocations, calls, memory
from fkverify.hooks import following, tensors

_CPU, _CUDA = 1, 2  # of `DLDeviceType`
_DEVICE_AT = 8  # bytes into a `DLTensor`
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)
_USED = b"used_dltensor_versioned"  # a capsule with this name has handed its tensor on
_VERSIONED_HEADER = 32  # bytes of a `DLManagedTensorVersioned` before its `DLTensor`
# By `DLDataTypeCode`.
_DTYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}


def _moved(capsule: Any, device: int) -> Any:
    ctypes.c_int.from_address(_capsule_pointer(capsule, b"dltensor") + _DEVICE_AT).value = device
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
            return _moved(torch.utils.dlpack.to_dlpack(self._tensor.detach()), _CUDA)


def as_cuda_producer(value: Any, may_require_grad: bool) -> Any:
    """Anything but a tensor of the emulated GPU is left as it is, and so is one that torch will refuse to export."""
    return _OnCuda(value) if _is_on_the_device(value) and (may_require_grad or not value.requires_grad) else value


def _as_argument(value: Any) -> Any:
    import tvm_ffi

    if _is_on_the_device(value):
        return tvm_ffi.from_dlpack(_OnCuda(value))
    if isinstance(value, tvm_ffi.Tensor):
        return tvm_ffi.from_dlpack(_moved(value.__dlpack__(), _CUDA))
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


class _Prototype(ctypes.Structure):
    """`DLTensor`."""

    _fields_ = (
        *(("data", ctypes.c_void_p), ("device", ctypes.c_int * 2), ("rank", ctypes.c_int)),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Prototype), ctypes.POINTER(ctypes.c_void_p), *[ctypes.c_void_p] * 2)
def _allocate(pointer: Any, result: Any, context: int, set_error: int) -> int:
    """`DLPackManagedTensorAllocator`."""
    try:
        wanted = pointer.contents
        dtype = getattr(torch, _DTYPES[wanted.code].format(wanted.bits))
        shape = tuple(wanted.shape[: wanted.rank])
        strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
        with following.unwatched():
            capsule = torch.Tensor.__dlpack__(allocations.empty(shape, strides, dtype, "alloc"), max_version=(1, 0))
        result[0] = _capsule_pointer(capsule, b"dltensor_versioned")
        _rename_capsule(capsule, _USED)
        ctypes.c_int.from_address(result[0] + _VERSIONED_HEADER + _DEVICE_AT).value = wanted.device[0]
    except BaseException as error:
        calls.current().error = error
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(set_error)(context, b"Error", b"")
        return -1
    return 0


def _as_result(value: Any) -> Any:
    import tvm_ffi

    if isinstance(value, tvm_ffi.Array):
        return list(map(_as_result, value))
    if not isinstance(value, tvm_ffi.Tensor):
        return value
    if not (holder := memory.holder_of(value.data_ptr())) or str(holder[1].dtype) != f"torch.{value.dtype}":
        return torch.from_dlpack(_moved(value.__dlpack__(), _CPU))
    tensor = holder[1]
    offset = (value.data_ptr() - tables.storage_range(tensor).start) // tensor.element_size()
    return tensor.detach().as_strided(tuple(value.shape), tuple(value.strides), offset)


def allocating(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function in C++, so that it may ask its caller for tensors and return them."""
    from tvm_ffi import libinfo

    set_allocator = ctypes.CDLL(libinfo.find_libtvm_ffi()).TVMFFIEnvSetDLPackManagedTensorAllocator

    def call(*args: Any) -> Any:
        set_allocator(_allocate, 0, ctypes.byref(before := ctypes.c_void_p()))
        try:
            return _as_result(function(*args))
        finally:
            set_allocator(before, 0, None)

    return call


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

"""Puts on the CPU what a target asks to have on "cuda"."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._device import DeviceContext, _device_constructors

from fkverify.hooks import tensors
from fkverify.hooks.fake_device import callers, generators
from fkverify.hooks.tensors import Location
from fkverify.hooks.untraced import untraced

CPU = torch.device("cpu")
_REAL: Any = torch._C.TensorBase
_GENERATOR = torch.Generator
# torch's own list has the functions that follow the default device.
_FACTORIES = {
    *(function.__name__.removeprefix("fft_") for function in _device_constructors()),
    *(name for name in vars(torch) if name.endswith(("_like", "_window"))),
    *("normal", "empty_permuted", "from_dlpack", "from_file"),
}
_SHARING_MEMORY = ("as_tensor", "asarray", "from_dlpack")  # with their argument, where they can
_FACTORY_METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
_LEGACY_TYPES = [f"{kind}Tensor" for kind in "Double Float Half BFloat16 Long Int Short Char Byte Bool".split()]  # noqa: SIM905


def means_the_gpu(device: Any) -> bool:
    """Whether a `device` argument names the fake GPU. It raises, as torch would, if it names a second one."""
    if isinstance(device, torch.device):
        kind, index = device.type, device.index or 0
    elif isinstance(device, str):
        kind, _, number = str(device).partition(":")
        index = int(number) if number.isdecimal() else 0
    elif type(device) is int:
        kind, index = "cuda", device
    else:
        return False
    if kind == "cuda" and index:
        error = _placements[-1].no_such_gpu if _placements else RuntimeError
        raise error(f"CUDA error: invalid device ordinal; one GPU is emulated, so there is no cuda:{index}")
    return kind == "cuda"


class Placement:
    """What becomes of the tensors that a target makes and moves. Here every tensor counts as being on the GPU."""

    no_such_gpu: type[RuntimeError] = RuntimeError
    is_a_whole_program = False  # which has tensors on the host too

    def made(self, tensor: Tensor, by: str, place: Location | None) -> Tensor:
        """Returns what the target gets of a new tensor. `by` names the function that made it."""
        return tensor

    def moved(self, tensor: Tensor, result: Tensor, device: Any) -> Tensor:
        """Returns what the target gets of a move to `device`. `result` is `tensor` itself, unless its dtype changed."""
        return result


_placements: list[Placement] = []
_being_made: ContextVar[Location | None] = ContextVar("being_made", default=None)


def current() -> Placement:
    return _placements[-1]


def made(tensor: Tensor, by: str) -> Tensor:
    """Notes a tensor that native code has allocated on the GPU."""
    return _placements[-1].made(tensor, by, Location.GPU) if _placements else tensor


def location_being_made() -> Location | None:
    """While a factory runs: where its tensor was asked for. The op itself is only told of the CPU."""
    return _being_made.get()


@contextlib.contextmanager
def being_made(location: Location | None) -> Iterator[None]:
    token = _being_made.set(location)
    try:
        yield
    finally:
        _being_made.reset(token)


def is_faking() -> bool:
    return bool(_placements)


def _is_faked_for_the_caller() -> bool:
    """Whether the code that called the patched method gets the fake GPU. The verifier's own "cuda" is a real one."""
    return is_faking() and not sys._getframe(2).f_globals.get("__name__", "").startswith("fkverify.")


def _is_asked_by_a_target() -> bool:
    """Whether a target called the patched method. In torch's own code, "cpu" does not mean the host."""
    return tensors.is_a_targets(sys._getframe(2).f_globals)


def _is_asked_by_a_new_module() -> bool:
    """Whether one of torch's modules called the patched function, to make a parameter or a buffer."""
    frame = sys._getframe(2)
    return frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__", "").startswith("torch.nn.modules.")


def _gpu_is_the_default() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()
    return any(getattr(mode, "means_the_gpu", False) for mode in modes)


def _default_place(sources: list[Tensor]) -> Location | None:
    if sources:
        return tensors.location_of(sources[0])
    return Location.GPU if _gpu_is_the_default() else Location.HOST


@functools.cache
def translated(make: Callable[..., Any]) -> Callable[..., Any]:
    """A function that makes a tensor, with "cuda" translated to the CPU."""

    @functools.wraps(make)
    @untraced
    def on_the_cpu(*args: Any, **kwargs: Any) -> Any:
        if not _placements:
            return make(*args, **kwargs)
        device, pinned = kwargs.get("device"), kwargs.pop("pin_memory", False)
        if on_gpu := means_the_gpu(device):
            kwargs["device"] = CPU
        sources = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        place = Location.GPU if on_gpu else _default_place(sources) if device is None else Location.HOST
        is_known = _is_asked_by_a_target() or (device is None and _is_asked_by_a_new_module())
        if place is Location.HOST and (pinned or not is_known):  # kernels can reach pinned memory
            place = None
        with being_made(place if current().is_a_whole_program else None):
            tensor = make(*args, **kwargs)
        if torch.compiler.is_compiling() or type(tensor) is not Tensor or kwargs.get("out") is not None:
            return tensor
        if make.__name__ in _SHARING_MEMORY:
            return tensor if device is None else _placements[-1].moved(tensor, tensor, device)
        return _placements[-1].made(tensor, make.__name__, place)

    return on_the_cpu


@untraced
def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    device = kwargs.get("device", args[0] if args else None)
    if device is None or isinstance(device, torch.dtype | type) or not _is_faked_for_the_caller():
        return _REAL.to(tensor, *args, **kwargs)
    if isinstance(device, Tensor):
        device = CPU if tensors.is_on_the_host(device) else tensors.GPU
    elif means_the_gpu(device):
        args, kwargs = (args, kwargs | {"device": CPU}) if "device" in kwargs else ((CPU, *args[1:]), kwargs)
    result = _REAL.to(tensor, *args, **kwargs)
    return _placements[-1].moved(tensor, result, device) if means_the_gpu(device) or _is_asked_by_a_target() else result


@untraced
def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    if not _is_faked_for_the_caller() or not means_the_gpu("cuda" if device is None else device):
        return _REAL.cuda(tensor, device, non_blocking, **kwargs)
    return _placements[-1].moved(tensor, _REAL.to(tensor, CPU, **kwargs), "cuda")


@untraced
def _cpu(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = _REAL.cpu(tensor, *args, **kwargs)
    return _placements[-1].moved(tensor, result, CPU) if _placements and _is_asked_by_a_target() else result


@untraced
def _pin_memory(tensor: Tensor, *args: Any) -> Tensor:
    if not _is_faked_for_the_caller():
        return _REAL.pin_memory(tensor, *args)
    return _placements[-1].made(tensor.clone(), "pin_memory", None)  # kernels can reach pinned memory


@untraced
def _type(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if isinstance(dtype, type) and issubclass(dtype, _LegacyType):
        return _placements[-1].moved(tensor, _REAL.type(tensor, dtype.on_cpu), "cuda")
    return _REAL.type(tensor, dtype, *args, **kwargs)


@untraced
def _type_as(tensor: Tensor, other: Tensor) -> Tensor:
    result = _REAL.type_as(tensor, other)
    if _is_faked_for_the_caller() and tensors.is_on_the_host(tensor) and not tensors.is_on_the_host(other):
        return _placements[-1].moved(tensor, result, tensors.GPU)
    return result


@untraced
def _get_device(tensor: Tensor) -> int:
    is_fake = tensors.is_a_targets(sys._getframe(1).f_globals) and tensor.is_cpu and not tensors.is_on_the_host(tensor)
    return 0 if is_fake else _REAL.get_device(tensor)


def _record_stream(tensor: Tensor, stream: Any) -> None:
    if not tensor.is_cpu:
        _REAL.record_stream(tensor, stream)


METHODS = {
    **{name: translated(getattr(_REAL, name)) for name in _FACTORY_METHODS},
    "to": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type": _type,
    "type_as": _type_as,
    "pin_memory": _pin_memory,
    "get_device": _get_device,
    "record_stream": _record_stream,
}


class _StandIn(type):
    """The metaclass of a stand-in for one of torch's classes, `on_cpu`, whose instances count as its own."""

    on_cpu: Any

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.on_cpu)


class _Generator(metaclass=_StandIn):
    on_cpu = _GENERATOR

    def __new__(cls, device: Any = "cpu") -> Any:
        return generators.Philox() if _placements and means_the_gpu(device) else _GENERATOR(device)


class _LegacyType(metaclass=_StandIn):
    """A stand-in for a type such as `torch.cuda.FloatTensor`."""

    def __new__(cls, *args: Any) -> Any:
        return _placements[-1].made(cls.on_cpu(*args), cls.__name__, Location.GPU)


_LEGACY = {name: _StandIn(name, (_LegacyType,), {"on_cpu": getattr(torch, name)}) for name in _LEGACY_TYPES}


@functools.cache
def _loading(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def onto_the_cpu(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if _placements and (map_location is None or means_the_gpu(map_location)):
            map_location = CPU
        return load(f, map_location, *args, **kwargs)

    return onto_the_cpu


_INIT_DEFAULT_DEVICE = DeviceContext.__init__


def _init_default_device(context: Any, device: Any) -> None:
    """Sets the default device, for `torch.set_default_device("cuda")` and `with torch.device("cuda")`."""
    context.means_the_gpu = means_the_gpu(device)
    _INIT_DEFAULT_DEVICE(context, CPU if context.means_the_gpu else device)


@contextlib.contextmanager
def on_the_cpu(placement: Placement) -> Iterator[None]:
    factories = dict.fromkeys(_FACTORIES, translated)
    guards: Any = torch._C._dynamo.guards
    strided = {"_empty_strided_cuda": guards._empty_strided_cpu}  # in Inductor's saved output
    with (
        callers.wrapped(torch, {**factories, "load": _loading, "Generator": lambda real: _Generator}),
        callers.wrapped(torch.fft, factories),
        callers.replaced(torch.cuda, _LEGACY),
        callers.replaced(torch._C._dynamo.guards, strided),
        mock.patch.multiple(Tensor, **METHODS),  # type: ignore[call-overload]
        mock.patch.object(DeviceContext, "__init__", _init_default_device),
    ):
        _placements.append(placement)
        try:
            yield
        finally:
            _placements.pop()

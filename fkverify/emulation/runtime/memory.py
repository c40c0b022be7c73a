"""Device memory. All of it is CPU tensors, and a device address is the address in one."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import math
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from fkverify.emulation.core import launches, tables
from fkverify.emulation.core import mode as modes
from fkverify.emulation.core.ptx_launch import PtxLaunch
from fkverify.emulation.runtime import calls
from fkverify.emulation.unrounded.wide_mode import WideMode
from fkverify.errors import OutOfBounds
from fkverify.hooks import following

ALIGNMENT = 512  # bytes, of torch's allocations on a GPU. `cudaMalloc` promises 256
_UNWRITTEN = 0xFF  # a NaN in every float format
_MOST_KEPT = 64
_COPYING_THREADS = 256
_COPYING = """.visible .entry copy(.param .u64 to, .param .u64 from, .param .u64 size)
{{
    .reg .pred %past; .reg .b32 %index, %block, %threads, %value; .reg .b64 %at, %to, %from, %size;
    ld.param.u64 %to, [to]; ld.param.u64 %from, [from]; ld.param.u64 %size, [size];
    mov.u32 %block, %ctaid.x; mov.u32 %threads, %ntid.x; mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %block, %threads, %index;
    mul.wide.u32 %at, %index, {bytes};
    setp.ge.u64 %past, %at, %size;
    @%past ret;
    add.u64 %from, %from, %at; add.u64 %to, %to, %at;
    ld.global.b{bits} %value, [%from];
    st.global.b{bits} [%to], %value;
    ret;
}}
"""

_allocations: dict[int, Tensor] = {}  # of `cudaMalloc` and its kin, by address
_on_the_host: list[ctypes.Array[ctypes.c_char]] = []
_exported: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
# On a GPU `kernel(x.contiguous().data_ptr())` works, since nothing reuses the memory before the launch is queued.
_kept: collections.deque[Tensor] = collections.deque(maxlen=_MOST_KEPT)


def exported(tensor: Tensor, address: int) -> None:
    """Notes a tensor whose address has left torch, as a number or through DLPack."""
    _exported[address] = tensor
    _kept.append(tensor)


def release() -> None:
    _kept.clear()


def _aligned_bytes(size: int) -> Tensor:
    """An aligned tensor of bytes, whose storage ends where it does, so that an access past it is seen."""
    with following.unwatched():
        storage = torch.UntypedStorage(size + ALIGNMENT)
        start = -storage.data_ptr() % ALIGNMENT
        return torch.tensor([], dtype=torch.uint8, device="cpu").set_(storage[start : start + size])


def aligned(tensor: Tensor) -> Tensor:
    """A copy with the same strides and the same bytes, at an address that a GPU's allocator could give."""
    span = tables.storage_range(tensor)
    copy = _aligned_bytes(len(span))
    ctypes.memmove(tables.storage_range(copy).start, span.start, len(span))
    with following.unwatched():
        return copy.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).detach()


def allocate(size: int) -> int:
    if not size:
        return 0
    tensor = _aligned_bytes(size)
    ctypes.memset(address := tables.storage_range(tensor).start, _UNWRITTEN, size)
    _allocations[address] = tensor
    return address


def free(address: int) -> None:
    if address and _allocations.pop(address, None) is None:
        calls.fail(OutOfBounds(f"the program frees {address:#x}, which it has not allocated or has freed already"))


def host_bytes(size: int) -> int:
    """The address of zeros that last as long as the process."""
    _on_the_host.append(buffer := ctypes.create_string_buffer(size))
    return ctypes.addressof(buffer)


def _living() -> Iterator[tuple[str, Tensor]]:
    yield from calls.current().tensors.items()
    for number, tensor in enumerate(_allocations.values()):
        yield f"cudaMalloc {number}", tensor


def reachable(parameters: Iterable[bytes]) -> dict[str, Tensor]:
    """The tensors that a launch with these parameters may mean, by name."""
    found = dict(_living())
    known = [tables.storage_range(tensor) for tensor in found.values()]
    for number, parameter in enumerate(parameters):
        for word in np.frombuffer(parameter, np.uint64, len(parameter) // 8).tolist():
            tensor = _exported.get(word)
            if tensor is not None and word in tables.storage_range(tensor) and not any(word in each for each in known):
                name = f"parameter {number}"
                found[f"{name} ({len(found)})" if name in found else name] = tensor
                known.append(tables.storage_range(tensor))
    return found


def holder_of(address: int) -> tuple[str, Tensor] | None:
    for name, tensor in (*_living(), *(("a tensor", each) for each in _exported.values())):
        if address in tables.storage_range(tensor):
            return name, tensor
    if tables.holder_of(address) is None:
        tables.look_for_tensors()
    return None if (holder := tables.holder_of(address)) is None else ("a tensor", holder)


def _device_holder(address: int, size: int, action: str) -> Tensor:
    if not (holder := holder_of(address)):
        calls.fail(OutOfBounds(f"{action} of {size} bytes at {address:#x}, which is in no tensor or allocation"))
    name, tensor = holder
    if (excess := address + size - tables.storage_range(tensor).stop) > 0:
        calls.fail(OutOfBounds(f"{action} of {size} bytes runs {excess} bytes past the end of `{name}`"))
    return tensor


def _common_dtype(size: int, *places: tuple[int, Tensor | None]) -> torch.dtype:
    """Floats are moved as floats, so that their unrounded values go with them."""
    held = [(address, tensor) for address, tensor in places if tensor is not None]
    offsets = [size, *(address - tables.storage_range(tensor).start for address, tensor in held)]
    floats = (tensor.dtype for _, tensor in held if tensor.is_floating_point())
    return next((dtype for dtype in floats if not any(each % dtype.itemsize for each in offsets)), torch.uint8)


def _window(address: int, size: int, holder: Tensor | None, dtype: torch.dtype) -> Tensor:
    with following.unwatched():
        if holder is None:
            return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
        offset = (address - tables.storage_range(holder).start) // dtype.itemsize
        empty = torch.tensor([], dtype=dtype, device="cpu")
        return empty.set_(holder.untyped_storage(), offset, (size // dtype.itemsize,), (1,))


def fill(address: int, byte: int, size: int) -> None:
    if size:
        holder = _device_holder(address, size, "a memset")
        _window(address, size, holder, torch.uint8 if byte else _common_dtype(size, (address, holder))).fill_(byte)


def copy(to: int, source: int, size: int, to_device: bool | None, from_device: bool | None) -> None:
    """Copies bytes between the host and the device. None says that the address itself must tell which side it is on."""

    def holder(address: int, is_device: bool | None) -> Tensor | None:
        if is_device or (is_device is None and holder_of(address)):
            return _device_holder(address, size, "a copy")
        with contextlib.suppress(StopIteration):  # host memory may be a tensor's too
            whole = range(address, address + size)
            return next(each for _, each in _living() if _contains(tables.storage_range(each), whole))
        return None

    if size:
        places = (to, holder(to, to_device)), (source, holder(source, from_device))
        dtype = _common_dtype(size, *places)
        written, read = (_window(address, size, tensor, dtype) for address, tensor in places)
        (_, goal), (_, origin) = places
        if not isinstance(mode := modes.current(), WideMode) or origin is None:
            written.copy_(read)
        elif goal is None:  # the host gets the rounded values
            mode.shadows.note_bits_read(origin.untyped_storage())
            written.copy_(read)
        elif goal.dtype == origin.dtype == dtype and dtype.is_floating_point:
            written.copy_(read)
        else:
            _copy_on_the_machine(to, source, size, {"to": goal, "from": origin})


def _copy_on_the_machine(to: int, source: int, size: int, tensors: dict[str, Tensor]) -> None:
    """Copies by a launch.

    Only the machine knows the unrounded values of the floats that a kernel keeps in untyped memory.
    """
    from fkverify.emulation.ptx import execution, launcher

    unit = math.gcd(to, source, size, 4)
    launch = PtxLaunch(
        ptx=_COPYING.format(bits=8 * unit, bytes=unit),
        entry="copy",
        grid=(-(-(size // unit) // _COPYING_THREADS), 1, 1),
        block=(_COPYING_THREADS, 1, 1),
        parameters=tuple(word.to_bytes(8, "little") for word in (to, source, size)),
        tensors=tensors,
    )
    with launches.emulating("of a copy"), following.unwatched():
        execution.execute(launcher.prepare(launch, calls.gpu()))


def _contains(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop

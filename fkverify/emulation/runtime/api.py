"""CUDA's runtime and driver, as far as a kernel's host code needs them.

Work is done when its call returns, so streams and events order nothing.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import re
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fkverify.emulation.core import tables
from fkverify.emulation.runtime import calls, device, memory, modules
from fkverify.emulation.runtime.modules import LaunchConfiguration
from fkverify.errors import LaunchRefused
from fkverify.hooks import last_launch

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

SUCCESS, INVALID_VALUE, INVALID_CONFIGURATION, NO_DEVICE, INVALID_DEVICE = 0, 1, 9, 100, 101
_ERRORS = {
    SUCCESS: ("cudaSuccess", "no error"),
    INVALID_VALUE: ("cudaErrorInvalidValue", "invalid argument"),
    INVALID_CONFIGURATION: ("cudaErrorInvalidConfiguration", "invalid configuration argument"),
    NO_DEVICE: ("cudaErrorNoDevice", "no CUDA-capable device is detected"),
    INVALID_DEVICE: ("cudaErrorInvalidDevice", "invalid device ordinal"),
}
_USUAL_REGISTERS = 32  # of a thread. So few never limit the occupancy
_CONTEXT = 1  # its handle


class CudaError(Exception):
    """Makes the function return this code, as CUDA's would."""

    def __init__(self, code: int) -> None:
        self.code = code


@dataclass(frozen=True)
class ApiFunction:
    """Nearly all of CUDA's functions take pointers to their results first, and return a status."""

    run: Callable[..., Any]  # takes the other arguments, and returns the results
    takes: str  # a letter for each argument: "i" is an int, and "q" an address, a handle or a size
    gives: str  # for each result, its format in `struct`
    returns_itself: bool = False  # whether `run` returns the C function's own value, in place of a status
    is_work: bool = False  # for the device, which does none after a fault


FUNCTIONS: dict[str, ApiFunction] = {}


def provides(names: str, takes: str = "", gives: str = "", **flags: bool) -> Callable[[Implementation], Implementation]:
    """Arguments past those in `takes`, such as a stream or flags, are ignored."""

    def add(run: Implementation) -> Implementation:
        FUNCTIONS.update(dict.fromkeys(names.split(), ApiFunction(run, takes, gives, **flags)))
        return run

    return add


def plain_name(symbol: str) -> str:
    """A symbol without the marks of a version, of a default stream for each thread, and of CuTe DSL's wrappers."""
    return re.sub(r"^_(?=cu)|(_v\d)?(_pt[ds][sz])?$", "", symbol)


def write(address: int, format: str, *values: Any) -> None:
    if address:
        ctypes.memmove(address, packed := struct.pack(format, *values), len(packed))


def _read(address: int, format: str) -> tuple[Any, ...]:
    return struct.unpack(format, ctypes.string_at(address, struct.calcsize(format)))


def text_at(address: int) -> str:
    return ctypes.string_at(address).decode()


# The device

provides("cudaGetDevice cuCtxGetDevice", gives="i")(lambda: 0)
provides("cudaGetDeviceCount cuDeviceGetCount", gives="i")(lambda: 1)
provides("cudaDriverGetVersion cudaRuntimeGetVersion cuDriverGetVersion", gives="i")(lambda: device.VERSION)
provides("cuCtxGetCurrent cuDevicePrimaryCtxRetain cuCtxCreate", gives="q")(lambda: _CONTEXT)
provides("cudaMemGetInfo cuMemGetInfo", gives="qq")(lambda: (calls.gpu().properties().total_memory,) * 2)
provides("cuDeviceTotalMem", gives="q")(lambda: calls.gpu().properties().total_memory)
provides("cudaDeviceGetStreamPriorityRange", gives="ii")(lambda: (0, 0))
provides(
    """cuInit cuCtxSetCurrent cuCtxPushCurrent cuCtxDestroy cuDevicePrimaryCtxRelease
    cudaDeviceSetLimit cudaDeviceSetCacheConfig cudaFuncSetCacheConfig cudaSetDeviceFlags
    cudaProfilerStart cudaProfilerStop cudaMemPrefetchAsync cudaMemAdvise cudaLibraryUnload cuLibraryUnload
    cudaStreamDestroy cuStreamDestroy cudaStreamQuery cuStreamQuery
    cudaStreamWaitEvent cuStreamWaitEvent cudaStreamSetAttribute cudaEventDestroy cuEventDestroy
    cudaEventQuery cuEventQuery
    __cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaInitModule cuda_dialect_unload_library_once"""
)(lambda: None)
provides(
    """cudaDeviceSynchronize cuCtxSynchronize cudaStreamSynchronize cuStreamSynchronize cudaEventSynchronize
    cuEventSynchronize"""
)(last_launch.forget)


@provides("cudaSetDevice", "i")
@provides("cuDeviceGet", "i", "i")
def _the_device(ordinal: int) -> int:
    if ordinal:
        raise CudaError(INVALID_DEVICE)
    return 0


provides("cuDeviceGetName", "qi")(lambda name, size: write(name, f"{size}s", calls.gpu().gpu.encode()[: size - 1]))
provides("cudaDeviceGetAttribute cuDeviceGetAttribute", "i", "i")(device.attribute)


# Errors


@provides("cudaPeekAtLastError", returns_itself=True)
def _last_error() -> int:
    call = calls.current()
    return INVALID_CONFIGURATION if call.refusal and not call.is_refusal_fetched else SUCCESS


@provides("cudaGetLastError", returns_itself=True)
def _fetch_last_error() -> int:
    code, calls.current().is_refusal_fetched = _last_error(), True
    return code


_TEXTS = {code: [ctypes.create_string_buffer(text.encode()) for text in texts] for code, texts in _ERRORS.items()}


def _error_text(code: int, which: int) -> int:
    return ctypes.addressof(_TEXTS.get(code, _TEXTS[INVALID_VALUE])[which])


provides("cudaGetErrorName cuda_dialect_get_error_name", "i", returns_itself=True)(lambda code: _error_text(code, 0))
provides("cudaGetErrorString", "i", returns_itself=True)(lambda code: _error_text(code, 1))
provides("cuGetErrorName", "iq")(lambda code, text: write(text, "q", _error_text(code, 0)))
provides("cuGetErrorString", "iq")(lambda code, text: write(text, "q", _error_text(code, 1)))

# Streams and events

_handles = itertools.count(1 << 20)
_recorded_at: dict[int, float] = {}

provides(
    """cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority cuStreamCreate
    cudaEventCreate cudaEventCreateWithFlags cuEventCreate""",
    gives="q",
)(lambda: next(_handles))
provides("cudaStreamIsCapturing cuStreamIsCapturing", "qq")(lambda stream, status: write(status, "i", 0))
provides("cudaStreamGetDevice", "qq")(lambda stream, ordinal: write(ordinal, "i", 0))
provides("cudaLaunchHostFunc", "qqq")(lambda stream, run, data: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(run)(data))


@provides("cudaEventRecord cudaEventRecordWithFlags cuEventRecord", "q")
def _record(event: int) -> None:
    _recorded_at[event] = time.perf_counter()


@provides("cudaEventElapsedTime cuEventElapsedTime", "qq", "f")
def _milliseconds_between(start: int, end: int) -> float:
    if start not in _recorded_at or end not in _recorded_at:
        raise CudaError(INVALID_VALUE)
    return (_recorded_at[end] - _recorded_at[start]) * 1e3


# Memory

provides(
    "cudaMalloc cudaMallocAsync cudaMallocManaged cudaMallocHost cudaHostAlloc cuMemAlloc cuMemAllocAsync", "q", "q"
)(memory.allocate)
provides("cudaFree cudaFreeAsync cudaFreeHost cuMemFree cuMemFreeAsync", "q")(memory.free)
provides("cudaHostGetDevicePointer", "q", "q")(lambda address: address)
# By `cudaMemcpyKind`: whether the goal and the source are on the device.
_SIDES = ((False, False), (True, False), (False, True), (True, True), (None, None))


@provides("cudaMemset cudaMemsetAsync cuMemsetD8 cuMemsetD8Async", "qiq", is_work=True)
def _memset(address: int, value: int, size: int) -> None:
    last_launch.forget()
    memory.fill(address, value & 0xFF, size)


@provides("cudaMemset2D cudaMemset2DAsync", "qqiqq", is_work=True)
def _memset_rows(address: int, pitch: int, value: int, width: int, height: int) -> None:
    for row in range(height):
        _memset(address + row * pitch, value, width)


@provides("cudaMemcpy cudaMemcpyAsync", "qqqi", is_work=True)
def _memcpy(to: int, source: int, size: int, kind: int) -> None:
    if kind not in range(len(_SIDES)):
        raise CudaError(INVALID_VALUE)
    last_launch.forget()
    memory.copy(to, source, size, *_SIDES[kind])


@provides("cudaMemcpy2D cudaMemcpy2DAsync", "qqqqqqi", is_work=True)
def _memcpy_rows(to: int, to_pitch: int, source: int, source_pitch: int, width: int, height: int, kind: int) -> None:
    for row in range(height):
        _memcpy(to + row * to_pitch, source + row * source_pitch, width, kind)


for _kind, _name in enumerate(("HtoD", "DtoH", "DtoD"), start=1):
    provides(f"cuMemcpy{_name} cuMemcpy{_name}Async", "qqq", is_work=True)(
        lambda to, source, size, kind=_kind: _memcpy(to, source, size, kind)
    )


@provides("cudaGetSymbolAddress", "q", "q")
def _symbol_address(symbol: int) -> int:
    return tables.storage_range(modules.variable(symbol)).start


provides("cudaGetSymbolSize", "q", "q")(lambda symbol: modules.variable(symbol).nbytes)


@provides("cudaMemcpyToSymbol cudaMemcpyToSymbolAsync", "qqqqi", is_work=True)
def _copy_to_symbol(symbol: int, source: int, size: int, offset: int, kind: int) -> None:
    _memcpy(_symbol_address(symbol) + offset, source, size, kind)


@provides("cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync", "qqqqi", is_work=True)
def _copy_from_symbol(to: int, symbol: int, size: int, offset: int, kind: int) -> None:
    _memcpy(to, _symbol_address(symbol) + offset, size, kind)


@provides("cudaPointerGetAttributes", "qq")
def _describe_pointer(attributes: int, address: int) -> None:
    unregistered, on_the_device = (0, 0, 0, address), (2, 0, address, 0)
    write(attributes, "iiqq", *(on_the_device if memory.holder_of(address) else unregistered))


@provides("cuTensorMapEncodeTiled", "qiiqqqqqiiii")
def _encode_tensor_map(
    tensor_map: int,
    data_type: int,
    rank: int,
    address: int,
    sizes: int,
    strides: int,
    box: int,
    element_strides: int,
    interleave: int,
    swizzle: int,
    l2_promotion: int,
    oob_fill: int,
) -> None:
    from fkverify.emulation.ptx import tensor_maps

    if tensor_map % 64 or rank not in range(1, 6):
        raise CudaError(INVALID_VALUE)
    try:
        encoded = tensor_maps.encode(
            address=address,
            data_type=data_type,
            sizes=_read(sizes, f"{rank}Q"),
            strides=_read(strides, f"{rank - 1}Q") if rank > 1 else (),
            box=_read(box, f"{rank}I"),
            element_strides=_read(element_strides, f"{rank}I"),
            interleave=interleave,
            swizzle=swizzle,
            oob_fill=oob_fill,
        )
    except ValueError as error:
        raise LaunchRefused(f"cuTensorMapEncodeTiled refuses its arguments: {error}") from None
    ctypes.memmove(tensor_map, encoded, len(encoded))


# Modules and their kernels


@provides("cudaLibraryLoadData cuLibraryLoadData cuModuleLoadData cuModuleLoadDataEx", "q", "q")
def _load_ptx(image: int) -> int:
    ptx = ctypes.string_at(image).decode(errors="replace")
    return modules.load(ptx) if ".version" in ptx else calls.lack("a way to run a cubin: it needs PTX")


@provides("__cudaRegisterFatBinary", "q", returns_itself=True)
def _load_fat_binary(wrapper: int) -> int:
    """Loads the PTX of a fat binary. It was built with one uncompressed PTX module, and nothing else."""
    _, _, address = _read(wrapper, "iiq")
    _, _, header_size, size = _read(address, "IHHq")
    image = ctypes.string_at(address + header_size, size)
    header, start, rest = image.partition(b".version")
    return modules.load((start + rest).partition(b"\0")[0].decode(), contracts=b"--fmad false" not in header)


@provides("cudaLibraryGetKernel cuLibraryGetKernel cuModuleGetFunction", "qq", "q")
def _find_kernel(module: int, entry: int) -> int:
    kernel = modules.LoadedKernel(modules.modules[module], text_at(entry))
    modules.kernels[id(kernel)] = kernel
    return id(kernel)


@provides("__cudaRegisterFunction", "qqqq")
def _register_kernel(module: int, host_function: int, _: int, entry: int) -> None:
    modules.kernels[host_function] = modules.LoadedKernel(modules.modules[module], text_at(entry))


@provides("__cudaRegisterVar", "qqqq")
def _register_variable(module: int, host_variable: int, _: int, name: int) -> None:
    modules.variables[host_variable] = modules.modules[module].text, text_at(name)


provides("__cudaGetKernel cudaGetKernel cudaGetFuncBySymbol cuKernelGetFunction", "q", "q")(lambda kernel: kernel)


@provides("cuda_dialect_init_library_once", "qqq")
def _load_cute_library(library: int, initialise: int, load: int) -> None:
    """CuTe DSL's host code brings the two steps, which take the library's address and a device."""
    if not _read(library, "q")[0]:
        for step in (initialise, load):
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(step)(library, 0)


@provides("cudaFuncSetAttribute cuFuncSetAttribute cudaKernelSetAttributeForDevice", "qii")
def _set_attribute(handle: int, attribute: int, value: int) -> None:
    kernel, most = modules.kernel(handle), calls.gpu().properties().shared_memory_per_block_optin
    if attribute == modules.MOST_DYNAMIC_SHARED and value > most:
        raise LaunchRefused(f"{kernel.name} asks for {value} bytes of shared memory, and a block may have {most}")
    kernel.attributes[attribute] = value


def _kernel_attributes(handle: int) -> list[int]:
    """A kernel's attributes, in the order of `CUfunction_attribute`."""
    kernel, about = modules.kernel(handle), calls.gpu().properties()
    version, by_default = 10 * about.major + about.minor, about.shared_memory_per_block - kernel.static_shared
    most_dynamic = kernel.attributes.get(modules.MOST_DYNAMIC_SHARED, by_default)
    return [kernel.most_threads, kernel.static_shared, 0, 0, _USUAL_REGISTERS, version, version, 0, most_dynamic]


@provides("cuKernelGetAttribute cuFuncGetAttribute", "iq", "i")
def _get_attribute(attribute: int, handle: int) -> int:
    return dict(enumerate(_kernel_attributes(handle))).get(attribute, 0)


@provides("cudaFuncGetAttributes", "qq")
def _get_attributes(attributes: int, handle: int) -> None:
    threads, shared, constant, local, *others = _kernel_attributes(handle)
    write(attributes, "3q13i", shared, constant, local, threads, *others, -1, *[0] * 6)


@provides(
    """cudaOccupancyMaxActiveBlocksPerMultiprocessor cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags""",
    "qiq",
    "i",
)
def _resident_blocks(handle: int, threads: int, shared: int) -> int:
    return device.resident_blocks(threads, shared + modules.kernel(handle).static_shared)


@provides("cudaOccupancyAvailableDynamicSMemPerBlock cuOccupancyAvailableDynamicSMemPerBlock", "qi", "q")
def _available_shared(handle: int, blocks: int) -> int:
    share = calls.gpu().properties().shared_memory_per_multiprocessor // max(blocks, 1)
    return int(share - device.RESERVED_SHARED - modules.kernel(handle).static_shared)


def _resident_clusters(handle: int, launch: LaunchConfiguration) -> int:
    blocks = calls.gpu().multiprocessors * _resident_blocks(handle, math.prod(launch.block), launch.shared)
    return blocks // math.prod(launch.cluster or (1,))


provides("cudaOccupancyMaxActiveClusters", "qq", "i")(
    lambda handle, launch: _resident_clusters(handle, LaunchConfiguration.at(launch))
)
provides("cuOccupancyMaxActiveClusters", "qq", "i")(
    lambda handle, launch: _resident_clusters(handle, LaunchConfiguration.at(launch, is_the_drivers=True))
)

# Launches. A `dim3` that is passed by value takes two arguments: x and y in one, and z.

_pushed: list[tuple[int, ...]] = []


def _dim3(x_and_y: int, z: int) -> tuple[int, int, int]:
    return x_and_y & 0xFFFF_FFFF, x_and_y >> 32 & 0xFFFF_FFFF, z & 0xFFFF_FFFF


provides("__cudaPushCallConfiguration", "qqqqqq")(lambda *configuration: _pushed.append(configuration))


@provides("__cudaPopCallConfiguration", "qqqq")
def _pop_configuration(grid: int, block: int, shared: int, stream: int) -> None:
    pushed = _pushed.pop()
    write(grid, "3I", *_dim3(*pushed[:2]))
    write(block, "3I", *_dim3(*pushed[2:4]))
    write(shared, "Q", pushed[4])
    write(stream, "Q", pushed[5])


@provides("cudaLaunchKernel __cudaLaunchKernel", "qqqqqqq", is_work=True)
def _launch(handle: int, *sizes_and_arguments: int, is_cooperative: bool = False) -> None:
    grid_xy, grid_z, block_xy, block_z, arguments, shared = sizes_and_arguments
    sizes = _dim3(grid_xy, grid_z), _dim3(block_xy, block_z)
    modules.kernel(handle).launch(LaunchConfiguration(*sizes, shared, is_cooperative=is_cooperative), arguments)


provides("cudaLaunchCooperativeKernel", "qqqqqqq", is_work=True)(lambda *given: _launch(*given, is_cooperative=True))


@provides("cudaLaunchKernelExC cudaLaunchKernelEx", "qqq", is_work=True)
def _launch_configured(launch: int, handle: int, arguments: int) -> None:
    modules.kernel(handle).launch(LaunchConfiguration.at(launch), arguments)


@provides("cuLaunchKernelEx", "qqq", is_work=True)
def _launch_configured_by_the_driver(launch: int, handle: int, arguments: int) -> None:
    modules.kernel(handle).launch(LaunchConfiguration.at(launch, is_the_drivers=True), arguments)


@provides("cuLaunchKernel", "qiiiiiiiqq", is_work=True)
def _launch_by_the_driver(handle: int, *given: int) -> None:
    gx, gy, gz, bx, by, bz, shared, _, arguments = given
    modules.kernel(handle).launch(LaunchConfiguration((gx, gy, gz), (bx, by, bz), shared), arguments)

"""What CUDA tells a program about the emulated GPU."""

from __future__ import annotations

from fkverify.emulation.runtime import calls
from fkverify.hooks.architecture import DEFAULT, Architecture

VERSION = 13000  # of the driver and the runtime: 13.0
RESERVED_SHARED = 1 << 10  # bytes that CUDA keeps of each block's shared memory
_MOST_RESIDENT_BLOCKS = {"sm_89": 24, "sm_120": 24}  # on a multiprocessor; 32 on the others


def attributes(gpu: Architecture) -> dict[int, tuple[str, int]]:
    """The device's attributes by `cudaDeviceAttr`: the field of `cudaDeviceProp` if any, and the value."""
    about, clocks = gpu.properties(), gpu.triton_properties()
    return {
        1: ("maxThreadsPerBlock", about.max_threads_per_block),
        2: ("maxThreadsDim[0]", 1024),
        3: ("maxThreadsDim[1]", 1024),
        4: ("maxThreadsDim[2]", 64),
        5: ("maxGridSize[0]", 2**31 - 1),
        6: ("maxGridSize[1]", 65535),
        7: ("maxGridSize[2]", 65535),
        8: ("sharedMemPerBlock", about.shared_memory_per_block),
        9: ("totalConstMem", 64 << 10),
        10: ("warpSize", about.warp_size),
        11: ("memPitch", 2**31 - 1),
        12: ("regsPerBlock", about.regs_per_multiprocessor),
        13: ("", clocks["sm_clock_rate"]),
        14: ("textureAlignment", 512),
        16: ("multiProcessorCount", about.multi_processor_count),
        18: ("integrated", 0),
        19: ("canMapHostMemory", 1),
        20: ("", 0),  # the compute mode
        31: ("concurrentKernels", 1),
        36: ("", clocks["mem_clock_rate"]),
        37: ("memoryBusWidth", clocks["mem_bus_width"]),
        38: ("l2CacheSize", about.L2_cache_size),
        39: ("maxThreadsPerMultiProcessor", about.max_threads_per_multi_processor),
        41: ("unifiedAddressing", 1),
        75: ("major", about.major),
        76: ("minor", about.minor),
        81: ("sharedMemPerMultiprocessor", about.shared_memory_per_multiprocessor),
        82: ("regsPerMultiprocessor", about.regs_per_multiprocessor),
        83: ("managedMemory", 1),
        95: ("cooperativeLaunch", 1),
        97: ("sharedMemPerBlockOptin", about.shared_memory_per_block_optin),
        106: ("maxBlocksPerMultiProcessor", _MOST_RESIDENT_BLOCKS.get(gpu.name, 32)),
        108: ("persistingL2CacheMaxSize", 0),
        109: ("accessPolicyMaxWindowSize", 0),
        111: ("reservedSharedMemPerBlock", RESERVED_SHARED),
        115: ("memoryPoolsSupported", 1),
        120: ("clusterLaunch", int(about.major >= 9)),
    }


def attribute(number: int) -> int:
    known = attributes(calls.gpu())
    return known[number][1] if number in known else calls.lack(f"the device attribute {number}")


def resident_blocks(threads: int, shared: int) -> int:
    """How many blocks fit on one multiprocessor.

    Registers are left out: their number is the assembler's choice, and not in PTX.
    """
    gpu = calls.gpu()
    about, warps = gpu.properties(), -(-threads // gpu.warp_size)
    return min(
        _MOST_RESIDENT_BLOCKS.get(gpu.name, 32),
        about.max_threads_per_multi_processor // gpu.warp_size // max(warps, 1),
        about.shared_memory_per_multiprocessor // (shared + RESERVED_SHARED),
    )


def properties_in_c(prefix: str) -> str:
    """`cudaGetDeviceProperties`, whose structure differs between releases of CUDA. `prefix` marks our functions."""
    fields = {field: number for number, (field, _) in attributes(DEFAULT).items() if field}
    return f"""#include <cuda_runtime_api.h>
#include <string.h>
int {prefix}cudaDeviceGetAttribute(int *, long), {prefix}cudaMemGetInfo(size_t *, size_t *);
int {prefix}cuDeviceGetName(char *, long);
static int attribute(long number) {{ int value = 0; {prefix}cudaDeviceGetAttribute(&value, number); return value; }}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *about, int device) {{
    size_t available;
    memset(about, 0, sizeof *about);
    {prefix}cuDeviceGetName(about->name, sizeof about->name);
    {prefix}cudaMemGetInfo(&available, &about->totalGlobalMem);
    {" ".join(f"about->{field} = attribute({number});" for field, number in fields.items())}
    return device ? cudaErrorInvalidDevice : cudaSuccess;
}}
"""

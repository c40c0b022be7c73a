"""A kernel in PTX with its inputs, and the two ways to run it: on the PTX machine, and through a GPU's driver."""

from __future__ import annotations

import ctypes
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core.ptx_launch import PtxLaunch
from fkverify.emulation.ptx import launcher, tensor_maps
from fkverify.records import architectures
from fkverify.studies._trials.trial import operand_values

SHARED = 64 << 10  # bytes, at `tile`, that every trial has
_KERNEL = """.version 8.7
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 tile[];
.entry trial(.param .b64 in0, .param .b64 in1, .param .b64 in2, .param .b64 in3, .param .b64 results,
             .param .align 64 .b8 tensor_map[128]) {{
.reg .b64 x<4>, out, at, wide<8>; .reg .b32 t, i, s, n, r<200>; .reg .b16 h<8>; .reg .pred p<8>;
ld.param.b64 x0, [in0]; ld.param.b64 x1, [in1]; ld.param.b64 x2, [in2]; ld.param.b64 x3, [in3];
ld.param.b64 out, [results]; mov.u32 t, %tid.x; mov.u32 i, %ctaid.x; mov.u32 n, %ntid.x; mad.lo.u32 i, i, n, t;
mov.u32 s, tile;
{body}
ret; }}
"""


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(returned[0].name)
    return returned[-1]


def launch_on_the_gpu(launch: PtxLaunch) -> None:
    from cuda.bindings import driver

    module = _checked(driver.cuModuleLoadData(launch.ptx.encode() + b"\0"))
    function = _checked(driver.cuModuleGetFunction(module, launch.entry.encode()))
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, most_shared, launch.dynamic_shared))
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.dynamic_shared
    if launch.cluster:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster
        config.attrs, config.numAttrs = [cluster], 1
    buffers = [ctypes.create_string_buffer(each) for each in launch.parameters]
    pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
    torch.cuda.synchronize()
    _checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))
    torch.cuda.synchronize()
    _checked(driver.cuModuleUnload(module))


def drivers_tensor_map(address: int, fields: Mapping[str, Any]) -> bytes:
    """What `tensor_maps.encode` stands in for."""
    from cuda.bindings import driver

    described = _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType(fields["data_type"]),
            len(fields["sizes"]),
            address,
            *([driver.cuuint64_t(each) for each in fields[name] or [16]] for name in ("sizes", "strides")),
            *([driver.cuuint32_t(each) for each in fields[name]] for name in ("box", "element_strides")),
            driver.CUtensorMapInterleave(0),
            driver.CUtensorMapSwizzle(fields["swizzle"]),
            driver.CUtensorMapL2promotion(0),
            driver.CUtensorMapFloatOOBfill(fields["oob_fill"]),
        )
    )
    return ctypes.string_at(described.getPtr(), tensor_maps.SIZE)


@dataclass(frozen=True)
class PtxTrial:
    """Its body has the pointers `x0` to `x3` and `out`, the thread's numbers `t` and `i`, and shared memory at `s`."""

    name: str
    body: str
    inputs: tuple[str, ...]  # NumPy's dtypes
    output: str = "uint32"
    results: int = 4096
    values: str = "hard"
    size: int = 4096  # of each input
    grid: int = 32
    block: int = 128
    # As `tensor_maps.encode` takes it. It describes the first input, or with `is_stored` the results.
    tensor_map: Mapping[str, Any] = field(default_factory=dict)
    is_stored: bool = False

    @property
    def ptx(self) -> str:
        return _KERNEL.format(body=self.body)

    def arrays(self) -> list[Array]:
        """The inputs, and then the results as they start."""
        random, inputs = np.random.RandomState(zlib.crc32(self.name.encode())), self.inputs
        with np.errstate(all="ignore"):
            arrays = [operand_values(self.values, np.dtype(x), at, self.size, random) for at, x in enumerate(inputs)]
        return [*arrays, np.zeros(self.results, self.output)]

    def run(self, device: str) -> Array:
        *inputs, out = (torch.from_numpy(x.view(np.uint8)).to(device, copy=True) for x in self.arrays())
        described, address = bytes(tensor_maps.SIZE), (out if self.is_stored else inputs[0]).data_ptr()
        if self.tensor_map and device == "cpu":
            described = tensor_maps.encode(address=address, **self.tensor_map)
        elif self.tensor_map:
            described = drivers_tensor_map(address, self.tensor_map)
        pointers = [struct.pack("Q", each.data_ptr()) for each in (*(inputs * 4)[:4], out)]
        launch = PtxLaunch(
            ptx=self.ptx,
            entry="trial",
            grid=(self.grid, 1, 1),
            block=(self.block, 1, 1),
            parameters=(*pointers, described),
            tensors={f"x{at}": each for at, each in enumerate(inputs)} | {"out": out},
            dynamic_shared=SHARED * ("[s" in self.body or ", s" in self.body),
            most_dynamic_shared=SHARED,
        )
        if device == "cpu":
            launcher.run(launch, architectures.load("sm_90"))
        else:
            launch_on_the_gpu(launch)
        return out.cpu().numpy().view(self.output)

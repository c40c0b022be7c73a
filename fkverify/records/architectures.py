"""The GPUs that kernels are compiled for, and the model that emulates each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fkverify.errors import CannotVerify, unknown


@dataclass(frozen=True)
class Step:
    """How a tensor core adds some exact products to its accumulator."""

    products: int
    fraction_bits: int  # that each term keeps, once it is aligned to the step's largest exponent
    result_bits: int = 23  # the fraction bits that an fp32 sum keeps
    groups: int = 1  # with 2, the even and the odd products are aligned and summed apart


@dataclass(frozen=True, kw_only=True)
class TensorCore:
    steps: Mapping[str, Step]  # by the operands' format: "16 bits", "tf32" or "fp8"
    # NVIDIA's align the accumulator along with the products, and truncate. AMD's add it afterwards, and round.
    adds_accumulator_last: bool = False
    fp8_formats: tuple[str, ...] = ()  # as Triton's IR names them; any other is first converted to fp16
    # From sm_90 on, only the instructions that four warps issue together take fp8. Smaller tiles go by way of fp16.
    fp8_needs_warp_groups: bool = False
    limits_imprecise_sums: bool = False  # whether Triton applies `max_num_imprecise_acc` to it
    scales_blocks: bool = False  # whether it applies the scales of `tl.dot_scaled` itself


@dataclass(frozen=True, kw_only=True)
class HardwareModel:
    """What emulation needs to know of a GPU."""

    name: str  # its architecture's
    grid_limits: tuple[int, int, int]  # the most programs along each axis of a launch
    tensor_core: TensorCore

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")


@dataclass(frozen=True)
class GpuSpec:
    name: str
    gpu: str  # the product that stands for it, and that the figures below are of
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # the most shared memory that one program may ask for
    hardware: HardwareModel = field(compare=False)

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def compile_target(self) -> str:
        """NVIDIA's architecture to compile for, with the instructions that only this GPU has."""
        return self.name + "a" * (self.capability >= (9, 0))


# The tensor cores' figures are those that Khattak and Mikaitis (MATLAB-tensor-core) and Microsoft (MMA-Sim) published.
_CUDA_GRID = (2**31 - 1, 65535, 65535)
_OCP_FP8 = ("f8E4M3FN", "f8E5M2")
_AMPERE_STEPS = {"16 bits": Step(products=8, fraction_bits=24), "tf32": Step(products=4, fraction_bits=24)}
_HOPPER_STEPS = {"16 bits": Step(products=16, fraction_bits=25), "tf32": Step(products=8, fraction_bits=25)}

AMPERE_MODEL = HardwareModel(name="sm_80", grid_limits=_CUDA_GRID, tensor_core=TensorCore(steps=_AMPERE_STEPS))
ADA_MODEL = HardwareModel(
    name="sm_89",
    grid_limits=_CUDA_GRID,
    tensor_core=TensorCore(
        steps={**_AMPERE_STEPS, "fp8": Step(products=16, fraction_bits=13, result_bits=13)}, fp8_formats=_OCP_FP8
    ),
)
HOPPER_MODEL = HardwareModel(
    name="sm_90",
    grid_limits=_CUDA_GRID,
    tensor_core=TensorCore(
        steps={**_HOPPER_STEPS, "fp8": Step(products=32, fraction_bits=13, result_bits=13)},
        fp8_formats=_OCP_FP8,
        fp8_needs_warp_groups=True,
        limits_imprecise_sums=True,
    ),
)
BLACKWELL_MODEL = HardwareModel(
    name="sm_100",
    grid_limits=_CUDA_GRID,
    tensor_core=TensorCore(
        steps={**_HOPPER_STEPS, "fp8": Step(products=32, fraction_bits=25)},
        fp8_formats=_OCP_FP8,
        fp8_needs_warp_groups=True,
        scales_blocks=True,
    ),
)
BLACKWELL_ULTRA_MODEL = replace(BLACKWELL_MODEL, name="sm_103")
RTX_BLACKWELL_MODEL = HardwareModel(
    name="sm_120",
    grid_limits=_CUDA_GRID,
    tensor_core=replace(BLACKWELL_MODEL.tensor_core, fp8_needs_warp_groups=False),
)
CDNA3_MODEL = HardwareModel(
    name="gfx942",
    grid_limits=(2**31 - 1,) * 3,
    tensor_core=TensorCore(
        steps={
            "16 bits": Step(products=8, fraction_bits=24),
            "tf32": Step(products=4, fraction_bits=24),
            "fp8": Step(products=16, fraction_bits=24, groups=2),
        },
        adds_accumulator_last=True,
        fp8_formats=("f8E4M3FNUZ", "f8E5M2FNUZ"),
    ),
)

ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (  # after each capability, its multiprocessors and KiB of shared memory
        GpuSpec("sm_80", "NVIDIA A100", (8, 0), 108, 163, AMPERE_MODEL),
        GpuSpec("sm_89", "NVIDIA L40S", (8, 9), 142, 99, ADA_MODEL),
        GpuSpec("sm_90", "NVIDIA H100", (9, 0), 132, 227, HOPPER_MODEL),
        GpuSpec("sm_100", "NVIDIA B200", (10, 0), 148, 227, BLACKWELL_MODEL),
        GpuSpec("sm_103", "NVIDIA B300", (10, 3), 148, 227, BLACKWELL_ULTRA_MODEL),
        GpuSpec(
            "sm_120",
            "NVIDIA GeForce RTX 5090",
            (12, 0),
            multiprocessors=170,
            shared_kib=99,
            hardware=RTX_BLACKWELL_MODEL,
        ),
        GpuSpec("gfx942", "AMD Instinct MI300X", (9, 4), 304, 64, CDNA3_MODEL),
    )
}
DEFAULT = "sm_90"  # where there is no GPU and none is named


def load(name: str) -> GpuSpec:
    """An architecture by its name, also as compilers and people spell it: "sm_90a", "sm90", "SM_90", "H100"."""
    by_product = {architecture.gpu.split()[-1].lower(): architecture for architecture in ARCHITECTURES.values()}
    if name.strip().lower() in by_product:
        return by_product[name.strip().lower()]
    spelled = name.strip().lower().replace("sm_", "sm").replace("sm", "sm_").removesuffix("a")
    if spelled not in ARCHITECTURES:
        raise CannotVerify(unknown("architecture", name, ARCHITECTURES))
    return ARCHITECTURES[spelled]

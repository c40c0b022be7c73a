"""The GPUs that kernels are compiled for, and the model of those that can be emulated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fkverify.errors import CannotVerify, unknown


@dataclass(frozen=True, kw_only=True)
class TensorCore:
    """How one step of a matrix product adds its exact products to the accumulator."""

    products_per_step: Mapping[str, int]  # by the operands' format: "bf16", "f16" or "tf32"
    fraction_bits: int  # that each term keeps, once it is aligned to the step's largest exponent


@dataclass(frozen=True, kw_only=True)
class HardwareModel:
    """What emulation needs to know of a GPU."""

    grid_limits: tuple[int, int, int]  # the most programs along each axis of a launch
    tensor_core: TensorCore


@dataclass(frozen=True)
class Architecture:
    name: str
    gpu: str  # the product that stands for it, and that the figures below are of
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # the most shared memory that one program may ask for
    hardware: HardwareModel | None = field(default=None, compare=False)  # None if it cannot be emulated

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32


# The grid's limits are CUDA's. The tensor core's figures reproduce outputs that were recorded on an H100.
HOPPER_MODEL = HardwareModel(
    grid_limits=(2**31 - 1, 65535, 65535),
    tensor_core=TensorCore(products_per_step={"bf16": 16, "f16": 16, "tf32": 8}, fraction_bits=25),
)

ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("sm_80", "NVIDIA A100", capability=(8, 0), multiprocessors=108, shared_kib=163),
        Architecture(
            "sm_90", "NVIDIA H100", capability=(9, 0), multiprocessors=132, shared_kib=227, hardware=HOPPER_MODEL
        ),
        Architecture("sm_100", "NVIDIA B200", capability=(10, 0), multiprocessors=148, shared_kib=227),
        Architecture("sm_103", "NVIDIA B300", capability=(10, 3), multiprocessors=148, shared_kib=227),
        Architecture("sm_120", "NVIDIA GeForce RTX 5090", capability=(12, 0), multiprocessors=170, shared_kib=99),
        Architecture("gfx942", "AMD Instinct MI300X", capability=(9, 4), multiprocessors=304, shared_kib=64),
    )
}
DEFAULT = "sm_90"  # where there is no GPU and none is named


def load(name: str) -> Architecture:
    """Also as compilers and people spell it: "sm_90a", "sm90", "SM_90"."""
    spelled = name.strip().lower().replace("sm_", "sm").replace("sm", "sm_").removesuffix("a")
    if spelled not in ARCHITECTURES:
        raise CannotVerify(unknown("architecture", name, ARCHITECTURES))
    return ARCHITECTURES[spelled]

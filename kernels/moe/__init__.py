"""The fused gate and up projection, and a whole mixture of experts, forward and backward."""

from fkverify.kernels.moe._calls import gate_up, moe
from fkverify.kernels.moe._module import MoE

__all__ = ["MoE", "gate_up", "moe"]

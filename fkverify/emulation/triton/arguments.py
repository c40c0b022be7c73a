"""What Triton's launcher makes of a kernel's arguments."""

from __future__ import annotations

from typing import Any

import torch

from fkverify.errors import EmulationUnsupported


def descriptor_fields(descriptor: Any) -> list[Any]:
    """What follows its base address, once Triton has turned a tensor descriptor into plain arguments."""
    extents = [*descriptor.shape, *descriptor.strides]
    options = [descriptor.padding == "nan"]
    if hasattr(descriptor, "round_f32_to_tf32"):  # not in every version of Triton
        options.append(descriptor.round_f32_to_tf32)
    return [*extents, *options, *extents]


def tensor_of(name: str, value: Any) -> torch.Tensor:
    """A descriptor and `triton.reinterpret` wrap theirs."""
    tensor = getattr(value, "base", value)
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
        raise EmulationUnsupported(f"emulation needs CPU tensors, and `{name}` is not one")
    return tensor

"""torch's own products and convolutions of fp32 tensors, where its flags let a GPU round their operands to TF32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_ATEN = torch.ops.aten
# The positions of the operands that go to the tensor cores.
_PRODUCTS = {_ATEN.mm: (0, 1), _ATEN.bmm: (0, 1), _ATEN.addmm: (1, 2), _ATEN.baddbmm: (1, 2), _ATEN.addbmm: (1, 2)}
_CONVOLUTIONS = {_ATEN.convolution: (0, 1), _ATEN.convolution_backward: (0, 1, 2)}
_DROPPED_BITS = 13


def _rounded(tensor: Tensor) -> Tensor:
    """Rounds to the nearest TF32, with ties away from zero, as `cvt.rna.tf32` does."""
    bits = (tensor.view(torch.int32) + (1 << _DROPPED_BITS - 1)) & -(1 << _DROPPED_BITS)
    return torch.where(tensor.isnan(), tensor, bits.view(torch.float32))


def _positions(op: Any, args: tuple[Any, ...], convolutions_too: bool) -> tuple[int, ...]:
    packet = op.overloadpacket
    if packet in _PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return _PRODUCTS[packet]
    if convolutions_too and packet in _CONVOLUTIONS and torch.backends.cudnn.conv.fp32_precision == "tf32":  # type: ignore[attr-defined]
        weight = args[_CONVOLUTIONS[packet][-1]]
        is_depthwise = weight.shape[1] == 1  # which has no sum over channels for a tensor core to take
        return _CONVOLUTIONS[packet] if torch.backends.cudnn.enabled and not is_depthwise else ()
    return ()


def operands(op: Any, args: tuple[Any, ...], convolutions_too: bool) -> tuple[Any, ...]:
    """The op's arguments as the GPU would read them. It is `args` itself if nothing is rounded."""
    positions = _positions(op, args, convolutions_too)
    if not positions or any(args[at].dtype != torch.float32 or args[at].layout != torch.strided for at in positions):
        return args
    with torch._C._DisableTorchDispatch():
        return tuple(_rounded(value) if at in positions else value for at, value in enumerate(args))

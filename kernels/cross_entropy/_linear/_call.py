"""The public function, and the checks of its arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.cross_entropy._linear import _op
from fkverify.kernels.cross_entropy._options import CallOptions, check_class_weight

_NAME = "linear_cross_entropy"
_MOST = 1 << 29  # rows or classes: they are counted in int32, the rows twice over


def _check_shapes(input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor | None) -> None:
    if linear_weight.dim() != 2 or not (0 < linear_weight.shape[0] <= _MOST and linear_weight.shape[1] > 0):
        raise ValueError(
            f"{_NAME}: linear_weight must have shape [classes, features], with 1 to 2**29 classes and at least one "
            f"feature, not {list(linear_weight.shape)}"
        )
    classes, features = linear_weight.shape
    if input.shape[-1:] != (features,):
        raise ValueError(f"{_NAME}: input must have shape [..., {features}], not {list(input.shape)}")
    if target.shape != input.shape[:-1]:
        raise ValueError(
            f"{_NAME}: an input of shape {list(input.shape)} needs class indices of shape {list(input.shape[:-1])}, "
            f"and target has {list(target.shape)}"
        )
    if target.numel() > _MOST:
        raise ValueError(f"{_NAME}: input may have at most 2**29 rows, not {target.numel()}")
    if linear_bias is not None and linear_bias.shape != (classes,):
        raise ValueError(f"{_NAME}: linear_bias must have shape [{classes}], not {list(linear_bias.shape)}")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    buffer_bytes: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)` in fp32, with no tensor of logits.

    `input` is [..., features], `linear_weight` [classes, features], and `target` holds a class index for each row.
    `ignore_index` is -100 by default. The logits reach the softmax in fp32, and each gradient is summed in fp32 and
    rounded once. Ignored rows are neither read nor multiplied. Under autocast the operands are cast as by `F.linear`.

    Beside the gradients it takes a buffer of about `buffer_bytes`, by default at most the size of the weight and the
    input. The backward pass computes the logits again that do not fit, at two bytes each, in that and in the memory of
    the weight's gradient.
    """
    named = {"input": input, "linear_weight": linear_weight, "target": target, "linear_bias": linear_bias}
    for name, tensor in named.items():
        if tensor is not None or name != "linear_bias":
            _host.require_tensor(_NAME, name, tensor, (torch.int64, torch.int32) if name == "target" else _host.FLOATS)
            _host.require_same_device(_NAME, name, tensor, "input", input)  # type: ignore[arg-type]
    input, linear_weight = _host.autocast(input, linear_weight)  # the bias is added in fp32
    if linear_weight.dtype != input.dtype:
        raise TypeError(f"{_NAME}: input has dtype {input.dtype} but linear_weight has {linear_weight.dtype}")
    _check_shapes(input, linear_weight, target, linear_bias)
    if weight is not None:
        check_class_weight(_NAME, weight, linear_weight.shape[0], "input", input)
    ignored = -100 if ignore_index is None else ignore_index
    options = CallOptions(ignored, reduction, label_smoothing, softcap, lse_square_scale, backend)
    _host.require_backend(_NAME, backend)
    options.check_types()
    if buffer_bytes is not None and not (isinstance(buffer_bytes, int | torch.SymInt) and buffer_bytes >= 0):
        raise ValueError(f"{_NAME}: buffer_bytes must be None or an int from 0 up, not {buffer_bytes!r}")

    tensors = input, linear_weight, linear_bias, target, weight
    needs = [each is not None and _host.needs_gradient(each) for each in tensors[:3]]
    if _host.is_traced(*(each for each in tensors if each is not None)):
        return _op.forward_op(*tensors, needs, buffer_bytes, *options)[0]
    settings = options, buffer_bytes
    return _op.with_autograd(*tensors, settings) if any(needs) else _op.forward(tensors, needs, settings)[0]

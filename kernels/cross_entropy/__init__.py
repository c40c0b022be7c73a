"""Cross-entropy over the last dimension, with class weights, label smoothing, a soft cap and z-loss."""

from __future__ import annotations

import torch

from fkverify.kernels import _host
from fkverify.kernels.cross_entropy import _op
from fkverify.kernels.cross_entropy._linear._call import linear_cross_entropy
from fkverify.kernels.cross_entropy._options import CallOptions, check_class_weight

__all__ = ["CrossEntropyLoss", "cross_entropy", "cross_entropy_and_grad", "linear_cross_entropy"]

_NAME = "cross_entropy"


def _validate(logits: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, options: CallOptions) -> None:
    _host.require_tensor(_NAME, "logits", logits)
    _host.require_tensor(_NAME, "target", target, (torch.int64, torch.int32))
    _host.require_same_device(_NAME, "target", target, "logits", logits)
    if logits.dim() == 0 or not 0 < logits.shape[-1] <= 2**30:
        raise ValueError(f"{_NAME}: logits need 1 to 2**30 classes in their last dimension, not {list(logits.shape)}")
    if target.shape != logits.shape[:-1]:
        raise ValueError(
            f"{_NAME}: logits of shape {list(logits.shape)} need a target of shape {list(logits.shape[:-1])}, "
            f"not {list(target.shape)}; classes are the last dimension"
        )
    if target.numel() > 2**30:
        raise ValueError(f"{_NAME}: logits may have at most 2**30 rows, not {target.numel()}")
    if weight is not None:
        check_class_weight(_NAME, weight, logits.shape[-1], "logits", logits)
    options.check_types()


def _validate_expected(expected: float | torch.Tensor, logits: torch.Tensor) -> None:
    if isinstance(expected, torch.Tensor):
        _host.require_tensor(_NAME, "expected_grad", expected)
        _host.require_same_device(_NAME, "expected_grad", expected, "logits", logits)
        if expected.dim():
            raise ValueError(f"{_NAME}: expected_grad must be a scalar, not of shape {list(expected.shape)}")
    else:
        _host.require_number(_NAME, "expected_grad", expected)
        if not _host.is_traced(logits):
            _host.require_fp32_range(_NAME, "expected_grad", expected)


def cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    *,
    expected_grad: float | torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """The fp32 loss of `logits[..., classes]` against the class indices `target[...]`.

    With `z = softcap * tanh(logits / softcap)`, or the logits if there is no cap, it is `F.cross_entropy(z, ...)`
    plus `lse_square_scale * logsumexp(z)**2` for each row that is not ignored. That z-loss takes no class weight, and
    `mean` divides it by the number of such rows. With every row ignored, the mean and its gradient are 0.

    A target outside the classes is never read. As in torch it stops a GPU with a device-side assertion, since an
    exception would need the host to wait.

    `expected_grad` is the number that the backward pass will bring: 1 for `loss.backward()`. The forward kernel then
    writes the gradient too, which saves one of three passes over the logits. Where another number comes, the gradient
    is computed again, so a wrong guess costs a fourth pass and no accuracy. `torch.compile` ignores it.

    `backend` is "triton", "cute" (CuTe DSL, on Hopper), or "auto" for the one measured to be faster.
    """
    options = CallOptions(ignore_index, reduction, label_smoothing, softcap, lse_square_scale, backend)
    _validate(logits, target, weight, options)
    if expected_grad is not None:
        _validate_expected(expected_grad, logits)
    if _host.is_traced(logits):
        return _op.forward_op(logits, target, weight, *options)[0]
    if torch.is_grad_enabled() and logits.requires_grad:
        if isinstance(expected_grad, torch.Tensor):  # a copy, as a loss scale may change before the backward pass
            expected_grad = expected_grad.detach().to(torch.float32, copy=True)
        elif expected_grad is not None:
            expected_grad = logits.new_full((), expected_grad, dtype=torch.float32)
        return _op.with_autograd(logits, target, weight, options, expected_grad)
    return _op.forward(logits, target, weight, options)[0]


def cross_entropy_and_grad(
    logits: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    *,
    grad_output: torch.Tensor | None = None,
    inplace: bool = False,
    backend: str = "auto",
) -> tuple[torch.Tensor, torch.Tensor]:
    """`cross_entropy` and its gradient with respect to the logits, from one kernel and outside autograd.

    `grad_output`, 1 by default, is a scalar tensor or has the loss's shape; it is applied before the gradient is
    rounded. With `inplace` the gradient is written over the logits, and autograd raises if it needs them later.
    """
    options = CallOptions(ignore_index, reduction, label_smoothing, softcap, lse_square_scale, backend)
    _validate(logits, target, weight, options)
    if grad_output is not None:
        _host.require_tensor(_NAME, "grad_output", grad_output)
        _host.require_same_device(_NAME, "grad_output", grad_output, "logits", logits)
        if grad_output.dim() and (reduction != "none" or grad_output.shape != target.shape):
            raise ValueError(f"{_NAME}: grad_output of shape {list(grad_output.shape)} does not match the loss")
        grad_output = grad_output.detach()
    logits = logits.detach()
    if _host.is_traced(logits):
        if inplace:
            return _op.fused_inplace_op(logits, target, weight, grad_output, *options), logits
        return _op.fused_op(logits, target, weight, grad_output, *options)
    return _op.fused(logits, target, weight, grad_output, options, inplace)[:2]


class CrossEntropyLoss(torch.nn.Module):
    """`cross_entropy` with fixed options. Call it with `(logits, target)`."""

    weight: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        lse_square_scale: float = 0.0,
        *,
        expected_grad: float | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        options = CallOptions(ignore_index, reduction, label_smoothing, softcap, lse_square_scale, backend)
        options.check_types()
        options.check_values()
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction, self.label_smoothing, self.softcap, self.lse_square_scale = options[:5]
        self.expected_grad, self.backend = expected_grad, backend

    def forward(self, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        options = self.ignore_index, self.reduction, self.label_smoothing, self.softcap, self.lse_square_scale
        return cross_entropy(
            logits, target, self.weight, *options, expected_grad=self.expected_grad, backend=self.backend
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*CallOptions._fields, "expected_grad"))

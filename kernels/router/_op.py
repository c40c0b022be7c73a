"""The custom op for the logits, its fake, and autograd."""

import threading
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.router import _dispatch, _split, _triton

_precision_lock = threading.Lock()
_CUTE_LACKS_IT = (
    'router_logits: backend="cute" takes only bf16 on Hopper, with an even number of experts and a hidden size that is '
    'a multiple of 8, so another kernel runs; `kernel_for` names it, and backend="auto" takes it without this warning'
)


def fp32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` in true fp32. torch has only a global switch for that, which is put back as it was."""
    switch: Any = torch.backends.cuda.matmul if x.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _precision_lock, torch.autocast(x.device.type, enabled=False):
        previous = switch.fp32_precision
        if previous in ("ieee", "none"):
            return F.linear(x.float(), weight.float())
        switch.fp32_precision = "none"
        inherited = switch.fp32_precision == previous
        switch.fp32_precision = "ieee"
        try:
            return F.linear(x.float(), weight.float())
        finally:
            switch.fp32_precision = "none" if inherited else previous


def _new_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return weight.new_empty((*hidden.shape[:-1], weight.shape[0]))


def forward(hidden: Tensor, weight: Tensor, terms: int, backend: str, split: Tensor | None = None) -> Tensor:
    """The logits. `split` is a frozen router's. Without one that is current, the weight is split for this call."""
    _host.require_gpu("router_logits", hidden)
    if backend == "cute":
        _host.require_cute("router_logits", "router", hidden)
    elif not hidden.is_cuda:  # Triton's twin is quicker to emulate
        backend = "triton"
    experts, size = weight.shape
    if not (hidden.numel() and experts):
        return _new_logits(hidden, weight).zero_()
    rows = hidden if hidden.dim() == 2 else hidden.reshape(-1, size)
    tokens = rows.shape[0]
    kernel = _dispatch.kernel_for(tokens, experts, size, hidden.dtype, backend, _host.architecture(hidden))
    if backend == "cute" and kernel not in ("cute", "gemv"):
        warnings.warn(_CUTE_LACKS_IT, RuntimeWarning, stacklevel=1)
    if kernel == "linear":
        return fp32_linear(rows, weight).view(*hidden.shape[:-1], experts)
    logits = _new_logits(hidden, weight)
    if kernel == "gemv":
        _triton.gemv(rows, weight, logits)
        return logits

    tiling = _dispatch.tiling(kernel, tokens, experts, size, terms)
    sums = logits.new_empty((tiling.parts, tokens, experts)) if tiling.parts > 1 else logits.view(1, tokens, experts)
    module = _host.cute_module("router") if kernel == "cute" else _triton
    module.gemm(rows, split if _split.is_current(split, weight) else _split.of(weight, terms), sums, terms, tiling)
    if tiling.parts > 1:
        _triton.add_parts(sums, logits)
    return logits


forward_op = torch.library.custom_op("fkverify::router_logits", forward, mutates_args=())
linear_op = torch.library.custom_op("fkverify::fp32_linear", fp32_linear, mutates_args=())


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
    hidden, weight = ctx.saved_tensors
    rows, d_rows = (each.unsqueeze(0).flatten(0, -2) for each in (hidden, d_logits))
    d_hidden = d_weight = None
    if ctx.needs_input_grad[0]:
        d_hidden = linear_op(d_rows, weight.T).to(hidden.dtype).view(hidden.shape)
    if ctx.needs_input_grad[1]:
        d_weight = linear_op(d_rows.T, rows.T)
    return d_hidden, d_weight, *[None] * (len(ctx.needs_input_grad) - 2)


forward_op.register_fake(lambda hidden, weight, *_: _new_logits(hidden, weight))
linear_op.register_fake(lambda x, weight: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32))
forward_op.register_autograd(_differentiate, setup_context=_save)

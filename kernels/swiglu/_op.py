"""SwiGLU's custom ops, their fakes, and autograd."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.swiglu import _backends
from fkverify.kernels.swiglu._matrix import Launch, Scalars, as_matrices

# Triton compiles an integer 1 into the kernel, which then has no product for it.
_NO_MULTIPLIERS = Scalars(gate_multiplier=1, mantissa=1, exponent=0)
_new = partial(torch.empty_like, memory_format=torch.contiguous_format)


def _scalars(gate_multiplier: float, down_multiplier: float) -> Scalars:
    if gate_multiplier == 1 == down_multiplier:
        return _NO_MULTIPLIERS
    _host.require_fp32_range("swiglu", "gate_multiplier", gate_multiplier)
    _host.require_fp32_range("swiglu", "down_multiplier", down_multiplier)
    fraction, twos = math.frexp(gate_multiplier * down_multiplier)
    return Scalars(float(gate_multiplier), math.ldexp(fraction, twos % 2), -(twos // 2))


def _plan(backend: str, tensors: tuple[Tensor, ...], inputs: int) -> Launch:
    geometry = as_matrices(tensors)
    if geometry is None:
        return lambda tensors, scalars: _launch_on_copies(backend, tensors[:inputs], tensors[inputs:], scalars)
    module = _backends.choose(backend, tensors[0], geometry.strides)
    return module.plan(tensors[0], inputs, geometry) if geometry.rows * geometry.columns else lambda *_: None


def _launch_on_copies(backend: str, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], scalars: Scalars) -> None:
    """For tensors that are strided along three dimensions or more."""
    results = tuple(output.contiguous() for output in outputs)
    _launch(backend, tuple(tensor.contiguous() for tensor in inputs), results, scalars)
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


def _launch(backend: str, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], scalars: Scalars) -> None:
    first, tensors = inputs[0], inputs + outputs
    key = _plan, backend, first.dtype, first.get_device(), first.shape, *map(Tensor.stride, tensors)
    launch = _host.plans.get(key) or _host.plans.keep(key, _plan(backend, tensors, len(inputs)))
    launch(tensors, scalars)


def forward(gate: Tensor, up: Tensor, gate_multiplier: float, down_multiplier: float, backend: str) -> Tensor:
    _host.require_gpu("swiglu", gate)
    scalars, out = _scalars(gate_multiplier, down_multiplier), _new(gate)
    _launch(backend, (gate, up), (out,), scalars)
    return out


def backward(
    gate: Tensor,
    up: Tensor,
    d_out: Tensor,
    gate_multiplier: float,
    down_multiplier: float,
    backend: str,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    _host.require_gpu("swiglu", gate)
    if inplace and gate.numel() and _host.can_overwrite((gate, up), d_out):
        d_gate, d_up = gate.detach(), up.detach()
        torch.autograd.graph.increment_version((gate, up))
    else:
        d_gate, d_up = _new(gate), _new(up)
    _launch(backend, (gate, up, d_out), (d_gate, d_up), _scalars(gate_multiplier, down_multiplier))
    return d_gate, d_up


class Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, options: tuple[float, float, str], inplace: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.options = (*options, inplace)
        return forward(gate, up, *options)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True: the op's node refuses a second derivative, loudly
            return *backward_op(gate, up, d_out, *ctx.options[:3]), None, None
        return *backward(gate, up, d_out, *ctx.options), None, None


forward_op = torch.library.custom_op("fkverify::swiglu", forward, mutates_args=())


@torch.library.custom_op("fkverify::swiglu_backward", mutates_args=())
def backward_op(
    gate: Tensor, up: Tensor, d_out: Tensor, gate_multiplier: float, down_multiplier: float, backend: str
) -> tuple[Tensor, Tensor]:
    return backward(gate, up, d_out, gate_multiplier, down_multiplier, backend)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *backward_op(*ctx.saved_tensors, d_out, *ctx.options), None, None, None


forward_op.register_fake(lambda gate, *_: _new(gate))
backward_op.register_fake(lambda gate, up, *_: (_new(gate), _new(up)))
forward_op.register_autograd(_differentiate, setup_context=_save)

"""SwiGLU's custom ops, their fakes, and autograd."""

import math
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels._host import new_like
from fkverify.kernels.swiglu import _backends
from fkverify.kernels.swiglu._matrix import NO_MULTIPLIERS, Launch, Multipliers, as_matrices

_Options = tuple[float, float, str]  # the two multipliers, and the backend


def _scalars(gate_multiplier: float, down_multiplier: float) -> Multipliers:
    if gate_multiplier == 1 == down_multiplier:
        return NO_MULTIPLIERS
    _host.require_fp32_range("swiglu", "gate_multiplier", gate_multiplier)
    _host.require_fp32_range("swiglu", "down_multiplier", down_multiplier)
    fraction, twos = math.frexp(gate_multiplier * down_multiplier + 0.0)  # one plan serves 0.0 and -0.0
    return Multipliers(float(gate_multiplier), math.ldexp(fraction, twos % 2), -(twos // 2))


def _plan(tensors: tuple[Tensor, ...], options: _Options) -> Launch:
    (*multipliers, backend), inputs = options, 2 if len(tensors) == 3 else 3
    scalars, geometry = _scalars(*multipliers), as_matrices(tensors)
    if geometry is None:
        return lambda *tensors: _launch_on_copies(tensors[:inputs], tensors[inputs:], options)
    module = _backends.choose(backend, tensors[0], geometry.strides)
    return module.plan(tensors[0], inputs, geometry, scalars) if geometry.rows * geometry.columns else lambda *_: None


def _launch_on_copies(inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...], options: _Options) -> None:
    """Launches on contiguous copies, for tensors that are strided along three dimensions or more."""
    results = tuple(output.contiguous() for output in outputs)
    _launch((*(tensor.contiguous() for tensor in inputs), *results), options)
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


def _launch(tensors: tuple[Tensor, ...], options: _Options) -> None:
    """Launches a pass. `tensors` are the inputs and then the outputs of either pass."""
    first = tensors[0]
    key = _plan, options, first.dtype, _host.place(first), first.shape, *map(Tensor.stride, tensors)
    (_host.plans.get(key) or _host.plans.keep(key, _plan(tensors, options)))(*tensors)


def forward(gate: Tensor, up: Tensor, gate_multiplier: float, down_multiplier: float, backend: str) -> Tensor:
    _host.require_gpu("swiglu", gate)
    out = new_like(gate)
    _launch((gate, up, out), (gate_multiplier, down_multiplier, backend))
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
        d_gate, d_up = new_like(gate), new_like(up)
    _launch((gate, up, d_out, d_gate, d_up), (gate_multiplier, down_multiplier, backend))
    return d_gate, d_up


class _EagerSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, options: _Options, inplace: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.options = (*options, inplace)
        return forward(gate, up, *options)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True: the op's node refuses a second derivative, loudly
            return *backward_op(gate, up, d_out, *ctx.options[:3]), None, None
        return *backward(gate, up, d_out, *ctx.options), None, None


with_autograd = _host.applier(_EagerSwiGLU)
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


forward_op.register_fake(lambda gate, *_: new_like(gate))
backward_op.register_fake(lambda gate, up, *_: (new_like(gate), new_like(up)))
forward_op.register_autograd(_differentiate, setup_context=_save)

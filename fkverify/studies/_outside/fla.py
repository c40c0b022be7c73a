"""flash-linear-attention. Its tests limit the relative RMS error."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.studies._outside import formulas
from fkverify.studies._outside.entry import OutsideKernel, OwnTolerance, Planted, normal, trained

_TOLERANCE = OwnTolerance(rms=0.02)  # that of a gate's gradient, and its loosest
_SHAPE = 1, 80, 1, 32  # batch, time, heads and width: past one chunk of 64


def _recurrence(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None, beta: Tensor | None = None) -> Tensor:
    """Linear attention, one token at a time.

    `gate` is the logarithm of a decay, for each head or each key channel. With `beta` it is the delta rule.
    """
    state, outputs = 0.0 * (k[:, 0, ..., None] * v[:, 0, :, None]).float(), []
    for t in range(q.shape[1]):
        key, value = k[:, t, ..., None].float(), v[:, t, :, None].float()
        if gate is not None:
            state = state * gate[:, t].float().exp().reshape(*key.shape[:2], -1, 1)
        if beta is not None:
            value = (value - key.mT @ state) * beta[:, t, :, None, None]
        state = state + key * value
        outputs.append(q[:, t, :, None].float() @ state)
    return (torch.cat(outputs, 2).transpose(1, 2) * q.shape[-1] ** -0.5).to(q.dtype)


def _decayed_sum(x: Tensor, gate: Tensor) -> Tensor:
    states = [x[:, 0].float()]
    for t in range(1, x.shape[1]):
        states.append(gate[:, t].float().exp() * states[-1] + x[:, t])
    return torch.stack(states, 1).to(x.dtype)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def _gate(*shape: int) -> Tensor:
    return F.logsigmoid(normal(*shape, dtype=torch.float32, mean=2)).requires_grad_()


def _qkv() -> tuple[Tensor, ...]:
    return tuple(trained(*_SHAPE) for _ in "qkv")


def _for_a_delta_rule() -> tuple[Tensor, ...]:
    q, k = (F.normalize(normal(*_SHAPE), dim=-1).requires_grad_() for _ in "qk")
    return q, k, trained(*_SHAPE), _gate(*_SHAPE[:3]), normal(*_SHAPE[:3]).sigmoid().requires_grad_()


ENTRIES = [
    OutsideKernel(
        "fla simple gla",
        "fla.ops.simple_gla.chunk:chunk_simple_gla",
        _recurrence,
        lambda: (*_qkv(), _gate(*_SHAPE[:3])),
        tolerance=_TOLERANCE,
        planted=(Planted("1 / ln(2) typed as 1.44", "1.4426950216", "1.44", "fla.ops.utils.constant"),),
    ),
    OutsideKernel(
        "fla gla",
        "fla.ops.gla.chunk:chunk_gla",
        _recurrence,
        lambda: (*_qkv(), _gate(*_SHAPE)),
        tolerance=_TOLERANCE,
        planted=(Planted("1 / ln(2) typed as 1.4425", "1.4426950216", "1.4425", "fla.ops.utils.constant"),),
    ),
    OutsideKernel(
        "fla gated delta rule",
        "fla.ops.gated_delta_rule.chunk:chunk_gated_delta_rule",
        _recurrence,
        _for_a_delta_rule,
        tolerance=_TOLERANCE,
        planted=(Planted("a token does not see itself", "] >= o_t[", "] > o_t[", "fla.ops.common.chunk_o"),),
    ),
    OutsideKernel(
        "fla recurrent delta rule",
        "fla.ops.gated_delta_rule.fused_recurrent:fused_recurrent_gated_delta_rule",
        lambda q, k, v, gate, _gk, _gv, beta: _recurrence(q, k, v, gate, beta),
        lambda: (*(given := [x.detach() for x in _for_a_delta_rule()])[:4], None, None, given[4]),
        tolerance=_TOLERANCE,
        planted=(Planted("a truncated series for the decay", "*= exp(b_g)", "*= 1 / (1 - b_g + b_g * b_g / 2)"),),
    ),
    OutsideKernel(
        "fla hgrn",
        "fla.ops.hgrn.fused_recurrent:fused_recurrent_hgrn",
        _decayed_sum,
        lambda: (trained(2, 60, 50), _gate(2, 60, 50)),
        tolerance=_TOLERANCE,
        planted=(Planted("the first step's gradient is skipped", "if i > 0:", "if i > 1:"),),
        false_alarm="the reference never reads the first gate, so it is made NaN; the kernel multiplies it by 0",
    ),
    OutsideKernel(
        "fla attention",
        "fla.ops.attn.parallel:parallel_attn",
        _attention,
        lambda: (trained(1, 150, 2, 32), trained(1, 150, 1, 32), trained(1, 150, 1, 32)),
        tolerance=_TOLERANCE,
        planted=(Planted("the scale is that of a wider head", "shape[-1] ** -0.5", "shape[-1] ** -0.501"),),
    ),
    OutsideKernel(
        "fla l2 norm",
        "fla.modules.norm.l2norm:l2norm",
        lambda x: (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype),
        lambda: (trained(2, 33, 60),),
        tolerance=_TOLERANCE,
        planted=(Planted("no epsilon", "+ eps)", ")"),),
    ),
    OutsideKernel(
        "fla gated rms norm",
        "fla.modules.norm.fused_norm_gate:rms_norm_gated",
        lambda x, gate, weight, _bias: formulas.rms_norm(x, weight) * F.silu(gate),
        lambda: (trained(33, 200), trained(33, 200), trained(200, mean=1), None),
        tolerance=_TOLERANCE,
        planted=(Planted("an unbiased variance", "/ D\n", "/ (D - 1)\n"),),
    ),
    OutsideKernel(
        "fla cumulative sum",
        "fla.ops.utils.cumsum:chunk_global_cumsum",
        lambda x: x.float().cumsum(1),
        lambda: (normal(2, 700, 3, dtype=torch.float32),),
        tolerance=_TOLERANCE,
        planted=(Planted("terms are narrowed to fp16", ".to(tl.float32)", ".to(tl.float16).to(tl.float32)"),),
    ),
]

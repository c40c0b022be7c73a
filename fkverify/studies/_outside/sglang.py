"""SGLang."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.records.contracts import Contract
from fkverify.studies._outside import formulas
from fkverify.studies._outside.entry import OutsideKernel, Planted, normal

_FP32, _OPS = torch.float32, "sglang.kernels.ops"


def _prefill(q: Tensor, k: Tensor, v: Tensor, out: Tensor, starts: Tensor, lengths: Tensor, longest: int) -> None:
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        queries, keys, values = (x[start : start + length].transpose(0, 1) for x in (q, k, v))
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        out[start : start + length] = attended.transpose(0, 1)


def _prefill_example() -> tuple[object, ...]:
    q, starts, lengths = normal(170, 2, 48), torch.tensor([0, 140, 141]), torch.tensor([140, 1, 29])
    return q, normal(170, 1, 48), normal(170, 1, 48), torch.zeros_like(q), starts, lengths, 140


def _merged(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
    weights = torch.stack([a_lse, b_lse]).softmax(0)[..., None]
    return (a * weights[0] + b * weights[1]).to(a.dtype), torch.logaddexp(a_lse, b_lse)


def _gates(log_rate: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return (-log_rate.exp() * F.softplus(a.float() + bias))[None], b.sigmoid().float()[None]


ENTRIES = [
    OutsideKernel(
        "sglang prefill attention",
        f"{_OPS}.attention.prefill_attention:context_attention_fwd",
        _prefill,
        _prefill_example,
        planted=(Planted("one future key is seen", "offs_m[:, None] >= ", "offs_m[:, None] + 1 >= "),),
        limit="it ignores the strides of its lengths and offsets",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "sglang merge state",
        f"{_OPS}.attention.merge_state:merge_state_triton",
        _merged,
        lambda: (normal(9, 4, 48), normal(9, 4, dtype=_FP32), normal(9, 4, 48), normal(9, 4, dtype=_FP32)),
        planted=(Planted("the first part's maximum only", "tl.maximum(p_lse, s_lse)", "p_lse"),),
        limit="it ignores strides",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "sglang softcap",
        f"{_OPS}.activation.softcap:softcap_inplace_logits",
        lambda logits, cap: logits.div_(cap).tanh_().mul_(cap),
        lambda: (normal(5, 1000, dtype=_FP32, scale=4), 30.0),
        planted=(Planted("a tanh that overflows", "libdevice.tanh(x)", "(tl.exp(2 * x) - 1) / (tl.exp(2 * x) + 1)"),),
    ),
    OutsideKernel(
        "sglang gelu and multiply",
        f"{_OPS}.activation.gelu_and_mul_triton:gelu_and_mul_triton",
        lambda x: F.gelu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
        lambda: (normal(17, 600),),
        planted=(Planted("1 / sqrt(2) typed as 0.707", "0.7071067811865475", "0.707"),),
        limit="it ignores strides",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "sglang rms norm",
        f"{_OPS}.diffusion.norm.rmsnorm_onepass_triton:_triton_one_pass_rms_norm_cuda",
        formulas.rms_norm,
        lambda: (normal(33, 120, dtype=torch.float16), normal(120, dtype=torch.float16, mean=1)),
        planted=(Planted("squares are in fp16", "other=0.0).to(tl.float32)", "other=0.0)"),),
        limit="it ignores the weight's stride",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "sglang delta-net gates",
        f"{_OPS}.attention.linear.fused_gdn_gating:fused_gdn_gating",
        _gates,
        lambda: (normal(12, dtype=_FP32), normal(9, 12), normal(9, 12), normal(12)),
        planted=(Planted("softplus is cut off at 5", "threshold: float = 20.0", "threshold: float = 5.0"),),
        limit="it ignores the strides of its vectors, and of its columns",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "sglang depthwise convolution",
        f"{_OPS}.diffusion.conv.depthwise_conv1d_triton:conv1d_depthwise_fma",
        lambda x, weight, stride: F.conv1d(x, weight, stride=stride, groups=len(weight)),
        lambda: (normal(2, 5, 300, dtype=_FP32), normal(5, 1, 12, dtype=_FP32)),
        kwargs={"stride": 2},
        planted=(Planted("the last output is not written", "t < t_out", "t < t_out - 1"),),
    ),
]

"""Liger-Kernel. Each tolerance is that of the kernel's own test."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.records.contracts import Contract
from fkverify.studies._outside import formulas
from fkverify.studies._outside.entry import OutsideKernel, OwnTolerance, Planted, normal, trained

_FP32 = torch.float32


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turned(q), turned(k)


def _rope_example() -> tuple[Tensor, ...]:
    angles = (torch.arange(33)[:, None] * 10000 ** -(torch.arange(32) / 32)).repeat(1, 2)[None]
    return trained(2, 4, 33, 64), trained(2, 2, 33, 64), angles.cos().bfloat16(), angles.sin().bfloat16()


def _poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    terms = (F.rms_norm(x.float() ** (3 - at), x.shape[-1:], eps=eps) * weight[at] for at in range(3))
    return sum(terms, bias).to(x.dtype)


def _jsd(log_q: Tensor, log_p: Tensor) -> Tensor:
    p, q = log_p.float().exp(), log_q.float().exp()
    log_mean = ((p + q) / 2).log()
    return ((p * (log_p - log_mean) + q * (log_q - log_mean)).sum() / (2 * len(p))).to(log_q.dtype)


def _sparsemax(x: Tensor) -> Tensor:
    ranked = x.sort(-1, descending=True).values
    thresholds = (ranked.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
    return (x - thresholds.gather(-1, (ranked > thresholds).sum(-1, keepdim=True) - 1)).relu()


def _labels(rows: int, classes: int) -> Tensor:
    return torch.randint(classes, (rows,)).index_fill(0, torch.tensor([2]), -100)


def _log_probabilities() -> Tensor:
    return normal(12, 500).log_softmax(-1)


def _function(name: str) -> str:
    return f"liger_kernel.transformers.functional:liger_{name}"


def _planted(module: str, what: str, old: str, new: str) -> tuple[Planted]:
    return (Planted(what, old, new, f"liger_kernel.ops.{module}"),)


ENTRIES = [
    OutsideKernel(
        "liger rms norm",
        _function("rms_norm"),
        formulas.rms_norm,
        lambda: (trained(33, 300), trained(300, mean=1), 1e-6),
        tolerance=OwnTolerance(2e-1, 2e-2),
        planted=_planted("rms_norm", "n - 1 in the gradient", "-(1 / n_cols)", "-(1 / (n_cols - 1))"),
        limit="its backward pass overwrites the upstream gradient",
        contract=Contract(in_place=("d_out",)),
    ),
    OutsideKernel(
        "liger add and rms norm",
        _function("fused_add_rms_norm"),
        lambda x, residual, weight, eps: (formulas.rms_norm(x + residual, weight, eps), x + residual),
        lambda: (trained(33, 300), trained(33, 300), trained(300, mean=1), 1e-6),
        tolerance=OwnTolerance(2e-1, 2e-2),
        planted=_planted("fused_add_rms_norm", "epsilon is ten times too large", "+ eps)", "+ 10 * eps)"),
        limit="its backward pass overwrites the upstream gradient",
        contract=Contract(in_place=("d_out0",)),
    ),
    OutsideKernel(
        "liger layer norm",
        _function("layer_norm"),
        formulas.layer_norm,
        lambda: (trained(33, 1000), trained(1000, mean=1), trained(1000), 1e-5),
        tolerance=OwnTolerance(2e-2, 2e-2),
        planted=_planted(
            "layer_norm",
            "the gradient's mean is over the block",
            "(wdy, axis=0) / n_cols",
            "(wdy, axis=0) / BLOCK_SIZE",
        ),
    ),
    OutsideKernel(
        "liger group norm",
        _function("group_norm"),
        lambda x, weight, bias, channels, groups, eps: F.group_norm(x, groups, weight, bias, eps),
        lambda: (trained(2, 8, 100, dtype=_FP32), trained(8, dtype=_FP32), trained(8, dtype=_FP32), 8, 4, 1e-5),
        fault="its variance is E[x**2] - E[x]**2, which cancels at a large mean",
    ),
    OutsideKernel(
        "liger swiglu",
        _function("swiglu"),
        formulas.swiglu,
        lambda: (trained(17, 431), trained(17, 431)),
        tolerance=OwnTolerance(1e-1, 1e-2),
        planted=_planted(
            "swiglu",
            "the sigmoid is rounded to fp8",
            "= tl.sigmoid(a_row)",
            "= tl.sigmoid(a_row).to(tl.float8e4nv).to(tl.float32)",
        ),
        limit="its backward pass overwrites both inputs",
        contract=Contract(in_place=("a", "b")),
    ),
    OutsideKernel(
        "liger geglu",
        _function("geglu"),
        formulas.geglu_tanh,
        lambda: (trained(17, 431), trained(17, 431)),
        tolerance=OwnTolerance(1e-2, 1e-2),
        planted=_planted("geglu", "a constant is mistyped in the gradient", "3 * 0.044715", "3 * 0.044175"),
        limit="its backward pass overwrites both inputs",
        contract=Contract(in_place=("a", "b")),
    ),
    OutsideKernel(
        "liger rope",
        _function("rope"),
        _rope,
        _rope_example,
        tolerance=OwnTolerance(1e-1, 1e-5),
        planted=_planted("rope", "a sign is wrong in k's gradient", "cos_row - k_tile_1", "cos_row + k_tile_1"),
        limit="it works in place where tokens come before heads in memory",
        contract=Contract(in_place=("q", "k", "d_out0", "d_out1")),
    ),
    OutsideKernel(
        "liger cross-entropy",
        _function("cross_entropy"),
        F.cross_entropy,
        lambda: (trained(12, 1000), _labels(12, 1000)),
        kwargs={"label_smoothing": 0.1},
        tolerance=OwnTolerance(1e-8, 5e-2),
        planted=_planted(
            "cross_entropy",
            "smoothing over n - 1 classes",
            "label_smoothing / n_cols",
            "label_smoothing / (n_cols - 1)",
        ),
        limit="it overwrites the logits, and its gradient is wrong if they are transposed",
        contract=Contract(strided=False, in_place=("input",)),
    ),
    OutsideKernel(
        "liger linear cross-entropy",
        _function("fused_linear_cross_entropy"),
        lambda x, weight, labels: F.cross_entropy((x @ weight.T).float(), labels),
        lambda: (trained(24, 64), trained(200, 64, scale=0.1), _labels(24, 200)),
        fault="the weight gets no gradient when the input is frozen",
        limit="its backward pass scales the saved gradients in place",
        contract=Contract(in_place=("saved_tensors",)),
    ),
    OutsideKernel(
        "liger softmax",
        _function("softmax"),
        formulas.softmax,
        lambda: (trained(17, 431),),
        tolerance=OwnTolerance(5e-2, 5e-2),
        planted=_planted("softmax", "padding is 0 and not -inf", 'other=-float("inf")', "other=0.0"),
    ),
    OutsideKernel(
        "liger kl divergence",
        _function("kl_div"),
        F.kl_div,
        lambda: (_log_probabilities().requires_grad_(), _log_probabilities().exp()),
        kwargs={"reduction": "batchmean"},
        tolerance=OwnTolerance(1e-8, 5e-2),
        planted=_planted("kl_div", "no floor under the logarithm", "tl.maximum(y_true, eps)", "y_true"),
    ),
    OutsideKernel(
        "liger jsd",
        _function("jsd"),
        _jsd,
        lambda: (_log_probabilities().requires_grad_(), _log_probabilities()),
    ),
    OutsideKernel(
        "liger total variation",
        _function("tvd"),
        lambda p, q, reduction: (p - q).abs().sum() / (2 * len(p)),
        lambda: (_log_probabilities().exp().requires_grad_(), _log_probabilities().exp()),
        kwargs={"reduction": "batchmean"},
        tolerance=OwnTolerance(1e-8, 1e-6),
        planted=_planted(
            "tvd",
            "the last column is dropped from the sum",
            "tl.sum(tv_loss,",
            "tl.sum(tv_loss * (offsets < n_cols - 1),",
        ),
    ),
    OutsideKernel(
        "liger dyt",
        _function("dyt"),
        lambda x, alpha, gamma, beta: (alpha * x).tanh() * gamma + beta,
        lambda: (trained(300, 200), trained(1, scale=0.1, mean=0.5), trained(200, mean=1), trained(200)),
        tolerance=OwnTolerance(1e-8, 5e-2),
        planted=_planted("dyt", "a sum keeps only its last row", "db += dy", "db = dy"),
    ),
    OutsideKernel(
        "liger poly norm",
        _function("poly_norm"),
        _poly_norm,
        lambda: (trained(17, 300), trained(3), trained(), 1e-6),
        tolerance=OwnTolerance(2e-1, 2e-2),
        planted=_planted("poly_norm", "one epsilon is missing", "mean_square_2 + eps", "mean_square_2"),
        limit="its backward pass overwrites the upstream gradient",
        contract=Contract(in_place=("d_out",)),
    ),
    OutsideKernel(
        "liger squared relu",
        _function("relu_squared"),
        lambda x: x.relu().square(),
        lambda: (trained(17, 431),),
        tolerance=OwnTolerance(1e-1, 5e-2),
        planted=_planted("relu_squared", "a small leak in the gradient", "2 * relu_x", "2 * (relu_x + 1e-3)"),
    ),
    OutsideKernel("liger sparsemax", _function("sparsemax"), _sparsemax, lambda: (trained(17, 100, dtype=_FP32),)),
]

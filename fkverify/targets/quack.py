"""quack's CuTe DSL kernels."""

from __future__ import annotations

from torch import Tensor

from fkverify.errors import CannotVerify

try:
    from quack.cross_entropy import cross_entropy as _cross_entropy
    from quack.rmsnorm import rmsnorm
    from quack.rotary import apply_rotary_emb
except ModuleNotFoundError as error:
    raise CannotVerify(f"the target quack needs `pip install quack-kernels`: {error}") from None


def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None = None, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    return _cross_entropy(logits, target, weight=weight, ignore_index=ignore_index, reduction=reduction)


def rms_norm(input: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return rmsnorm(input, weight, eps=eps)


def add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    return rmsnorm(input, weight, residual=residual, eps=eps, prenorm=True)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """For tables that the batch shares, and whose halves are equal. It takes a launch for each of `q` and `k`."""
    tables = [table[0, :, : table.shape[-1] // 2] for table in (cos, sin)]
    q_out, k_out = (apply_rotary_emb(x.transpose(1, 2), *tables).transpose(1, 2) for x in (q, k))
    return q_out, k_out

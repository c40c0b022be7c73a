"""Rotary position embedding, as transformers applies it."""

from __future__ import annotations

from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.rope import _op

__all__ = ["rope"]

_NAME = "rope"
_LAYOUTS = {1: "[batch, heads, tokens, size]", 2: "[batch, tokens, heads, size]"}


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for both `q` and `k`, in one kernel and rounded once.

    `q` and `k` are [batch, heads, tokens, size], or with `unsqueeze_dim=2` [batch, tokens, heads, size], and may differ
    in their heads. `cos` and `sin` are [batch, tokens, size], [1, tokens, size] or [tokens, size]. They may have
    another float dtype, and get no gradient. The results have the dtype and the order of dimensions of `q` and `k`.
    """
    _host.require_tensor(_NAME, "q", q)
    _host.require_tensor(_NAME, "k", k, (q.dtype,))
    _host.require_tensor(_NAME, "cos", cos)
    _host.require_tensor(_NAME, "sin", sin, (cos.dtype,))
    for name, tensor in (("k", k), ("cos", cos), ("sin", sin)):
        _host.require_same_device(_NAME, name, tensor, "q", q)
    if unsqueeze_dim not in (1, 2):
        raise ValueError(f"{_NAME}: unsqueeze_dim must be 1 or 2, not {unsqueeze_dim!r}")
    heads_at = 1 if unsqueeze_dim == 1 else 2
    if q.dim() != 4 or q.shape[3] % 2:
        raise ValueError(f"{_NAME}: q must have shape {_LAYOUTS[heads_at]} with an even size, not {list(q.shape)}")
    batch, tokens, size = q.shape[0], q.shape[3 - heads_at], q.shape[3]
    if k.dim() != 4 or (k.shape[0], k.shape[3 - heads_at], k.shape[3]) != (batch, tokens, size):
        raise ValueError(f"{_NAME}: k of shape {list(k.shape)} may differ from q, {list(q.shape)}, in its heads alone")
    shape = cos.shape
    if shape[-2:] != (tokens, size) or not (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, batch))):
        raise ValueError(f"{_NAME}: cos must have shape [{batch} or 1, {tokens}, {size}], not {list(shape)}")
    if sin.shape != shape:
        raise ValueError(f"{_NAME}: sin has shape {list(sin.shape)} but cos has {list(shape)}")
    if _host.needs_gradient(cos, sin):
        raise ValueError(f"{_NAME}: cos or sin requires a gradient, and none is computed for them; detach them")
    run = _host.entry((q, k, cos, sin), traced=_op.rotate_op, with_autograd=_op.with_autograd, plain=_op.rotate)
    return run(q, k, cos, sin, heads_at, False)

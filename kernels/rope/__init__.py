"""Rotary position embedding, as transformers applies it."""

from __future__ import annotations

from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.rope import _launch, _normed_op, _op

__all__ = ["rms_norm_rope", "rope"]

_LAYOUTS = {1: "[batch, heads, tokens, size]", 2: "[batch, tokens, heads, size]"}


def _check(op: str, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int) -> int:
    """Returns the dimension of the heads."""
    _host.require_tensor(op, "q", q)
    _host.require_tensor(op, "k", k, (q.dtype,))
    _host.require_tensor(op, "cos", cos)
    _host.require_tensor(op, "sin", sin, (cos.dtype,))
    for name, tensor in (("k", k), ("cos", cos), ("sin", sin)):
        _host.require_same_device(op, name, tensor, "q", q)
    if unsqueeze_dim not in (1, 2):
        raise ValueError(f"{op}: unsqueeze_dim must be 1 or 2, not {unsqueeze_dim!r}")
    heads_at = 1 if unsqueeze_dim == 1 else 2
    if q.dim() != 4 or q.shape[3] % 2:
        raise ValueError(f"{op}: q must have shape {_LAYOUTS[heads_at]} with an even size, not {list(q.shape)}")
    batch, tokens, size = q.shape[0], q.shape[3 - heads_at], q.shape[3]
    if k.dim() != 4 or (k.shape[0], k.shape[3 - heads_at], k.shape[3]) != (batch, tokens, size):
        raise ValueError(f"{op}: k of shape {list(k.shape)} may differ from q, {list(q.shape)}, in its heads alone")
    shape = cos.shape
    if shape[-2:] != (tokens, size) or not (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, batch))):
        raise ValueError(f"{op}: cos must have shape [{batch} or 1, {tokens}, {size}], not {list(shape)}")
    if sin.shape != shape:
        raise ValueError(f"{op}: sin has shape {list(sin.shape)} but cos has {list(shape)}")
    if _host.needs_gradient(cos, sin):
        raise ValueError(f"{op}: cos or sin requires a gradient, and none is computed for them; detach them")
    return heads_at


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for both `q` and `k`, in one kernel and rounded once.

    `q` and `k` are [batch, heads, tokens, size], or with `unsqueeze_dim=2` [batch, tokens, heads, size], and may differ
    in their heads. `cos` and `sin` are [batch, tokens, size], [1, tokens, size] or [tokens, size]. They may have
    another float dtype, and get no gradient. The results have the dtype and the order of dimensions of `q` and `k`.
    """
    heads_at = _check("rope", q, k, cos, sin, unsqueeze_dim)
    run = _host.entry((q, k, cos, sin), traced=_op.rotate_op, with_autograd=_op.with_autograd, plain=_op.rotate)
    return run(q, k, cos, sin, heads_at, False)


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float = 1e-6,
    unsqueeze_dim: int = 1,
) -> tuple[Tensor, Tensor]:
    """`rope` of `q` and `k` after the RMSNorm of each head, as in Qwen3: in one kernel, and rounded once.

    The weights have a head's size, which is at most 1024, and one float dtype. Their gradients are summed in fp32, in a
    fixed order.
    """
    op = "rms_norm_rope"
    heads_at, size = _check(op, q, k, cos, sin, unsqueeze_dim), q.shape[3]
    if size > 2 * _launch.WIDEST_TILE:
        raise ValueError(f"{op}: a head's size may be at most {2 * _launch.WIDEST_TILE}, not {size}")
    _host.require_tensor(op, "q_weight", q_weight)
    _host.require_tensor(op, "k_weight", k_weight, (q_weight.dtype,))
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        _host.require_same_device(op, name, weight, "q", q)
        if weight.shape != (size,):
            raise ValueError(f"{op}: {name} must have shape [{size}], not {list(weight.shape)}")
    _host.require_number(op, "eps", eps)
    tensors, forms = (q, k, cos, sin, q_weight, k_weight), _normed_op
    run = _host.entry(tensors, traced=forms.forward_op, with_autograd=forms.with_autograd, plain=forms.forward)
    return run(*tensors, heads_at, eps * 1.0)

"""The library's own attention, with our RoPE. Where the heads are normalised first, one kernel does both."""

from __future__ import annotations

from types import MethodType
from typing import Any

from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels._modules import is_observed
from fkverify.kernels.rope import rms_norm_rope, rope
from fkverify.kernels.transformers import _forwards, _replacements

_NORMALISE_HEADS = ("Qwen3Attention", "Qwen3MoeAttention")  # in these, nothing but a view comes between the two
_NO_NORM = "_fkverify_no_norm"  # an attribute of the module, which its `forward` then calls in place of each norm
_WIDEST_HEAD = 1024  # that `rms_norm_rope` takes

_forwards_by_class: dict[type, tuple[Any, Any]] = {}  # the one that calls the norms, and the one that does not


def _unchanged(x: Tensor) -> Tensor:
    return x


def _is_ours(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return q.dtype == k.dtype and type(q) is Tensor and not _host.needs_gradient(cos, sin)


def _rotation(original: Any) -> Any:
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return (rope if _is_ours(q, k, cos, sin) else original)(q, k, cos, sin)

    return rotate


def _normed_rotation(original: Any) -> Any:
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin_and_norms: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        sin, q_norm, k_norm = sin_and_norms
        if not _is_ours(q, k, cos, sin):
            return original(q_norm(q), k_norm(k), cos, sin)
        return rms_norm_rope(q, k, cos, sin, q_norm.weight, k_norm.weight, q_norm.variance_epsilon)

    return rotate


def _forwards_of(kind: Any) -> tuple[Any, Any]:
    if kind not in _forwards_by_class:
        plain, fused = _forwards.with_globals(kind.forward, {"apply_rotary_pos_emb": _rotation}, {}), None
        if kind.__name__ in _NORMALISE_HEADS:
            renamed = {"q_norm": _NO_NORM, "k_norm": _NO_NORM}
            fused = _forwards.with_globals(kind.forward, {"apply_rotary_pos_emb": _normed_rotation}, renamed)
        _forwards_by_class[kind] = plain, fused
    return _forwards_by_class[kind]


def prepare(module: Any) -> str:
    """Makes what `torch.compile` could not make later. Returns the name of the kernel."""
    if _forwards_of(type(module))[1] is None:
        return "rope"
    vars(module)[_NO_NORM] = _unchanged
    return "rms_norm_rope"


def _is_plain_norm(module: Any) -> bool:
    """Whether calling it is our `rms_norm` and no more."""
    is_ours = isinstance(module.forward, MethodType) and module.forward.__func__ is _replacements.norm
    return is_ours and not is_observed(module) and type(module.weight) in _host.PLAIN_TENSORS


def _can_fuse(q_norm: Any, k_norm: Any) -> bool:
    return (
        _is_plain_norm(q_norm)
        and _is_plain_norm(k_norm)
        and q_norm.variance_epsilon == k_norm.variance_epsilon
        and q_norm.weight.dtype == k_norm.weight.dtype
        and q_norm.weight.shape[0] <= _WIDEST_HEAD
    )


def attention(module: Any, *args: Any, **kwargs: Any) -> Any:
    """The norms travel to the rotation beside `sin`, which the library's `forward` only hands on."""
    plain, fused = _forwards_of(type(module))
    if fused is None or "position_embeddings" not in kwargs or not _can_fuse(module.q_norm, module.k_norm):
        return plain(module, *args, **kwargs)
    cos, sin = kwargs.pop("position_embeddings")
    return fused(module, *args, position_embeddings=(cos, (sin, module.q_norm, module.k_norm)), **kwargs)

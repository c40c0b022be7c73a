"""torch's ops on 16-bit floats as a GPU runs them: summed in fp32, and rounded once or not at all.

On a CPU some of them sum in 16 bits, and without instructions for those a product is some 30 times slower than fp32's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fkverify.hooks.dispatch import tree_map_only
from fkverify.hooks.untraced import untraced

Widened = Callable[..., Any]  # takes the op and its arguments, and returns NotImplemented to leave them to torch

_ATEN = torch.ops.aten
_PRODUCTS = (_ATEN.mm, _ATEN.bmm, _ATEN.addmm, _ATEN.baddbmm)
_OTHER_SUMS = (
    *(_ATEN.convolution, _ATEN.convolution_backward, _ATEN.embedding_dense_backward),
    *(_ATEN.native_layer_norm, _ATEN.native_layer_norm_backward, _ATEN.native_group_norm_backward),
)
NARROW = (torch.float16, torch.bfloat16)
_KEY = torch._C.DispatchKey.BackendSelect  # the last before the CPU's, and one for which these ops have no kernel


def _product(op: Any, *args: Any, out: Tensor | None = None, **scales: Any) -> Any:
    """The last argument may be the result's dtype."""
    *addend, left, right = operands = [value for value in args if isinstance(value, Tensor)]
    dtype = right.dtype if args[-1] is right else args[-1]
    fits = left.dtype == right.dtype and all(tensor.dtype in (right.dtype, dtype) for tensor in addend)
    if fits and right.dtype is args[-1] is torch.float64:  # as with the roundings off
        return op.overloadpacket(*operands, **scales, **({} if out is None else {"out": out}))
    fits &= dtype in (right.dtype, torch.float32) and (out is None or out.dtype == dtype)
    if not fits or not (right.dtype in NARROW or right.dtype is args[-1] is torch.float32):
        return NotImplemented
    result = op.overloadpacket.default(*(tensor.float() for tensor in operands), **scales).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _other_sum(op: Any, *args: Any) -> Any:
    dtypes = [value.dtype for value in args if isinstance(value, Tensor) and value.is_floating_point()]
    if op is _ATEN.native_layer_norm_backward.default:
        del dtypes[2:4]  # the mean and the reciprocal deviation, which a GPU keeps in fp32
    if len(set(dtypes)) > 1 or dtypes[0] not in NARROW:
        return NotImplemented
    results = op(*tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in NARROW else tensor, args))
    if op is _ATEN.native_layer_norm.default:
        return results[0].to(dtypes[0]), *results[1:]
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtypes[0]), results)


def _kernel(op: Any, widened: Widened) -> Callable[..., Any]:
    @untraced
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if all(value.is_cpu and value.layout == torch.strided for value in args if isinstance(value, Tensor)):
            with torch._C._DisableAutocast():
                if (result := widened(op, *args, **kwargs)) is not NotImplemented:
                    return result
        return op.redispatch(keys & torch._C._dispatch_keyset_full_after(_KEY), *args, **kwargs)

    return kernel


@contextlib.contextmanager
def serving(ops: Mapping[Any, Widened]) -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op, widened in ops.items():
            library.impl(op, _kernel(op, widened), _KEY.name, with_keyset=True)
        yield


def with_out_dtype() -> contextlib.AbstractContextManager[None]:
    """torch has a product's `out_dtype` for CUDA alone."""
    return serving({overload: _product for op in _PRODUCTS for overload in (op.dtype, op.dtype_out)})


def summed_in_fp32() -> contextlib.AbstractContextManager[None]:
    """Sums 16-bit ops in fp32, for a whole program whose own tests take them for their reference."""
    products = {overload: _product for op in _PRODUCTS for overload in (op.default, op.out)}
    return serving(products | {op.default: _other_sum for op in _OTHER_SUMS})

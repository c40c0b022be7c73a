"""Ops that have a kernel for CUDA and none for the CPU, as serving engines register their Triton wrappers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fkverify.hooks import scaled_products
from fkverify.hooks.fake_device import overrides, widening
from fkverify.hooks.untraced import untraced


def is_served(op: Any) -> bool:
    """Whether an op has only a CUDA kernel, in Python. One in C++ would take the CPU's memory for a GPU's."""
    return overrides.is_in_python(op) and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


@untraced
def _as_on_cuda(op: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_served(op):
        raise NotImplementedError(f"{op.name()} has no kernel for the CPU, and none in Python for CUDA")
    return op._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)


def _histogram_of_integers(op: Any, values: torch.Tensor, *bins: Any) -> Any:
    """transformers counts each expert's tokens so."""
    return NotImplemented if values.is_floating_point() else op(values.double(), *bins).to(values.dtype)


def _block_scaled_product(op: Any, *args: Any) -> Any:
    """The arguments are the operands, their scales, a bias, the result's scale and its dtype."""
    if len(args) < 7 or (dtype := args[6]) is None or not scaled_products.has_blocks(args[0], args[2]):
        return NotImplemented
    operands = scaled_products.operands(torch.promote_types(dtype, torch.float32), *args[:4])
    return scaled_products.product(*operands, bias=args[4]).to(dtype)


def _unsorted_top(op: Any, x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorts: bool = True) -> Any:
    """CUDA's order: by index, but with those last that equal the k-th."""
    if sorts or k < 2:
        return NotImplemented
    values, indices = op(x, k, dim, largest, True)
    order = (indices + (values == values.narrow(dim, k - 1, 1)) * x.shape[dim]).argsort(dim)
    return values.gather(dim, order), indices.gather(dim, order)


def _index_sum(op: Any, total: torch.Tensor, dim: int, index: torch.Tensor, terms: torch.Tensor, **alpha: Any) -> Any:
    """A GPU rounds after each addition. So does the CPU with 32-bit indices, but with others it may sum in fp32."""
    if total.dtype not in widening.NARROW or index.dtype != torch.int64 or total.numel() >= 2**31:
        return NotImplemented
    return op(total, dim, index.clamp(-1, total.numel()).int(), terms, **alpha)  # one that is out of range stays so


def _scattered_sum(op: Any, total: torch.Tensor, dim: int, index: torch.Tensor, terms: torch.Tensor) -> Any:
    """Likewise. The CPU's `scatter_add` always sums in fp32."""
    if total.dtype not in widening.NARROW or not index.numel() or not total.dim() == index.dim() == terms.dim() > 0:
        return NotImplemented
    places = torch.arange(total.numel(), device=total.device).view(total.shape).gather(dim, index)
    summed = total.flatten().index_add(0, places.flatten(), terms[tuple(map(slice, index.shape))].flatten())
    result = total if op is torch.ops.aten.scatter_add_.default else torch.empty_like(total)
    return result.copy_(summed.view(total.shape))


@contextlib.contextmanager
def served() -> Iterator[None]:
    aten = torch.ops.aten
    ops = widening.serving(
        {
            aten.histc.default: _histogram_of_integers,
            aten._scaled_mm.default: _block_scaled_product,
            aten.topk.default: _unsorted_top,
            aten.index_add.default: _index_sum,
            aten.index_add_.default: _index_sum,
            aten.scatter_add.default: _scattered_sum,
            aten.scatter_add_.default: _scattered_sum,
        }
    )
    with ops, torch.library._scoped_library("_", "IMPL") as library:
        library.fallback(_as_on_cuda, "CPU")
        yield

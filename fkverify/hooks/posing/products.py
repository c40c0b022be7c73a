"""torch's matrix products of 16-bit floats as cuBLAS offers them: summed in fp32, and rounded once or not at all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fkverify.hooks.untraced import untraced

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_NARROW = (torch.float16, torch.bfloat16)
_KEY = torch._C.DispatchKey.BackendSelect  # the last before the CPU's, and one for which these ops have no kernel


def _in_fp32(name: str, overload: str) -> Callable[..., Tensor]:
    op = getattr(getattr(torch.ops.aten, name), overload)

    @untraced
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        operands = [value for value in args if isinstance(value, Tensor)]
        factor, dtype = operands[-1], operands[-1].dtype if isinstance(args[-1], Tensor) else args[-1]
        is_plain = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in operands)
        takes_types = operands[-2].dtype == factor.dtype and operands[0].dtype in (factor.dtype, dtype)
        takes_types &= "out" not in kwargs or kwargs["out"].dtype == dtype
        is_served = factor.dtype in _NARROW or (overload.startswith("dtype") and factor.dtype == torch.float32)
        if not (is_plain and takes_types and is_served and dtype in (factor.dtype, torch.float32)):
            return op.redispatch(keys & torch._C._dispatch_keyset_full_after(_KEY), *args, **kwargs)
        out = kwargs.pop("out", None)
        with torch.autocast("cpu", enabled=False):
            result = getattr(torch, name)(*(tensor.float() for tensor in operands), **kwargs).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return kernel


@contextlib.contextmanager
def _serving(overloads: Iterable[str]) -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _PRODUCTS:
            for overload in overloads:
                op = getattr(getattr(torch.ops.aten, name), overload)
                library.impl(op, _in_fp32(name, overload), _KEY.name, with_keyset=True)
        yield


def with_out_dtype() -> contextlib.AbstractContextManager[None]:
    """torch has `out_dtype` for CUDA alone."""
    return _serving(("dtype", "dtype_out"))


def quickly() -> contextlib.AbstractContextManager[None]:
    """Without instructions for 16-bit floats, a CPU multiplies them some 30 times more slowly than fp32."""
    return _serving(("default", "out"))

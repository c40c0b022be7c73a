"""Runs any PyTorch code in float64 and on one device, whatever dtypes and devices it names."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fkverify.errors import CannotVerify
from fkverify.hooks import scaled_products
from fkverify.hooks.dispatch import TorchDispatchMode, true_device, unwatched_numpy, unwatched_tolist
from fkverify.numerics.bounds import tables
from fkverify.numerics.yardstick.rankings import Guide, Ranking

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    **dict.fromkeys((torch.complex32, torch.complex64), torch.complex128),
}  # a cast to fp8 or to an integer is an op's meaning, and stays
_VIEW_AS_DTYPE = torch.ops.aten.view.dtype


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


@functools.cache
def name_of(op: Any) -> str:
    """An op's name in aten, without the underscore that ends an in-place op."""
    return str(op.overloadpacket.__name__).removesuffix("_")


@functools.cache
def has_tag(op: Any, tag: str) -> bool:
    return getattr(torch.Tag, tag) in op.tags


def multiplications(op: Any, args: Any, result: Any) -> int:
    """Those of a matrix product or a convolution. Other ops have too few to count."""
    if (name := name_of(op)) in ("mm", "bmm", "addmm", "baddbmm"):
        return int(args[-2].numel() * args[-1].shape[-1])
    if name == "convolution":
        is_transposed = args[6]
        return int((args[0] if is_transposed else result).numel() * math.prod(args[1].shape[1:]))
    return 0


@contextlib.contextmanager
def as_a_reference() -> Iterator[None]:
    """Makes new tensors, such as `torch.arange(n) / n`, float64, and takes attention and recurrences step by step."""
    previous, had_cudnn = torch.get_default_dtype(), torch.backends.cudnn.enabled
    torch.set_default_dtype(torch.float64)
    torch.backends.cudnn.enabled = False
    try:
        reading = mock.patch.multiple(Tensor, tolist=unwatched_tolist, numpy=unwatched_numpy)
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), reading:
            yield
    finally:
        torch.backends.cudnn.enabled = had_cudnn
        torch.set_default_dtype(previous)


class Wide(TorchDispatchMode):
    """Runs every op in float64.

    `nominal` is the case's dtype: a reference that reads a float's 16 bits gets those of that format.
    """

    def __init__(self, device: torch.device, nominal: torch.dtype) -> None:
        super().__init__()
        self.device, self.nominal = device, nominal
        self.casts: set[torch.dtype] = set()  # what the reference has cast to, other than float64
        self.steps = self.elements = self.products = 0  # as `work.of_a_reference` takes them
        self.taken = 0  # elements of the inputs
        self.names: set[str] = set()  # of the ops that have run
        self.rankings: list[Ranking] = []
        self.guides: Mapping[int, Guide] = {}  # by the ranking's number

    @property
    def has_product(self) -> bool:
        """Whether a product of matrices has run."""
        return not self.names.isdisjoint(tables.MATRIX_PRODUCTS)

    def take(self, tensor: Tensor) -> Tensor:
        """An input's copy, for the reference to run on."""
        self.taken += tensor.numel()
        return tensor.detach().to(self.device, _WIDER.get(tensor.dtype, tensor.dtype), copy=True)

    def note_origin(self, results: Any, sources: Any) -> None:
        """Is told of tensors that were made from others outside any step."""

    def step(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _VIEW_AS_DTYPE:
            return self._reinterpreted(*args)
        if has_tag(op, "nondeterministic_seeded"):
            raise CannotVerify(f"the reference draws random numbers ({op}): pass them in, or call .eval() on a module")
        args = [self._argument(argument) for argument in args]
        kwargs = {key: self._argument(argument) for key, argument in kwargs.items()} if kwargs else {}
        if (name := name_of(op)) in tables.CASTS:
            self.casts.add(kwargs.get("dtype") or args[0].dtype)
        if name == "_scaled_mm":
            operands = scaled_products.operands(torch.float64, *args[:4])  # no kernel rounds these
            self.note_origin(operands, args[:4])
            with self:  # torch leaves a mode while the mode handles an op
                return scaled_products.product(*operands, *args[4:5])
        self.names.add(name)
        result = self.step(op, args, kwargs)
        if not op.is_view:
            self.steps += 1
            self.elements += result.numel() if isinstance(result, Tensor) else 0
            self.products += multiplications(op, args, result)
        if ranking := Ranking.of(name, args, kwargs, result):
            if guide := self.guides.get(len(self.rankings)):
                result[1].copy_(ranking.guided(guide))
                result[0].copy_(args[0].gather(ranking.axis, result[1]))
            self.rankings.append(ranking)
        return result

    def _argument(self, value: Any) -> Any:
        if type(value) is int:  # most are
            return value
        if isinstance(value, Tensor):
            return widened(value if true_device(value) == self.device else value.to(self.device))
        if isinstance(value, (list, tuple)):
            return [self._argument(item) for item in value]
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        return self.device if isinstance(value, torch.device) else value

    def _reinterpreted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A float that is read as bits is first rounded to the format of that width."""
        if tensor.dtype == torch.float64:
            if dtype.is_floating_point:
                return tensor.view(torch.float64)
            half = self.nominal if self.nominal.itemsize == 2 else torch.bfloat16
            tensor = tensor.to({2: half, 4: torch.float32, 8: torch.float64}.get(dtype.itemsize, self.nominal))
        return widened(tensor.view(dtype))

"""Derives each element's scale from a reference in plain PyTorch, by carrying a running error bound through it.

The reference runs in float64, forward and backward, under a dispatch mode. Beside each storage lies another with the
bound, in u = 2**-24, on what an fp32 kernel that took the same steps would have lost there. Views and in-place edits
therefore need no rules. Fused ops are first taken apart, so that cancellation inside them shows.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fkverify.errors import CannotVerify
from fkverify.hooks.decompositions import decomposition
from fkverify.references import products
from fkverify.references.model import DIVISION, EXP, EXP_ARGUMENT, TANH, Arithmetic, U

# The roundings of an elementwise op, relative to its result. One that is not listed and cannot be taken apart gets 4.
_ROUNDINGS = {
    **dict.fromkeys(("neg", "abs", "sign", "sgn", "floor", "ceil", "round", "trunc", "maximum", "minimum"), 0.0),
    **dict.fromkeys(("relu", "clamp", "clamp_min", "clamp_max", "threshold_backward"), 0.0),
    **dict.fromkeys(("add", "sub", "rsub", "mul"), 1.0),
    **dict.fromkeys(("div", "reciprocal", "sqrt", "rsqrt", "pow", "erf", "erfc", "log1p", "expm1"), DIVISION),
    **dict.fromkeys(("log", "log2", "log10", "sin", "cos"), DIVISION),
    **{"exp": EXP, "exp2": EXP, "sigmoid": EXP + 1 + DIVISION, "tanh": TANH},
}
# What approximate instructions add to that, of the argument x and the result y.
_ABSOLUTE: dict[str, Callable[[Tensor, Tensor], Tensor | float]] = {
    "exp": lambda x, y: EXP_ARGUMENT * x.abs().clamp_max(1e3) * y,
    "sigmoid": lambda x, y: EXP_ARGUMENT * x.abs().clamp_max(1e3) * y * (1 - y),
    **dict.fromkeys(("log", "log2", "log10", "erf"), lambda x, y: 4.0),
    **dict.fromkeys(("sin", "cos"), lambda x, y: 8 + x.abs()),
}
# Ops that only move elements. The same op moves their bounds.
_MOVES = frozenset(
    """_to_copy clone copy cat stack where masked_fill index index_select gather embedding flip roll repeat tril triu
    constant_pad_nd scatter select_scatter slice_scatter select_backward slice_backward fill zero""".split()  # noqa: SIM905
)
_ADDS_AT = ("index_add", "scatter_add", "index_put", "_index_put_impl", "embedding_dense_backward")
_HEADROOM = 4  # a kernel may apply a constant factor later than the reference does
_SUMS = ("sum", "mean", "cumsum")
_CHOICES = ("amax", "amin", "max", "min", "sort", "topk")


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _in_float64(value: Any) -> Any:
    """The reference's own casts, such as `.float()` and `.to(x.dtype)`, must not round."""
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return value.double() if _is_float(value) else value


class Bounds(TorchDispatchMode):
    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self._beside: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def of(self, tensor: Tensor) -> Tensor:
        """The bounds of a tensor's elements, as a view that can be written."""
        storage = tensor.untyped_storage()
        if storage not in self._beside:
            self._beside[storage] = torch.zeros(
                storage.nbytes() // tensor.element_size(), dtype=torch.float64, device=tensor.device
            )
        return self._beside[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _rounded(self, value: Tensor, bound: Tensor | float) -> Tensor:
        arithmetic = self.arithmetic
        bound = bound + arithmetic.step * value.abs() + arithmetic.floor
        return bound.masked_fill_(value.isfinite() & (value.abs() > arithmetic.ceiling / _HEADROOM), math.inf)

    def _elementwise(self, name: str, op: Any, args: Any, kwargs: Any) -> Tensor:
        """Each input is moved by its bound, both ways. float64 has 29 bits to spare for that."""
        value, bound = op(*args, **kwargs), torch.zeros((), dtype=torch.float64)
        for at, argument in enumerate(args):
            inexact = isinstance(argument, float) and float(torch.tensor(argument, dtype=torch.float32)) != argument
            if inexact or (_is_float(argument) and bool(self.of(argument).any())):
                reach = U * (abs(argument) if inexact else self.of(argument))
                moved = (op(*args[:at], argument + way * reach, *args[at + 1 :], **kwargs) for way in (1, -1))
                bound = bound + torch.fmax(*(torch.where(each == value, 0.0, each - value).abs() for each in moved)) / U
                bound = bound if inexact else bound.masked_fill(reach.isinf(), math.inf)
        if roundings := _ROUNDINGS.get(name, DIVISION):
            own = roundings * value.abs() + (_ABSOLUTE[name](args[0], value) if name in _ABSOLUTE else 0.0)
            bound = self._rounded(value, bound + own)
        return bound.masked_fill(value.isinf() & bound.isinf() & self._finite_bounds(args), 0.0).expand_as(value)

    def _finite_bounds(self, args: Any) -> Tensor:
        """Where no input's bound is infinite."""
        return sum((self.of(each) for each in args if _is_float(each)), torch.zeros(())).isfinite()

    def _sum(self, total: Callable[[Tensor], Tensor], terms: Tensor, count: int) -> Tensor:
        """As `products` has it, for any order. The terms' errors add as independent ones do, or all one way."""
        errors, value = self.of(terms), total(terms)
        inherited = torch.minimum(
            total(errors), products.SPREAD * total(errors.square()).sqrt() + total(errors * terms.sign()).abs()
        )
        own = math.sqrt(count) * (2 * total(terms.square()).sqrt() + value.abs())
        bound = self._rounded(value, inherited + own + count * self.arithmetic.floor)
        return bound.masked_fill_(total(terms.abs()) > self.arithmetic.ceiling, math.inf)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dim() == 3:
            return torch.stack([self._product(x, y) for x, y in zip(a, b, strict=True)]) if len(a) else a @ b
        sums, sixteen_bits = products.sums(a, b.T), self.arithmetic.storage.itemsize == 2
        bound = sums.scale(self.arithmetic, tensor_core=sixteen_bits)
        for x, y, flip in ((a, b.T, False), (b.T, a, True)):
            errors = self.of(x)
            if sixteen_bits and bool(errors.any()):  # a computed factor must be rounded to reach a tensor core
                errors = errors + torch.finfo(self.arithmetic.storage).eps / 2 / U * x.abs()
            inherited = products.independent(errors, y) + (self.of(x) * x.sign() @ y.T).abs()
            bound += inherited.T if flip else inherited
        return self._rounded(sums.value, bound)

    def _bound(self, name: str, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Of the op's first result. None if there is no rule."""

        def on(values: Callable[[Tensor], Tensor]) -> Tensor:
            moved = tree_map(
                lambda each: values(each) if _is_float(each) else 0.0 if isinstance(each, float) else each, args
            )
            return op(*moved, **kwargs)

        if name in _MOVES:
            exact_fill = [0 if name in ("masked_fill", "fill") and isinstance(each, int) else each for each in args]
            args = tuple(exact_fill)
            return on(self.of)
        if name in _ADDS_AT:
            count = on(torch.ones_like)
            return self._rounded(op(*args, **kwargs), on(self.of) + 2 * count.sqrt() * on(torch.abs) * (count > 1))
        if name in _SUMS:
            adds, size = torch.cumsum if name == "cumsum" else torch.sum, op(*args, **kwargs).numel()
            count = args[0].shape[args[1]] if name == "cumsum" else args[0].numel() // max(size, 1)
            bound = self._sum(lambda terms: adds(terms, *args[1:], **kwargs), args[0], count)
            return bound / max(count, 1) + DIVISION * op(*args, **kwargs).abs() if name == "mean" else bound
        if name in ("mm", "bmm"):
            return self._product(*args)
        if name in _CHOICES and not any(map(_is_float, args[1:])):  # whichever element is chosen, it is this near
            reach = U * self.of(args[0])
            value, *moved = (
                tree_leaves(op(args[0] + way * reach if way else args[0], *args[1:], **kwargs))[0] for way in (0, 1, -1)
            )
            return torch.fmax(*(torch.where(each == value, 0.0, each - value).abs() for each in moved)) / U
        if name in _ROUNDINGS or (torch.Tag.pointwise in op.tags and decomposition(op) is None):
            return self._elementwise(name, op, args, kwargs)
        return None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = args[0] if op._schema.is_mutable else None
        args, kwargs = tree_map(_in_float64, (args, kwargs or {}))
        name = op.overloadpacket.__name__.removesuffix("_")
        reads_values = not (name.endswith("_like") or name.startswith("new_")) and any(
            map(_is_float, tree_leaves(args))
        )
        if op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags or not reads_values:
            return op(*args, **kwargs)

        def on_a_copy(first: Any, *rest: Any, **options: Any) -> Any:
            return op(first.clone(), *rest, **options)

        on_a_copy.tags = op.tags  # type: ignore[attr-defined]
        pure = op if written is None else on_a_copy
        result = pure(*args, **kwargs)
        first = next((each for each in tree_leaves(result) if _is_float(each)), None)
        if first is None:
            return op(*args, **kwargs)
        bound = self._bound(name, pure, args, kwargs)
        if bound is None:
            steps = decomposition(op)
            with self:
                result = NotImplemented if steps is None else steps(*args, **kwargs)
            if result is NotImplemented:
                raise CannotVerify(f"no error bound can be derived through {op}: write it with simpler ops")
            return result
        if written is not None:
            result = first = written.copy_(first)
        self.of(first).copy_(bound.nan_to_num(math.inf, math.inf))
        return result


def wide(tensors: Any) -> Any:
    return tree_map_only(Tensor, lambda each: _in_float64(each.detach()).clone(), tensors)

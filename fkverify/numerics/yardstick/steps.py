"""Runs of a reference in which each step loses what it would in a narrow dtype.

`Rounded` is the yardstick itself. One run is one draw of each element's error, and may be exact by luck. So `Shaken`
gives further draws, in which each rounding is a random error of the same size.
"""

from __future__ import annotations

import functools
import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fkverify.hooks.decompositions import decomposition
from fkverify.hooks.dispatch import tree_map_only, writes_in_place
from fkverify.numerics.bounds import tables
from fkverify.numerics.yardstick.atomic_sums import ATOMIC_SUMS
from fkverify.numerics.yardstick.rankings import AXIS_AT
from fkverify.numerics.yardstick.wide import Wide, has_tag, name_of

_FP32 = torch.finfo(torch.float32)
# Fused ops that are taken as their steps, so that what cancels inside them shows.
_FUSED = re.compile(r"norm|softmax|logsumexp|loss|entropy|^var|^std|^add(b?mm|mv)$|^baddbmm$|^glu|^mv$|^dot$")
# Ops that add up terms, each of which is an element or a product of elements.
_POOLS = {"avg_pool2d": 2, "avg_pool3d": 3}  # each with the axes of its window
_SUMS = frozenset(
    {*tables.SUMS, *tables.MATRIX_PRODUCTS, *tables.INDEXED_SUMS, *_POOLS, "convolution", "convolution_backward"}
)
_SOFTMAX = ("_softmax", "_safe_softmax")
BY_POSITION = (1, 2)  # the draws that break ties as kernels do: for the first, and for the last
_TRANSFORMS = ("_fft_r2c", "_fft_c2r", "_fft_c2c")
# Each of an FFT's log2(n) stages has a complex product and a sum. cuFFT loses 2.2 u at 256 points, and this gives 2.4.
_ROUNDINGS_OF_A_STAGE = 4
_EXACT = frozenset(
    {
        *tables.MOVES,
        *tables.SELECTIONS,
        *(name for name, roundings in tables.ROUNDINGS.items() if not roundings),
        *("index_copy", "index_fill", "masked_select", "masked_scatter", "take", "diag_embed", "diagonal_backward"),
        *("convert_element_type", "complex", "copysign", "nan_to_num", "max_pool2d_with_indices", "im2col"),
        *("max_pool3d_with_indices", "_efficientzerotensor"),
        *("eq", "ne", "lt", "le", "gt", "ge"),  # two operands that were shaken apart would make `x != x` true
    }
)
# What kernels replace by a polynomial or a table. Their arithmetic is no approximation.
_APPROXIMATED = frozenset(tables.ROUNDINGS) - _EXACT - tables.MAY_BE_EXACT - {"pow"}
_MEAN_ULP = 0.75  # in eps: a ULP is between eps / 2 and eps of a value, and this is its RMS
# In a chain of n additions, each with an RMS error of 0.42 u of a partial sum that grows as the root of its length.
_CHAIN = 0.3
_PERIOD = 16381  # a prime, so that no two rows start alike
_FOR_INFINITY = 1e300
_TIE_BREAK = 2.0**-40  # far below any rounding, and far above float64's own
# How far the argument of a jump is moved: three roundings, and an approximate division and product in fp32.
_JUMP_ROUNDINGS, _JUMP_FP32_EPS = 3, 8


def _eps(dtype: torch.dtype) -> float:
    """fp64 is judged by a reference that is no better than the kernel, so its steps get 16 times their rounding."""
    return torch.finfo(dtype).eps * (16 if dtype == torch.float64 else 1)


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, (list, tuple)):
        return [tensor for value in values if type(value) is not int for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _on_floats(change: Callable[[Tensor], Tensor], args: Any) -> Any:
    if isinstance(args, (list, tuple)):
        return [_on_floats(change, argument) for argument in args]
    return change(args) if isinstance(args, Tensor) and args.dtype == torch.float64 else args


@functools.cache
def _is_a_function(op: Any) -> bool:
    """Whether it is elementwise and has steps of its own, as `gelu` is."""
    return has_tag(op, "pointwise") and name_of(op) not in tables.ROUNDINGS and name_of(op) not in _EXACT


@functools.cache
def _steps_of(op: Any) -> Callable[..., Any] | None:
    """Its definition, if it is to be taken apart."""
    name, is_primitive = name_of(op), op.namespace == "prims"
    if writes_in_place(op) or name == "convert_element_type" or (is_primitive and _is_a_function(op)):
        return None
    return decomposition(op) if _is_a_function(op) or is_primitive or _FUSED.search(name) else None


def _only_moves(name: str, args: list[Any]) -> bool:
    if name in ("index_put", "_index_put_impl"):
        return not any(args[3:4])  # `accumulate`
    if name in ("scatter_reduce", "index_reduce"):  # the backward pass looks for each result among the elements
        return args[4] in ("amax", "amin")
    return name in _EXACT or name.endswith("_like") or name.startswith(("new_", "empty"))


def _counts_of_terms(name: str, op: Any, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those of each result of a sum. Ones in fp32 count as well as in float64, and faster."""
    if name in ("mm", "bmm"):
        return [args[0].shape[-1]]
    ones = _on_floats(functools.partial(torch.ones_like, dtype=torch.float32), args)
    return [count.double() for count in _tensors(op(*ones, **kwargs))]


class _Steps(Wide):
    """Takes a reference's ops apart into steps, and says which dtype each is in.

    A step is in `dtype` if a narrow input went into it. Others, such as a table of angles, are in fp32, or in fp64 if
    `dtype` is. Every input counts as narrow if `dtype` is narrower than the case's.
    """

    def __init__(self, device: torch.device, nominal: torch.dtype, dtype: torch.dtype) -> None:
        super().__init__(device, nominal)
        self._dtype, self._inside_a_function = dtype, False
        self._full = torch.float64 if dtype == torch.float64 else torch.float32
        self._open: set[Any] = set()  # the ops that are being taken apart: a step may lead back to its own op
        self._narrow: weakref.WeakSet[Any] = weakref.WeakSet()  # of storages

    def take(self, tensor: Tensor) -> Tensor:
        copy = super().take(tensor)
        is_narrowed = self._dtype.itemsize < self.nominal.itemsize and tensor.is_floating_point()
        if is_narrowed or (tensor.element_size() <= 2 and tensor.dtype != torch.bool):
            self._narrow.add(copy.untyped_storage())
        return copy

    def note_origin(self, results: Any, sources: Any) -> None:
        if any(tensor.untyped_storage() in self._narrow for tensor in _tensors(sources)):
            self._narrow.update(tensor.untyped_storage() for tensor in _tensors(results))

    def compute(self, name: str, op: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        """One step that is not taken apart."""
        raise NotImplementedError

    def lose(self, result: Tensor, dtype: torch.dtype) -> None:
        """Rounds in place."""
        raise NotImplementedError

    def step(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if op.is_view or has_tag(op, "inplace_view"):
            return op(*args, **kwargs)
        is_narrow = any(tensor.untyped_storage() in self._narrow for tensor in _tensors(args))
        dtype = self._dtype if is_narrow and not self._inside_a_function else self._full
        result = self._taken_apart(op, args, kwargs, dtype)
        if result is NotImplemented:
            result = self.compute(name_of(op), op, args, kwargs, dtype)
        if is_narrow:
            self._narrow.update(tensor.untyped_storage() for tensor in _tensors(result))
        return result

    def _taken_apart(self, op: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        """An elementwise function such as `gelu` is one step, which has fp32 steps inside it."""
        if (steps := _steps_of(op)) is None or op in self._open:
            return NotImplemented
        if not any(tensor.dtype == torch.float64 for tensor in _tensors(args)):
            return NotImplemented
        self._open.add(op)
        is_function = _is_a_function(op)
        outer, self._inside_a_function = self._inside_a_function, self._inside_a_function or is_function
        try:
            with self:  # torch leaves a mode while the mode handles an op
                result = steps(*args, **kwargs)
        finally:
            self._inside_a_function = outer
            self._open.remove(op)
        if is_function and dtype != self._full:
            for _, tensor in self.fresh(op, args, result):
                self.lose(tensor, dtype)
        return result

    @staticmethod
    def fresh(op: Any, args: list[Any], result: Any) -> Iterator[tuple[int, Tensor]]:
        """The floats that an op has computed, as real numbers, each with its place among the op's tensors."""
        given = () if writes_in_place(op) else [tensor.untyped_storage() for tensor in _tensors(args)]
        for place, tensor in enumerate(_tensors(result)):
            if tensor.dtype in (torch.float64, torch.complex128) and tensor.untyped_storage() not in given:
                yield place, torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Rounded(_Steps):
    """The yardstick: each step's result is rounded. It overflows only in fp32, in which a kernel may hold it."""

    def compute(self, name: str, op: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        if _only_moves(name, args):
            return op(*args, **kwargs)
        if dtype == torch.float32 and name in _SUMS and not writes_in_place(op) and not kwargs.get("dtype"):
            return self._summed_in_fp32(op, args, kwargs)
        result = op(*args, **kwargs)
        for _, tensor in self.fresh(op, args, result):
            self.lose(tensor, dtype)
        return result

    def _summed_in_fp32(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A sum in which each addition is a step too. It is made on the CPU, where no setting turns it into TF32."""
        on_cpu = _on_floats(Tensor.float, tree_map_only(Tensor, Tensor.cpu, args))
        return tree_map_only(Tensor, self._argument, op(*on_cpu, **kwargs))

    def lose(self, result: Tensor, dtype: torch.dtype) -> None:
        rounded = result.to(dtype)
        if dtype == torch.float16 and bool((overflowed := rounded.isinf()).any()):
            fraction, exponent = result.float().double().frexp()
            rounded = torch.where(overflowed, fraction.half().double().ldexp(exponent), rounded.double())
        result.copy_(rounded)


class Shaken(_Steps):
    """A run in which each rounding is a random error, seeded by `draw`.

    With `as_hardware`, fp32 sums are long chains and fp32 functions are approximate. `approximates` is the RMS of a
    relative error that each function such as `exp` gets besides. With `narrow_atomics`, a sum at indices is a chain in
    the dtype of its terms.
    """

    def __init__(
        self,
        device: torch.device,
        nominal: torch.dtype,
        dtype: torch.dtype,
        draw: int,
        as_hardware: bool,
        approximates: float = 0.0,
        narrow_atomics: bool = False,
    ) -> None:
        super().__init__(device, nominal, dtype)
        self._random = torch.Generator(device).manual_seed(draw)
        self._as_hardware, self._narrow_atomics, self._has_jumped = as_hardware, narrow_atomics, False
        self._approximation = approximates * 12**0.5  # as the width of a uniform error
        self._unit = _eps(self._full) / 2
        self._direction, self._prefers_an_end = 1 if draw % 2 else -1, draw in BY_POSITION

    def _noise(self, like: Tensor) -> Tensor:
        """Uniform, of width 1. A large tensor's repeats with random signs, so that no sum of it is the larger."""
        count = like.numel()
        if count <= 4 * _PERIOD or self.device.type != "cpu":
            return self._uniform(like.shape)
        signs = self._uniform([count // _PERIOD + 1, 1]).sign_()
        return (signs * self._uniform([_PERIOD])).view(-1)[:count].view(like.shape)

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self._random, dtype=torch.float64, device=self.device).sub_(0.5)

    def _untied(self, tensor: Tensor) -> Tensor:
        return tensor * self._noise(tensor).mul_(_TIE_BREAK).add_(1)

    def _with_broken_ties(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The values and the indices of a choice by order. Masked scores are tied too."""
        scores, place = args[0].clamp(-_FOR_INFINITY, _FOR_INFINITY), AXIS_AT[name_of(op)]
        axis, noise = args[place] if len(args) > place else kwargs.get("dim", -1), self._noise(scores)
        if self._prefers_an_end and scores.dim():
            noise = torch.ones_like(scores).cumsum(axis) * (self._direction / max(scores.shape[axis], 1))
        values, indices = op(scores + noise * (scores.abs() * _TIE_BREAK + _FP32.tiny**2), *args[1:], **kwargs)
        return torch.where(values.abs() > _FOR_INFINITY / 2, values * math.inf, values), indices

    def take(self, tensor: Tensor) -> Tensor:
        """Where a maximum is tied or a clamp is met, either side's gradient is right."""
        copy = super().take(tensor)
        return copy.copy_(self._untied(copy)) if tensor.requires_grad and copy.dtype == torch.float64 else copy

    def _shake(self, result: Tensor, width: Tensor) -> None:
        result.addcmul_(self._noise(result), width.nan_to_num_(0.0, 0.0))
        if result.is_cuda or (result.numel() and not float(result.abs().max()) <= _FP32.max):  # a GPU would wait
            result.copy_(torch.where(result.abs() > _FP32.max, result * math.inf, result))

    @staticmethod
    def _ulp(size: Tensor, dtype: torch.dtype) -> Tensor:
        """A step's mean ULP, which is at least what a subnormal loses, or a flush to zero. An exact 0 loses nothing."""
        info = torch.finfo(dtype)
        least = max(info.tiny * info.eps, 2 * _FP32.tiny)
        return (size * (_MEAN_ULP * _eps(dtype))).clamp_min_(least).masked_fill_(size == 0, 0.0)

    def lose(self, result: Tensor, dtype: torch.dtype) -> None:
        self._shake(result, self._ulp(result.abs(), dtype))

    def step(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Attention forms its weights again from a log-sum-exp, which it keeps in fp32. A whole row has that error.

        It also has that of an approximate `exp`, which would cancel in a weight near 1 that was formed only once.
        """
        result = super().step(op, args, kwargs)
        is_inexact = self._as_hardware or self._approximation
        if is_inexact and self.has_product and name_of(op) in _SOFTMAX and result.numel():
            largest = args[0].amax(args[1], keepdim=True).abs_().nan_to_num_(0.0, 0.0)
            width = self._ulp(largest, self._full) * self._as_hardware + self._approximation
            result.mul_(self._noise(largest).mul_(width).add_(1))
        return result

    def compute(self, name: str, op: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        if name in tables.JUMPS or name in tables.CASTS:
            return op(*self._past_ties(op, args, kwargs, dtype), **kwargs)
        if name in AXIS_AT and not kwargs.get("stable") and args[0].dtype == torch.float64:
            return self._with_broken_ties(op, args, kwargs)
        if _only_moves(name, args):
            return op(*args, **kwargs)
        if name in _SUMS and not any(tensor.is_complex() for tensor in _tensors(args)):
            return self._sum(name, op, args, kwargs, dtype)
        is_elementwise = has_tag(op, "pointwise")
        if not is_elementwise and not writes_in_place(op):  # its own steps are unseen, but cost about this
            args = _on_floats(lambda x: x + self._noise(x) * self._ulp(x.abs(), dtype).nan_to_num_(0.0, 0.0), args)
        operands = _on_floats(Tensor.clone, args) if writes_in_place(op) else args
        result = op(*args, **kwargs)
        for _, tensor in self.fresh(op, args, result):
            width = self._ulp(tensor.abs(), dtype)
            if is_elementwise and tensor is result:
                width = self._of_elementwise(name, operands, tensor, width)
            elif name in _TRANSFORMS and tensor.numel():
                width = torch.maximum(width, self._of_a_transform(tensor, axes=args[1]))
            self._shake(tensor, width)
        return result

    def _of_a_transform(self, result: Tensor, axes: list[int]) -> Tensor:
        """Every element of an FFT has the roundings of the typical one, at each stage."""
        stages = math.log2(math.prod(result.shape[axis] for axis in axes))
        typical = result.square().mean(axes, keepdim=True).sqrt_()
        return self._ulp(typical * (_ROUNDINGS_OF_A_STAGE * stages) ** 0.5, self._full)

    def _of_elementwise(self, name: str, operands: list[Any], result: Tensor, width: Tensor) -> Tensor:
        if name in ("add", "sub", "mul"):
            for operand in _tensors(operands[:2]):  # adding 0, as autograd does for every slice, is exact
                width.masked_fill_(result == operand, 0.0)
            if self._has_jumped:  # so is adding a zero point to whole numbers
                width.masked_fill_((result.frac() == 0) & (result.abs() <= 256), 0.0)
        elif self._as_hardware:
            error = tables.ROUNDINGS.get(name, tables.UNLISTED_ROUNDINGS) * result.abs()
            if name in tables.ABSOLUTE and not operands[0].is_complex():
                error += tables.ABSOLUTE[name](operands[0], result)
            width = torch.maximum(width, 2 * self._unit * error)
        if self._approximation and name in _APPROXIMATED:
            width += self._approximation * result.abs()
        return width

    def _sum(self, name: str, op: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        """A sum with its random error.

        Its terms may have been rounded, so a sum that cancels by chance is no more exact than its neighbours.
        """
        squares = list(_tensors(op(*_on_floats(Tensor.square, args), **kwargs)))
        is_chain = (self._as_hardware and dtype == self._full) or (self._narrow_atomics and name in ATOMIC_SUMS)
        counts = _counts_of_terms(name, op, args, kwargs) if is_chain else []
        result = op(*args, **kwargs)
        for place, tensor in self.fresh(op, args, result):
            norm, count = squares[place].abs().sqrt_(), counts[place] if is_chain else 0
            if name == "mean" or name in _POOLS:
                terms = args[0].numel() // max(tensor.numel(), 1)
                if name in _POOLS:  # one size may stand for all axes
                    terms = math.prod(args[1]) ** (_POOLS[name] // len(args[1]))
                norm, count = norm / max(terms, 1) ** 0.5, count * terms
            size = torch.maximum(norm, tensor.abs())
            chain = size * count**0.5 * (_CHAIN * _eps(dtype) / 2 * 12**0.5)  # an RMS, as a uniform error's width
            self._shake(tensor, torch.maximum(self._ulp(size, dtype), chain))
        return result

    def _past_ties(self, op: Any, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> list[Any]:
        """An op's arguments, moved past any tie.

        Before a rounding to integers or to fp8, odd draws move all values up and even draws move them down.
        """
        place = tables.CASTS.get(name := name_of(op), 0)
        source, target = args[place], args[0].dtype if name == "copy" else kwargs.get("dtype")
        is_cast = target is not None and target != torch.bool and not target.is_complex and target != torch.float64
        if not isinstance(source, Tensor) or source.dtype != torch.float64 or (name in tables.CASTS and not is_cast):
            return args
        self._has_jumped = True
        reach = _JUMP_ROUNDINGS * torch.finfo(dtype).eps / 2 + _JUMP_FP32_EPS * _FP32.eps
        moved = source + self._direction * reach * source.abs()
        if is_cast:
            assert target is not None
            limits = torch.finfo(target) if target.is_floating_point else torch.iinfo(target)
            moved = torch.where(source.abs() <= limits.max, moved.clamp(limits.min, limits.max), source)
        landed = source.to(target).double() if is_cast else source.round()
        moved = torch.where(landed == source, source, moved)
        if place == 0 and writes_in_place(op):
            moved = source.copy_(moved)
        return [*args[:place], moved, *args[place + 1 :]]

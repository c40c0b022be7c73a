"""Follows a target's floats through its launches and its torch ops, in a wider type than their own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fkverify.emulation.arithmetic.formats import Array, is_float
from fkverify.emulation.core import mode
from fkverify.emulation.core.sites import Site
from fkverify.emulation.unrounded.memory import ShadowedMemory
from fkverify.emulation.unrounded.shadows import Shadows, float_format
from fkverify.emulation.unrounded.torch_ops import TorchCall, is_float_tensor
from fkverify.errors import one_line
from fkverify.hooks import following
from fkverify.records.dtypes import Format

Values = list[Array]

_ALLOCATIONS = ("empty", "new_empty", "set_", "resize_", "resize_as_")  # the starts of their names
_RELABELLINGS = (
    "_unsafe_view",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "record_stream",
    "is_pinned",
    "is_same_size",
)
_DEPEND_ON_THE_DTYPE = ("nextafter", "nextafter_")
# What these draw is an input like any other.
_DRAWS = ("rand", "bernoulli", "uniform", "normal", "exponential", "geometric", "cauchy", "log_normal", "multinomial")


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_complex() or tensor.is_nested or tensor.is_cuda)


def is_magic(constant: float) -> bool:
    """Whether adding this fp32 constant leaves few bits, or none, for a fraction. Such a sum is there to round."""
    fraction, exponent = math.frexp(abs(constant))
    return exponent in (24, 25) or (16 <= exponent < 24 and fraction in (0.5, 0.75))


class WideMode(mode.Mode):
    """A mode that holds floats in a wider type than their own. A subclass says what an operation's result is.

    Wide values are real, or complex with the value in the real part. A machine moves them as they are, and hands every
    operation that computes to `compute`.
    """

    wide: Any = np.float64

    def __init__(self) -> None:
        self.unfollowed: list[str] = []  # if it is not empty, nothing may be concluded
        self.shadows = Shadows(self.wide, self.lose, self.take_for_floats)

    def lose(self, what: str, *at: Tensor) -> None:
        """Notes something that the values cannot be followed through. It has the stored values of the tensors `at`."""
        if what not in self.unfollowed:
            self.unfollowed.append(what)

    @contextlib.contextmanager
    def active(self) -> Iterator[Self]:
        with mode.using(self), following.following(self._torch_op, self.lose):
            yield self

    def memory(self) -> ShadowedMemory:
        return ShadowedMemory(self.shadows)

    def scalar(self, value: Any, element: str) -> Array:
        usual = super().scalar(value, element)
        return self.widen(usual) if is_float(element) else usual

    def widen(self, x: Array) -> Array:
        """Values that are exact as they are, in the wide type."""
        return x.astype(self.wide, copy=False)

    def compute(self, site: Site, args: Values, as_on_a_gpu: Callable[[Values], Array]) -> Array:
        """The wide result of an operation. `as_on_a_gpu` takes wide values too, and gives its rounded result.

        The operands of a dot are its two factors at their full size, and the accumulator.
        """
        raise NotImplementedError

    def settle(self, call: TorchCall, args: Values, exact: list[Any], returned: Any) -> Any:
        """Sets the shadows of a torch op's results, and gives what the op is to return.

        `args` are the wide values of its floats, and `exact` its results for those in float64.
        """
        raise NotImplementedError

    def note_store(self, site: Site, values: Array) -> None:
        """A kernel stores these floats, but for any lanes that are masked."""

    def read_bits(self, site: Site, x: Array) -> None:
        """A kernel takes `x` for an integer."""

    def from_bits(self, site: Site, x: Array) -> Array:
        """A kernel has made the floats `x` of integers."""
        return self.widen(x)

    def take_for_integers(self, x: Array) -> None:
        """A torch op views the floats `x` as integers."""

    def take_for_floats(self, x: Array, format: Format, replaced: Array | None = None) -> Array:
        """The wide values of floats that were written to memory as integers, perhaps over those in `replaced`."""
        return x

    def constant(self, x: Array, format: str, where: Callable[[], str]) -> Array:
        """A constant as a wide value. `x` was rounded to its format before anything here could see it."""
        return self.widen(x)

    def _torch_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if following.is_custom(op):  # what it does inside comes here too, or shows as an unseen write
            for leaf in following.tree_flatten((args, kwargs))[0]:
                if isinstance(leaf, Tensor) and _is_plain(leaf) and not leaf.is_meta:
                    self.shadows.watch(leaf)
            return op(*args, **kwargs)
        name = following.name_of(op)
        if name == "lift_fresh" and is_float_tensor(args[0]) and _is_plain(args[0]):  # made from Python's numbers
            format = float_format(args[0].dtype)
            constants = self.shadows.read(args[0]).real
            self.shadows.write(args[0], self.constant(constants, format.name if format else "", lambda: "a new tensor"))
        if op is torch.ops.aten.view.dtype and _is_plain(args[0]) and not args[0].is_meta:
            return self._reinterpret(args[0], op(*args, **kwargs))
        if name.startswith(_ALLOCATIONS):
            return self._allocate(name, op, args, kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags or name in _RELABELLINGS:
            return op(*args, **kwargs)
        call = TorchCall(op, args, kwargs)
        if any(tensor.is_meta for tensor in call.tensors) or kwargs.get("device") == torch.device("meta"):
            return call.run()
        if not all(map(_is_plain, call.tensors)) or name in _DEPEND_ON_THE_DTYPE:
            what = f"torch's `{name}`" + " on a complex, sparse or GPU tensor" * (name not in _DEPEND_ON_THE_DTYPE)
            returned = call.run()
            self.lose(what, *call.tensors, *filter(is_float_tensor, call.results(returned)))
            return self._as_it_is(call, returned)
        if name.startswith(_DRAWS):
            return self._as_it_is(call, call.run())
        return self._repeat(call) if call.floats else self._of_integers(call)

    def _reinterpret(self, tensor: Tensor, view: Tensor) -> Tensor:
        """Follows floats into integers and back, if the integers are another tensor than the floats were."""
        format = float_format(view.dtype)
        if is_float_tensor(tensor) and not format:
            self.take_for_integers(self.shadows.read(tensor))
        elif format and not is_float_tensor(tensor) and not self.shadows.formats_of(view.untyped_storage()):
            self.shadows.write(view, self.take_for_floats(self.shadows.read(view), format))
        return view

    def _allocate(self, name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kept = name.startswith("resize") and is_float_tensor(args[0]) and args[0].is_contiguous() and args[0].numel()
        before = self.shadows.read(args[0]).ravel() if kept else None
        tensor = op(*args, **kwargs)
        if _is_plain(tensor) and not tensor.is_meta:
            self.shadows.watch(tensor)
            if before is not None and tensor.numel() > before.size:  # its storage may have moved
                self.shadows.write(tensor.as_strided([before.size], [1]), before)
        return tensor

    def _as_it_is(self, call: TorchCall, returned: Any) -> Any:
        for result in call.results(returned):
            if is_float_tensor(result) and _is_plain(result):
                self.shadows.write(result)
            elif isinstance(result, Tensor) and _is_plain(result):
                self.shadows.note_write(result.untyped_storage(), None)
        return returned

    def _note_bits_read(self, call: TorchCall, results: list[Any]) -> None:
        """Notes that an op read the bits of floats. To compare bits is harmless: no value comes of it."""
        if any(isinstance(result, Tensor) and result.dtype != torch.bool for result in results):
            for tensor in call.tensors:
                if not (is_float_tensor(tensor) or call.is_written(tensor)):
                    self.shadows.note_bits_read(tensor.untyped_storage())

    def _of_integers(self, call: TorchCall) -> Any:
        """An op with no floats among its arguments. It may make some."""
        returned = call.run()
        results = call.results(returned)
        self._note_bits_read(call, results)
        if not any(map(is_float_tensor, results)):
            return self._as_it_is(call, returned)
        return self._settle(call, [], self._in_float64(call, []), returned)

    def _repeat(self, call: TorchCall) -> Any:
        args = [self.shadows.read(tensor) for tensor in call.floats]
        exact = self._in_float64(call, args)
        returned = call.run()
        self._note_bits_read(call, call.results(returned))
        return self._settle(call, args, exact, returned)

    def _in_float64(self, call: TorchCall, args: Values) -> list[Any] | None:
        may_draw = torch.Tag.nondeterministic_seeded in call.op.tags
        state = torch.get_rng_state() if may_draw else None
        try:
            exact = call.in_float64([torch.from_numpy(np.asarray(x.real)) for x in args])
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            self.lose(f"torch's `{call.name}`, which fails in float64 ({one_line(error)})", *call.tensors)
            return None
        if state is not None and not torch.equal(state, torch.get_rng_state()):
            torch.set_rng_state(state)
            self.lose(f"torch's `{call.name}`, which draws random numbers")
            return None
        return exact

    def _settle(self, call: TorchCall, args: Values, exact: list[Any] | None, returned: Any) -> Any:
        results = call.results(returned)
        if exact is None:
            return self._as_it_is(call, returned)
        is_alike = [getattr(x, "shape", None) for x in results] == [getattr(x, "shape", None) for x in exact]
        if not is_alike or not all(_is_plain(x) for x in results if isinstance(x, Tensor)):
            self.lose(f"torch's `{call.name}`, whose results are of another kind in float64", *call.tensors)
            return self._as_it_is(call, returned)
        return self.settle(call, args, exact, returned)

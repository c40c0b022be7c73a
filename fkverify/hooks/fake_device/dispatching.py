"""Sends a target's torch ops where a GPU would: to a library's override, to TF32, and to the GPU's generator.

This lasts only while a target runs. A reference, and the verifier's own arithmetic, get torch's ops for the CPU.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from fkverify.hooks import last_launch, tensors
from fkverify.hooks.dispatch import TorchDispatchMode, tree_leaves
from fkverify.hooks.fake_device import generators, overrides, placement, tf32
from fkverify.hooks.tensors import Location

_CUDA = torch._C.DispatchKey.CUDA
# An op that comes through these packages, or through a module that sets `PASSES_CALLS_ON`, may be a target's.
_PASSING_CALLS_ON = ("fkverify.hooks.", "fkverify.emulation.runtime.", "fkverify.kernels.", "fkverify.targets.")
_WITH_ROUNDINGS_OFF = "fkverify.hooks.following"  # the module of that dispatch mode


@dataclass
class OpCall:
    """One of a target's torch ops, as listeners are shown it."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]  # among the arguments
    is_direct: bool  # whether the target called it itself, and not through torch's Python code or autograd
    is_overridden: bool = False

    @property
    def name(self) -> str:
        """The op's name, such as "add_", whatever the overload."""
        return str(self.op.overloadpacket.__name__)

    @property
    def is_backward(self) -> bool:
        return torch._C._current_autograd_node() is not None

    def written(self) -> list[Tensor]:
        schema = self.op._schema
        if not schema.is_mutable or torch.Tag.inplace_view in self.op.tags:
            return []
        given = dict(zip((each.name for each in schema.arguments), self.args, strict=False)) | self.kwargs
        return _tensors_in([given.get(each.name) for each in schema.arguments if each.is_write])

    def made(self, returned: Any) -> list[Tensor]:
        """The results that have memory of their own."""
        given = {id(tensors.notes(tensor)) for tensor in self.tensors}
        return [result for result in _tensors_in(returned) if id(tensors.notes(result)) not in given]


# It is called before each op, and what it returns is called with what the op returned.
Listener = Callable[[OpCall], Callable[[Any], None] | None]

_listeners: list[Listener] = []
_modes: list[_AsOnCuda | None] = []  # only the last acts


def _tensors_in(values: Any) -> list[Tensor]:
    return (
        [values] if isinstance(values, Tensor) else [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    )


class _AsOnCuda(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, root: FrameType | None) -> None:
        super().__init__()
        self._root = root  # the verifier's frame that calls the target, which may be one of torch's functions itself

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def call_of(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCall | None:
        """An op as a call to act on, or None unless it is a target's op on real tensors."""
        frame: FrameType | None = sys._getframe(1)
        is_direct = True
        while frame and frame is not self._root and not tensors.is_a_targets(frame.f_globals):
            module = frame.f_globals.get("__name__", "")
            if not module.startswith("fkverify."):
                is_direct &= module == "torch._tensor"  # which has the operators, such as `**`
            elif not module.startswith(_PASSING_CALLS_ON) and "PASSES_CALLS_ON" not in frame.f_globals:
                return None
            frame = frame.f_back
        given = _tensors_in((args, kwargs))
        if not all(type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu for tensor in given):
            return None
        return OpCall(op, args, kwargs, given, is_direct) if kwargs.get("device") in (None, placement.CPU) else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_ours = _modes[-1:] == [self] and isinstance(op, torch._ops.OpOverload) and not torch.compiler.is_compiling()
        if is_ours and placement.means_the_gpu(kwargs.get("device")):  # through `torch.ops`, which is not translated
            with self:
                return placement.translated(op)(*args, **kwargs)
        if not is_ours or (call := self.call_of(op, args, kwargs)) is None:
            return op(*args, **kwargs)
        on_the_gpu = is_on_the_gpu(call)
        if on_the_gpu and overrides.is_overridden(op):
            with self:
                return _call_override(op, args, kwargs)
        if overrides.is_composite(op):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return _listened(call, lambda: _run_torchs_own(call) if on_the_gpu else op(*args, **kwargs))


def is_on_the_gpu(call: OpCall) -> bool:
    """A tensor whose location is not known counts as the GPU's."""
    if (asked := placement.location_being_made()) is not None:
        return asked is Location.GPU
    return not call.tensors or not all(map(tensors.is_on_the_host, call.tensors))


def _listened(call: OpCall, run: Callable[[], Any]) -> Any:
    waiting = [listener(call) for listener in _listeners]
    returned = run()
    for finish in filter(None, waiting):
        finish(returned)
    return returned


def _run_torchs_own(call: OpCall) -> Any:
    op, args, kwargs = call.op, call.args, call.kwargs
    if op.namespace == "aten" and not op.is_view and "empty" not in call.name:  # it launches a kernel of its own
        last_launch.forget()
    if torch.Tag.nondeterministic_seeded in op.tags:
        given = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)
        if given is None or isinstance(given, generators.Philox):
            with (given or generators.default()).drawing(given or torch.default_generator):
                return op(*args, **kwargs)
    rounded = tf32.operands(op, args, convolutions_too=placement.current().is_a_whole_program)
    if rounded is not args and all(
        type(m).__module__ != _WITH_ROUNDINGS_OFF for m in _get_current_dispatch_mode_stack()
    ):
        args = rounded
    return op(*args, **kwargs)


def _call_override(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = OpCall(op, args, kwargs, _tensors_in((args, kwargs)), is_direct=False, is_overridden=True)
    if kwargs.get("device") is not None and placement.current().is_a_whole_program:
        kwargs = kwargs | {"device": tensors.GPU}
    with placement.being_made(None):
        return _listened(call, lambda: op._op_dk(_CUDA, *args, **kwargs))


def _goes_to_the_gpu(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    mode = _modes[-1] if _modes else None
    call = mode.call_of(op, args, kwargs) if mode in _get_current_dispatch_mode_stack() and mode else None
    return call is not None and is_on_the_gpu(call)


def overrides_routed() -> contextlib.AbstractContextManager[None]:
    return overrides.routed(_goes_to_the_gpu, _call_override)


@contextlib.contextmanager
def _acting(mode: _AsOnCuda | None) -> Iterator[None]:
    _modes.append(mode)
    try:
        with mode or contextlib.nullcontext():
            yield
    finally:
        _modes.pop()


def as_on_cuda() -> contextlib.AbstractContextManager[None]:
    """Enter it in the very frame that calls the target, and after any other dispatch mode. On a real GPU it is idle."""
    return _acting(_AsOnCuda(sys._getframe(1)) if placement.is_faking() else None)


def paused() -> contextlib.AbstractContextManager[None]:
    """A block in which ops are left alone, for a reference that runs inside `as_on_cuda`."""
    return _acting(None)


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """A block for a check that is made inside `as_on_cuda`, and has targets of its own.

    The present listeners hear nothing.
    """
    listeners, _listeners[:] = _listeners[:], []
    try:
        with paused(), _disable_current_modes():
            yield
    finally:
        _listeners[:] = listeners


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)

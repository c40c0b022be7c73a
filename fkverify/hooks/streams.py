"""Notices work that is left on a side stream, on a real GPU or a fake one.

The caller may read such a result before it is written, and a timer on the caller's stream does not see the work.
Streams are followed through `torch.cuda`, in the calling thread. Those that native code makes for itself are not seen.
"""

from __future__ import annotations

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from fkverify.hooks import activity
from fkverify.hooks.dispatch import TorchDispatchMode
from fkverify.hooks.fake_device import placement
from fkverify.hooks.fake_device import streams as stand_ins
from fkverify.hooks.untraced import untraced

Clock = Counter[int]  # a vector clock: by stream, how much of its work is certain to be done


@dataclass
class Streams:
    unjoined: bool = False  # known at the block's end


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, order: _Order) -> None:
        super().__init__()
        self._order = order

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default:  # `item()` waits for its stream
            self._order.host_waits_for_stream(None)
        elif not getattr(op, "is_view", False) and not op.__name__.startswith(("empty", "new_empty", "record_stream")):
            self._order.queue()
        return op(*args, **(kwargs or {}))


class _Order:
    """What each stream has waited for. Only while a side stream is current are ops and launches watched."""

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._thread = cuda, threading.current_thread()
        self._callers = self._current = cuda.current_stream().cuda_stream
        self._clocks: defaultdict[int, Clock] = defaultdict(Counter)
        self._events: dict[Any, Clock] = {}
        self._watching, self._launches = contextlib.ExitStack(), activity.Activity()

    def _clock(self, stream: Any) -> Clock:
        if self._launches.launches:
            self._launches.launches = 0
            self.queue()
        return self._clocks[(stream or self._cuda.current_stream()).cuda_stream]

    def queue(self) -> None:
        self._clocks[self._current][self._current] += 1

    def switched(self, *args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is self._thread:
            self._clock(None)
            self._watching.close()
            self._current = self._cuda.current_stream().cuda_stream
            if self._current != self._callers:
                self._launches = self._watching.enter_context(activity.observed())
                self._watching.enter_context(_Ops(self))

    def record(self, event: Any, stream: Any = None) -> None:
        self._events[event] = self._clock(stream).copy()

    def wait(self, event: Any, stream: Any = None) -> None:
        clock = self._clock(stream)
        clock |= self._events.get(event, Counter())

    # What the host has waited for is done before anything that the caller queues later.
    def host_waits_for_event(self, event: Any) -> None:
        self._clocks[self._callers] |= self._events.get(event, Counter())

    def host_waits_for_stream(self, stream: Any) -> None:
        self._clocks[self._callers] |= self._clock(stream)

    def host_waits_for_all(self, *args: Any) -> None:
        self._clock(None)
        for clock in list(self._clocks.values()):
            self._clocks[self._callers] |= clock

    def is_unjoined(self) -> bool:
        joined = self._clocks[self._callers]
        return any(clock[stream] > joined[stream] for stream, clock in self._clocks.items())


def _followed_by(note: Callable[..., None], real: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    def call(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        if result is not False or real.__name__ != "query":  # a query that says "done" is as good as a wait
            note(*args, **kwargs)
        return result

    return call


def _notes(order: _Order, cuda: Any) -> list[tuple[Any, str, Callable[..., None]]]:
    """The calls that all of `torch.cuda`'s ways to switch and to wait come down to."""
    notes: list[tuple[Any, str, Callable[..., None]]] = [
        (cuda.Event, "record", order.record),
        (cuda.Event, "wait", order.wait),
        (cuda.Event, "synchronize", order.host_waits_for_event),
        (cuda.Event, "query", order.host_waits_for_event),
        (cuda.Stream, "synchronize", order.host_waits_for_stream),
        (cuda.Stream, "query", order.host_waits_for_stream),
    ]
    if cuda is stand_ins:
        return [*notes, (cuda.GPU, "select", order.switched), (cuda.GPU, "drain", order.host_waits_for_all)]
    return [
        *notes,
        (cuda.Stream, "__enter__", order.switched),
        (cuda.Stream, "__exit__", order.switched),
        (torch._C, "_cuda_setStream", order.switched),
        (torch._C, "_cuda_synchronize", order.host_waits_for_all),
        (torch._C, "_accelerator_synchronizeDevice", order.host_waits_for_all),
    ]


@contextlib.contextmanager
def watched() -> Iterator[Streams]:
    """Watches the streams that a target uses. At its end the caller's stream is the current one again."""
    cuda: Any = torch.cuda if torch.cuda.is_initialized() and not placement.is_faking() else stand_ins
    streams, order, callers = Streams(), _Order(cuda), cuda.current_stream()
    with contextlib.ExitStack() as stack:
        for owner, name, note in _notes(order, cuda):
            stack.enter_context(mock.patch.object(owner, name, _followed_by(note, getattr(owner, name))))
        stack.callback(cuda.set_stream, callers)
        yield streams
    streams.unjoined = order.is_unjoined()

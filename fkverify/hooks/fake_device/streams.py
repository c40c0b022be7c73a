"""Stand-ins for CUDA's streams, events and graphs. Emulated work is done when its call returns."""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import Any

import torch

from fkverify.errors import EmulationUnsupported
from fkverify.hooks import last_launch


class Event:
    """Stands in for `torch.cuda.Event`. Its times are the emulator's, and say nothing of a GPU's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._seconds: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._seconds - self._seconds) * 1e3

    def query(self) -> bool:
        return True

    def wait(self, stream: Stream | None = None) -> None: ...

    def synchronize(self) -> None:
        last_launch.forget()


class Stream:
    device, device_index, priority = torch.device("cuda", 0), 0, 0
    _numbers = itertools.count()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cuda_stream = self.stream_id = next(self._numbers)
        self._earlier: list[Stream] = []

    def __enter__(self) -> Stream:
        self._earlier.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *error: object) -> None:
        set_stream(self._earlier.pop())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        last_launch.forget()


class _Gpu:
    """The fake GPU's current stream. `hooks.streams` watches its methods."""

    default = current = Stream()

    def select(self, stream: Stream) -> None:
        self.current = stream

    def drain(self) -> None:
        last_launch.forget()


GPU = _Gpu()


def default_stream(device: Any = None) -> Stream:
    return GPU.default


def current_stream(device: Any = None) -> Stream:
    return GPU.current


def set_stream(stream: Stream | None) -> None:
    GPU.select(stream or GPU.current)


def on_stream(stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
    return stream or contextlib.nullcontext()


def synchronize(device: Any = None) -> None:
    GPU.drain()


class Graph:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise EmulationUnsupported("emulation lacks CUDA graphs")

"""The emulated launch that may still be running when a programmatic dependent launch starts."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, UntypedStorage


class LastLaunch(NamedTuple):
    name: str = ""
    uses: tuple[tuple[weakref.ref[UntypedStorage], bool], ...] = ()  # each storage, and whether it is written

    def writes(self, tensor: Tensor) -> bool | None:
        """False if it only reads that tensor's storage, and None if it does not touch it."""
        storage = tensor.untyped_storage()
        return max((is_written for used, is_written in self.uses if used() is storage), default=None)

    def on_copies(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> LastLaunch:
        """As if it had used the second of each pair in place of the first."""
        uses = ((copy, self.writes(original)) for original, copy in pairs)
        return _of(self.name, ((copy, writes) for copy, writes in uses if writes is not None))


def _of(name: str, uses: Iterable[tuple[Tensor, bool]]) -> LastLaunch:
    return LastLaunch(name, tuple((weakref.ref(tensor.untyped_storage()), is_written) for tensor, is_written in uses))


_last = LastLaunch()


def get() -> LastLaunch:
    return _last


def note(name: str, uses: Iterable[tuple[Tensor, bool]]) -> None:
    global _last
    _last = _of(name, uses)


def forget() -> None:
    """It has ended for certain: other work has followed it in the stream, or the host has waited for it."""
    note("", ())

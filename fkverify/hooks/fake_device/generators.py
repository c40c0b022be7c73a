"""CUDA's random number generator, whose whole state is a seed and an offset."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fkverify.hooks import redirecting, tensors
from fkverify.hooks.untraced import untraced

_OFFSET_PER_DRAW = 4  # what one of torch's ops takes of Philox's sequence, unless its tensor is very large
_STRIDE = 0x9E37_79B9_7F4A_7C15  # odd, with mixed bits: neighbouring seeds and offsets then give unrelated numbers
_CPU_GENERATOR: Any = torch.Generator


class Philox(_CPU_GENERATOR):
    """A generator for "cuda". Kernels read its seed and offset, and torch's ops draw from it through `drawing`."""

    device = torch.device("cuda", 0)

    def __new__(cls, *args: Any) -> Any:
        return super().__new__(cls)

    def __init__(self, seed: int | None = None) -> None:
        self.manual_seed(super().initial_seed() if seed is None else seed)

    def manual_seed(self, seed: int) -> Philox:
        super().manual_seed(int(seed))
        self._seed, self._offset = super().initial_seed(), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._offset = offset

    def get_state(self) -> Tensor:
        with torch._C._DisableTorchDispatch():
            return torch.tensor([self._seed, self._offset], dtype=torch.uint64, device="cpu").view(torch.uint8)

    def set_state(self, state: Tensor) -> None:
        with torch._C._DisableTorchDispatch():
            self._seed, self._offset = state.view(torch.uint64).tolist()

    @contextlib.contextmanager
    def drawing(self, source: torch.Generator) -> Iterator[None]:
        """In this block the CPU's generator `source` gives numbers that depend on this seed and offset alone.

        The offset moves on if any were drawn, and `source` is left as it was.
        """
        before = _CPU_GENERATOR.get_state(source)
        _CPU_GENERATOR.manual_seed(source, (self._seed + self._offset // _OFFSET_PER_DRAW * _STRIDE) % 2**64)
        seeded = _CPU_GENERATOR.get_state(source)
        try:
            yield
        finally:
            with torch._C._DisableTorchDispatch():
                has_drawn = not torch._C._VariableFunctions.equal(seeded, _CPU_GENERATOR.get_state(source))
            self._offset += _OFFSET_PER_DRAW * has_drawn
            _CPU_GENERATOR.set_state(source, before)


_defaults: list[Philox] = []


def default() -> Philox:
    return _defaults[-1]


@untraced
def _get_both_states(get_state: Callable[[], Tensor]) -> Tensor:
    """torch's own code, as in `checkpoint`, sees only CPU tensors, so it saves and restores only the CPU's state."""
    state = get_state()
    if not tensors.is_a_targets(sys._getframe(2).f_globals):
        tensors.notes(state)["philox"] = default().get_state()
    return state


@untraced
def _set_both_states(set_state: Callable[[Tensor], None], new_state: Tensor) -> None:
    set_state(new_state)
    if (philox := tensors.notes(new_state).get("philox")) is not None:
        default().set_state(philox)


@contextlib.contextmanager
def with_a_default() -> Iterator[Philox]:
    """The fake GPU's default generator. It starts from the seed that the CPU's has."""
    _defaults.append(Philox(torch.initial_seed()))
    try:
        with (
            redirecting.redirected(torch.get_rng_state, _get_both_states),
            redirecting.redirected(torch.set_rng_state, _set_both_states),
        ):
            yield _defaults[-1]
    finally:
        _defaults.pop()

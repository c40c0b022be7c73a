"""The library's own decoder, without its wait for the GPU.

Given no mask, the library searches the positions for several sequences in one row, and the host waits for the answer.
So the host cannot start a step while the GPU finishes the last, and a small model then waits for the host all through
its forward pass. But positions that the decoder counts by itself have no such breaks.
"""

from __future__ import annotations

from typing import Any

from fkverify.kernels.transformers import _forwards

_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask")
_BEFORE_POSITIONS = 2  # arguments of `forward`: the tokens and the mask

_forwards_by_class: dict[type, Any] = {}


def _without_positions(create_mask: Any) -> Any:
    def create(*args: Any, position_ids: Any = None, **kwargs: Any) -> Any:
        return create_mask(*args, position_ids=None, **kwargs)

    return create


def prepare(kind: Any) -> Any:
    """The class's `forward` for calls with no positions. `torch.compile` could not make it later."""
    if kind not in _forwards_by_class:
        _forwards_by_class[kind] = _forwards.with_globals(kind.forward, dict.fromkeys(_MASKS, _without_positions), {})
    return _forwards_by_class[kind]


def decoder(model: Any, *args: Any, **kwargs: Any) -> Any:
    is_counted = len(args) <= _BEFORE_POSITIONS and kwargs.get("position_ids") is kwargs.get("cache_position") is None
    return (prepare(type(model)) if is_counted else type(model).forward)(model, *args, **kwargs)

"""The values that SOL-ExecBench's and FlashInfer-Bench's harnesses draw for an input of the type `random`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

Draw = Callable[[list[int]], Tensor]
_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between the sizes that e2m1 holds
_NORM = r"(norm|.*(_norm|layernorm)|.*norm\d*)"


def _uniform(low: float, high: float) -> Draw:
    return lambda shape: torch.empty(shape).uniform_(low, high)


def _angles(shape: list[int]) -> Tensor:
    return torch.randn(shape).clamp(-math.pi, math.pi)


def _probabilities(shape: list[int]) -> Tensor:
    return torch.randn(shape).softmax(-1)


# SOL-ExecBench draws floats by their names. The first rule whose pattern matches the whole name counts.
_BEFORE_MASKS: dict[str, Draw] = {rf"{_NORM}_weight": torch.ones, rf"{_NORM}_bias": torch.zeros}
_AFTER_MASKS: dict[str, Draw] = {
    r"cos|cos_cached|rope_cos": lambda shape: _angles(shape).cos(),
    r"sin|sin_cached|rope_sin": lambda shape: _angles(shape).sin(),
    r".*_variance|((.*_)?(r?std|var)|variance)\d*": lambda shape: torch.randn(shape).abs() + 0.1,
    r"A": _uniform(-1, -0.001),
    r"A_log": _uniform(-5, -1),
    r"A_cumsum": lambda shape: _uniform(-0.1, 0)(shape).cumsum(-1),
    r"g": _uniform(-5, 0),
    r"(attn|attention|routing)_weights": _probabilities,
}
_MATRIX = r"(weight|.*_(weights?|projs?|weight_matrix))\d*"
_BINARY_MASK = r"(x|text|aspect_ratio|drop|attention)_mask"
_SAID_OF_A_BINARY_MASK = r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked"


def _first(rules: dict[str, Draw], name: str) -> Draw | None:
    return next((draw for pattern, draw in rules.items() if re.fullmatch(pattern, name)), None)


def _mask(name: str, about: str, shape: list[int], dtype: torch.dtype) -> Draw | None:
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    if is_square and (name in ("attention_mask", "causal_mask") or ("attention mask" in about and "causal" in about)):
        return lambda shape: torch.full(shape, torch.finfo(dtype).min, dtype=dtype).triu(1)
    if re.fullmatch(_BINARY_MASK, name) or (name.endswith("_mask") and re.search(_SAID_OF_A_BINARY_MASK, about)):
        return lambda shape: torch.randint(2, shape)
    return None


def by_name(name: str, description: str, shape: list[int], dtype: torch.dtype) -> Tensor | None:
    """What SOL-ExecBench makes of an input's name and description, if they tell it anything."""
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return None
    about = description.lower()
    draw = _first(_BEFORE_MASKS, name) or _mask(name, about, shape, dtype) or _first(_AFTER_MASKS, name)
    if draw:
        return draw(shape).to(dtype)
    if "softmax" in about and "output" in about:
        return _probabilities(shape).to(dtype)
    if len(shape) > 1 and re.fullmatch(_MATRIX, name):
        return (torch.randn(shape) / math.sqrt(shape[-1])).to(dtype)
    return None


def _fp4_pairs(values: Tensor) -> Tensor:
    codes = torch.bucketize(values.abs(), torch.tensor(_FP4_MIDPOINTS)) + 8 * (values < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(torch.float4_e2m1fn_x2)


def by_dtype(shape: list[int], dtype: torch.dtype) -> Tensor:
    """What both draw for any other input. The shape of fp4 counts values, of which two go into an element."""
    if dtype == torch.float4_e2m1fn_x2:
        return _fp4_pairs(torch.randn(shape))
    if dtype.is_floating_point:
        return (torch.randn(shape).clamp(-2, 2) if dtype.itemsize == 1 else torch.randn(shape)).to(dtype)
    if dtype == torch.bool:
        return torch.randint(2, shape).bool()
    bound = 128 if dtype == torch.int8 else 1024
    return torch.randint(-bound, bound, shape).to(dtype)


def plain(shape: list[int], dtype: torch.dtype) -> Tensor:
    """The values of a run that was stored before the harnesses' were followed, so that it replays to the same bits."""
    if dtype == torch.float4_e2m1fn_x2:
        return torch.randint(0, 256, shape, dtype=torch.uint8).view(dtype)
    return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(0, 2, shape).to(dtype)

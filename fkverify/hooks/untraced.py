"""Keeps Dynamo out of the code that stands in for a GPU, without the seconds that importing Dynamo takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_FRAMES: Any = torch._C._dynamo.eval_frame


def untraced(function: Function) -> Function:
    """Makes Dynamo skip a function and all that it calls. After a graph break it would compile each new frame."""
    skip = _FRAMES._FrameAction.SKIP
    _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(skip, skip))
    return function

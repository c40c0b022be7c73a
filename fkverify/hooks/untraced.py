"""Keeps Dynamo out of the code that stands in for a GPU, without the seconds that importing Dynamo takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_FRAMES: Any = torch._C._dynamo.eval_frame


def untraced(function: Function) -> Function:
    """After a graph break Dynamo compiles each frame that starts. Not this function's, nor those that it calls."""
    skip = _FRAMES._FrameAction.SKIP
    _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(skip, skip))
    return function

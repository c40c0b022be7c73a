"""Tells the matrix products whose author chose a precision from those that got Triton's default."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator

from fkverify.errors import CannotVerify
from fkverify.hooks.launches import FRONT_END


@contextlib.contextmanager
def chosen_precisions_made_exact() -> Iterator[None]:
    """Within this block, a `tl.dot` that is given an `input_precision` or `allow_tf32=True` compiles as IEEE.

    The IR does not record the choice, and changing Triton's default overrides `allow_tf32=True` too.
    """
    if not hasattr(CodeGenerator, "call_Function"):
        raise CannotVerify(f"Triton {triton.__version__} is not supported: it has no call_Function")

    def call(generator: Any, node: Any, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        if function is tl.dot:
            given = inspect.signature(function).bind(*args, **keywords).arguments
            choices = (given.get("input_precision"), given.get("allow_tf32"))
            if any(choice.value if isinstance(choice, tl.constexpr) else choice for choice in choices):
                args, keywords = [], {**given, "input_precision": "ieee", "allow_tf32": None}
        return real(generator, node, function, args, keywords)

    with FRONT_END:
        real = CodeGenerator.call_Function
        with mock.patch.object(CodeGenerator, "call_Function", call):
            yield

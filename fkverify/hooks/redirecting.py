"""Intercepts the calls of a Python function under every name that it has, including those imported earlier."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

# It gets the function as it was, and then the call's arguments. The caller's frame is two above its own.
Interceptor = Callable[..., Any]

_FORWARDING = """
def enclosing({variables}):
    def forward(*args, _intercept, **kwargs):
        __tracebackhide__ = True
        if False: ({variables})
        return _intercept(*args, **kwargs)
    return forward
"""


@functools.cache
def _forwarding_code(free_variables: int) -> CodeType:
    """A function takes only code with as many free variables as its closure has."""
    namespace: dict[str, Any] = {}
    source = _FORWARDING.format(variables="".join(f"free{number}, " for number in range(free_variables)))
    exec(compile(source, __file__, "exec"), namespace)
    return namespace["enclosing"](*[None] * free_variables).__code__


@contextlib.contextmanager
def redirected(function: Any, intercept: Interceptor) -> Iterator[None]:
    """The function keeps its identity and its signature. Only its code is exchanged, until the block ends."""
    code, keyword_defaults, attributes = function.__code__, function.__kwdefaults__, vars(function)
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = keyword_defaults
    function.__dict__ = {"__signature__": inspect.signature(function), **attributes}
    function.__code__ = _forwarding_code(len(code.co_freevars))
    function.__kwdefaults__ = {"_intercept": functools.partial(intercept, original)}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__, function.__dict__ = code, keyword_defaults, attributes


def is_forwarding(code: CodeType) -> bool:
    """Whether a frame with this code only hands a redirected call on."""
    return code.co_filename == __file__

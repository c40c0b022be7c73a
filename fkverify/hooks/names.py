"""Follows the names in a function's code to what they stand for, without running it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def used_by(function: FunctionType, looks_into: Callable[[dict[str, Any]], bool]) -> Iterator[Any]:
    """What a function uses.

    That is its globals, free variables and defaults, and the attributes that it names of the modules that `looks_into`
    takes.
    """
    names, modules = sorted(_names(function.__code__)), set()
    values = [*map(function.__globals__.get, names), *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    for value in values:  # it grows meanwhile
        if not isinstance(value, ModuleType):
            yield value
        elif value not in modules and looks_into(vars(value)):
            modules.add(value)
            values += map(vars(value).get, names)


def function_of_custom_op(op: Any) -> Any:
    return op._init_fn


def native_kernel(value: Any) -> str | None:
    """A value's name, if it is a function in CuTe DSL, compiled or not, or one of a CUDA extension."""
    if isinstance(value, FunctionType):
        marks = {*vars(value), *getattr(getattr(value, "__wrapped__", None), "__dict__", ())}
        return value.__name__ if marks & {"_dsl_cls", "_dsl_object", "fkverify_is_native"} else None
    is_compiled = any(kind.__name__ == "JitCompiledFunction" for kind in type(value).__mro__)
    return str(value.function_name).removeprefix("cutlass_").partition("_Tensor")[0] if is_compiled else None


def triton_functions(values: Any) -> Iterator[FunctionType]:
    """The Python functions behind those of the values that are Triton functions, or constants that hold one."""
    for value in values:
        value = value.value if isinstance(value, tl.constexpr) else value
        if isinstance(value, JITFunction):
            yield value.fn


@cache
def files_of(kernel: FunctionType) -> tuple[str, ...]:
    """Where a kernel is written, and the Triton functions that it calls, Triton's own among them."""
    found = [kernel]
    for function in found:  # it grows meanwhile
        found += [each for each in triton_functions(used_by(function, lambda module: True)) if each not in found]
    return tuple(each.__code__.co_filename for each in found)

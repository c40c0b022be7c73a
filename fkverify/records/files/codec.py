"""Turns parsed JSON or TOML into dataclasses, with errors that name the key at fault, and back into plain data."""

from __future__ import annotations

import dataclasses
import math
import types
import typing
from functools import cache
from typing import Any, TypeVar

from fkverify.errors import CannotVerify, unknown

T = TypeVar("T")
_hints = cache(typing.get_type_hints)
_KINDS = {float: "a number", int: "a whole number", str: "text", bool: "true or false", list: "a list", dict: "a table"}
_NOT_FINITE = ("inf", "-inf", "nan")  # as `encode` writes them
_LARGEST_WHOLE_FLOAT = 1e300  # JSON's integers have no limit, and `float` raises on one past 1.8e308
_LONGEST_QUOTE = 60  # characters of a wrong value, in an error


def decode(kind: type[T], value: Any, where: str) -> T:
    """Builds a `kind` from parsed JSON or TOML. `where` starts each error message."""
    return typing.cast(T, _decode(kind, value, where))


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        if value is None and type(None) in arguments:
            return None
        fitting = (member for member in arguments if (typing.get_origin(member) or member) is type(value))
        return _decode(next(fitting, arguments[0]), value, where)  # if none fits, the first says what is wrong
    if origin is float and (value in _NOT_FINITE or (type(value) is int and abs(value) < _LARGEST_WHOLE_FLOAT)):
        return float(value)
    expected = dict if dataclasses.is_dataclass(kind) else origin
    if type(value) is not expected:
        raise CannotVerify(f"{where} must be {_KINDS[expected]}, not {repr(value)[:_LONGEST_QUOTE]}")
    if origin is list:
        return [_decode(arguments[0], item, f"{where} {index}") for index, item in enumerate(value, 1)]
    if origin is dict:
        return {key: _decode(arguments[1], item, f"{where}: {key}") for key, item in value.items()}
    return _decode_record(origin, value, where) if dataclasses.is_dataclass(kind) else value


def _decode_record(kind: Any, value: dict[str, Any], where: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for key in value:
        if key not in fields:
            raise CannotVerify(f"{where}: {unknown('key', key, fields)}")
    for name, field in fields.items():
        if name not in value and field.default is field.default_factory:  # both are MISSING
            raise CannotVerify(f"{where}: the key {name!r} is missing")
    decoded = {key: _decode(_hints(kind)[key], item, f"{where}: {key}") for key, item in value.items()}
    try:
        return kind(**decoded)
    except ValueError as error:
        raise CannotVerify(f"{where}: {error}") from None


def encode(value: Any) -> Any:
    """Plain data for strict JSON: a float that is not finite becomes "inf", "-inf" or "nan"."""
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value

"""Reads users' files into dataclasses, with errors that name the key at fault, and writes them as strict JSON."""

from __future__ import annotations

import codecs
import dataclasses
import difflib
import json
import math
import os
import sys
import tomllib
import types
import typing
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from fkverify.errors import CannotVerify

T = TypeVar("T")
MOST_TOML_BYTES = 1 << 20
MOST_JSON_BYTES = 64 << 20
MOST_NESTING = 32

_hints = cache(typing.get_type_hints)
_KINDS = {float: "a number", int: "a whole number", str: "text", bool: "true or false", list: "a list", dict: "a table"}


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    known = sorted(known)
    close = difflib.get_close_matches(name, known, 1)
    return f"unknown {what} {name!r}; {f'did you mean {close[0]!r}? ' if close else ''}known: {', '.join(known)}"


def _read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise CannotVerify(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise CannotVerify(f"{path} is larger than the limit of {limit >> 20} MiB")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CannotVerify(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    if not text.strip():
        raise CannotVerify(f"{path} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [
        item
        for each in level
        if isinstance(each, dict | list)
        for item in (each.values() if isinstance(each, dict) else each)
    ]:
        depth += 1
    return depth


def _parse(path: Path, language: str, parse: Any, limit: int) -> Any:
    too_deep = CannotVerify(f"{path} is nested deeper than the limit of {MOST_NESTING} levels")
    try:
        value = parse(_read_text(path, limit))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CannotVerify(f"{path} is not valid {language}, or is cut off: {error}") from None
    if _depth(value) > MOST_NESTING:
        raise too_deep
    return value


def _lower_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_lower_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    lowered = {key.lower(): _lower_keys(item) for key, item in value.items()}
    if len(lowered) < len(value):
        raise ValueError(f"two of the keys {', '.join(value)} differ only in letter case")
    return lowered


def _load_toml(text: str) -> Any:
    # A key with thousands of dots takes the parser quadratic time.
    if any(line.partition("=")[0].partition("#")[0].count(".") > 8 * MOST_NESTING for line in text.split("\n")):
        raise RecursionError
    return _lower_keys(tomllib.loads(text))


def read_toml(path: Path) -> Any:
    """People type these files, so their keys may be in any letter case."""
    return _parse(path, "TOML", _load_toml, MOST_TOML_BYTES)


def read_json(path: Path) -> Any:
    return _parse(path, "JSON", json.loads, MOST_JSON_BYTES)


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
        fitting = [each for each in arguments if (typing.get_origin(each) or each) is type(value)]
        return _decode([*fitting, *arguments][0], value, where)
    if origin is float and (value in ("inf", "-inf", "nan") or (type(value) is int and abs(value) < 1e300)):
        return float(value)
    expected = dict if dataclasses.is_dataclass(kind) else origin
    if type(value) is not expected:
        raise CannotVerify(f"{where} must be {_KINDS[expected]}, not {repr(value)[:60]}")
    if origin is list:
        return [_decode(arguments[0], item, f"{where} {index}") for index, item in enumerate(value, 1)]
    if origin is dict:
        return {key: _decode(arguments[1], item, f"{where}: {key}") for key, item in value.items()}
    if not dataclasses.is_dataclass(kind):
        return value
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for key in value:
        if key not in fields:
            raise CannotVerify(f"{where}: {unknown('key', key, fields)}")
    for name, field in fields.items():
        if name not in value and field.default is field.default_factory:  # both are MISSING
            raise CannotVerify(f"{where}: the key {name!r} is missing")
    decoded = {key: _decode(_hints(origin)[key], item, f"{where}: {key}") for key, item in value.items()}
    try:
        return origin(**decoded)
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


def require_writable(path: Path) -> None:
    """Called before the work, so that a mistyped path does not cost a whole run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotVerify(f"cannot write {path}: {error.strerror}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CannotVerify(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'permission denied'}")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_bytes(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    require_writable(path)
    scratch = path.resolve().with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        if path.exists() and not path.is_file():  # a pipe or a terminal cannot be replaced
            sys.stdout.flush()
            path.write_bytes(data)
        else:
            scratch.write_bytes(data)
            scratch.replace(path.resolve())
    except OSError as error:
        scratch.unlink(missing_ok=True)
        raise CannotVerify(f"cannot write {path}: {error.strerror}") from None


def write_json(path: Path, value: Any) -> None:
    """One line for each entry of a top-level list, so that a stored run has readable diffs."""

    def lines(item: Any) -> str:
        if isinstance(item, list) and item:
            return "[\n" + ",\n".join(f"  {json.dumps(entry, allow_nan=False)}" for entry in item) + "\n ]"
        return json.dumps(item, allow_nan=False)

    write_text(path, "{\n" + ",\n".join(f' "{key}": {lines(item)}' for key, item in encode(value).items()) + "\n}\n")

"""Reads users' JSON and TOML files within limits, and writes files so that nobody sees a part of one."""

from __future__ import annotations

import codecs
import json
import os
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fkverify.errors import CannotVerify
from fkverify.records.files.codec import encode

# Far above any real file, and low enough that a wrong path, such as /dev/zero, fails at once.
MOST_TOML_BYTES = 1 << 20
MOST_JSON_BYTES = 64 << 20
MOST_NESTING = 32
# A key with thousands of dots takes the TOML parser quadratic time. They are counted before parsing, and so with the
# dots of an array's numbers or a quoted key: hence the margin.
_MOST_DOTS_IN_A_KEY = 8 * MOST_NESTING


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
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _depth(value: Any) -> int:
    """How deeply a value is nested. It goes level by level, since recursion would overflow on the files to refuse."""
    depth, level = 0, [value]
    while level := [child for parent in level for child in _children(parent)]:
        depth += 1
    return depth


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def _parse(path: Path, language: str, parse: Callable[[str], Any], limit: int, may_be_empty: bool = False) -> Any:
    text = _read_text(path, limit)
    if not (may_be_empty or text.strip()):
        raise CannotVerify(f"{path} is empty")
    too_deep = CannotVerify(f"{path} is nested deeper than the limit of {MOST_NESTING} levels")
    try:
        value = parse(text)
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
    keys = (line.partition("=")[0].partition("#")[0] for line in text.split("\n"))
    if any(key.count(".") > _MOST_DOTS_IN_A_KEY for key in keys):
        raise RecursionError
    return tomllib.loads(text)


def read_toml(path: Path, keeps_case: bool = False) -> Any:
    """A TOML file's table, with its keys in lower case, since people type them in any.

    `keeps_case` is for a file that is shared with other tools: its keys stay as they are, and it may be empty.
    """
    if keeps_case:
        return _parse(path, "TOML", _load_toml, MOST_TOML_BYTES, may_be_empty=True)
    return _parse(path, "TOML", lambda text: _lower_keys(_load_toml(text)), MOST_TOML_BYTES)


def read_json(path: Path) -> Any:
    return _parse(path, "JSON", json.loads, MOST_JSON_BYTES)


def require_known_format(data: object, path: Path, newest: int) -> None:
    """Refuses a file of a newer format. Call it first, since such a file may have keys that this release lacks."""
    found = data.get("format", newest) if isinstance(data, dict) else newest
    if type(found) is not int or found < 1:
        raise CannotVerify(f"{path}: format must be a whole number from 1 up, not {found!r}")
    if found > newest:
        raise CannotVerify(f"{path} has format {found!r}, and this fkverify reads up to format {newest}: upgrade it")


def require_writable(path: Path) -> None:
    """Refuses a path that cannot be written. Call it before the work, so that a typo does not cost a whole run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotVerify(f"cannot write {path}: {error.strerror}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CannotVerify(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'permission denied'}")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def write_bytes(path: Path, data: bytes) -> None:
    """Writes a file atomically: a reader sees the old file or the new one, never a part."""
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
    """Writes strict JSON with one line for each entry of a top-level list, so that a stored run has readable diffs."""

    def lines(item: Any) -> str:
        if isinstance(item, list) and item:
            return "[\n" + ",\n".join(f"  {json.dumps(entry, allow_nan=False)}" for entry in item) + "\n ]"
        return json.dumps(item, allow_nan=False)

    members = (f' "{key}": {lines(item)}' for key, item in encode(value).items())
    write_text(path, "{\n" + ",\n".join(members) + "\n}\n")

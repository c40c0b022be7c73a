"""Reads and writes a capture, which is a safetensors file.

Its tensors are named `<call>.<argument>`, or just `<argument>` if there is one call. Its metadata has `fkverify`: JSON
with `format`, `op` and `options`. A `.pt` file holds a dict with the same names.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fkverify.errors import CannotVerify
from fkverify.records.files import codec, disk

FORMAT = 1
_METADATA_KEY = "fkverify"
_LONGEST_CAUSE = 200  # characters of another library's error that a message quotes


@dataclass
class Header:
    format: int = FORMAT
    op: str = ""  # empty in a file that `capture` did not write
    options: dict[str, Any] = field(default_factory=dict)


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    header: Header


def is_option_value(value: object) -> bool:
    return isinstance(value, bool | int | float | str | None)


def as_option(value: Any) -> Any:
    """A tensor of one number becomes that number: safetensors holds only tensors, and so do a model's buffers."""
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex() else value


def write(path: Path, contents: Contents) -> None:
    header = json.dumps(codec.encode(contents.header))
    disk.write_bytes(path, safetensors.torch.save(contents.tensors, {_METADATA_KEY: header}))


def _load(path: Path) -> tuple[Any, Any]:
    """The file's entries and its header, neither of them checked yet."""
    if not path.is_file():
        raise CannotVerify(f"cannot read {path}: there is no such file")
    try:
        if path.suffix.lower() in (".pt", ".pth"):
            return torch.load(path, map_location="cpu", weights_only=True), {}
        with safetensors.safe_open(path, "pt") as file:
            entries = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return entries, json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
    except Exception as error:
        kind = "a .pt" if ".pt" in path.suffix else "a safetensors"
        why = "it holds more than tensors, or is damaged" if "weights_only" in str(error) else f"it is damaged: {error}"
        raise CannotVerify(f"cannot read {path} as {kind} file: {why[:_LONGEST_CAUSE]}") from None


def entries_of(path: Path) -> Any:
    """What the file holds, with its options if it is a capture of one call. A `.pt` file may hold a tuple."""
    entries, header = _load(path)
    return entries | header.get("options", {}) if isinstance(entries, dict) else entries


def _read(path: Path) -> Contents:
    entries, raw_header = _load(path)
    if not isinstance(entries, dict) or not all(isinstance(name, str) for name in entries):
        raise CannotVerify(f"{path} must hold a dict of tensors by name, and holds a {type(entries).__name__}")
    for name, value in entries.items():
        if not (isinstance(value, Tensor) or is_option_value(value)):
            raise CannotVerify(f"{path}: {name} must be a tensor, a number, text or None, not {type(value).__name__}")
    disk.require_known_format(raw_header, path, FORMAT)
    header = codec.decode(Header, raw_header, str(path))
    header.options |= {name: value for name, value in entries.items() if is_option_value(value)}
    tensors = {name: value.detach() for name, value in entries.items() if isinstance(value, Tensor)}
    return Contents(tensors, header)


_reader: ContextVar[Callable[[Path], Contents]] = ContextVar("reader", default=_read)


def read(path: Path) -> Contents:
    return _reader.get()(path)


@contextlib.contextmanager
def read_once() -> Iterator[None]:
    """Within this block the cases of one file share one reading of it."""
    token = _reader.set(functools.lru_cache(maxsize=1)(_read))
    try:
        yield
    finally:
        _reader.reset(token)

"""Reads from Triton's GPU IR how a tensor is dealt out to threads."""

from __future__ import annotations

import ast
import math
import re
from typing import Any, NamedTuple


class Owners(NamedTuple):
    """Along one axis: which bits of an element's index come from its register's number, its lane's and its warp's."""

    registers: tuple[int, ...]
    lanes: tuple[int, ...]
    warps: tuple[int, ...]


def _fields(text: str) -> dict[str, Any]:
    """A layout's fields that are numbers or lists of them."""
    return {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+) = (\d+|\[[\d\[\], ]*\])", text)}


def _bits(letter: str, count: int) -> str:
    return letter * (count.bit_length() - 1)


def _letters(kind: str, text: str, axis: int) -> str | None:
    """Who owns each bit of the index, from the lowest: r(egister), l(ane) or w(arp).

    Any further bits are the registers'.
    """
    fields = _fields(text)
    if kind not in ("blocked", "nvidia_mma", "amd_mfma"):
        return None
    warps, from_the_end = _bits("w", fields["warpsPerCTA"][axis]), len(fields["warpsPerCTA"]) - axis
    if kind == "blocked":
        return _bits("r", fields["sizePerThread"][axis]) + _bits("l", fields["threadsPerWarp"][axis]) + warps
    if from_the_end > 2:  # a batch
        return warps
    if kind == "nvidia_mma":
        width = fields["instrShape"][1] if fields["versionMajor"] == 3 else 8
        return ("rll" + _bits("r", width // 8) if from_the_end == 1 else "lllr") + warps
    is_across_lanes = (from_the_end == 1) != ("isTransposed = true" in text)
    if is_across_lanes:
        return _bits("l", fields["instrShape"][0]) + warps
    return ("rrlrr" if fields["instrShape"][0] == 32 else "rrll") + warps


def _kind_and_text(encoding: str, ttgir: str) -> tuple[str, str]:
    if alias := re.search(rf"(?m)^{re.escape(encoding)} = (.*)", ttgir):
        encoding = alias[1]
    match = re.fullmatch(r"#ttg\.(\w+)<\{(.*)\}>", encoding)
    return (match[1], match[2]) if match else ("", "")


def owners(encoding: str, axis: int, length: int, ttgir: str) -> Owners | None:
    """A layout's owners along one axis.

    `encoding` is a tensor type's, and may be an alias that `ttgir` defines. None if it is of an unknown kind.
    """
    kind, text = _kind_and_text(encoding, ttgir)
    if kind == "slice":
        removed = _fields(text.partition(",")[0])["dim"]
        return owners(text.partition("parent = ")[2], axis + (axis >= removed), length, ttgir)
    bits = length.bit_length() - 1
    if kind == "linear":
        bases = (_fields(text)[name] for name in ("register", "lane", "warp"))
        found = Owners(*(tuple(step[axis].bit_length() - 1 for step in steps if step[axis]) for steps in bases))
        return found if sorted(sum(found, ())) == list(range(bits)) else None
    if (letters := _letters(kind, text, axis)) is None:
        return None
    letters = letters.ljust(bits, "r")[:bits]
    return Owners(*(tuple(bit for bit, letter in enumerate(letters) if letter == owner) for owner in "rlw"))


def first_register_axis(encoding: str, shape: tuple[int, ...], ttgir: str) -> int:
    """The axis along which a thread's first two elements lie."""
    kind, text = _kind_and_text(encoding, ttgir)
    axes: list[int] = []
    if kind == "blocked":
        fields = _fields(text)
        axes = [axis for axis in fields["order"] if min(fields["sizePerThread"][axis], shape[axis]) > 1]
        axes += [axis for axis in fields["order"] if (found := owners(encoding, axis, shape[axis], ttgir)) and found[0]]
    elif kind == "linear":
        axes = [axis for step in _fields(text)["register"] for axis, size in enumerate(step) if size]
    return axes[0] if axes else len(shape) - 1


def owners_when_flat(encoding: str, shape: tuple[int, ...], ttgir: str) -> Owners | None:
    """The owners of a tensor that is flattened with every element left in its register.

    None unless its layout is blocked.
    """
    kind, text = _kind_and_text(encoding, ttgir)
    if kind != "blocked":
        return None
    # A thread's registers count through its neighbouring elements first, and then through the layout's repeats.
    fields, bits = _fields(text), {letter: list[int]() for letter in "rRlw"}
    for axis in fields["order"]:
        lowest, count = math.prod(shape[axis + 1 :]).bit_length() - 1, shape[axis].bit_length() - 1
        for bit, letter in enumerate(str(_letters(kind, text, axis)).ljust(count, "R")[:count], lowest):
            bits[letter].append(bit)
    return Owners(registers=(*bits["r"], *bits["R"]), lanes=tuple(bits["l"]), warps=tuple(bits["w"]))

"""Losses of precision, each made by changing one line of a Triton function."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fkverify.hooks.rewriting import rewritten

_APPROXIMATE_TANH = 'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)'
# (name, old text, new text), for every line that has the old text
_REPLACEMENTS = (
    ("TF32", '"ieee"', '"tf32"'),
    ("an approximate tanh", "libdevice.tanh(inner)", _APPROXIMATE_TANH),
    ("a variance in one pass", "tl.sum(centred * centred) / WIDTH", "tl.sum(values * values) / WIDTH - mean * mean"),
)
# (name, what becomes of an fp32 value), after every assignment
_DETOURS = (
    ("through bf16", "{}.to(tl.bfloat16).to(tl.float32)"),
    ("through subnormal fp16", "({} * 2.0**-20).to(tl.float16).to(tl.float32) * 2.0**20"),
)


@dataclass(frozen=True)
class Plant:
    name: str
    function: Any
    source: str
    file: str
    line: int
    text: str  # of the line, as it was

    def applied(self, callers: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        return rewritten(self.function, self.source, callers, {})


def _changes(source: str) -> Iterator[tuple[str, int, str]]:
    """Each possible change: its name, the index of a line, and that line's new text."""
    lines = source.splitlines()
    for at, line in enumerate(lines):
        yield from ((name, at, line.replace(old, new)) for name, old, new in _REPLACEMENTS if old in line)
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Assign(targets=[ast.Name(value)]) | ast.AugAssign(target=ast.Name(value)):
                statement = lines[node.lineno - 1][: node.end_col_offset]
                for name, detour in _DETOURS if node.lineno == node.end_lineno else ():
                    narrowed = f"{detour.format(value)} if {value}.dtype == tl.float32 else {value}"
                    yield name, node.lineno - 1, f"{statement}; {value} = {narrowed}"


def of(function: Any) -> Iterator[Plant]:
    written, start = inspect.getsourcelines(function.fn)
    start += next(at for at, line in enumerate(written) if line.startswith("def "))
    lines = function.src.splitlines()
    for name, at, new in _changes(function.src):
        source = "\n".join([*lines[:at], new, *lines[at + 1 :]])
        yield Plant(name, function, source, function.fn.__code__.co_filename, start + at, lines[at].strip())

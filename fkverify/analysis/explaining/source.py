"""The text of the source files that an account names."""

from __future__ import annotations

import ast
import linecache
from dataclasses import replace

from fkverify.emulation.core.sites import SourceLine
from fkverify.hooks.launches import FRONT_END
from fkverify.records.lines import Line

_MOST_AROUND = 100  # lines of a function to either side: a run file should stay small


def text_at(place: SourceLine) -> str:
    return linecache.getline(place.file, place.line).strip()


def _function_around(line: Line) -> range:
    """The lines of the function that holds it. Outside any, or in a file that no longer parses, the line alone."""
    try:
        with FRONT_END:
            tree = ast.parse("".join(linecache.getlines(line.file)))
    except SyntaxError:
        return range(line.line, line.line + 1)
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    spans = [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in functions]
    span = min((span for span in spans if line.line in span), key=len, default=range(line.line, line.line + 1))
    return range(max(span.start, line.line - _MOST_AROUND), min(span.stop, line.line + _MOST_AROUND + 1))


def with_functions(lines: list[Line]) -> list[Line]:
    """Gives each the source of its function, unless an earlier one has it."""
    given: list[Line] = []
    for line in lines:
        is_shown = any(
            each.file == line.file and 0 <= line.line - each.source_start < len(each.source) for each in given
        )
        if line.text and not is_shown:
            span = _function_around(line)
            source = [linecache.getline(line.file, number).rstrip() for number in span]
            line = replace(line, source=source, source_start=span.start)
        given.append(line)
    return given

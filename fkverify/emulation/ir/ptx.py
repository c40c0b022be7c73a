"""Parses PTX, inline or a whole module, as far as running its arithmetic needs. Scopes and declarations are dropped."""

from __future__ import annotations

import itertools
import operator
import re
from dataclasses import dataclass, field

_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/|^\s*\.(?:loc|file)\s.*", re.MULTILINE)
_LABEL = re.compile(r"[\s{}]*([\w$]+):(?!:)")
_STATEMENT = re.compile(r"(?:@(!?[\w%$]+)\s+)?([\w.:]+)(.*)", re.DOTALL)  # @guard opcode operands
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)[^,]*|[^,]+")
# The head of a definition, with its name and parameters, up to the brace that opens its body.
_FUNCTION = re.compile(r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\(([^)]*)\)[^;{]*\{")
_TABLE = re.compile(r"\.global .* \.b8 ([\w$]+)\[(\d+)\] = \{([^}]*)\}")


@dataclass(frozen=True)
class Statement:
    opcode: str
    operands: tuple[str, ...]  # without spaces
    guard: str = ""  # a predicate, perhaps after a "!"


@dataclass
class Routine:
    parameters: list[str] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # the index of the statement that follows each


@dataclass
class Module:
    routines: dict[str, Routine]
    tables: dict[str, bytes]  # the constants in global memory


def parse_routine(text: str) -> Routine:
    routine = Routine()
    for source in _COMMENT.sub("", text).split(";"):
        while label := _LABEL.match(source):
            routine.labels[label[1]], source = len(routine.statements), source[label.end() :]
        source = source.lstrip("{} \t\r\n")
        if source and source[0] != ".":
            match = _STATEMENT.fullmatch(source)
            guard, opcode, operands = match.groups("") if match else ("", source, "")
            routine.statements.append(Statement(opcode, tuple(_OPERAND.findall("".join(operands.split()))), guard))
    return routine


def _up_to_its_end(body: str) -> str:
    """`body` starts just inside a brace."""
    depths = itertools.accumulate((letter == "{") - (letter == "}") for letter in body)
    return body[: operator.indexOf(depths, -1)]


def parse(text: str) -> Module:
    module, text = Module({}, {}), _COMMENT.sub("", text)
    for head in _FUNCTION.finditer(text):
        name, parameters = head.groups()
        module.routines[name] = parse_routine(_up_to_its_end(text[head.end() :]))
        module.routines[name].parameters = re.findall(r"\w+_param_\d+", parameters)
    for name, size, items in _TABLE.findall(text):
        module.tables[name] = bytes(map(int, items.split(","))).ljust(int(size), b"\0")
    return module

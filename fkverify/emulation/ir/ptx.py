"""The parser of PTX. It keeps a module's functions, variables and source lines, and gives no meaning to an opcode."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fkverify.errors import EmulationUnsupported

Frames = tuple[tuple[str, int], ...]  # the files and lines of a chain of inlined calls, the innermost first

_NAME = r"[\w$%]+"
# What a text is cut into. The directives that have no semicolon end with their line.
_PIECE = re.compile(
    rf"""\s*(?:
      (?P<position>\.(?:loc|file)\s[^\n]*)
    | (?P<ignored>//[^\n]*|/\*.*?\*/|;|\.(?:version|target|address_size)\s[^\n]*|\.section\s[^{{]*\{{[^}}]*\}})
    | (?P<brace>[{{}}])
    | (?P<label>{_NAME})\s*:(?!:)
    | (?P<function>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b(?://[^\n]*|[^;{{])*+)
    | (?P<statement>(?:[^;/"]++|"[^"]*"|//[^\n]*|/\*.*?\*/|/)++)
    )""",
    re.VERBOSE | re.DOTALL,
)
# CuTe DSL numbers the lines of inline assembly on from its statement's line, as if they stood in the source.
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm\n(?:(?![ \t]*// (?:begin|end) inline asm).*\n)*+")
_LOC = re.compile(r"^[ \t]*\.loc[ \t].*", re.MULTILINE)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_INSTRUCTION = re.compile(rf"(?:@\s*(!?)\s*({_NAME})\s+)?([a-z][\w.]*(?:::[\w.]+)*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)[^,]*|[^,]+")
_HEAD = re.compile(
    rf".*?\.(entry|func)\s*(?:\.attribute\(.*?\)\s*)?(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?(.*)", re.S
)
_DECLARATION = re.compile(r"((?:\.[\w:]+(?:\([^)]*\))?\s*(?:\d+\s+)?)+)([^=]*)(?:=(.*))?", re.DOTALL)
_DECLARED = re.compile(rf"\s*({_NAME})\s*(<\s*\d+\s*>)?((?:\s*\[\s*\d*\s*\])*)\s*")
_SPACES = ("reg", "param", "local", "shared", "global", "const")
_TYPE = re.compile(r"pred|(?:[bsuf]|bf)(\d+)(x2)?")


class Variable(NamedTuple):
    name: str
    space: str  # one of `_SPACES`
    type: str
    bits: int  # of one element
    length: int  # in elements; 0 where the launch decides it
    alignment: int
    initial: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.bits // 8 * self.length


@dataclass(eq=False)
class Scope:
    """The names that are declared between two braces."""

    parent: Scope | None = None
    variables: dict[str, Variable] = field(default_factory=dict)  # `%r<9>` is kept as "%r<"
    labels: dict[str, int] = field(default_factory=dict)  # the index of the statement that follows each
    branch_tables: dict[str, list[str]] = field(default_factory=dict)

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def find(self, name: str) -> tuple[Scope, Variable] | None:
        family = f"{name.rstrip('0123456789')}<"
        for scope in self.outwards():
            if variable := scope.variables.get(name) or scope.variables.get(family):
                return scope, variable
        return None


class Statement(NamedTuple):
    opcode: str
    operands: tuple[str, ...]  # without spaces
    guard: str  # a predicate, perhaps after a "!"
    scope: Scope
    frames: Frames
    line: int  # in the PTX


@dataclass(eq=False)
class PtxFunction:
    name: str
    is_kernel: bool
    scope: Scope
    parameters: list[Variable]
    returned: list[Variable]
    directives: dict[str, tuple[int, ...]]  # such as "maxntid"
    statements: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class PtxModule:
    scope: Scope = field(default_factory=Scope)
    functions: dict[str, PtxFunction] = field(default_factory=dict)  # those that have a body


class SourceLines:
    """Follows the `.loc` directives of an assembly text. AMD's has the same ones."""

    def __init__(self, text: str) -> None:
        declared = re.findall(r'\.file\s+(\d+)\s+((?:"[^"]*"[ \t]*)+)', text)
        self._files = {number: os.path.join(*re.findall(r'"([^"]*)"', parts)) for number, parts in declared}
        self._by_name = {os.path.basename(path): path for path in self._files.values()}
        self._chains: dict[tuple[str, ...], Frames] = {}  # by file, line and column
        self.frames: Frames = ()

    def read(self, directive: str) -> None:
        if not (position := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)\s*(\d*)", directive)):
            return
        if commented := re.findall(r"@\[ (.+?):(\d+)", directive):
            callers = tuple((self._by_name.get(os.path.basename(path), path), int(line)) for path, line in commented)
        elif call := re.search(r"inlined_at\s+(\d+)\s+(\d+)\s+(\d+)", directive):
            callers = self._chains.get(call.groups(), ((self._files.get(call[1], ""), int(call[2])),))
        else:
            callers = ()
        chain = ((self._files.get(position[1], ""), int(position[2])), *callers)
        self._chains[position.groups()] = chain = tuple(frame for frame in chain if frame[1])
        if position[2] != "0":  # line 0 is the compiler's own code, which goes with the line before it
            self.frames = chain


def items(operand: str) -> list[str]:
    """The parts of a vector in braces, a list in parentheses or an address in brackets."""
    return _OPERAND.findall(operand[1:-1]) if operand[0] in "{([" else [operand]


class _Parser:
    def __init__(self, text: str) -> None:
        self.module, self._text, self._lines = PtxModule(), text, SourceLines(text)
        self._scope, self._line = self.module.scope, 1
        self._function: PtxFunction | None = None
        self._label = ""

    def _malformed(self, what: str) -> EmulationUnsupported:
        return EmulationUnsupported(f"cannot read line {self._line} of the PTX: `{' '.join(what.split())[:120]}`")

    def _variables(self, text: str) -> list[Variable]:
        if not (match := _DECLARATION.fullmatch(text.strip())):
            raise self._malformed(text)
        words = re.findall(r"\.([\w:]+)", match[1])
        space = next((word.partition(":")[0] for word in words if word.partition(":")[0] in _SPACES), None)
        kind = next(filter(None, map(_TYPE.fullmatch, words)), None)
        if not (space and kind):
            raise self._malformed(text)
        bits = int(kind[1] or 1) * (2 if kind[2] else 1)
        width = next((int(word[1:]) for word in words if word in ("v2", "v4", "v8")), 1)
        # After `.ptr`, an alignment is that of what is pointed to.
        aligned = re.search(r"\.align\s+(\d+)", match[1].partition(".ptr")[0])
        alignment = max(1, int(aligned[1]) if aligned else bits // 8 * width)
        initial = tuple(re.findall(r"[^{},\s]+", match[3] or ""))
        variables = []
        for declared in map(_DECLARED.fullmatch, match[2].split(",")):
            if not declared:
                raise self._malformed(text)
            count = width
            for size in re.findall(r"\[\s*(\d*)", declared[3]):
                count *= int(size) if size else len(initial)
            name = declared[1] + "<" * bool(declared[2])
            variables.append(Variable(name, space, kind[0], bits, count, alignment, initial))
        return variables

    def _begin_function(self, head: str) -> None:
        if not (match := _HEAD.fullmatch(head)):
            raise self._malformed(head)
        if self._scope.parent:  # inline assembly declares what it calls
            return
        kind, returned, name, parameters, rest = match.groups("")
        lists = [[self._variables(one)[0] for one in text.split(",") if one.strip()] for text in (parameters, returned)]
        scope = Scope(self._scope, {variable.name: variable for each in lists for variable in each})
        found = re.findall(r"\.(\w+)([\d\s,]*)", rest)
        directives = {word: tuple(map(int, re.findall(r"\d+", numbers))) for word, numbers in found}
        self._function = PtxFunction(name, kind == "entry", scope, lists[0], lists[1], directives)
        self._lines.frames = ()

    def _brace(self, brace: str) -> None:
        if not self._function or (brace == "}" and not self._scope.parent):
            raise self._malformed(brace)
        if brace == "}":
            self._scope = self._scope.parent or self._scope
        elif self._scope.parent:
            self._scope = Scope(self._scope)
        else:
            self._scope, self.module.functions[self._function.name] = self._function.scope, self._function

    def _statement(self, text: str) -> None:
        if text.startswith(".branchtargets"):
            self._scope.branch_tables[self._label] = re.findall(_NAME, text)[1:]
        elif text.startswith((".pragma", ".alias", ".callprototype", ".calltargets")):
            pass
        elif text.startswith("."):
            self._scope.variables.update((variable.name, variable) for variable in self._variables(text))
        elif (match := _INSTRUCTION.fullmatch(text)) and self._function and self._scope.parent:
            negation, guard, opcode, rest = match.groups("")
            operands = tuple(_OPERAND.findall("".join(rest.split())))
            statement = Statement(opcode, operands, negation + guard, self._scope, self._lines.frames, self._line)
            self._function.statements.append(statement)
        else:
            raise self._malformed(text)

    def parse(self) -> PtxModule:
        counted, is_in_assembly = 0, False
        for piece in _PIECE.finditer(self._text):
            kind = str(piece.lastgroup)
            self._line += self._text.count("\n", counted, piece.start(kind))
            counted, text = piece.start(kind), piece[kind]
            if kind == "statement":
                if text := (_COMMENT.sub("", text) if "/" in text else text).strip():
                    self._statement(text)
            elif kind == "ignored" and text.endswith(" inline asm"):
                is_in_assembly = "begin" in text
            elif kind == "position" and not is_in_assembly:  # there, LLVM adds the number of the assembly's own line
                self._lines.read(text)
            elif kind == "label" and self._function:
                self._label, self._scope.labels[text] = text, len(self._function.statements)
            elif kind == "brace":
                self._brace(text)
            elif kind == "function":
                self._begin_function(_COMMENT.sub("", text))
        if self._scope.parent:
            raise self._malformed("the end of the text, inside a function")
        return self.module


def parse(text: str) -> PtxModule:
    return _Parser(_INLINE_ASSEMBLY.sub(lambda block: _LOC.sub("", block[0]), text.rstrip("\0"))).parse()

"""Parses the text of a Triton IR module, as far as running and auditing it need.

The text is full of the author's words: values are named after variables, and strings hold messages, paths and PTX. So
each line is taken apart once, here, with those words masked, and nothing else searches it.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache

from fkverify.errors import EmulationUnsupported

_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")  # %x, or %x#1 for one of several results
_STRING = re.compile(r'"[^"]*"')
# A tensor's sizes and element, or else a scalar's type.
_TYPE = re.compile(r"tensor<((?:\d+x)*)(!tt\.ptr<\w+>|\w+)>|(!tt\.ptr<\w+>|\bb?f\d\w*|\bi\d+\b)")
_BINDING = re.compile(r"(%[\w.$-]+) = ")  # in a loop's header
_SYMBOL = re.compile(r'@("[^"]*"|[\w.$-]+)')
# A name, and then a string, an array's items or a word.
_ATTRIBUTE = re.compile(r'(?<![\w.])([\w.]+) = (?:("[^"]*")|array<\w+: ([^>]*)>|([\w-]+))')
_HINT = re.compile(r"tt\.(divisibility|contiguity|constancy) = dense<\[?([\d, ]+)\]?> : tensor<(\d+)xi32>")
_SUCCESSOR = re.compile(r"(\^\w+)(?:\(([^:]*):)?")  # ^label(%values : types)
_OPERATION = re.compile(r'(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)"?(.*)')  # %results = dialect.name rest


@dataclass(frozen=True)
class Type:
    element: str  # "f32", "i1", "!tt.ptr<bf16>", ...
    shape: tuple[int, ...] = ()

    @property
    def pointee(self) -> str | None:
        return self.element[len("!tt.ptr<") : -1] if self.element.startswith("!tt.ptr") else None


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # all that follows the name, for messages only
    types: list[Type]  # those written after the colon, in order
    location: str = ""
    regions: list[Region] = field(default_factory=list)
    bound: list[str] = field(default_factory=list)  # the values that a loop's header defines
    dead: list[str] = field(default_factory=list)  # values that nothing later reads; `emulation.passes` finds them
    attributes: dict[str, str] = field(default_factory=dict)
    keyword: str = ""  # the first word after the name: a predicate, an axis or a constant
    string: str = ""  # the first quoted text: a message or PTX
    callee: str = ""
    successors: list[tuple[str, list[str]]] = field(default_factory=list)  # a branch's labels, each with its values
    hints: dict[str, tuple[int, ...]] = field(default_factory=dict)  # what its author promises, for each axis

    def attribute(self, name: str, default: str | None = None) -> str:
        value = self.attributes.get(name, default)
        if value is None:
            raise EmulationUnsupported(f"emulation cannot read `{name}` in `{self.name}{self.text}`")
        return value

    def operand_types(self) -> list[Type]:
        """The IR lists them before the result's, or else gives one type for all."""
        count = len(self.operands)
        return self.types[:count] if len(self.types) > count else self.types[:1] * count

    def on_scalars(self) -> str:
        """The text of an elementwise operation, with scalars named `%0` and so on for its operands."""
        numbers = itertools.count()
        text = _VALUE.sub(lambda _: f"%{next(numbers)}", self.text)
        return self.name + re.sub(r"tensor<(?:\d+x)*(\w+)>", r"\1", text)


@dataclass
class Block:
    parameters: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


Region = dict[str, Block]  # by label, the entry first


def entry(region: Region) -> Block:
    return next(iter(region.values()))


def walk(region: Region) -> Iterator[Operation]:
    for block in region.values():
        for operation in block.operations:
            yield operation
            for inner in operation.regions:
                yield from walk(inner)


@dataclass
class Module:
    kernel: str  # the name of its one public function
    parameter_types: list[Type]
    functions: dict[str, Region]
    locations: dict[str, str]  # what each `#loc` alias stands for
    _known_lines: dict[str, list[tuple[str, int]]] = field(default_factory=dict, repr=False, compare=False)

    def operations(self) -> Iterator[Operation]:
        for region in self.functions.values():
            yield from walk(region)

    def collectives(self) -> list[Operation]:
        return [op for op in self.operations() if op.name in ("tt.reduce", "tt.scan")]

    def largest_tensor(self) -> int:
        return max((math.prod(kind.shape) for op in self.operations() for kind in op.types), default=1)

    def source_lines(self, operation: Operation) -> list[tuple[str, int]]:
        """Where an operation was written: the innermost call first."""
        return list(self._lines(operation.location))

    def _lines(self, location: str) -> list[tuple[str, int]]:
        if location not in self._known_lines:
            self._known_lines[location] = list(self._read_lines(location))
        return self._known_lines[location]

    def _read_lines(self, location: str) -> Iterator[tuple[str, int]]:
        """The source lines of a location.

        Of operations that the compiler has folded into one, the first stands for all.
        """
        location = re.sub(r"fused\[(#loc\d*)(, #loc\d*)*\]", r"\1", location)
        for quoted, line, alias in re.findall(r'("[^"]*")(?::(\d+):\d+)?|(#loc\d*)', location):
            if alias:
                yield from self._lines(self.locations.get(alias, ""))
            elif line:
                yield _unquoted(quoted), int(line)

    def where(self, operation: Operation) -> str:
        lines = [f"{path}:{line}" for path, line in self.source_lines(operation)]
        return ", called from ".join(lines) or self.kernel


@cache
def _types(text: str) -> list[Type]:
    return [
        Type(scalar or element, tuple(int(size) for size in sizes.split("x")[:-1]))
        for sizes, element, scalar in _TYPE.findall(text)
    ]


def _unquoted(string: str) -> str:
    """The IR writes a backslash twice, and any unusual byte as a backslash and two hexadecimal digits."""

    def unescape(escape: re.Match[bytes]) -> bytes:
        return b"\\" if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())

    return re.sub(rb"\\(\\|[0-9A-F]{2})", unescape, string[1:-1].encode()).decode(errors="replace")


def _without_strings(text: str) -> str:
    """The text with its strings blanked, so that a place in it is the same place in `text`."""
    return _STRING.sub(lambda string: '"' + " " * (len(string[0]) - 2) + '"', text)


def _without_names(text: str) -> str:
    """The text with only the IR's own words left, each in its place."""
    return re.sub(r"(?<=[%@])[\w.$#-]+", lambda name: "?" * len(name[0]), _without_strings(text))


def _attributes(text: str) -> dict[str, str]:
    attributes = {}
    for match in _ATTRIBUTE.finditer(_without_names(text)):
        name, masked_string, items, word = match.groups()
        attributes[name] = _unquoted(text[match.start(2) : match.end(2)]) if masked_string else items or word or ""
    return attributes


def _hints(text: str) -> dict[str, tuple[int, ...]]:
    """An operation's hints, such as "divisibility", from `tl.multiple_of`. One number stands for all the axes."""
    hints = {}
    for name, listed, axes in _HINT.findall(text):
        numbers = tuple(map(int, listed.split(",")))
        hints[name] = numbers * int(axes) if len(numbers) == 1 else numbers
    return hints


def _split_location(line: str) -> tuple[str, str]:
    """Cuts the trailing `loc(...)` off a line."""
    start = (_without_strings(line) if '"' in line else line).rfind(" loc(")
    return (line, "") if start < 0 or line.endswith("{") else (line[:start], line[start + 4 :])


@lru_cache(maxsize=1 << 15)
def _operation(line: str) -> Operation:
    """A kernel's variants have most of their lines in common, so the result is shared. Copy it before changing it."""
    match = _OPERATION.fullmatch(line)
    if not match:
        raise EmulationUnsupported(f"emulation cannot read this line of Triton IR: {line}")
    defined, name, text = match.groups()
    results: list[str] = []
    for result in defined.split(", ") if defined else []:
        stem, _, count = result.partition(":")  # %x:2 defines %x#0 and %x#1
        results += [f"{stem}#{index}" for index in range(int(count))] if count else [stem]
    code = _without_strings(text)
    syntax = re.sub(r"\{[^{}]*\}", "", _without_names(text))  # nor the attributes in braces
    string, symbol = _STRING.search(text), _SYMBOL.search(code)
    return Operation(
        name=name,
        results=results,
        operands=_VALUE.findall(_BINDING.sub("", code)),
        text=text,
        types=_types(syntax.partition(" : " if " : " in syntax else "->")[2]),
        bound=_BINDING.findall(code),
        attributes=_attributes(text),
        keyword=next(iter(syntax.split()), "").rstrip(","),
        string=_unquoted(string[0]) if string else "",
        callee=text[symbol.start(1) : symbol.end(1)] if symbol else "",
        successors=[(label, _VALUE.findall(passed)) for label, passed in _SUCCESSOR.findall(code)],
        hints=_hints(code),
    )


def _parse_regions(lines: Iterator[str], owner: Operation) -> None:
    """Reads the lines after an opening brace, up to the brace that closes the operation."""
    block = Block()
    region: Region = {"": block}  # the entry needs no label
    owner.regions.append(region)
    for full_line in lines:
        line, location = _split_location(full_line)
        if line.startswith("^"):  # a label starts a block
            if not block.operations and "" in region:
                del region[""]
            block = Block(re.findall(r"(%[\w.$-]+):", _without_strings(full_line)))
            region[re.split(r"[(:]", line)[0]] = block
        elif line.startswith("}"):
            if line.endswith("{"):  # its next region, as in `} else {`
                _parse_regions(lines, owner)
            else:
                owner.types, owner.location = owner.types or _types(_HINT.sub("", line)), location
                owner.hints = _hints(line)
            return
        else:
            operation = Operation(**vars(_operation(line)))
            operation.location, operation.regions = location, []
            block.operations.append(operation)
            if line.endswith("{"):
                _parse_regions(lines, operation)


def parse(text: str) -> Module:
    locations = dict(re.findall(r"(?m)^(#loc\d*) = loc(.*)$", text))
    module = Module(kernel="", parameter_types=[], functions={}, locations=locations)
    lines = (line.strip() for line in text.splitlines())
    for line in lines:
        if header := re.match(r'tt\.func (\w+) @("[^"]*"|[^(]+)\((.*)', line):
            visibility, name, signature = header.groups()
            parameters = re.findall(r"(%[\w.$-]+): (\S+)", _without_strings(signature))
            function = Operation(name="tt.func", results=[], operands=[], text="", types=[])
            _parse_regions(lines, function)
            body = module.functions[name] = function.regions[0]
            entry(body).parameters = [value for value, _ in parameters]
            if visibility == "public":
                module.kernel = name
                # A tensor descriptor's type may hold no element type that is spelled on its own.
                module.parameter_types = [next(iter(_types(kind)), Type(kind)) for _, kind in parameters]
    return module

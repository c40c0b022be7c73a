"""Parses the text of a Triton IR module, as far as running it needs.

The text is full of the author's words: values are named after variables, and strings hold messages, paths and PTX. So
each line is taken apart once, here, with those words masked, and nothing else searches it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from fkverify.errors import EmulationUnsupported

_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_STRING = re.compile(r'"[^"]*"')
_TYPE = re.compile(r"tensor<((?:\d+x)*)(!tt\.ptr<\w+>|\w+)>|(!tt\.ptr<\w+>|\bb?f\d\w*|\bi\d+\b)")
_BINDING = re.compile(r"(%[\w.$-]+) = ")
_SYMBOL = re.compile(r'@("[^"]*"|[\w.$-]+)')
_ATTRIBUTE = re.compile(r'(?<![\w.])([\w.]+) = (?:("[^"]*")|array<\w+: ([^>]*)>|([\w-]+))')
_SUCCESSOR = re.compile(r"(\^\w+)(?:\(([^:]*):)?")
_OPERATION = re.compile(r'(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)"?(.*)')


@dataclass(frozen=True)
class Type:
    element: str  # "f32", "i1", "!tt.ptr<bf16>", ...
    shape: tuple[int, ...] = ()

    @property
    def pointee(self) -> str | None:
        return self.element[8:-1] if self.element.startswith("!tt.ptr") else None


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
    dead: list[str] = field(default_factory=list)  # values of this block that nothing later reads
    attributes: dict[str, str] = field(default_factory=dict)
    keyword: str = ""  # the first word after the name: a predicate, an axis or a constant
    string: str = ""  # the first quoted text: a message or PTX
    callee: str = ""
    successors: list[tuple[str, list[str]]] = field(default_factory=list)  # a branch's labels, each with its values

    def attribute(self, name: str, default: str | None = None) -> str:
        value = self.attributes.get(name, default)
        if value is None:
            raise EmulationUnsupported(f"emulation cannot read `{name}` in `{self.name}{self.text}`")
        return value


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
    kernel: str
    parameter_types: list[Type]
    functions: dict[str, Region]
    locations: dict[str, str]

    def operations(self) -> Iterator[Operation]:
        for region in self.functions.values():
            yield from walk(region)

    def largest_tensor(self) -> int:
        return max((math.prod(t.shape) for op in self.operations() for t in op.types), default=1)

    def source_lines(self, operation: Operation) -> list[tuple[str, int]]:
        """Where an operation was written: the innermost call first."""
        return list(self._lines(operation.location))

    def _lines(self, location: str) -> Iterator[tuple[str, int]]:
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
    def unescape(escape: re.Match[bytes]) -> bytes:
        return b"\\" if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())

    return re.sub(rb"\\(\\|[0-9A-F]{2})", unescape, string[1:-1].encode()).decode(errors="replace")


def _without_strings(text: str) -> str:
    """Of the same length, so that a place in it is the same place in `text`."""
    return _STRING.sub(lambda string: '"' + " " * (len(string[0]) - 2) + '"', text)


def _without_names(text: str) -> str:
    """Only the IR's own words are left, each in its place."""
    return re.sub(r"(?<=[%@])[\w.$#-]+", lambda name: "?" * len(name[0]), _without_strings(text))


def _attributes(text: str) -> dict[str, str]:
    return {
        match[1]: _unquoted(text[match.start(2) : match.end(2)]) if match[2] else match[3] or match[4] or ""
        for match in _ATTRIBUTE.finditer(_without_names(text))
    }


def _split_location(line: str) -> tuple[str, str]:
    """Cuts the trailing `loc(...)` off a line."""
    masked = _without_strings(line)
    start = masked.rfind(" loc(")
    return (line, "") if start < 0 or line.endswith("{") else (line[:start], line[start + 4 :])


def _operation(line: str) -> Operation:
    match = _OPERATION.fullmatch(line)
    if not match:
        raise EmulationUnsupported(f"emulation cannot read this line of Triton IR: {line}")
    defined, name, text = match.groups()
    results: list[str] = []
    for result in defined.split(", ") if defined else []:
        stem, _, count = result.partition(":")
        results += [f"{stem}#{index}" for index in range(int(count))] if count else [stem]
    code = _without_strings(text)
    syntax = re.sub(r"\{[^{}]*\}", "", _without_names(text))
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
    )


def _mark_dead_values(region: Region) -> None:
    """Lets the machine drop each tensor after its last use, which keeps a batch of programs in the cache."""
    for block in region.values():
        others = {label: other for label, other in region.items() if other is not block}
        live = {name for operation in walk(others) for name in operation.operands}
        local = {name for operation in block.operations for name in operation.results}
        for operation in reversed(block.operations):
            used = set(operation.operands)
            for inner in operation.regions:
                _mark_dead_values(inner)
                used.update(name for nested in walk(inner) for name in nested.operands)
            operation.dead = list((used & local) - live)
            live |= used


def _contract(block: Block) -> None:
    """Turns `x * y + z` into one fused multiply-add, as the GPU's compiler does."""
    products = {op.results[0]: op for op in block.operations if op.name == "arith.mulf"}
    for op in block.operations:
        if op.name in ("arith.addf", "arith.subf"):
            left, right = op.operands
            subtracts = op.name == "arith.subf"
            if left in products:
                op.name, op.operands = "fused.sub" if subtracts else "math.fma", [*products[left].operands, right]
            elif right in products:
                op.name, op.operands = "fused.negated" if subtracts else "math.fma", [*products[right].operands, left]
        for region in op.regions:
            for inner in region.values():
                _contract(inner)


def _parse_regions(lines: Iterator[str], owner: Operation) -> None:
    """Reads the lines after an opening brace, up to the brace that closes the operation."""
    region: Region = {"": (block := Block())}
    owner.regions.append(region)
    for full_line in lines:
        line, location = _split_location(full_line)
        if line.startswith("^"):
            if not block.operations and "" in region:
                del region[""]
            block = Block(re.findall(r"(%[\w.$-]+):", _without_strings(full_line)))
            region[re.split(r"[(:]", line)[0]] = block
        elif line.startswith("}"):
            if line.endswith("{"):
                _parse_regions(lines, owner)
            else:
                owner.types, owner.location = owner.types or _types(line), location
            return
        else:
            operation = _operation(line)
            operation.location = location
            block.operations.append(operation)
            if line.endswith("{"):
                _parse_regions(lines, operation)


def parse(text: str, contract: bool = False) -> Module:
    module = Module("", [], {}, dict(re.findall(r"(?m)^(#loc\d*) = loc(.*)$", text)))
    lines = (line.strip() for line in text.splitlines())
    for line in lines:
        if header := re.match(r'tt\.func (\w+) @("[^"]*"|[^(]+)\((.*)', line):
            parameters = re.findall(r"(%[\w.$-]+): (\S+)", _without_strings(header[3]))
            function = Operation("tt.func", [], [], "", [])
            _parse_regions(lines, function)
            body = module.functions[header[2]] = function.regions[0]
            entry(body).parameters = [name for name, _ in parameters]
            if header[1] == "public":
                # A tensor descriptor's type may hold no element type that is spelled on its own.
                kinds = [next(iter(_types(kind)), Type(kind)) for _, kind in parameters]
                module.kernel, module.parameter_types = header[2], kinds
            for block in body.values() if contract else ():
                _contract(block)
            _mark_dead_values(body)
    return module

"""Finds the products that ptxas fuses into sums. The rules were read off the machine code that ptxas 13.0 writes.

Neither instruction may name a rounding, both lie in one basic block, and sums are the product's only live uses. It is
followed through copies and negations. An approximate quotient ends in a product, and counts as one.

ptxas also unrolls short loops, and may then fuse otherwise in each turn. That is not modelled.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fkverify.emulation.ir.ptx import PtxFunction, Statement

_FUSABLE = re.compile(r"(mul|add|sub|div\.approx|div\.full)((?:\.ftz)?)((?:\.sat)?)\.(f32|f64|b?f16(?:x2)?|f32x2)")
_COPY = re.compile(r"(mov|neg)(?:\.ftz)?\.(?:[bf]|bf)(?:16|32|64)(?:x2)?")
_ARITHMETIC = re.compile(r"(mov|neg|abs|add|sub|mul|div|fma|min|max|setp|selp|cvt)\.(?!cc)")
_NAME = re.compile(r"[%\w$]+")
_WITHOUT_A_RESULT = ("bra", "brx", "call", "bar.sync")  # besides those that start with an address
_Key = tuple[object, str]  # a register: its scope and its name
_Registers = tuple[list[_Key], list[_Key]]  # that a statement reads, and that it writes


class Fusion(NamedTuple):
    product: int  # the index of its statement
    opcode: str  # that takes its two factors, and then the addend
    addend: str
    is_negated: bool  # the product


class _Use(NamedTuple):
    sum: int
    side: int  # which operand
    is_negated: bool


@dataclass(eq=False)
class _Candidate:
    at: int
    form: re.Match[str]
    uses: list[_Use] = field(default_factory=list)
    has_other_uses: bool = False


def _key(statement: Statement, name: str) -> _Key:
    found = statement.scope.find(name)
    return found and found[0], name


def _read_and_written(statement: Statement) -> _Registers:
    first = int(not statement.opcode.startswith(_WITHOUT_A_RESULT) and not "".join(statement.operands).startswith("["))
    texts = ",".join((*statement.operands[first:], statement.guard or "")), ",".join(statement.operands[:first])
    read, written = ([_key(statement, name) for name in _NAME.findall(text) if not name[0].isdigit()] for text in texts)
    return read + written * (bool(statement.guard) or "mma" in statement.opcode), written


def with_literal_divisors(function: PtxFunction) -> PtxFunction:
    """ptxas sees through a register that only ever holds one literal, and works out its reciprocal itself."""
    statements = function.statements
    divisions = [at for at, each in enumerate(statements) if each.opcode.startswith(("div.approx", "div.full"))]
    names = {statements[at].operands[-1] for at in divisions}
    writers = defaultdict[_Key, list[Statement]](list)
    for each in statements if names else ():
        if each.operands and not names.isdisjoint(_NAME.findall(each.operands[0])):
            for key in _read_and_written(each)[1]:
                writers[key].append(each)
    statements = list(statements)
    for at in divisions:
        *others, divisor = (division := statements[at]).operands
        match writers[_key(division, divisor)]:
            case [Statement("mov.b32" | "mov.f32", (_, literal), "")] if literal.startswith(("0f", "0F")):
                statements[at] = division._replace(operands=(*others, literal))
    return replace(function, statements=statements)


def _goal(statement: Statement) -> int:
    """Of a branch."""
    goals = (scope.labels.get(statement.operands[-1]) for scope in statement.scope.outwards())
    return next((goal for goal in goals if goal is not None), 0)


def _basic_blocks(function: PtxFunction) -> dict[range, set[int]]:
    """Each with the starts of those that may follow it."""
    statements, starts = function.statements, {0, len(function.statements)}
    for at, statement in enumerate(statements):
        if statement.opcode.startswith("bra"):
            starts |= {at + 1, _goal(statement)}
        elif statement.opcode.startswith("brx"):
            starts |= {at + 1, *(goal for scope in statement.scope.outwards() for goal in scope.labels.values())}

    def following(block: range) -> set[int]:
        if (last := statements[block[-1]]).opcode.startswith("bra"):
            return {_goal(last), block.stop} if last.guard else {_goal(last)}
        return starts if last.opcode.startswith("brx") else {block.stop}

    return {block: following(block) for block in itertools.starmap(range, itertools.pairwise(sorted(starts)))}


def _liveness(function: PtxFunction, registers: list[_Registers]) -> tuple[dict[range, set[_Key]], set[int]]:
    """The registers that are live after each basic block, and the statements whose results nothing needs."""
    blocks, live_in, live_out = _basic_blocks(function), defaultdict[int, set[_Key]](set), {}
    is_pure = [bool(_ARITHMETIC.match(statement.opcode)) for statement in function.statements]
    returned = {(function.scope, each.name) for each in function.returned}
    dead, has_grown = set[int](), True
    while has_grown:
        dead, has_grown = set(), False
        for block, following in reversed(blocks.items()):
            live_out[block] = returned.union(*(live_in[start] for start in following))
            live = set(live_out[block])
            for at in reversed(block):
                read, written = registers[at]
                if is_pure[at] and live.isdisjoint(written):
                    dead.add(at)
                else:
                    live.difference_update(written)
                    live.update(read)
            has_grown |= len(live) > len(live_in[block.start])
            live_in[block.start] = live
    return live_out, dead


def _candidates(function: PtxFunction) -> Iterator[_Candidate]:
    """The products that might be fused, with their uses."""
    statements = function.statements
    registers = list(map(_read_and_written, statements))
    live_out, dead = _liveness(function, registers)
    for block, live in live_out.items():
        held: dict[_Key, tuple[_Candidate, bool]] = {}  # each product, and whether it is negated
        for at in itertools.filterfalse(dead.__contains__, block):
            statement, (read, written) = statements[at], registers[at]
            form, copy = _FUSABLE.fullmatch(statement.opcode), _COPY.fullmatch(statement.opcode)
            sources = [held.get(_key(statement, text)) for text in statement.operands[1:]] if form or copy else []
            result = None
            if copy and not statement.guard and len(written) == len(sources) == 1 and sources[0]:
                result, read = (sources[0][0], sources[0][1] != (copy[1] == "neg")), []
            elif form and form[1] in ("add", "sub") and len(sources) == 2 and sources[0] != sources[1]:
                for side, source in enumerate(sources, 1):
                    if source and source[0].form.group(2, 4) == form.group(2, 4):
                        source[0].uses.append(_Use(at, side, source[1]))
                        read = [key for key in read if key != _key(statement, statement.operands[side])]
            elif form and form[1] not in ("add", "sub") and not (form[3] or statement.guard):
                result = _Candidate(at, form), False
                yield result[0]
            for key in held.keys() & read:
                held[key][0].has_other_uses = True
            for key in written:
                held.pop(key, None)
                held.update({key: result} if result else {})
        for key in held.keys() & live:
            held[key][0].has_other_uses = True


def fusions(function: PtxFunction) -> dict[int, Fusion]:
    """The products that are fused, by the index of the sum.

    Of two products it takes the one with fewer uses, or else the first.
    """
    statements, choices = function.statements, defaultdict[int, list[tuple[_Candidate, _Use]]](list)
    if not any(each.opcode.startswith(("add", "sub")) and _FUSABLE.fullmatch(each.opcode) for each in statements):
        return {}
    for product in list(_candidates(function)):
        for use in () if product.has_other_uses else product.uses:
            choices[use.sum].append((product, use))
    found, passed_over = {}, set[_Candidate]()
    for at, pairs in sorted(choices.items()):
        pairs = sorted(
            (pair for pair in pairs if pair[0] not in passed_over), key=lambda p: (len(p[0].uses), p[1].side)
        )
        passed_over.update(product for product, _ in pairs[1:])  # it is computed anyway, so it is fused nowhere
        for product, use in pairs[:1]:
            operation, *rest = statements[at].opcode.split(".")
            name = "fms" if (operation, use.side) == ("sub", 1) else "fma"
            opcode = ".".join([name, product.form[1].partition(".")[2] or "rn", *rest])
            is_negated = use.is_negated != ((operation, use.side) == ("sub", 2))
            found[at] = Fusion(product.at, opcode, statements[at].operands[3 - use.side], is_negated)
    return found

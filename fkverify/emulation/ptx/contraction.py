"""Finds the products that ptxas fuses into sums: those where neither instruction names a rounding."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from fkverify.emulation.ir.ptx import PtxFunction, Statement

_FUSABLE = re.compile(r"(mul|add|sub)((?:\.ftz)?)((?:\.sat)?)\.(f32|f64|b?f16(?:x2)?|f32x2)")
_NAME = re.compile(r"[%\w$]+")


class Fusion(NamedTuple):
    product: int  # the index of the `mul`
    opcode: str  # that takes its two factors, and then the addend
    addend: str


def _key(statement: Statement, name: str) -> tuple[object, str]:
    found = statement.scope.find(name)
    return found and found[0], name


def fusions(function: PtxFunction) -> dict[int, Fusion]:
    """By the index of the sum. A product is fused if it is its register's only value, and sums are its only uses."""
    statements = function.statements
    matches = {at: match for at, each in enumerate(statements) if (match := _FUSABLE.fullmatch(each.opcode))}
    products = {
        _key(statements[at], statements[at].operands[0]): at
        for at, match in matches.items()
        if match[1] == "mul" and not match[3] and not statements[at].guard
    }
    names, mentions = {name for _, name in products}, Counter[tuple[object, str]]()
    for statement in statements if products else ():
        mentions.update(_key(statement, name) for name in _NAME.findall(",".join(statement.operands)) if name in names)
    sums: dict[tuple[object, str], list[tuple[int, int]]] = defaultdict(list)  # each use: the sum, and which operand
    for at, match in matches.items():
        for side in (1, 2) if match[1] != "mul" else ():
            key = _key(statements[at], statements[at].operands[side])
            if key in products and matches[products[key]].group(2, 4) == match.group(2, 4):
                sums[key].append((at, side))
    found: dict[int, Fusion] = {}
    uses = ((*use, products[key]) for key, each in sums.items() if len(each) + 1 == mentions[key] for use in each)
    for at, side, product in sorted(uses):
        operation, flushing, saturating, kind = matches[at].groups()
        name = "fma" if operation == "add" else "fms" if side == 1 else "fnma"
        found.setdefault(
            at, Fusion(product, f"{name}.rn{flushing}{saturating}.{kind}", statements[at].operands[3 - side])
        )
    return found

"""Turns a statement that works on registers alone into a function of them."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, Function
from fkverify.emulation.ir.ptx import Statement
from fkverify.emulation.ptx import conversions, floats, integers, kinds
from fkverify.emulation.ptx.kinds import Instruction
from fkverify.errors import EmulationUnsupported

Registers = Mapping[str, Array]
Reader = Callable[[Registers], Array]
Effect = Callable[[Registers], dict[str, Array]]  # gives the registers that it writes

CARRY = "the carry"
_UNSIGNED_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_CONSTANT_OPERATORS: dict[type, Callable[..., int]] = {
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
}


def _evaluated(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(op, operand):
            return _CONSTANT_OPERATORS[type(op)](_evaluated(operand))
        case ast.BinOp(left, op, right):
            return _CONSTANT_OPERATORS[type(op)](_evaluated(left), _evaluated(right))
    raise SyntaxError


def _literal(text: str, kind: str) -> Array:
    if match := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", text):  # a float's bits
        value = np.frombuffer(bytes.fromhex(text[2:])[::-1], np.float32 if match[1] else np.float64).copy()
        return value.astype(kinds.dtype_of(kind)) if kinds.is_float(kind) else value
    try:
        number = _evaluated(ast.parse(text.removesuffix("U"), mode="eval").body)
    except (SyntaxError, KeyError):
        raise EmulationUnsupported(f"emulation lacks the PTX operand `{text}`") from None
    if isinstance(number, float):
        return np.array([number], np.float64 if kinds.bits_of(kind) == 64 else np.float32)
    return np.array([number != 0]) if kind == "pred" else np.array([number % 2**64], np.uint64)


def items(operand: str) -> list[str]:
    """Of a vector in braces or a list in parentheses."""
    return operand.strip("{}()").split(",")


def reader(operand: str, kind: str) -> Reader:
    if operand[0] == "!":
        return lambda registers: ~registers[operand[1:]]
    if operand[0] == "{":
        bits = kinds.bits_of(kind) // len(items(operand))
        parts = [reader(item, f"b{bits}") for item in items(operand)]
        dtype = kinds.dtype_of(f"b{kinds.bits_of(kind)}")
        return lambda registers: kinds.read(
            sum((part(registers).astype(dtype) << at * bits for at, part in enumerate(parts)), np.zeros(1, dtype)), kind
        )
    if re.match(r"[-~(.\d]", operand):
        value = kinds.read(_literal(operand, kind), kind)
        return lambda registers: value
    return lambda registers: kinds.read(registers[operand], kind)


def _comparison(modifiers: list[str], kind: str) -> Instruction:
    """`setp`, which may join a third predicate to its own."""
    relation = _UNSIGNED_RELATIONS.get(modifiers[0], modifiers[0])
    compare: Function = floats.comparison(relation) if kinds.is_float(kind) else getattr(operator, relation)
    if "ftz" in modifiers:
        compare = floats.flushing(compare, kind.removesuffix("x2"), result_too=False)
    if join := next((_LOGIC[name] for name in modifiers if name in _LOGIC), None):
        return Instruction(lambda a, b, other: join(compare(a, b), other), "pred", (kind, kind, "pred"))
    return Instruction(compare, "pred", (kind,))


def _comparison_as_a_number(modifiers: list[str], result: str, kind: str) -> Instruction:
    """`set`, whose truth is 1.0 in a float, and all ones in an integer or in each half of one."""
    compare, _, operands = _comparison(modifiers, kind)
    if kinds.is_float(result):
        return Instruction(lambda *args: compare(*args).astype(np.float32), result, operands)
    if kinds.is_pair(kind):
        return Instruction(lambda *args: np.array([0xFFFF, 0xFFFF_0000]) @ compare(*args), result, operands)
    return Instruction(lambda *args: -compare(*args).astype(np.int32), result, operands)


@cache
def _instruction(opcode: str) -> Instruction | None:
    name, *words = opcode.split(".")
    types, modifiers = (
        [word for word in words if word in kinds.NAMES],
        [word for word in words if word not in kinds.NAMES],
    )
    if not types:
        return None
    kind = types[-1]
    if (name, modifiers) in (("mov", []), ("cvta", ["local"])):  # a thread's memory has one kind of address here
        return Instruction(np.asarray, kind, (kind,))
    if name == "selp":
        return Instruction(lambda a, b, condition: np.where(condition, a, b), kind, (kind, kind, "pred"))
    if name == "setp":
        return _comparison(modifiers, kind)
    if name == "set":
        return _comparison_as_a_number(modifiers, types[0], kind)
    if name == "cvt":
        return conversions.instruction(set(modifiers), types)
    if kinds.is_float(kind):
        return floats.instruction(name, set(modifiers), kind)
    return integers.instruction(".".join([name, *modifiers]), types)


def _written(destination: str, kind: str, values: Array) -> dict[str, Array]:
    if "|" in destination:  # the two halves' predicates, or else a predicate and its opposite
        return dict(zip(destination.split("|"), values if values.ndim > 1 else (values, ~values), strict=True))
    register = kinds.written(values, kind)
    if destination[0] != "{":
        return {destination: register}
    bits, whole = kinds.bits_of(kind) // len(items(destination)), kinds.as_bits(register, register.itemsize)
    return {item: kinds.as_bits(whole >> at * bits, bits // 8) for at, item in enumerate(items(destination))}


def _carrying(opcode: str, destination: str, sources: list[Reader], registers: Registers) -> dict[str, Array]:
    result, carry = integers.with_carry(opcode, registers[CARRY], *(source(registers) for source in sources))
    return {destination: result, CARRY: carry} if opcode.endswith(".cc") else {destination: result}


def effect(statement: Statement) -> Effect:
    opcode, _, kind = statement.opcode.rpartition(".")
    if opcode in integers.CARRYING and kind in ("u32", "u64"):
        return partial(
            _carrying, opcode, statement.operands[0], [reader(text, kind) for text in statement.operands[1:]]
        )
    if (instruction := _instruction(statement.opcode)) is None:
        raise EmulationUnsupported(f"emulation lacks the PTX instruction `{statement.opcode}`")
    function, result, types = instruction
    destination, *operands = statement.operands
    sources = [reader(text, types[min(at, len(types) - 1)]) for at, text in enumerate(operands)]
    return lambda registers: _written(destination, result, function(*[source(registers) for source in sources]))

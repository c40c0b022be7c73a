"""A module's variables, and the literals of PTX."""

from __future__ import annotations

import ast
import operator
import re
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fkverify.emulation.ir import ptx
from fkverify.emulation.ir.ptx import Variable
from fkverify.emulation.ptx.opcodes import Lacking
from fkverify.hooks.following import unwatched

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: a / b if float in (type(a), type(b)) else int(a / b),
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
}
_FLOAT_BITS = re.compile(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})")
_ADDRESS = re.compile(r"(?:0x(FF0*)\()?(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?\)?")


def _evaluated(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_evaluated(operand))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_evaluated(left), _evaluated(right))
    raise SyntaxError


def is_literal(text: str) -> bool:
    return text[0] in "0123456789-+~(." or text == "WARP_SZ"


@lru_cache(maxsize=1 << 14)
def literal(text: str, kind: str) -> int:
    """A literal's bits, as an operand of that type."""
    number: Any
    if match := _FLOAT_BITS.fullmatch(text):
        if (match[1] and kind != "f64") or (match[2] and kind != "f32"):
            return int(text[2:], 16)
        (number,) = struct.unpack(">f" if match[1] else ">d", bytes.fromhex(text[2:]))
    else:
        python = re.sub(r"(?<![\w.])0(?=[0-7]+\b(?!\.))", "0o", text.replace("U", "").replace("WARP_SZ", "32"))
        try:
            number = _evaluated(ast.parse(python, mode="eval").body)
        except (SyntaxError, KeyError, ArithmeticError, TypeError, ValueError):
            raise Lacking(f"emulation lacks the PTX operand `{text}`") from None
    if isinstance(number, float):
        return int.from_bytes(struct.pack("<d" if kind.endswith("64") else "<f", number), "little")
    return int(number != 0 if kind == "pred" else number % 2**64)


class LoadedModule:
    """A parsed module with its global and constant variables, which last from one launch to the next."""

    def __init__(self, text: str) -> None:
        self.parsed = ptx.parse(text)
        self.variables: dict[str, Tensor] = {}  # those that have been used
        self.programs: dict[tuple[object, ...], Any] = {}

    def _bytes_of(self, item: str, variable: Variable) -> bytes:
        if address := _ADDRESS.fullmatch(item):
            named = self.parsed.scope.variables.get(address[2])  # or else a function, which is not called so
            if named and named.space != "global" and "generic" not in item:
                raise Lacking(f"emulation lacks a variable that starts as the `.{named.space}` address of `{item}`")
            bits = self.variable(address[2]).data_ptr() + int(address[3] or 0) if named else 0
            bits >>= 4 * (len(address[1] or "FF") - 2)
        else:
            bits = literal(item, variable.type)
        return (bits % 2**variable.bits).to_bytes(variable.bits // 8, "little")

    def variable(self, name: str, declared: Variable | None = None) -> Tensor:
        """A module's variable, as bytes. One that a function declares must be given."""
        if name not in self.variables:
            declared = declared or self.parsed.scope.variables[name]
            with unwatched():
                self.variables[name] = tensor = torch.zeros(declared.size, dtype=torch.uint8, device="cpu")
                initial = b"".join(self._bytes_of(item, declared) for item in declared.initial)
                tensor.numpy()[: len(initial)] = memoryview(initial)
        return self.variables[name]


_modules: dict[str, LoadedModule] = {}


def load(text: str) -> LoadedModule:
    if text not in _modules:
        _modules[text] = LoadedModule(text)
    return _modules[text]

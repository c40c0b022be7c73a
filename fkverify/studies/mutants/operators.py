"""Makes mutants of our Triton functions: one small, plausible mistake each, at every place where it can be made."""

import ast
import contextlib
import copy
import importlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from fkverify.hooks.rewriting import rewritten
from fkverify.kernels import _math
from fkverify.targets import ours_primitives

_OPTION_TESTS = re.compile(r"SMOOTH|MEAN|SIGMOID|RENORMALIZE|SUM_TO_ONE|TERMS|(weights|cap|bias|d_loss) is not None")
# What a term is when its option is off.
_NEUTRAL = dict.fromkeys(
    ("scalars.gate_multiplier", "scalars.mantissa", "upstream", "slope", "target_weight", "weight"), "1.0"
)
_NEUTRAL |= dict.fromkeys(("z_scale", "z_slope", "push", "smoothing.epsilon"), "0.0") | {"smoothing.kept": "1.0"}
_LATE_DIGITS = 1 + 2.0**-13


@triton.jit
def in_bf16(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        x = x.to(tl.bfloat16).to(tl.float32)
    return x


@triton.jit
def toward_zero(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    kind: tl.constexpr = pointer.dtype.element_ty
    x = tl.cast(x, tl.float32) if kind.is_floating() else x
    if kind == tl.bfloat16 or kind == tl.float16:
        x = x.to(kind, fp_downcast_rounding="rtz")
    return x


@dataclass(frozen=True)
class Mutant:
    name: str  # the function, the operator and the code that it changes; the same after edits elsewhere
    operator: str
    function: Any
    source: str

    def applied(self) -> contextlib.AbstractContextManager[None]:
        helpers = {"in_bf16": in_bf16, "toward_zero": toward_zero}
        return rewritten(self.function, self.source, [*functions().values(), ours_primitives.unary], helpers)


@cache
def functions() -> dict[str, Any]:
    root, found = Path(_math.__file__).parent, dict[str, Any]()
    for path in sorted(path for path in root.rglob("*.py") if "@triton.jit" in path.read_text()):
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        module = importlib.import_module(f"fkverify.kernels.{name}")
        own = (each for each in vars(module).values() if isinstance(each, triton.JITFunction))
        found |= {f"{name}.{each.__name__}": each for each in own if each.fn.__module__ == module.__name__}
    return found


def _cast(node: ast.AST, dtype: str) -> str | None:
    """What is cast, if this is a plain cast to `dtype`."""
    if not isinstance(node, ast.Call) or node.keywords or not node.args or ast.unparse(node.args[-1]) != dtype:
        return None
    if ast.unparse(node.func) == "tl.cast":
        return ast.unparse(node.args[0])
    return ast.unparse(node.func.value) if isinstance(node.func, ast.Attribute) and node.func.attr == "to" else None


def _changes(node: ast.AST, parent: ast.AST, lookup: Callable[[str], Any]) -> Iterator[tuple[str, str]]:
    """(operator, new expression)."""
    text = ast.unparse(node) if isinstance(node, ast.expr) else ""
    if isinstance(node, ast.Call):
        called, arguments = ast.unparse(node.func), [ast.unparse(each) for each in node.args]
        if (called, len(arguments)) in (("tl.load", 2), ("tl.store", 3)):
            kept = [ast.unparse(each) for each in node.keywords if each.arg != "other"]
            yield "drop a mask", f"{called}({', '.join([*arguments[:-1], *kept])})"
        if called == "tl.store":
            rounded = f"toward_zero({arguments[1]}, {arguments[0]})"
            others = [*arguments[2:], *map(ast.unparse, node.keywords)]
            yield "swap a rounding mode", f"tl.store({', '.join([arguments[0], rounded, *others])})"
        if called in ("tl.sum", "tl.dot") or (called == "tl.fma" and re.search("total|chain|spread", arguments[2])):
            yield "narrow an accumulator", f"in_bf16({text})"
        if called == "tl.dot" and "'ieee'" in arguments:
            yield "allow TF32", text.replace("'ieee'", "'tf32'")
        if inner := _cast(node, "tl.float32"):
            yield "drop a cast", inner
        if inner := _cast(node, "tl.int64"):
            yield "narrow an offset", f"tl.cast({inner}, tl.int32)"
        if inner := _cast(node, "tl.bfloat16"):
            yield "swap a rounding mode", f"({inner}).to(tl.float32).to(tl.bfloat16, fp_downcast_rounding='rtz')"
    value = node.value if isinstance(node, ast.Constant) else getattr(lookup(text), "value", None)
    if isinstance(value, float) and abs(value) < 100 and len(f"{abs(value):.9g}".strip("0.")) > 5:
        yield "change late digits", repr(value * _LATE_DIGITS)
    if isinstance(parent, ast.If) and node is parent.test and _OPTION_TESTS.search(text):
        yield "drop an option's term", "False"
    is_operand = isinstance(parent, ast.BinOp | ast.UnaryOp) or ast.unparse(getattr(parent, "func", parent)) == "tl.fma"
    if text in _NEUTRAL and (is_operand or (isinstance(parent, ast.AugAssign) and node is parent.value)):
        yield "drop an option's term", _NEUTRAL[text]


def _replaced(tree: ast.AST, number: int, expression: str) -> str:
    changed = copy.deepcopy(tree)
    doomed = list(ast.walk(changed))[number]

    class Replace(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return ast.parse(expression, mode="eval").body if node is doomed else self.generic_visit(node)

    return ast.unparse(Replace().visit(changed))


@cache
def mutants() -> list[Mutant]:
    made, seen = [], Counter[str]()
    for name, function in functions().items():
        tree = ast.parse(function.src)
        parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        for number, node in enumerate(ast.walk(tree)):
            for operator, expression in _changes(node, parents.get(node, node), function.fn.__globals__.get):
                label = f"{name}: {operator}: {ast.unparse(node)}"
                seen[label] += 1
                label += f" ({seen[label]})" * (seen[label] > 1)
                made.append(Mutant(label, operator, function, _replaced(tree, number, expression)))
    return made

"""Prepares a parsed kernel for the machine: what a GPU's compiler would do to it, and what makes it quick to run."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from fkverify.emulation.ir import ttir
from fkverify.emulation.ir.ttir import Block, Module, Operation, Region, Type, walk
from fkverify.records.architectures import HardwareModel

BY_CONSTANT = "byConstant"  # an attribute of ours, on a division
_WIDENINGS = {"arith.fptosi": ("arith.extsi", "arith.sitofp"), "arith.fptoui": ("arith.extui", "arith.uitofp")}
_REPLACED = ("arith.mulf", "arith.divf", *_WIDENINGS)
_MOVES = ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans")  # no instruction comes of them
_FREE = (*_MOVES, "arith.negf")
_ANCHORED = ("tt.load", "tt.reduce", "tt.scan", "tt.dot", "scf.for", "scf.if", "scf.while")


def parse(text: str, contract: bool = False, hardware: HardwareModel | None = None) -> Module:
    """A module that the machine can run. `contract` is Triton's `enable_fp_fusion`.

    With `hardware`, it also gets what only that GPU's assembler does.
    """
    module = ttir.parse(text)
    is_nvidias = hardware is not None and not hardware.is_amd
    for body in module.functions.values():
        uses, ranks = Counter(name for op in walk(body) for name in op.operands), _ranks(body)
        negations = {op.results[0] for op in walk(body) if op.name == "arith.negf"}
        _mark_constant_divisors(body)
        for block in _blocks(body):
            if contract:
                _multiply_after_moving(block, uses)
                _contract(block, uses, ranks, negations, quotients_too=is_nvidias)
            if is_nvidias:
                _skip_wrapping(block)
        _drop_unused(body)
        _mark_dead_values(body)
    return module


def _blocks(body: Region) -> list[Block]:
    regions = [body, *(region for op in walk(body) for region in op.regions)]
    return [block for region in regions for block in region.values()]


def _ranks(body: Region) -> Counter[str]:
    """LLVM puts the operand of lower rank first in a sum. A rank counts the steps from the latest load before it."""
    ranks, anchors = Counter[str](), 0
    for op in walk(body):
        if op.name in _ANCHORED:
            rank = anchors = anchors + 1
        else:
            rank = max((ranks[name] for name in op.operands), default=0) + (bool(op.operands) and op.name not in _FREE)
        ranks.update(dict.fromkeys([*op.results, *op.bound], rank))
    return ranks


def _mark_constant_divisors(body: Region) -> None:
    constants = {op.results[0] for op in walk(body) if op.name == "arith.constant"}
    for op in walk(body):
        if op.name == "arith.divf" and op.operands[1] in constants:
            op.attributes = {**op.attributes, BY_CONSTANT: "true"}


def _multiply_after_moving(block: Block, uses: Counter[str]) -> None:
    """A product that is broadcast or reshaped stays in its register, so each sum that takes it can still be contracted.

    Here it becomes the product of its moved factors, which counts as used once for each element.
    """
    products = {op.results[0]: op for op in block.operations if op.name == "arith.mulf"}
    operations = []
    for op in block.operations:
        if op.name in _MOVES and (product := products.get(op.operands[0])):
            factors = [f"{op.results[0]}'s factor {at}" for at in (0, 1)]
            for factor, source in zip(factors, product.operands, strict=True):
                operations.append(replace(op, results=[factor], operands=[source]))
            op = products[op.results[0]] = replace(product, results=op.results, operands=factors, types=op.types[-1:])
            uses[op.results[0]] *= math.prod(op.types[0].shape)
        operations.append(op)
    block.operations = operations


def _is_sum(reduction: Operation) -> bool:
    return [op.name for op in walk(reduction.regions[0])] == ["arith.addf", "tt.reduce.return"]


def _as_llvm_orders(
    op: Operation, factors: dict[str, list[str]], ranks: Counter[str], negations: set[str]
) -> list[str]:
    """A sum's terms. A product's negated factor becomes the term's sign, and a term that is subtracted comes last."""
    left, right = (len(negations.intersection(factors.get(name, ()))) == 1 for name in op.operands)
    right ^= op.name == "arith.subf"
    if left or right:
        return op.operands if right else op.operands[::-1]
    return sorted(op.operands, key=ranks.__getitem__)


def _contract(block: Block, uses: Counter[str], ranks: Counter[str], negations: set[str], quotients_too: bool) -> None:
    """Turns `x * y + z` into one fused multiply-add, as the GPU's compiler does, with the less used product.

    Three names are ours: `fused.sub` is `x * y - z`, `fused.negated` is `z - x * y`, and `fused.quotient` is a sum
    with `x / y`, whose last step is a product too.
    """
    factors = {op.results[0]: op.operands for op in block.operations if op.name == "arith.mulf"}
    quotients = {
        op.results[0]: op
        for op in block.operations
        if quotients_too and op.name == "arith.divf" and op.types[0].element == "f32" and uses[op.results[0]] == 1
    }
    for op in block.operations:
        if op.name == "tt.reduce" and op.operands[0] in factors and _is_sum(op):
            op.operands = [*op.operands, *factors[op.operands[0]]]
        if op.name not in ("arith.addf", "arith.subf"):
            continue
        subtracts = op.name == "arith.subf"
        terms, ordered = op.operands, _as_llvm_orders(op, factors, ranks, negations)
        if candidates := [name for name in ordered if name in factors] or [
            each for each in ordered if each in quotients
        ]:
            at = terms.index(min(candidates, key=uses.__getitem__))
            if terms[at] in factors:
                op.name = ("fused.sub", "fused.negated")[at] if subtracts else "math.fma"
            else:
                signs = ("1 -1", "-1 1")[at] if subtracts else "1 1"
                op.name, op.attributes = "fused.quotient", {**quotients[terms[at]].attributes, "signs": signs}
            op.operands = [*(factors.get(terms[at]) or quotients[terms[at]].operands), terms[1 - at]]


def _skip_wrapping(block: Block) -> None:
    """A float that is too large for 8 bits is converted to 16. If it is widened again at once, nothing cuts it to 8."""
    conversions = {
        op.results[0]: op for op in block.operations if op.name in _WIDENINGS and op.types[-1].element == "i8"
    }
    for op in list(block.operations):
        first = conversions.get(op.operands[0]) if op.operands else None
        if first and op.name in _WIDENINGS[first.name]:
            types = [first.types[0], Type("i16", first.types[0].shape)]
            op.operands = [f"{op.results[0]} in 16 bits"]
            block.operations.insert(block.operations.index(op), replace(first, results=op.operands[:], types=types))


def _drop_unused(body: Region) -> None:
    """The products, quotients and conversions that the passes above have left without a use."""
    used = {name for op in walk(body) for name in op.operands}
    for block in _blocks(body):
        block.operations = [op for op in block.operations if op.name not in _REPLACED or op.results[0] in used]


def _mark_dead_values(region: Region) -> None:
    """Lets the machine drop each tensor after its last use, which keeps a batch of programs in the cache."""
    for block in region.values():
        other_blocks = {label: other for label, other in region.items() if other is not block}
        live = {name for op in walk(other_blocks) for name in op.operands}
        defined_here = {name for op in block.operations for name in op.results}
        for op in reversed(block.operations):
            used = set(op.operands)
            for inner in op.regions:
                _mark_dead_values(inner)
                used.update(name for nested in walk(inner) for name in nested.operands)
            op.dead = list((used & defined_here) - live)
            live |= used

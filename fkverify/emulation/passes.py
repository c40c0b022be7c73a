"""Prepares a parsed kernel for the machine: what a GPU's compiler would do to it, and what makes it quick to run."""

from __future__ import annotations

from fkverify.ir import ttir
from fkverify.ir.ttir import Block, Module, Region, walk


def parse(text: str, contract: bool = False) -> Module:
    """A module that the machine can run. `contract` is Triton's `enable_fp_fusion`."""
    module = ttir.parse(text)
    for body in module.functions.values():
        if contract:
            for block in body.values():
                _contract(block)
        _mark_dead_values(body)
    return module


def _contract(block: Block) -> None:
    """Turns `x * y + z` into one fused multiply-add, as the GPU's compiler does.

    The IR has no fused subtraction, so two names are ours: `fused.sub` is `x * y - z`, and `fused.negated` `z - x * y`.
    """
    factors = {op.results[0]: op.operands for op in block.operations if op.name == "arith.mulf"}
    for op in block.operations:
        if op.name in ("arith.addf", "arith.subf"):
            left, right = op.operands
            subtracts = op.name == "arith.subf"
            if left in factors:
                op.name = "fused.sub" if subtracts else "math.fma"
                op.operands = [*factors[left], right]
            elif right in factors:
                op.name = "fused.negated" if subtracts else "math.fma"
                op.operands = [*factors[right], left]
        for region in op.regions:
            for inner in region.values():
                _contract(inner)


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

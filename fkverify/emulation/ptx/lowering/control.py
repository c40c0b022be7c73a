"""Branches, calls, the carry, and what has no effect here. The manual's sections 9.7.2, 9.7.12 and 9.7.19."""

from __future__ import annotations

from fkverify.emulation.ir import ptx
from fkverify.emulation.ptx import symbols, table
from fkverify.emulation.ptx.assembling import Assembler, by_constant
from fkverify.emulation.ptx.engine.state import Do
from fkverify.emulation.ptx.opcodes import Lacking, Opcode
from fkverify.emulation.ptx.steps import Label, RegisterValue
from fkverify.emulation.ptx.units import system


@table.lowers("bra")
def _branch(out: Assembler, op: Opcode, label: str) -> None:
    op.has("uni")
    out.emit(Do.BRANCH, goal=out.label(label))


@table.lowers("brx.idx")
def _branch_by_index(out: Assembler, op: Opcode, index: str, labels: str) -> None:
    op.has("uni")
    end = Label()
    if out.guard:
        out.guard = out.guard._replace(is_negated=not out.guard.is_negated)
        out.emit(Do.BRANCH, goal=end)
    for number, label in enumerate(out.branch_table(labels)):
        out.guard = None
        out.compute("setp.eq.u32", is_chosen := out.temporary(1), index, number)
        out.guard = is_chosen
        out.emit(Do.BRANCH, goal=out.label(label))
    out.here(end)


@table.lowers("ret", "exit")
def _leave(out: Assembler, op: Opcode) -> None:
    op.has("uni")
    out.leave() if op.name == "ret" else out.emit(Do.EXIT)


@table.lowers("call")
def _call(out: Assembler, op: Opcode, *operands: str) -> None:
    op.has("uni")
    returned = ptx.items(operands[0]) if operands[0][0] == "(" else []
    name, *rest = operands[operands[0][0] == "(" :]
    arguments = ptx.items(rest[0]) if rest else []
    if name in system.CALLS:
        system.CALLS[name](out, returned, arguments)
    elif function := out.module.parsed.functions.get(name):
        out.inline(function, returned, arguments)
    else:
        raise Lacking(f"emulation lacks {'calls through a pointer' if len(rest) > 1 else f'the function `{name}`'}")


@table.lowers("add.cc", "addc", "sub.cc", "subc", "mad.lo.cc", "mad.hi.cc", "madc")
def _with_carry(out: Assembler, op: Opcode, result: str, *operands: str) -> None:
    """After a subtraction a GPU's flag is set if there was no borrow. The manual has it the other way."""
    stem, *words = op.name.split(".")
    half, sets = op.which("lo", "hi") or "".join(words[:-1]), op.has("cc") or "cc" in words
    carry = out.carry if stem.endswith("c") else RegisterValue((out.constant(0),))
    if stem == "subc":
        out.compute("not.pred", carry := out.temporary(1), out.carry)
    opcode = ".".join(filter(None, ("with_carry", stem[:3], half, op.type)))
    out.compute(opcode, [out.value(result), *[out.carry] * sets], *operands, carry)
    if sets and stem.startswith("sub"):
        out.compute("not.pred", out.carry, out.carry)


@table.lowers(
    *("prefetch", "prefetchu", "applypriority", "discard", "nanosleep", "pmevent", "brkpt", "setmaxnreg"),
    *("cp.async.bulk.prefetch", "tcgen05.relinquish_alloc_permit", "tcgen05.fence::before_thread_sync"),
    *("tcgen05.fence::after_thread_sync", "griddepcontrol.launch_dependents"),
)
def _hint(out: Assembler, op: Opcode, *operands: str) -> None:
    op.has(*op.text.split("."))


@table.lowers("createpolicy")
def _cache_policy(out: Assembler, op: Opcode, result: str, *operands: str) -> None:
    op.has(*op.text.split("."))
    out.compute("mov.b64", result, 0)


@table.lowers("mov")
def _move(out: Assembler, op: Opcode, result: str, source: str) -> None:
    if source in system.CLOCKS:
        system.read_clock(out, result, source)
    elif op.has("v2", "v4", "v8"):
        copies = [out.copy_of(item, op.type) for item in out.value(source, op.type).pieces]  # they may overlap
        for goal, copy in zip(out.value(result).pieces, copies, strict=True):
            out.compute(f"mov.{op.type}", RegisterValue((goal,)), RegisterValue((copy,)))
    else:
        out.compute(op.text, result, source)


@table.lowers("div")
def _divide(out: Assembler, op: Opcode, result: str, a: str, b: str) -> None:
    op.has(*op.text.split("."))  # its rows in `registers` look at them
    out.compute(by_constant(op.text) if symbols.is_literal(b) else op.text, result, a, b)

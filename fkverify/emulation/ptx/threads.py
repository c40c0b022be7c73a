"""Runs a routine of PTX for many threads at once.

Threads run together until they differ in a branch or an address, and then go on in separate groups. So a group has one
address at each access, and a word of memory can be held like a register.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ir.ptx import Module, Routine, Statement
from fkverify.emulation.ptx import kinds, statements
from fkverify.errors import EmulationUnsupported

_MOST_STATEMENTS = 1 << 20  # that one group runs; more is taken for an endless loop
_TABLE_BITS = 20  # the n-th table starts at n << _TABLE_BITS, and a thread's own memory at 0
_OWN_BYTES = 1 << 12  # of that memory, for each routine
_SPECIAL_REGISTERS = re.compile(r"%(n?(tid|ctaid|smid|warpid|cluster)|lane|clock|global|grid|envreg|pm\d|\w*smem)")
_RETURNED = "func_retval0"
# They order or prefetch memory, and compute nothing.
_HINTS = re.compile(r"(griddepcontrol|prefetchu?|fence|membar|bar|barrier|nanosleep)\b")


def word(address: int) -> str:
    """The name under which a word of memory is held."""
    return f"[{address}]"


class Group(dict[str, Array]):
    """Its registers. Those that it has not written since it left its parent are taken from there."""

    def __init__(self, threads: Array, at: int = 0, parent: Group | None = None, members: Array | None = None) -> None:
        self.threads, self.at, self.parent, self.members = threads, at, parent, members

    def __missing__(self, name: str) -> Array:
        holder = self.parent
        while holder is not None and name not in holder:
            holder = holder.parent
        if holder is None:
            if _SPECIAL_REGISTERS.match(name):
                raise EmulationUnsupported(f"emulation lacks the PTX register `{name}`")
            return np.zeros(1, np.uint64)  # it was never written, so any value will do
        value = holder[name]
        if len(value) > 1:
            value = value[self.members if holder is self.parent else np.searchsorted(holder.threads, self.threads)]
        self[name] = value
        return value

    def has(self, name: str) -> bool:
        return name in self or (self.parent is not None and self.parent.has(name))

    def split(self, name: str) -> list[Group]:
        """By the value of a register, unless all have the same. Each part runs the current statement again."""
        values = self[name]
        if len(values) == 1 or (values == values[0]).all():
            return []
        distinct = (False, True) if values.dtype == np.bool_ else np.unique(values)
        parts = (np.flatnonzero(values == value) for value in distinct)
        return [Group(self.threads[members], self.at - 1, self, members) for members in parts]


Step = Callable[[Group], list[Group] | None]  # gives the parts of a group that had to split


def _base_and_offset(operand: str) -> tuple[str, int]:
    base, _, offset = operand.strip("[]").partition("+")
    return base, int(offset or 0)


def _uniform_integers(values: Iterable[Array]) -> list[int]:
    return [int(value[0]) for value in values if len(value) == 1 and value.dtype.kind in "iu"]


def _holds(guard: str, group: Group) -> Array:
    return group[guard.lstrip("!")].astype(np.bool_, copy=False) != guard.startswith("!")


class Program:
    """Without a `module` the routine is inline assembly, which has no memory here."""

    def __init__(self, routine: Routine, module: Module | None = None) -> None:
        self._routine, self._module = routine, module
        self._tables = list(module.tables.values()) if module else []
        self._steps = [self._step(statement) for statement in routine.statements]
        self._symbols = {
            name: np.array([number << _TABLE_BITS]) for number, name in enumerate(module.tables if module else (), 1)
        }
        for number in range(len(module.routines) if module else 0):
            self._symbols[f"__local_depot{number}"] = np.array([number * _OWN_BYTES])

    def run(self, count: int, inputs: dict[str, Array], outputs: Iterable[str]) -> list[Array]:
        """The bits that `count` threads leave in the registers `outputs`."""
        first = Group(np.arange(count))
        first.update(self._symbols | inputs)
        waiting, finished = [first], []
        while waiting:
            group = waiting.pop()
            if parts := self._advance(group):
                waiting += parts
            else:
                finished.append(group)
        if finished[0] is first:
            return [first[name] for name in outputs]
        results = []
        for name in outputs:
            size = max(group[name].itemsize for group in finished)
            results.append(np.empty(count, f"u{size}"))
            for group in finished:
                results[-1][group.threads] = kinds.as_bits(group[name], size)
        return results

    def _advance(self, group: Group) -> list[Group] | None:
        for _ in range(_MOST_STATEMENTS):
            if group.at == len(self._steps):
                return None
            group.at += 1
            if parts := self._steps[group.at - 1](group):
                return parts
        raise EmulationUnsupported("a loop in PTX does not end")

    def _step(self, statement: Statement) -> Step:
        name, guard = statement.opcode.partition(".")[0], statement.guard
        if _HINTS.match(statement.opcode):
            return lambda group: None
        if name in ("bra", "ret"):
            goal = self._routine.labels[statement.operands[0]] if name == "bra" else len(self._routine.statements)
            step: Step = lambda group: setattr(group, "at", goal)  # noqa: E731
        elif name in ("ld", "st") and self._module:
            step = partial(self._pass if ".param" in statement.opcode else self._access, statement)
        elif name == "call" and self._module:
            step = self._call(statement, self._module)
        else:
            effect = statements.effect(statement)
            return partial(self._where, guard, effect) if guard else lambda group: group.update(effect(group))
        if not guard:
            return step
        return lambda group: group.split(guard.lstrip("!")) or (step(group) if _holds(guard, group)[0] else None)

    def _where(self, guard: str, effect: statements.Effect, group: Group) -> None:
        holds = _holds(guard, group)
        for name, new in effect(group).items():
            old = kinds.as_bits(group[name], new.itemsize).view(new.dtype)
            group[name] = np.where(holds, new, old)

    def _pass(self, statement: Statement, group: Group) -> None:
        """A parameter's fields are registers, named by the parameter and their offset."""
        is_load, kind = statement.opcode.startswith("ld"), statement.opcode.rpartition(".")[2]
        values, place = statement.operands if is_load else statement.operands[::-1]
        base, offset = _base_and_offset(place)
        for at, item in enumerate(statements.items(values)):
            field = f"{base}+{offset + at * kinds.bits_of(kind) // 8}"
            group[item if is_load else field] = statements.reader(field if is_load else item, kind)(group)

    def _access(self, statement: Statement, group: Group) -> list[Group] | None:
        is_load, kind = statement.opcode.startswith("ld"), statement.opcode.rpartition(".")[2]
        values, place = statement.operands if is_load else statement.operands[::-1]
        base, offset = _base_and_offset(place)
        if parts := group.split(base):
            return parts
        dtype = kinds.dtype_of(kind)
        for at, item in enumerate(statements.items(values)):
            address = int(group[base][0]) + offset + at * dtype.itemsize
            table, within = divmod(address, 1 << _TABLE_BITS)
            if not is_load:
                group[word(address)] = statements.reader(item, kind)(group)
            elif 1 <= table <= len(self._tables):
                group[item] = np.frombuffer(self._tables[table - 1], dtype, 1, within).copy()
            else:
                group[item] = kinds.read(group[word(address)], kind)
        return None

    def _call(self, statement: Statement, module: Module) -> Step:
        result, name, arguments = statement.operands
        routine = module.routines[name]
        stores = (each.operands[0] for each in routine.statements if each.opcode.startswith("st.param"))
        offsets = {offset for base, offset in map(_base_and_offset, stores) if base == _RETURNED}
        callee = Program(routine, module)

        def call(group: Group) -> None:
            pairs = zip(routine.parameters, statements.items(arguments), strict=True)
            inputs = {f"{parameter}+0": group[f"{argument}+0"] for parameter, argument in pairs}
            # An argument that is an address in the caller's memory lends that word, to be read and written.
            lent = {name: group[name] for name in map(word, _uniform_integers(inputs.values())) if group.has(name)}
            returned = {f"{_RETURNED}+{offset}": f"{result.strip('()')}+{offset}" for offset in offsets}
            values = callee.run(len(group.threads), inputs | lent, [*returned, *lent])
            group.update(zip([*returned.values(), *lent], values, strict=True))

        return call

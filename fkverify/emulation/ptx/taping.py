"""Puts a launch's arithmetic on the tape of `explain`.

The machine logs each instruction as a warp runs it. Entries of one instruction that do not depend on each other are
then given to the tape together, as one step.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core import formulas
from fkverify.emulation.core.formulas import Formula
from fkverify.emulation.core.sites import Site
from fkverify.emulation.ptx import engine, table
from fkverify.emulation.ptx.elements import Elements
from fkverify.emulation.ptx.engine.state import LANES, LOG_ROWS, Do, MachineState, Request
from fkverify.emulation.ptx.followers import Follower, OnAGpu, WideFollower
from fkverify.emulation.ptx.opcodes import FLOATS, element_of
from fkverify.emulation.ptx.program import Program
from fkverify.emulation.ptx.registers import tags
from fkverify.errors import EmulationUnsupported
from fkverify.records.dtypes import FORMATS

_MOST_ENTRIES = 1 << 20  # of a KiB each
_OWN_FORMULAS = {
    "copysign of the second": Formula("copysign", lambda sign, size: np.copysign(size, sign)),
    "fma of a quotient": Formula("div", lambda a, b, c: a / b + c, is_approximate=True),
    "fms of a quotient": Formula("div", lambda a, b, c: a / b - c, is_approximate=True),
}
_MOST_MOVES = 4  # copies and casts between a sum and its own operand
_sites: dict[tuple[Program, int, str], Site] = {}


def _is_carried(program: Program, pc: int) -> bool:
    """Whether a step's result comes round to it again."""
    step = program.steps[pc]
    holders, wanted = set(step.results), set(step.words[len(step.results) :])
    moves = [each for each in program.steps if each.form and each.form.opcode.startswith(("mov", "cvt"))]
    for _ in range(_MOST_MOVES):
        holders.update(
            word for each in moves if not holders.isdisjoint(each.words[len(each.results) :]) for word in each.results
        )
    return not holders.isdisjoint(wanted)


def _site(program: Program, pc: int, name: str, kind: str, operand_kind: str) -> Site:
    if (program, pc, name) not in _sites:
        step, opcode = program.steps[pc], program.steps[pc].written.opcode
        is_approximate = ".approx" in opcode or ".full" in opcode
        result, operand = (
            FORMATS.get(FLOATS.get(each, FLOATS["f32"]).format, FORMATS["fp32"]) for each in (kind, operand_kind)
        )
        _sites[program, pc, name] = Site(
            kernel=program.kernel.name,
            lines=step.written.lines(),
            format=result,
            operand_format=operand,
            formula=_OWN_FORMULAS.get(name) or formulas.formula(name, is_approximate),
            instruction=opcode if is_approximate else "",
            precision="tf32" if "tf32" in (kind, operand_kind) else "ieee",
            is_carried=result.bits < 32 and _is_carried(program, pc),
            is_atomic=step.do == Do.ATOMIC or "reduce" in opcode,
        )
    return _sites[program, pc, name]


class TapeFollower(WideFollower):
    tagging = tags.TapeTags()

    def begin(self, machine: MachineState, program: Program) -> None:
        super().begin(machine, program)
        self._log = np.zeros((_MOST_ENTRIES + 1, LOG_ROWS, LANES), np.int32)
        self._levels, self._numbers = np.zeros(_MOST_ENTRIES, np.uint32), np.zeros((_MOST_ENTRIES, LANES), np.int32)
        machine.log, machine.log_capacity, self._replayed = self._log.ctypes.data, _MOST_ENTRIES, 0

    def _on_the_tape(self, numbers: Array) -> Array:
        numbers = numbers.view(np.int32)
        return np.where(numbers < 0, self._numbers.ravel()[~np.minimum(numbers, -1)], numbers)

    def _numbered(self, values: Array, numbers: Array) -> Array:
        wide = np.empty(values.shape, np.complex128)
        wide.real, wide.imag = values, self._on_the_tape(numbers)
        return wide

    def _replay_together(self, entries: Array) -> None:
        log = self._log[entries]
        pc, is_active = int(log[0, 0, 0]), (log[:, 0, 1:2] >> np.arange(LANES) & 1).astype(np.bool_)
        form = self.program.steps[pc].form
        assert form
        semantics = table.semantics_of(form.opcode)
        site = _site(
            self.program, pc, semantics.formula, *map(element_of, (semantics.results[0], semantics.operands[0]))
        )
        count = 1 if form.opcode.startswith("cvt") else len(form.operands)
        rows = [log[:, row][is_active] for row in range(1, 2 + 2 * count)]
        args = [
            self._numbered(values.view(np.float32), numbers)
            for values, numbers in zip(rows[1::2], rows[2::2], strict=True)
        ]
        rounded, numbers = rows[0].view(np.float32), np.zeros(is_active.shape, np.int32)
        if count == 3 and form.opcode.startswith(("min", "max")):
            args[:2] = [self.mode.compute(site, args[:2], lambda values: site.formula.function(*values))]  # type: ignore[union-attr]
        numbers[is_active] = self.mode.compute(site, args, lambda values: rounded).imag
        self._numbers[entries] = numbers

    def _replay(self) -> None:
        first, self._replayed = self._replayed, self.machine.log_count
        if self._replayed == _MOST_ENTRIES:
            raise EmulationUnsupported("this launch computes too many floats to explain: use smaller tensors")
        if first == self._replayed:
            return
        engine.load()(ctypes.addressof(self.machine), Request.LEVELS, self._levels.ctypes.data, first)
        keys = self._levels[first : self._replayed].astype(np.int64) << 32 | self._log[first : self._replayed, 0, 0]
        order = np.argsort(keys, kind="stable")
        for entries in np.split(first + order, np.flatnonzero(np.diff(keys[order])) + 1):
            self._replay_together(entries)

    def wide(self, elements: Elements) -> Array:
        self._replay()
        values = (elements._replace(type="f32") if elements.type == "tf32" else elements).values()
        if elements.tags is None or not tags.is_followed(elements.type):
            return values.astype(np.complex128)
        return self._numbered(values, np.where(elements.is_intact(), elements.tags[..., -1], 0))

    def tagged(self, elements: Elements, wide: Array) -> Elements:
        return elements.with_top_tags(wide.imag, wide.imag)

    def lasting(self, of_a_workspace: Array) -> Array:
        self._replay()
        return self._on_the_tape(of_a_workspace).view(np.uint32)

    def compute(self, pc: int, formula: str, operands: Sequence[Elements], on_a_gpu: OnAGpu, kind: str) -> Elements:
        result = Follower.compute(self, pc, formula, operands, on_a_gpu, kind)
        if not tags.is_followed(kind):
            return result
        site = _site(self.program, pc, formula, kind, operands[0].type)
        return self.tagged(result, self.mode.compute(site, list(map(self.wide, operands)), lambda _: result.values()))

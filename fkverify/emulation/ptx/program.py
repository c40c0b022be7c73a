"""A kernel that is ready to run: its registers have places, and its steps are records for the engine."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fkverify.emulation.core.ptx_launch import CompilerHabits
from fkverify.emulation.ptx import idioms
from fkverify.emulation.ptx.assembling import Assembler
from fkverify.emulation.ptx.engine.state import ALL_LANES, WORD, Do, Is, StateSpace, StepRecord
from fkverify.emulation.ptx.registers import handlers
from fkverify.emulation.ptx.registers.tags import Untagged
from fkverify.emulation.ptx.steps import MachineStep, Register, Word
from fkverify.emulation.ptx.symbols import LoadedModule
from fkverify.records.architectures import HardwareModel


def _is_copy(step: MachineStep) -> bool:
    return step.form is not None and step.form.opcode.startswith("mov.")


def _with_checks_of_ownership(steps: list[MachineStep]) -> Iterator[MachineStep]:
    """The steps, with a check before each that reads what a `wgmma` may still be writing."""
    owned, count = {word for step in steps for word in step.owns}, -1
    copies = [step for step in steps if _is_copy(step)]
    while len(owned) > count:
        count = len(owned)
        owned.update(word for step in copies if step.words[-1] in owned for word in step.results)
    checked: set[Word] = set()  # since the last place where that could have changed
    for step in steps:
        if step.labels or step.owns:
            checked.clear()
        read = [word for word in step.words[len(step.results) :] if word in owned] if step.do == Do.COMPUTE else []
        if step.do != Do.COMPUTE:
            read = [word for word in step.words if word in owned and word not in step.owns and word not in step.results]
        before = []
        if _is_copy(step):
            checked.difference_update(step.results)
            goals = (word for word in step.results if word in owned)
            before = [MachineStep(Do.PASS_OWNER, step.written, words=[goal, step.words[-1]]) for goal in goals]
        elif unchecked := [word for word in read if word not in checked]:
            before = [MachineStep(Do.REQUIRE_OWNED, step.written, step.guard, unchecked, count=len(unchecked))]
            checked.update(() if step.guard else unchecked)
        if before:
            before[0].labels, step.labels = step.labels, []
        yield from (*before, step)


def _short_lived(steps: list[MachineStep]) -> dict[Register, int]:
    """The registers that are written before all their uses, with no label between them; with each one's last step."""
    block, home, last = 0, dict[Register, int](), dict[Register, int]()
    goals = {step.goal for step in steps}
    for pc, step in enumerate(steps):
        block += any(label in goals for label in step.labels)
        is_whole = not (step.guard or step.owns or step.do in (Do.PASS_OWNER, Do.REQUIRE_OWNED))
        results = {register for register, _ in step.results} if is_whole else set()
        registers = [register for register, _ in step.words]
        for register in (*registers, *(step.guard.pieces if step.guard else ())):
            is_defined = register in results and registers.count(register) == len(register.words)
            if home.setdefault(register, block if is_defined else -1) != block or step.do in (
                Do.PASS_OWNER,
                Do.REQUIRE_OWNED,
            ):
                home[register] = -1
            last[register] = pc
    return {register: pc for register, pc in last.items() if home[register] >= 0 and register.initial is None}


@dataclass
class Experience:
    """What earlier launches of a kernel have shown, so that later ones need not start again."""

    written: set[int] = field(default_factory=set)  # of its tensors, by the order in which the parameters have them
    shifts: dict[object, int] = field(
        default_factory=dict
    )  # as `Region.shift`, by that number or by the kind of memory


class Program:
    """A warp's registers are first its constants, then its variables, and then short-lived ones that share places."""

    def __init__(
        self, module: LoadedModule, entry: str, hardware: HardwareModel, contracts: bool, habits: CompilerHabits
    ) -> None:
        self.habits = habits
        self.module, self.kernel, self.experience = module, module.parsed.functions[entry], Experience()
        assembler = Assembler(module, self.kernel, hardware, contracts)
        assembler.assemble()
        self.layout, self.steps = assembler.layout, assembler.steps
        self.has_owners = any(step.owns for step in self.steps)
        if self.has_owners:
            self.steps = list(_with_checks_of_ownership(self.steps))
        for pc, step in enumerate(self.steps):
            for label in step.labels:
                label.pc = pc
        idioms.mark(self.steps)
        self.has_units = any(step.do == Do.UNIT for step in self.steps)
        self.has_atomics = any(step.do == Do.ATOMIC or "reduce" in step.written.opcode for step in self.steps)
        self.may_wait = any(
            (step.do == Do.LOAD and step.flags & Is.STRONG) or (step.do == Do.ATOMIC and not step.flags & Is.UNOBSERVED)
            for step in self.steps
        )
        for step in self.steps:
            if step.do == Do.BARRIER and any(line in step.written.frames for line in habits.authors_barriers or ()):
                step.flags |= Is.AUTHORS.value
            if step.do == Do.STORE and step.space == StateSpace.SHARED and habits.replicates_stores:
                step.flags |= Is.REPLICATED.value
        self._place_registers()
        self._encode()
        self._records: dict[Untagged, ctypes.Array[StepRecord]] = {}
        self._steps_run, self._lines_run = 0, set[tuple[str, int]]()

    @property
    def source(self) -> str:
        """The first line that it has."""
        frames = [step.written.frames[-1] for step in self.steps[:100] if step.written.frames]
        return f"{frames[0][0]}:{min(line for file, line in frames if file == frames[0][0])}" if frames else "PTX"

    def _place_registers(self) -> None:
        used = [
            [register for register, _ in step.words] + list(step.guard.pieces if step.guard else ())
            for step in self.steps
        ]
        registers, ends = dict.fromkeys(register for each in used for register in each), _short_lived(self.steps)
        self.constants = [register for register in registers if register.initial is not None]
        self.words = 0

        def place(register: Register) -> None:
            register.place, self.words = self.words, self.words + len(register.words)

        for register in self.constants:
            place(register)
        self.kept_words = self.words
        for register in registers:
            if register.initial is None and register not in ends:
                place(register)
        self.variable_words = self.words - self.kept_words
        free: dict[int, list[int]] = {}  # by their count of words
        for pc, each in enumerate(used):
            for register in each:
                if register.place < 0 and (places := free.get(len(register.words))):
                    register.place = places.pop()
                elif register.place < 0:
                    place(register)
            for register in dict.fromkeys(each):
                if ends.get(register) == pc:
                    free.setdefault(len(register.words), []).append(register.place)

    def _encode(self) -> None:
        steps = self.steps
        self._words = np.array(
            [WORD * (register.place + at) for step in steps for register, at in step.words], np.int32
        )
        self._plain, words = (StepRecord * len(steps))(), self._words.ctypes.data
        for step, record in zip(steps, self._plain, strict=True):
            record.do, record.flags, record.space, record.weight = step.do, step.flags, step.space, step.weight
            record.size, record.count, record.number = step.size, step.count, step.goal.pc if step.goal else step.number
            record.guard = WORD * step.guard.pieces[0].place if step.guard else -1
            record.negation = ALL_LANES if step.guard and step.guard.is_negated else 0
            record.words, words = words, words + 4 * len(step.words)

    def lines_run(self, tagging: Untagged) -> set[tuple[str, int]]:
        """The files and lines that have run, in any launch with that meaning of the tags."""
        has_run = np.ctypeslib.as_array(self._records[tagging])["has_run"]
        if (count := int(np.count_nonzero(has_run))) != self._steps_run:
            self._steps_run = count
            self._lines_run |= {frame for pc in np.flatnonzero(has_run) for frame in self.steps[pc].written.frames}
        return self._lines_run

    def records(self, tagging: Untagged) -> int:
        """The address of its steps, with the handlers for that meaning of the tags."""
        if tagging not in self._records:
            records = type(self._plain).from_buffer_copy(self._plain)
            for step, record in zip(self.steps, records, strict=True):
                record.handler = handlers.address_of(step.form, tagging) if step.form else 0
            self._records[tagging] = records
        return ctypes.addressof(self._records[tagging])

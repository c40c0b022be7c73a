"""A kernel as the assembler leaves it: a list of steps on registers that have no place yet."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from fkverify.emulation.core.sites import SourceLine
from fkverify.emulation.ir.ptx import Frames
from fkverify.emulation.ptx.engine.state import Do, StateSpace
from fkverify.emulation.ptx.registers.handlers import InstructionForm, OperandShape

# What a compiler's own library does is charged to the line that calls it.
_LIBRARY = re.compile(
    r"nvidia_cutlass_dsl/|/triton/(language|experimental)/|/torch/include/|^/usr/(include|lib/gcc)/"
    r"|/(cuda[-\d.]*|nvidia/\w+)/(.*/)?include/|/include/(cccl|cute|cutlass|cub|thrust|cuda)/"
)


@dataclass(eq=False, slots=True)
class Register:
    """A PTX register.

    With `initial`, it is a constant of its thread. That is a number, or one for each lane, or what to look up.
    """

    bits: int
    initial: Any = None
    is_float: bool = False  # of a constant: whether it was written as an fp32 one
    place: int = -1  # the number of its first word
    words: tuple[Word, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.words = ((self, 0),) if self.bits <= 32 else tuple((self, at) for at in range(-(-self.bits // 32)))


Word = tuple[Register, int]


class Special(NamedTuple):
    name: str  # such as "%tid.x"


class SharedSymbol(NamedTuple):
    offset: int  # its block's rank is yet to be added


class ParameterField(NamedTuple):
    offset: int  # among the kernel's parameters
    size: int


class RegisterValue(NamedTuple):
    """An operand: one register, or several in braces."""

    pieces: tuple[Register, ...]
    is_negated: bool = False

    @property
    def words(self) -> list[Word]:
        return [word for piece in self.pieces for word in piece.words]

    @property
    def shape(self) -> OperandShape:
        return OperandShape(len(self.pieces), len(self.pieces[0].words), self.is_negated)


class InstructionSource(NamedTuple):
    """Where an instruction was written."""

    opcode: str
    frames: Frames
    line: int  # in the PTX

    def lines(self) -> tuple[SourceLine, ...]:
        """The innermost call first."""
        own = [frame for frame in self.frames if not _LIBRARY.search(frame[0])] or list(self.frames[-1:])
        return tuple(SourceLine(*frame) for frame in dict.fromkeys(own)) or (SourceLine("PTX", self.line),)

    def __str__(self) -> str:
        return str(self.lines()[0])


class Answer(Enum):
    """What becomes of the result of a wait on an mbarrier."""

    RETRIED = "the wait is tried again at once until it passes"
    USED = "it is a peek, or a part of a longer loop"
    DROPPED = "nothing reads it"


@dataclass(eq=False, slots=True)
class Label:
    pc: int = -1


@dataclass(eq=False, slots=True)
class MachineStep:
    do: Do
    written: InstructionSource
    guard: RegisterValue | None = None
    words: Sequence[Word] = ()  # in the order that the engine takes them
    results: Sequence[Word] = ()  # those of them that it only writes
    form: InstructionForm | None = None
    number: int = 0
    flags: int = 0
    space: StateSpace = StateSpace.GLOBAL
    size: int = 0
    count: int = 0
    weight: int = 0  # 1 for the first step of an instruction
    goal: Label | None = None
    labels: list[Label] = field(default_factory=list)  # that lead here
    unit: Callable[[Any], None] | None = None  # it takes a `UnitCall`
    values: Sequence[RegisterValue] = ()  # a unit's operands
    owns: Sequence[Word] = ()  # that it goes on writing after it is issued
    answer: Answer | None = None  # of a wait on an mbarrier
    kept: Any = None  # what `number` is the address of

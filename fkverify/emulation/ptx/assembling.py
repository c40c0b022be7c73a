"""Turns a kernel into steps. Calls are inlined, and every variable is given its address."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fkverify.emulation.ir import ptx
from fkverify.emulation.ir.ptx import Frames, PtxFunction, Scope, Statement, Variable
from fkverify.emulation.ptx import contraction, specials, symbols, table
from fkverify.emulation.ptx.engine.state import WINDOW_BITS, Do, StateSpace
from fkverify.emulation.ptx.opcodes import Lacking, Opcode, bits_of
from fkverify.emulation.ptx.registers.handlers import InstructionForm
from fkverify.emulation.ptx.steps import (
    InstructionSource,
    Label,
    MachineStep,
    Register,
    RegisterValue,
    SharedSymbol,
    Special,
    Word,
)
from fkverify.emulation.ptx.symbols import LoadedModule
from fkverify.errors import EmulationUnsupported
from fkverify.records.architectures import HardwareModel

FIRST_SHARED = 1024  # the driver keeps the bytes before
_GAP = 128  # bytes after a shared variable, in which a store is seen to have left it
_MOST_STEPS = 1 << 21
_OFFSET = re.compile(r"([%\w$]+(?:\.[xyzw])?)(?:\+?(-?\w+))?")


class Symbol(NamedTuple):
    space: StateSpace
    address: int  # in that space
    is_parameter: bool = False  # of the kernel


class Address(NamedTuple):
    words: list[Word]  # the low and the high half of its base
    offset: int
    space: StateSpace


@dataclass
class MemoryMap:
    """Where a kernel's variables lie."""

    parameters: list[tuple[str, int, int]] = field(default_factory=list)  # each one's name, offset and size
    constants: dict[str, int] = field(default_factory=dict)  # the offset of each that it uses
    constant_size: int = 0  # with the parameters
    shared: list[tuple[str, int, int]] = field(default_factory=list)  # as the parameters; the dynamic part is not here
    dynamic_shared: int = FIRST_SHARED  # its offset
    frame_size: int = 0  # a thread's local memory


@dataclass
class _Inlined:
    """One copy of a function."""

    function: PtxFunction
    callers: Frames
    end: Label | None  # where it returns to; None for the kernel
    named: dict[tuple[Scope, str], Any] = field(default_factory=dict)  # registers, symbols and labels


def by_constant(opcode: str) -> str:
    """An approximate division by a literal, whose reciprocal ptxas works out itself."""
    return re.sub(r"\.(approx|full)", r".\1.constant", opcode)


def _components(name: str, register: Variable) -> list[str]:
    return [f"{name}.{axis}" for axis in "xyzw"[: register.length]] if register.length > 1 else [name]


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


class Assembler:
    """A row of the table emits its steps through this. They get the guard of the instruction that is being read."""

    def __init__(self, module: LoadedModule, kernel: PtxFunction, hardware: HardwareModel, contracts: bool) -> None:
        self.hardware = hardware
        self.module, self.layout, self.steps = module, MemoryMap(), list[MachineStep]()
        self.guard: RegisterValue | None = None
        self.carry = self.temporary(1)
        self._contracts, self._constants = contracts, dict[Any, Register]()
        self._of_module: dict[tuple[Scope, str], Any] = {}
        self._stack = [_Inlined(kernel, (), None)]
        self._awaited: dict[Word, Callable[[], object]] = {}
        self._labels: list[Label] = []  # that lead to the next step
        self._written, self._scope, self._is_first = InstructionSource("exit", (), 0), kernel.scope, False
        self._shared_end, self._dynamic = FIRST_SHARED, dict[int, Register]()
        for parameter in kernel.parameters:
            offset = self._in_constant_bank(parameter)
            self.layout.parameters.append((parameter.name, offset, parameter.size))
            self._stack[0].named[kernel.scope, parameter.name] = Symbol(StateSpace.CONSTANT, offset, is_parameter=True)

    # Names.

    def _in_constant_bank(self, variable: Variable) -> int:
        offset = _aligned(self.layout.constant_size, variable.alignment)
        self.layout.constant_size = offset + variable.size
        return offset

    def _placed(self, variable: Variable, is_the_modules: bool) -> Symbol:
        layout = self.layout
        if variable.space in ("global", "const"):
            name = variable.name if is_the_modules else f"{variable.name}, of line {self._written.line}"
            address = self.module.variable(name, variable).data_ptr()
            if variable.space == "global":
                return Symbol(StateSpace.GLOBAL, address)
            layout.constants[name] = self._in_constant_bank(variable)
            return Symbol(StateSpace.CONSTANT, layout.constants[name])
        if variable.space != "shared":
            offset = _aligned(layout.frame_size, variable.alignment)
            layout.frame_size = offset + variable.size
            return Symbol(StateSpace.LOCAL, offset)
        if not variable.length:
            return Symbol(StateSpace.SHARED, -1)  # it follows all the others
        offset = _aligned(self._shared_end, max(16, variable.alignment))
        layout.shared.append((variable.name, offset, variable.size))
        self._shared_end = offset + variable.size + _GAP
        return Symbol(StateSpace.SHARED, offset)

    def named(self, name: str) -> Register | Symbol:
        if not (found := self._scope.find(name.partition(".")[0])):
            if not specials.is_known(name):
                raise Lacking(f"emulation lacks the PTX register or symbol `{name}`")
            return self.constant(Special(name), 64)
        scope, variable = found
        known = self._of_module if variable.space in ("shared", "global", "const") else self._stack[-1].named
        if (scope, name) not in known:
            known[scope, name] = (
                Register(variable.bits) if variable.space == "reg" else self._placed(variable, not scope.parent)
            )
        return known[scope, name]  # type: ignore[no-any-return]

    def label(self, name: str) -> Label:
        if not (scope := next((scope for scope in self._scope.outwards() if name in scope.labels), None)):
            raise Lacking(f"the PTX has no label `{name}`")
        return self._stack[-1].named.setdefault((scope, f"{name}:"), Label())  # type: ignore[no-any-return]

    def branch_table(self, name: str) -> list[str]:
        return next(scope.branch_tables[name] for scope in self._scope.outwards() if name in scope.branch_tables)

    def is_read(self, name: str) -> bool:
        """Whether any other instruction names that register."""
        pattern = re.compile(rf"(?<![\w%$]){re.escape(name)}(?![\w$])")
        statements = self._stack[-1].function.statements
        return sum(any(map(pattern.search, each.operands)) for each in statements if name in "".join(each.operands)) > 1

    # Operands.

    def constant(self, initial: Any, bits: int = 32, is_float: bool = False) -> Register:
        key = initial, type(initial), max(bits, 32), is_float
        return self._constants.setdefault(key, Register(max(bits, 32), initial, is_float))

    def temporary(self, bits: int = 32) -> RegisterValue:
        return RegisterValue((Register(bits),))

    def copy_of(self, register: Register, kind: str) -> Register:
        self.compute(f"mov.{kind}", copy := self.temporary(bits_of(kind)), RegisterValue((register,)))
        return copy.pieces[0]

    def _address_of(self, symbol: Symbol, offset: int) -> Register:
        if symbol.space != StateSpace.SHARED:
            return self.constant(symbol.address + offset, 64)
        if symbol.address < 0:
            return self._dynamic.setdefault(offset, Register(64, SharedSymbol(offset)))
        return self.constant(SharedSymbol(symbol.address + offset), 64)

    def _register(self, text: str, kind: str) -> Register:
        if text == "_":
            return Register(max(32, bits_of(kind)))
        if symbols.is_literal(text):
            return self.constant(symbols.literal(text, kind), bits_of(kind), text.startswith(("0f", "0F")))
        if not (match := _OFFSET.fullmatch(text)):
            raise Lacking(f"emulation lacks the PTX operand `{text}`")
        found = self.named(match[1])
        if isinstance(found, Symbol):
            return self._address_of(found, int(match[2] or "0", 0))
        if match[2]:
            self.compute(
                f"add.s{max(32, found.bits)}", total := self.temporary(found.bits), RegisterValue((found,)), match[2]
            )
            return total.pieces[0]
        return found

    def value(self, operand: str | int | RegisterValue, kind: str = "b32") -> RegisterValue:
        """An operand as registers. `kind` is that of each piece."""
        if isinstance(operand, RegisterValue):
            return operand
        text = str(operand)
        texts = ptx.items(text) if text[0] == "{" else [text.removeprefix("!")]
        if (found := self._scope.find(text)) and found[1].space == "reg":
            texts = _components(text, found[1])
        return RegisterValue(tuple(self._register(item, kind) for item in texts), text[0] == "!")

    def symbol_in(self, operand: str) -> tuple[Symbol, int] | None:
        """The variable and the offset that an address names, if it names one."""
        match = _OFFSET.fullmatch(ptx.items(operand)[0])
        found = match and not symbols.is_literal(match[1]) and self.named(match[1])
        return (found, int(match[2] or "0", 0)) if match and isinstance(found, Symbol) else None

    def address(self, operand: str, space: StateSpace) -> Address:
        text, zero = ptx.items(operand)[0], self.constant(0).words[0]
        if symbol := self.symbol_in(operand):
            own = symbol[0].space
            return Address([*self._address_of(*symbol).words], 0, space if space == StateSpace.CLUSTER else own)
        match = _OFFSET.fullmatch(text)
        base, offset = (match[1], int(match[2] or "0", 0)) if match else (text, 0)
        return Address([*self._register(base, "b64").words, zero][:2], offset, space)

    def generic_address(self, operand: str, space: StateSpace) -> RegisterValue:
        """An address as a generic one, in one register.

        That of a shared variable still has only the rank that it was given.
        """
        words, offset, space = self.address(operand, space)
        window = {StateSpace.SHARED: StateSpace.CLUSTER, StateSpace.GENERIC: StateSpace.GLOBAL}.get(space, space)
        base, total = words[0][0], self.temporary(64)
        if base.bits < 64:
            self.compute("add.u32", low := self.temporary(), RegisterValue((base,)), offset)
            self.compute("mov.b64", total, RegisterValue((low.pieces[0], self.constant(window << WINDOW_BITS - 32))))
        else:
            self.compute("add.u64", total, RegisterValue((base,)), offset + (window << WINDOW_BITS))
        return total

    # Steps.

    def emit(self, do: Do, **fields: Any) -> MachineStep:
        if len(self.steps) == _MOST_STEPS:
            raise Lacking(f"with its calls inlined, the kernel has over {_MOST_STEPS:,} instructions")
        if self._awaited and do == Do.COMPUTE and not fields["form"].opcode.startswith("mov"):
            self._wait_if_used(fields["words"][len(fields["results"]) :])
        elif self._awaited and do != Do.COMPUTE:
            self._wait_if_used([word for word in fields.get("words", ()) if word not in fields.get("results", ())])
        elif self._awaited and fields["words"][-1] in self._awaited:
            self._awaited.update(dict.fromkeys(fields["results"], self._awaited[fields["words"][-1]]))
        step = MachineStep(do, self._written, self.guard, weight=self._is_first, labels=self._labels, **fields)
        step.flags = int(step.flags)
        self.steps.append(step)
        self._labels, self._is_first = [], False
        return step

    def before_a_use(self, value: RegisterValue, wait: Callable[[], object]) -> None:
        """Has `wait` emit its steps before the next step that computes with the value, or stores it."""
        self._awaited.update(dict.fromkeys(value.words, wait))

    def _wait_if_used(self, read: list[Word]) -> None:
        if wait := next((self._awaited[word] for word in read if word in self._awaited), None):
            self._awaited = {word: other for word, other in self._awaited.items() if other is not wait}
            wait()

    def here(self, label: Label) -> None:
        self._labels.append(label)

    def compute(
        self, opcode: str, results: str | RegisterValue | Sequence[RegisterValue], *operands: str | int | RegisterValue
    ) -> MachineStep:
        """Emits an instruction on registers. `results` may be a text such as "d|p"."""
        semantics = table.semantics_of(opcode)

        def taken(operand: str | int | RegisterValue, kind: str) -> RegisterValue:
            pieces = len(ptx.items(operand)) if isinstance(operand, str) and operand[0] == "{" else 1
            return self.value(operand, kind if pieces == 1 else f"b{bits_of(kind) // pieces}")

        kinds = semantics.operands
        sources = [taken(operand, kinds[min(at, len(kinds) - 1)]) for at, operand in enumerate(operands)]
        given: Sequence[str | RegisterValue] = (
            results.split("|")
            if isinstance(results, str)
            else [results]
            if isinstance(results, RegisterValue)
            else results
        )
        goals = [taken(each, semantics.results[min(at, len(semantics.results) - 1)]) for at, each in enumerate(given)]
        form = InstructionForm(opcode, tuple(goal.shape for goal in goals), tuple(source.shape for source in sources))
        written = [word for goal in goals for word in goal.words]
        read = [word for source in sources for word in source.words]
        return self.emit(Do.COMPUTE, form=form, words=written + read, results=written)

    def unit(
        self, function: Callable[[Any], None], *values: RegisterValue, results: int = 0, do: Do = Do.UNIT, **fields: Any
    ) -> MachineStep:
        """Emits a call of Python. It writes the first `results` values."""
        words, written = ([word for value in some for word in value.words] for some in (values, values[:results]))
        return self.emit(do, unit=function, values=values, words=words, results=written, **fields)

    def leave(self) -> None:
        """Emits a return."""
        end = self._stack[-1].end
        self.emit(Do.BRANCH, goal=end) if end else self.emit(Do.EXIT)

    def inline(self, function: PtxFunction, returned: list[str], arguments: list[str]) -> None:
        """The callee's parameters are other names for the caller's."""
        if any(each.function is function for each in self._stack):
            raise Lacking(f"emulation lacks recursion, which `{function.name}` has")
        callee = _Inlined(function, self._written.frames, Label())
        pairs = zip([*function.returned, *function.parameters], [*returned, *arguments], strict=True)
        for parameter, argument in pairs:
            if parameter.space == "param":
                callee.named[function.scope, parameter.name] = self.named(argument)
                continue
            given = self.value(argument, parameter.type).pieces
            for name, register in zip(_components(parameter.name, parameter), given, strict=True):
                is_returned = parameter in function.returned
                callee.named[function.scope, name] = register if is_returned else self.copy_of(register, parameter.type)
        if self.guard:
            self.guard = self.guard._replace(is_negated=not self.guard.is_negated)
            self.emit(Do.BRANCH, goal=callee.end)
        self._stack.append(callee)
        self._read_function()
        self._stack.pop()
        self.here(callee.end or Label())

    def _read(self, statement: Statement) -> None:
        if lower := table.lowering_of(statement.opcode):
            opcode = Opcode(statement.opcode, table.name_of(statement.opcode))
            lower(self, opcode, *statement.operands)
            opcode.require_all_asked()
        else:
            self.compute(statement.opcode, *statement.operands)

    def _fuse(self, fusion: contraction.Fusion, result: str, a: str | RegisterValue, b: str | RegisterValue) -> None:
        opcode, kind = fusion.opcode, fusion.opcode.rpartition(".")[2]
        if fusion.is_negated:
            self.compute(f"neg.{kind}", negated := self.temporary(bits_of(kind)), a)
            a = negated
        self.compute(by_constant(opcode) if isinstance(b, str) else opcode, result, a, b, fusion.addend)

    def _read_function(self) -> None:
        inlined = self._stack[-1]
        function = contraction.with_literal_divisors(inlined.function)
        statements, labels = function.statements, dict[int, list[tuple[Scope, str]]]()
        for scope in {scope for statement in statements for scope in statement.scope.outwards()}:
            for name, at in scope.labels.items():
                labels.setdefault(at, []).append((scope, f"{name}:"))
        fusions = contraction.fusions(function) if self._contracts else {}
        factors: dict[int, list[str | RegisterValue]] = {fusion.product: [] for fusion in fusions.values()}
        for at, statement in enumerate([*statements, None]):
            self._labels += [inlined.named.setdefault(key, Label()) for key in labels.get(at, ())]
            self.guard = None
            if statement is None:
                break
            self._scope, self._is_first = statement.scope, True
            self._written = InstructionSource(statement.opcode, statement.frames + inlined.callers, statement.line)
            try:
                self.guard = self.value(statement.guard, "pred") if statement.guard else None
                kind = statement.opcode.rpartition(".")[2]
                for operand in statement.operands[1:] if at in factors else ():  # as they are now
                    factors[at].append(operand if symbols.is_literal(operand) else self.temporary(bits_of(kind)))
                    if factors[at][-1] is not operand:
                        self.compute(f"mov.{kind}", factors[at][-1], operand)
                if fusion := fusions.get(at):
                    self._fuse(fusion, statement.operands[0], *factors[fusion.product])
                else:
                    self._read(statement)
            except Lacking as lack:
                raise EmulationUnsupported(f"{lack} (kernel {self._stack[0].function.name}, {self._written})") from None
            except (TypeError, ValueError, IndexError, KeyError, StopIteration) as error:
                text = f"{statement.opcode} {', '.join(statement.operands)}"
                raise EmulationUnsupported(f"emulation cannot read `{text[:120]}` ({self._written})") from error

    def assemble(self) -> None:
        self._read_function()
        self.emit(Do.EXIT)
        self.layout.frame_size = _aligned(self.layout.frame_size, 16)
        self.layout.dynamic_shared = _aligned(self._shared_end, FIRST_SHARED)
        for register in self._dynamic.values():
            register.initial = SharedSymbol(self.layout.dynamic_shared + register.initial.offset)

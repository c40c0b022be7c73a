"""`printf`, assertions, traps and clocks."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable

from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.assembling import Assembler
from fkverify.emulation.ptx.engine.state import Do, StateSpace
from fkverify.emulation.ptx.lowering import memory
from fkverify.emulation.ptx.opcodes import Opcode
from fkverify.emulation.ptx.steps import RegisterValue
from fkverify.emulation.ptx.units.calls import UnitCall, lanes_of
from fkverify.errors import DeviceAssertion

CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo", "%globaltimer_hi", "%clock_hi")
_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh?|ll?|z)?([diouxXpcsfFeEgGaA%])")
_MOST_PRINTED = 1 << 14  # calls in a launch: a GPU's buffer fills too
_LONGEST_TEXT = 1 << 12


def _bytes_at(call: UnitCall, address: int, lane: int) -> bytes:
    region, offset = call.find(address, lane)
    return region.data[offset : offset + _LONGEST_TEXT].tobytes()


def _text_at(call: UnitCall, address: int, lane: int) -> str:
    return _bytes_at(call, address, lane).partition(b"\0")[0].decode(errors="replace")


def _formatted(call: UnitCall, lane: int) -> str:
    arguments, offset = _bytes_at(call, address, lane) if (address := call.get(1, lane)) else b"", 0

    def convert(match: re.Match[str]) -> str:
        nonlocal offset
        flags, length, letter = match.groups("")
        if letter == "%":
            return letter
        code = "d" if letter in "fFeEgGaA" else "q" if letter in "ps" or length[:1] in ("l", "z") else "i"
        offset += -offset % struct.calcsize(code) + struct.calcsize(code)
        (value,) = struct.unpack_from(
            code if letter in "di" or code == "d" else code.upper(), arguments, offset - struct.calcsize(code)
        )
        if letter in "aA":
            return str(value.hex())
        return str(
            f"%{flags}{'#x' if letter == 'p' else letter}" % (_text_at(call, value, lane) if letter == "s" else value)
        )

    return _CONVERSION.sub(convert, _text_at(call, call.get(0, lane), lane))


def _print(call: UnitCall) -> None:
    if len(call.run.printed) < _MOST_PRINTED:
        call.run.printed += [_formatted(call, lane) for lane in lanes_of(call.mask)]


def _fail(call: UnitCall) -> None:
    what = f"device-side assertion failed: {_text_at(call, call.get(0), call.lane)}" if call.step.values else "trap"
    raise DeviceAssertion(f"{what} {call.ending()}")


def _pointers(out: Assembler, parameters: list[str]) -> list[RegisterValue]:
    values = [out.temporary(64) for _ in parameters]
    for value, name in zip(values, parameters, strict=True):
        memory.access(out, Do.LOAD, out.address(f"[{name}]", StateSpace.LOCAL), value, "b64")
    return values


def _vprintf(out: Assembler, returned: list[str], arguments: list[str]) -> None:
    out.unit(_print, *_pointers(out, arguments))
    for name in returned:
        memory.access(out, Do.STORE, out.address(f"[{name}]", StateSpace.LOCAL), out.value(0), "b32")


def _assertion(out: Assembler, returned: list[str], arguments: list[str]) -> None:
    out.unit(_fail, *_pointers(out, arguments[:1]))


CALLS: dict[str, Callable[[Assembler, list[str], list[str]], None]] = {"vprintf": _vprintf, "__assertfail": _assertion}


@table.lowers("trap")
def _trap(out: Assembler, op: Opcode) -> None:
    out.unit(_fail)


def read_clock(out: Assembler, result: str, clock: str) -> None:
    """Every clock counts the instructions that have run."""
    out.unit(
        lambda call: call.put(0, call.machine.executed >> 32 * clock.endswith("_hi")), out.value(result), results=1
    )

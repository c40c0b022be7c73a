"""Functions of release 0.1.0 that the machine no longer calls. `_moved` leads their old paths here."""

from __future__ import annotations

from functools import partial

import numpy as np

from fkverify.emulation import functions, special_functions
from fkverify.emulation.formats import Array, Function, flat, flush
from fkverify.emulation.ptx.threads import Program
from fkverify.errors import EmulationUnsupported
from fkverify.ir import ptx

exp, divide = functions.WRITTEN_OUT["math.exp"], special_functions.divide


def fast_divide(a: Array, b: Array) -> Array:
    return flush(flush(a) * special_functions.flushing("rcp", b))


def libdevice(symbol: str) -> Function:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if name in functions.MATHEMATICAL:
        return partial(functions.rounded, name)
    if name.removesuffix("f") in functions.MATHEMATICAL:
        return partial(functions.flushed, name.removesuffix("f"))
    raise EmulationUnsupported(f"{symbol} is emulated only within a kernel")


def run(source: str, outputs: int, inputs: list[Array]) -> list[Array]:
    """The values of `$0` and up, as fp32 bits."""
    whole = np.broadcast(*inputs)
    registers = {f"${at}": flat(x, whole.shape) for at, x in enumerate(inputs, outputs)}
    results = Program(ptx.parse_routine(source)).run(whole.size, registers, [f"${at}" for at in range(outputs)])
    return [flat(x, (whole.size,)).view(np.float32).reshape(whole.shape) for x in results]

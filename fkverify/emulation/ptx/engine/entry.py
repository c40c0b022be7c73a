"""The engine's one entry point, and its IR."""

from __future__ import annotations

import re
import sys

import numba

from fkverify.emulation.arithmetic.compiled import special
from fkverify.emulation.ptx.engine import clusters, matrices, memory, ordering
from fkverify.emulation.ptx.engine.pointers import (
    OPTIONS,
    cluster_at,
    compiled,
    f32,
    f64,
    i32,
    i64,
    machine_at,
    node_at,
    plan_at,
    shaped,
    u32,
    warp_at,
)
from fkverify.emulation.ptx.engine.state import LANES, LOG_ROWS, NOBODY, MachineState, Request

_MOST_SEGMENTS = 128
_ex2, _lg2, _rcp, _rsqrt, _sqrt, _tanh, _sine = (
    numba.njit(getattr(special, name).py_func, **OPTIONS)
    for name in ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "tanh", "sine")
)


@compiled
def _approximate(m: MachineState, which: int, place: int) -> None:
    """Applies a special function in place.

    `which` counts as in `special_functions.NAMES`, and `m.tables` has each one's coefficients.
    """
    x, table = shaped(f32(place), (LANES,)), shaped(f64(i64(m.tables)[which]), (_MOST_SEGMENTS, 3))
    if which == 0:
        _ex2(x, table, x)
    elif which == 1:
        _lg2(x, table, x)
    elif which == 2:
        _rcp(x, table, x)
    elif which == 3:
        _rsqrt(x, table, x)
    elif which == 4:
        _sqrt(x, table, x)
    elif which == 5:
        _tanh(x, table, x)
    else:
        _sine(x, table, x, which - 6)


@compiled
def _levels(m: MachineState, address: int, first: int) -> None:
    """Gives each entry of the log its level: 1 more than the highest of those that its operands come from."""
    levels = u32(address)
    for number in range(first, m.log_count):
        entry = i32(m.log + 4 * LANES * LOG_ROWS * number)
        for row in range(3, LOG_ROWS, 2):
            for lane in range(LANES):
                source = entry[LANES * row + lane]
                if source < 0 and entry[1] >> lane & 1:
                    levels[number] = max(levels[number], levels[~source // LANES] + 1)


def _serve(machine: int, request: int, first: int, second: int) -> int:
    m = machine_at(machine)
    w = warp_at(m.warp)
    if request == Request.ADVANCE.value:
        return clusters.advance(m)
    if request == Request.APPROXIMATE.value:
        _approximate(m, first, second)
    elif request == Request.CHECK.value:
        m.made = 0
        return memory.check_places(m, w, first, second)
    elif request == Request.NODE.value:
        return ordering.new_node(m, first, second, 0)
    elif request == Request.JOIN.value:
        return ordering.join(m, first, second)
    elif request == Request.RELEASE.value:
        return ordering.release(m, w, m.mask, 0)
    elif request == Request.ACQUIRE.value:
        ordering.acquire(m, w, m.mask, first)
    elif request == Request.REACHES.value:
        agent = node_at(m.nodes.items, first).agent
        return agent == NOBODY or ordering.follows(m, agent, first, 0)
    elif request == Request.START.value:
        clusters.start(m, cluster_at(first))
    elif request == Request.LEVELS.value:
        _levels(m, first, second)
    elif request == Request.MULTIPLY.value:
        matrices.multiply_for_a_unit(plan_at(first), second)
    return 0


def as_ir(name: str) -> str:
    """Numba's IR, with the entry point under that name. It calls nothing of Numba's or of Python's."""
    if sys.stderr.isatty():
        print("fkverify: compiling the PTX machine, once for this host", file=sys.stderr)
    entry = numba.cfunc("int64(int64, int64, int64, int64)", error_model="numpy", _nrt=False)(_serve)
    text = entry.inspect_llvm().replace(f"@{entry.native_name}(", f"@{name}(")
    # Those calls are on the paths of exceptions, which this code does not raise.
    unreachable = r"(?m)^declare (.*@(?:numba_|Py|_Py|NRT_)\w+\(.*\)).*$"
    text = re.sub(unreachable, r"define internal \1 { unreachable }", text)
    return re.sub(rf"(?m)^define (?!.*@{name}\()(?:linkonce_odr |internal |weak_odr |weak )?", "define internal ", text)

"""`wgmma`, the product of a group of four warps. The manual's section 9.7.15."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.assembling import Assembler
from fkverify.emulation.ptx.engine.state import UNITS, Is, Request, Unit
from fkverify.emulation.ptx.lowering import warps
from fkverify.emulation.ptx.opcodes import Opcode, bits_of, is_float
from fkverify.emulation.ptx.units import plans, products, swizzles
from fkverify.emulation.ptx.units.calls import UnitCall
from fkverify.emulation.ptx.units.swizzles import CHUNK, ROW_BYTES

_ROWS, _OF_A_WARP = 64, 16
_ASYNC_PROXY, _PRODUCTS = int(Is.ASYNC_PROXY), int(Unit.PRODUCTS)
_TOGETHER = Is.WHOLE_WARP | Is.WARP_GROUP


@dataclass
class _Committed:
    ends: list[int] = field(default_factory=list)  # the node of each group's end


def _agent_and_ends(call: UnitCall) -> tuple[int, list[int]]:
    first = call.warp.number - call.warp.index % 4
    return UNITS * first + _PRODUCTS, call.state(_Committed, first).ends


@lru_cache(maxsize=1 << 12)
def _chunks(descriptor: int, kind: str, outer: int, is_transposed: bool) -> Array:
    return swizzles.chunks_of(descriptor, outer, ROW_BYTES, bits_of(kind) // 8 * is_transposed)


@dataclass(frozen=True)
class _WarpGroupProduct:
    """A `wgmma`. Its operands are D, A, B's descriptor, and whether D is added."""

    columns: int
    kinds: list[str]  # of D, A and B
    is_a_shared: bool
    is_negated: bool
    is_transposed: tuple[bool, bool]
    saturates: bool

    def _described(self, call: UnitCall, which: int) -> tuple[int, str, int, bool]:
        """A or B, as `_chunks` takes it."""
        outer = _ROWS if which == 1 else self.columns
        return call.get(which) & ~(1 << 61), self.kinds[which], outer, self.is_transposed[which - 1]

    def _check(self, call: UnitCall, of_a: Array, of_b: Array) -> tuple[Array, Array]:
        """Checks each warp's reads, of all of B and its own rows of A, and gives the chunks' taints."""
        (agent, ends), shared = _agent_and_ends(call), call.storage.shared[call.rank]
        taints = np.zeros(of_a.shape, np.uint32), np.zeros(of_b.size, np.uint32)
        for number, warp in enumerate(call.group() if call.machine.is_checked else ()):
            own = (
                np.s_[:, 2 * number : 2 * number + 2]
                if self.is_transposed[0]
                else np.s_[_OF_A_WARP * number : _OF_A_WARP * (number + 1)]
            )
            offsets = np.concatenate([of_b, of_a[own]], None)
            found = call.check(shared, offsets, CHUNK, agent, _ASYNC_PROXY, len(ends), warp)
            if call.machine.is_tainting:
                taints[0][own], taints[1][:] = (
                    found[of_b.size :].reshape(of_a[own].shape),
                    np.maximum(taints[1], found[: of_b.size]),
                )
        return taints[0].ravel(), taints[1]

    def _by_the_engine(self, call: UnitCall, a: Any, b: Any, adds: bool) -> None:
        (result, a_kind, b_kind), shared = self.kinds, call.storage.shared[call.rank].record.data
        if self.is_a_shared:
            left = shared, plans.in_shared(*a, False)
        else:
            left = plans.in_registers(call, 1, "a", a_kind, _OF_A_WARP, 8 * ROW_BYTES // bits_of(a_kind))
        total = plans.in_registers(call, 0, "c", result, _OF_A_WARP, self.columns)
        plans.multiply(call, (a_kind, b_kind), left, (shared, plans.in_shared(*b, True)), total, adds, self.is_negated)

    def _with_tags(self, call: UnitCall, of_a: Array, of_b: Array, taints: tuple[Array, Array], adds: bool) -> None:
        (result, a_kind, b_kind), shared = self.kinds, call.storage.shared[call.rank]
        chunks = call.peek(shared, of_b.ravel(), CHUNK, taints[1])
        b = swizzles.operand(b_kind, *chunks, self.columns, self.is_transposed[1])
        if self.is_a_shared:
            chunks = call.peek(shared, of_a.ravel(), CHUNK, taints[0])
            a = swizzles.operand(a_kind, *chunks, _ROWS, self.is_transposed[0])
        else:
            a = products.gathered(call, 1, "a", a_kind, _OF_A_WARP, 8 * ROW_BYTES // bits_of(a_kind))
        if adds:
            c = products.gathered(call, 0, "c", result, _OF_A_WARP, self.columns)
        else:
            c = products.zeros(result, _ROWS, self.columns)
        a, b = products.negated(a) if self.is_negated else a, b.changed(lambda x: x.swapaxes(0, 1))
        products.scatter(call, 0, products.multiply(call, a, b, c, result, self.saturates), _OF_A_WARP)

    def __call__(self, call: UnitCall) -> None:
        a, b = self._described(call, 1) if self.is_a_shared else None, self._described(call, 2)
        of_b = _chunks(*b)
        of_a = _chunks(*a) if a else of_b[:0]
        taints, adds = self._check(call, of_a, of_b), bool(call.get(3)) != call.step.values[3].is_negated
        if call.machine.is_checked and not call.machine.has_tags and plans.serve(*self.kinds):
            self._by_the_engine(call, a, b, adds)
        else:
            self._with_tags(call, of_a, of_b, taints, adds)
        call.own(0, len(_agent_and_ends(call)[1]) + 1)


@table.lowers("wgmma.mma_async")
def _multiply(out: Assembler, op: Opcode, d: str, a: str, b: str, adds: str, *options: str) -> None:
    op.has("sync", "aligned")
    (columns,), is_a_shared = op.numbers(r"m64n(\d+)k\d+"), a[0] != "{"
    op.require(0 < columns <= 256 and len(op.types) == 3 and "b1" not in op.types)
    signs, transposed = (options[:2], options[2:]) if is_float(op.type) else (("1", "1"), ())
    of_a, of_b = (text != "0" for text in ("0", "0", *transposed)[-2:])
    product = _WarpGroupProduct(columns, op.types, is_a_shared, signs[0] != signs[1], (of_a, of_b), op.has("satfinite"))
    total = out.value(d)
    out.unit(
        product,
        total,
        out.value(a, "b64"),
        out.value(b, "b64"),
        out.value(adds, "pred"),
        flags=_TOGETHER,
        owns=total.words,
    )


def _commit(call: UnitCall) -> None:
    agent, ends = _agent_and_ends(call)
    ends.append(call.run.request(Request.NODE, agent, 0))


def _wait(left_pending: int, call: UnitCall) -> None:
    _, ends = _agent_and_ends(call)
    for warp in call.group():
        call.run.last_waits[warp.number, "wgmma.wait_group"] = call.pc
        if (done := len(ends) - left_pending) > warp.groups_done:
            warp.groups_done = done
            call.acquire(ends[done - 1], warp)


@table.lowers("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group")
def _groups(out: Assembler, op: Opcode, *pending: str) -> None:
    op.has("sync", "aligned")
    warps.meet(out)
    if op.name != "wgmma.fence":
        out.unit(partial(_wait, int(pending[0], 0)) if pending else _commit, flags=_TOGETHER)

"""A cluster's barrier, and the order between launches."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.assembling import Assembler
from fkverify.emulation.ptx.engine.state import EARLIER_LAUNCH, Is
from fkverify.emulation.ptx.lowering import warps
from fkverify.emulation.ptx.opcodes import Opcode
from fkverify.emulation.ptx.units.calls import UnitCall


@dataclass
class _ClusterBarrier:
    arrived: set[int] = field(default_factory=set)  # warps, by their place in the cluster
    node: int = 0
    ended: int = 0  # the node of the last phase

    def end_if_full(self, call: UnitCall) -> None:
        """Opens the barrier if all warps have arrived. It does not wait for warps that have ended."""
        count, everyone = call.storage.record.living, call.storage.warps
        if len(self.arrived) >= count and sum(everyone[index].living != 0 for index in self.arrived) == count:
            call.run.wake([everyone[index].number for index in self.arrived])
            self.arrived, self.ended = set(), self.node
            call.machine.changes += 1


def _arrive(releases: bool, call: UnitCall) -> None:
    barrier = call.state(_ClusterBarrier)
    barrier.arrived.add(call.index)
    barrier.node = call.join(barrier.node, call.release() if releases else call.warp.fenced)
    barrier.end_if_full(call)


def _wait(call: UnitCall) -> None:
    barrier, record = call.state(_ClusterBarrier), call.storage.record
    barrier.end_if_full(call)
    if call.index in barrier.arrived:
        call.block(
            call.mask,
            lambda: f"the cluster's barrier, which {len(barrier.arrived)} of {record.living} warps have reached",
        )
    else:
        call.acquire(barrier.ended)
        call.run.block_of(call.warp).has_met_cluster = True


@table.lowers("barrier.cluster.arrive", "barrier.cluster.wait")
def _barrier(out: Assembler, op: Opcode) -> None:
    op.has("aligned", "acquire", "release")
    warps.meet(out, flags=Is.ANYWHERE)
    out.unit(partial(_arrive, not op.has("relaxed")) if op.name.endswith("arrive") else _wait)


@table.lowers("griddepcontrol.wait")
def _wait_for_the_earlier_launch(out: Assembler, op: Opcode) -> None:
    out.unit(lambda call: call.acquire(call.done(EARLIER_LAUNCH)))

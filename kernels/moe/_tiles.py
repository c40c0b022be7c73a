"""Tile sizes, so that no call has to search for them."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    columns: int  # of each weight
    depth: int
    warps: int
    stages: int
    tma: bool = False


class Plan(NamedTuple):
    rows: int
    gate_up: Tile
    down: Tile
    aligned: bool = True


# By the most rows that an expert has on average. Measured on an H100 (docs/performance.md).
_HOPPER = {
    10: Plan(16, Tile(32, 256, 4, 3), Tile(64, 128, 4, 4)),
    24: Plan(32, Tile(64, 128, 4, 3), Tile(64, 128, 4, 4)),
    48: Plan(64, Tile(64, 128, 4, 4, True), Tile(128, 128, 4, 4, True)),
    float("inf"): Plan(128, Tile(128, 64, 8, 4, True), Tile(256, 64, 8, 4, True)),
}
# These fit in 64 KiB of shared memory, the least of any supported GPU. They are not measured.
_ELSEWHERE = {
    16: Plan(16, Tile(64, 64, 4, 3), Tile(128, 64, 4, 3)),
    float("inf"): Plan(128, Tile(64, 32, 8, 3), Tile(128, 32, 8, 3)),
}
# fp32 is multiplied with plain fused multiply-adds.
_FP32 = {
    16: Plan(16, Tile(32, 32, 4, 2), Tile(64, 32, 4, 2)),
    float("inf"): Plan(64, Tile(32, 16, 4, 2), Tile(64, 16, 4, 2)),
}
# For tensors that must be read an element at a time.
_UNALIGNED = Plan(32, Tile(32, 32, 4, 1), Tile(32, 32, 4, 1), aligned=False)


def plan(architecture: str, element_size: int, rows: float, aligned: bool) -> Plan:
    table = _FP32 if element_size == 4 else _HOPPER if architecture == "sm_90" else _ELSEWHERE
    return next(each for most, each in table.items() if rows <= most) if aligned else _UNALIGNED

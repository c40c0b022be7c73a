"""Which of cross-entropy's kernels run. Either backend's `state` serves the other, so each pass chooses for itself."""

from __future__ import annotations

from typing import Any, Literal

from fkverify.kernels import _host
from fkverify.kernels.cross_entropy import _launch

Pass = Literal["forward", "backward", "fused"]

LONGEST_ROW = 1 << 21  # bytes that a cluster holds: 16 blocks of 128 KiB
_SHORTEST_ROW = 1 << 13  # an H100 starts one cluster in 3 ns, which is longer than a shorter row takes to move
_LONGEST_SCAN = 1 << 18  # past this, Triton's forward pass is 2 to 40% faster: it need not hold the row


def _cute_wins(problem: _launch.LossProblem, work: Pass, row_bytes: int) -> bool:
    """Whether CuTe DSL is faster, as measured on an H100.

    Triton's separate passes read strided rows and class weights better.
    """
    if not _SHORTEST_ROW <= row_bytes <= LONGEST_ROW:
        return False
    if work == "fused":
        return True
    plain = problem.logits.stride(1) == 1 and problem.smoothing_weight() is None
    return plain and (work == "backward" or row_bytes <= _LONGEST_SCAN or problem.logits.shape[0] < _launch.FEW_ROWS)


def choose(problem: _launch.LossProblem, work: Pass) -> Any:
    """A module that has a function for each pass."""
    logits, backend = problem.logits, problem.options.backend
    row_bytes = logits.shape[1] * logits.element_size()
    if backend == "auto":
        wins = logits.is_cuda and _host.is_whole_hopper(logits.get_device()) and _cute_wins(problem, work, row_bytes)
        module = _host.cute_module("cross_entropy") if wins else _launch
        return _launch if isinstance(module, str) else module
    if backend == "triton":
        return _launch
    module = _host.require_cute("cross_entropy", "cross_entropy", logits)
    if (architecture := _host.architecture(logits)) != "sm_90":
        raise ValueError(f'cross_entropy: backend="cute" is for Hopper (sm_90), and this GPU is {architecture}')
    if row_bytes > LONGEST_ROW:
        raise ValueError(f'cross_entropy: backend="cute" holds rows of up to {LONGEST_ROW} bytes, not {row_bytes}')
    return module

"""How small a mistake in a bf16 kernel does the logic test see? And `allclose`, `strict` and `measured` alone?"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from fkverify.hooks.rewriting import rewritten
from fkverify.kernels.cross_entropy import _formulas as cross_entropy
from fkverify.kernels.swiglu import _triton as swiglu
from fkverify.records import text
from fkverify.running import devices
from fkverify.studies import Show, _judging
from fkverify.studies._outside.entry import OutsideKernel, OwnTolerance
from fkverify.studies._outside.running import in_forks, passes_allclose
from fkverify.studies.mutants import operators
from fkverify.studies.planted_losses import SUBJECTS, kernels

SIZES = 1e-2, 1e-3, 1e-4, 1e-5
_CLAIM = 1e-4
_TOLERANCE = OwnTolerance(2e-2, 2e-2)  # a usual one for bf16
_RULES = "allclose", "strict", "measured", "logic"


class PlantedMistake(NamedTuple):
    """A mistake in which `old` is multiplied by 1 + the size: everywhere, or where the condition holds."""

    subject: str
    what: str
    function: Any
    old: str
    condition: str = "1"

    def source(self, size: float) -> str:
        source: str = self.function.src
        assert source.count(self.old) == 1, self
        return source.replace(self.old, f"{self.old} * (1 + {size} * ({self.condition}))")


FAULTS = (
    PlantedMistake("our SwiGLU", "the result", swiglu._forward_tile, "(gate * up)"),
    PlantedMistake(
        "our SwiGLU", "one gradient, in one column", swiglu._backward_tile, "up * slope", "tile.column == 255"
    ),
    PlantedMistake("our cross-entropy", "the target's gradient", cross_entropy.target_gradient, "return gradient"),
    PlantedMistake("attention", "the scores' scale", kernels.attention_kernel, "WIDTH**-0.5"),
    PlantedMistake(
        "attention", "the last tile", kernels.attention_kernel, "tl.sum(weights, 1)", "start + _TILE == length"
    ),
    PlantedMistake("GEMM", "a constant of the GELU", kernels.gemm_kernel, "0.7978845608028654"),
    PlantedMistake("GEMM", "the last row", kernels.gemm_kernel, "0.5 * x", "rows == 63"),
    PlantedMistake("layer norm", "the variance", kernels.norm_kernel, "tl.sum(centred * centred)"),
    PlantedMistake("layer norm", "one term of a gradient", kernels.norm_backward_kernel, "normal * along"),
    PlantedMistake("linear attention", "the state's decay", kernels.linear_attention_kernel, "state * whole_chunk"),
    PlantedMistake(
        "linear attention", "the last chunk", kernels.linear_attention_kernel, "near + far", "start == 224 * WIDTH"
    ),
)


def _failed(subject: Any) -> set[str]:
    """The rules that the kernel fails as it now is. A budget counts without the logic test that comes with it."""
    example = tuple(subject.arguments("bf16"))
    entry = OutsideKernel(subject.name, "", subject.reference, lambda: example, tolerance=_TOLERANCE)
    failed = set() if passes_allclose(subject.kernel, entry) else {"allclose"}
    for budget in ("strict", "measured"):
        plan = _judging.of_comparison(subject.kernel, subject.reference, example, {}, budget)
        space = plan.space("bf16")
        kinds = {problem.kind for problem in plan.judge(space.case(space.usual())).problems}
        failed |= {"logic" if kind == "logic" else budget for kind in kinds}
    return failed


def trial(fault: PlantedMistake, sizes: tuple[float, ...] = SIZES) -> dict[float, set[str]]:
    """The rules that fail, by size. 0 is the kernel as it is."""
    (subject,) = (subject for subject in SUBJECTS if subject.name == fault.subject)
    callers = [*kernels.FUNCTIONS, *operators.functions().values()]
    with devices.load("cpu").active(), torch.enable_grad():
        failed = {0.0: _failed(subject)}
        for size in sizes:
            with rewritten(fault.function, fault.source(size), callers, {}):
                failed[size] = _failed(subject)
    return failed


def _smallest_caught(failed: dict[float, set[str]], rule: str) -> str:
    if rule in failed[0]:
        return "fails the right kernel"
    caught = [size for size in SIZES if all(rule in failed[other] for other in SIZES if other >= size)]
    return f"{caught[-1]:.0e}" if caught else "none"


def study(show: Show) -> bool:
    jobs: list[Callable[[], dict[float, set[str]]]] = [partial(trial, fault) for fault in FAULTS]
    results = list(in_forks(jobs))
    lines = [
        [fault.subject, fault.what, *(_smallest_caught(failed, rule) for rule in _RULES)]
        for fault, failed in zip(FAULTS, results, strict=True)
    ]
    show(text.table(("kernel", "what is off", *_RULES), lines, left=2))
    claimed = [size for size in SIZES if size >= _CLAIM]
    return all("logic" not in failed[0] and all("logic" in failed[size] for size in claimed) for failed in results)

"""Puts one mutant through what `pytest -m accuracy` does, in emulation, and stops at the first finding."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from fkverify import ops, targets
from fkverify.analysis.auditing import examine
from fkverify.analysis.sweeps import sweep
from fkverify.analysis.sweeps.primitives import PRIMITIVES
from fkverify.checking.judge import Judge
from fkverify.emulation.ir import ttir
from fkverify.emulation.ir.offsets import narrow_offsets
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.hooks.compiler import CompilationError
from fkverify.hooks.launches import Specialised
from fkverify.records import budgets, profiles
from fkverify.records.cases import Case
from fkverify.running import devices, dry_run
from fkverify.running.arena import POISONS, bits
from fkverify.running.execution import execute
from fkverify.studies.mutants.operators import Mutant

NO_MUTANT, SURVIVED = "does not compile, or compiles to the same code", "survived"
_AUDITED = 8  # variants that are audited although their fp32 code is the same
_COMPILE = 4  # cases that take as long as one variant's compilation
_TRIED = 40  # variants of a kernel that must compile to the same code


def _code(kernel: Specialised) -> str:
    """A kernel's IR without source locations, and with values named by their order."""
    text, names = re.sub(r"(?m)^#loc.*\n?| loc\((?:[^()]|\([^()]*\))*\)", "", kernel.ttir()), dict[str, int]()
    return re.sub(r"%[\w.$-]+", lambda found: f"%{names.setdefault(found[0], len(names))}", text)


@dataclass
class _KernelVariant:
    kernel: Specialised
    code: str = ""


@dataclass
class _Test:
    judge: Judge
    case: Case
    variants: list[_KernelVariant]
    order: int
    kills: int = 0
    right: str | None = None

    def digest(self) -> str:
        judge = self.judge
        run = execute(judge.op, judge.target, self.case, self.values, judge.device, POISONS[0])
        data = b"".join(bits(each).contiguous().numpy().tobytes() for each in run.results.values())
        return f"{hashlib.sha256(data).hexdigest()} {type(run.error)} {run.modified} {run.spilled}"

    @property
    def values(self) -> dict[str, torch.Tensor]:
        values = materialise(self.judge.op, self.case)
        return values | {name: values[name].expand(recipe.shape) for name, recipe in self.case.tensors.items()}


@dataclass
class MutantTrials:
    """Runs mutants through the accuracy suite. Use it while `devices.load("cpu")` is active."""

    names: tuple[str, ...]
    profile: str = "ci"
    _variants: dict[tuple[object, ...], _KernelVariant] = field(default_factory=dict)

    def _cases(self) -> Iterator[tuple[Judge, Case]]:
        for op in map(ops.load, self.names):
            for name in (name for name in op.catalogue.ours if name not in op.catalogue.cute):
                judge = Judge(op, targets.load(op, name), budgets.load("ours"), devices.load("cpu"))
                for dtype in op.catalogue.target_dtypes.get(name, op.meaning.dtypes):
                    space = Space(op, judge.target.options, dtype, profiles.load(self.profile), 0)
                    yield from ((judge, space.case(choice)) for choice in space.choices())

    @cached_property
    def _tests(self) -> list[_Test]:
        tests = []
        for judge, case in self._cases():
            kernels = dry_run.launched(judge.op, judge.target, case)
            for kernel in kernels:
                if kernel.key() not in self._variants:
                    self._variants[kernel.key()] = _KernelVariant(kernel)
            tests.append(_Test(judge, case, [self._variants[kernel.key()] for kernel in kernels], case.digest()))
        return tests

    def _reached(self, mutant: Mutant) -> set[int]:
        """A kernel's hash also depends on which functions were hashed before, so both sides are hashed afresh."""
        keys = []
        for each in (replace(mutant, source=mutant.function.src),) * 2 + (mutant,):
            with each.applied():
                keys.append({id(variant): variant.kernel.key() for variant in self._variants.values()})
        return {variant for variant, key in keys[-1].items() if key != keys[-2][variant]}

    def ops_reached(self, mutant: Mutant) -> list[str]:
        tests, reached = self._tests, self._reached(mutant)
        return sorted({test.judge.op.name for test in tests if any(id(each) in reached for each in test.variants)})

    def _audit(self, mutant: Mutant, kernel: Specialised) -> str | None:
        if mutant.operator == "narrow an offset" and narrow_offsets(ttir.parse(kernel.ttir())):
            return "32-bit offset"
        floats = [name for name, _, value in kernel.runtime_arguments() if isinstance(value, float)]
        if mutant.operator == "drop a cast" and floats and examine.launched(kernel, floats).faults:
            return "fp64"
        return None

    def _compare(self, mutant: Mutant, variant: _KernelVariant, audit: bool) -> tuple[bool, str | None]:
        """Whether the mutant compiles to other code, and what the audit says of it."""
        variant.code = variant.code or _code(variant.kernel)
        with mutant.applied():
            changed = _code(variant.kernel) != variant.code
            return changed, self._audit(mutant, variant.kernel) if changed or audit else None

    def verdict(self, mutant: Mutant, most: int | None = None) -> str:
        """The kind of the first finding within the time of `most` cases, NO_MUTANT or SURVIVED."""
        if mutant.operator == "change late digits":
            with mutant.applied():
                if any(sweep(name, device="cpu").findings for name in PRIMITIVES if name.startswith("ours")):
                    return "sweep"
        # Cases that have caught others go first, then those of each op's default target.
        tests = sorted(
            self._tests,
            key=lambda test: (-test.kills, test.judge.target.name != test.judge.op.catalogue.ours[0], test.order),
        )
        reached, changed, ran = self._reached(mutant), dict[int, bool](), 0
        tried = Counter[str]()
        for test in tests:
            for variant in (each for each in test.variants if id(each) in reached and id(each) not in changed):
                tried[name := variant.kernel.kernel.__name__] += 1
                if tried[name] > _TRIED and not any(changed.values()):
                    continue
                try:
                    changed[id(variant)], found = self._compare(mutant, variant, audit=len(changed) < _AUDITED)
                except CompilationError:
                    return NO_MUTANT
                if found:
                    return found
            if not any(changed.get(id(variant)) for variant in test.variants):
                continue
            test.right = test.right or test.digest()
            with mutant.applied():  # the same bits as the kernel itself are right
                problems = test.digest() != test.right and test.judge(test.case, test.values).problems
            if problems:
                test.kills += 1
                return problems[0].kind
            if most is not None and (ran := ran + 1) + _COMPILE * len(changed) >= most:
                break
        return SURVIVED if any(changed.values()) else NO_MUTANT

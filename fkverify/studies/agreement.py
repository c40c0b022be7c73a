"""Does emulation say what a GPU says? The `quick` cases of our Triton kernels and of Liger's, on both."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Iterator

from fkverify import ops, targets
from fkverify.checking.judge import Judge
from fkverify.errors import CannotVerify
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.records import budgets, profiles, text
from fkverify.records.cases import FAR, Case
from fkverify.running import devices
from fkverify.running.arena import POISONS, bits
from fkverify.running.execution import execute
from fkverify.studies import Show, chosen_ops


class Comparison:
    """Of one target, on a GPU and emulated."""

    def __init__(self, op: str, target: str) -> None:
        self._op = ops.load(op)
        self._target = targets.load(self._op, target)
        self._devices = devices.load(), devices.load("cpu")

    def cases(self) -> Iterator[Case]:
        for dtype in self._op.meaning.dtypes:
            space = Space(self._op, self._target.options, dtype, profiles.load("quick"), seed=0)
            yield from (space.case(choice) for choice in space.choices() if FAR not in choice.values())

    def verdicts(self, case: Case) -> Counter[str]:
        budget, passed = budgets.load("ours" if self._target.ours else "strict"), []
        for device in self._devices:
            with device.active():
                passed.append(not Judge(self._op, self._target, budget, device)(case).problems)
        on_the_gpu, emulated = passed
        return Counter(cases=1, agree=int(on_the_gpu == emulated), failing=int(not on_the_gpu))

    def elements(self, case: Case) -> Counter[str]:
        """Counts them by their size in bytes: "all 2", "same 2"."""
        values, results, counts = materialise(self._op, case), [], Counter[str]()
        for device in self._devices:
            with device.active():
                there = {key: tensor.to(device.torch) for key, tensor in values.items()}
                results.append(execute(self._op, self._target, case, there, device, POISONS[0]).results)
        of_gpu, of_emulation = results
        for output in of_gpu.keys() & of_emulation.keys():
            real, emulated = of_gpu[output].cpu(), of_emulation[output]
            if real.is_floating_point():
                same, size = (bits(real) == bits(emulated)) | (real.isnan() & emulated.isnan()), real.element_size()
                counts.update({f"all {size}": same.numel(), f"same {size}": int(same.sum())})
        return counts


def _compare(op: str, target: str, show: Show) -> Counter[str]:
    comparison, counts = Comparison(op, target), Counter[str]()
    for case in comparison.cases():
        verdicts = comparison.verdicts(case)
        if not verdicts["agree"]:
            show(f"{op} {target} passes only {'emulated' if verdicts['failing'] else 'on a GPU'}: {case.describe()}")
        counts += verdicts + comparison.elements(case)
    return counts


def _line(op: str, target: str, counts: Counter[str]) -> list[str]:
    shares = [
        f"{counts[f'same {size}'] / counts[f'all {size}']:.3%}" if counts[f"all {size}"] else "-" for size in (2, 4)
    ]
    return [op, target, *(str(counts[key]) for key in ("cases", "failing", "agree")), *shares]


def study(op: str | None, show: Show) -> bool:
    if devices.load().torch.type != "cuda":
        raise CannotVerify("comparing emulation with a GPU needs one")
    lines, total = [], Counter[str]()
    for name in chosen_ops(op):
        has_peer = name in ("swiglu", "cross_entropy") and importlib.util.find_spec("liger_kernel")
        for target in ("triton", "liger") if has_peer else ("triton",):
            counts = _compare(name, target, show)
            lines.append(_line(name, target, counts))
            total += counts
    header = "op", "target", "cases", "failing", "same verdict", "same 16-bit outputs", "same fp32 outputs"
    show(text.table(header, [*lines, _line("all", "", total)], left=2))
    return total["agree"] == total["cases"]

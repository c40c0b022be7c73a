"""Does emulation say what a GPU says? The `quick` cases of our Triton kernels and of Liger's, on both."""

from __future__ import annotations

import importlib.util
from collections import Counter

from fkverify import ops, targets
from fkverify.checking.judge import Judge
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.records import budgets, profiles, text
from fkverify.records.cases import FAR
from fkverify.running import devices
from fkverify.running.arena import POISONS, bits
from fkverify.running.execution import execute
from fkverify.studies import Show, chosen_ops


def compare(op: Op, name: str, dtype: str, show: Show) -> Counter[str]:
    """Counts cases by their verdicts, and elements by their size in bytes: "all 2", "same 2"."""
    counts, places = Counter[str](), (devices.load("cuda"), devices.load("cpu"))
    target = targets.load(op, name)
    budget = budgets.load("ours" if target.ours else "strict")
    space = Space(op, target.options, dtype, profiles.load("quick"), seed=0)
    for case in (space.case(choice) for choice in space.choices() if FAR not in choice.values()):
        values, passed, results = materialise(op, case), [], []
        for device in places:
            with device.active():
                passed.append(not Judge(op, target, budget, device)(case, values).problems)
                there = {key: tensor.to(device.torch) for key, tensor in values.items()}
                results.append(execute(op, target, case, there, device, POISONS[0]).results)
        (gpu_passed, emulation_passed), (of_gpu, of_emulation) = passed, results
        counts.update(cases=1, agree=gpu_passed == emulation_passed, failing=not gpu_passed)
        if gpu_passed != emulation_passed:
            show(f"{op.name} {name} {dtype} passes only {'on a GPU' if gpu_passed else 'emulated'}: {case.describe()}")
        for output in (name for name in of_gpu.keys() & of_emulation.keys() if of_gpu[name].is_floating_point()):
            real, emulated = of_gpu[output].cpu(), of_emulation[output]
            same = (bits(real) == bits(emulated)) | (real.isnan() & emulated.isnan())
            counts.update({f"all {real.element_size()}": same.numel(), f"same {real.element_size()}": int(same.sum())})
    return counts


def line(op: str, target: str, counts: Counter[str]) -> list[str]:
    shares = [
        f"{counts[f'same {size}'] / counts[f'all {size}']:.3%}" if counts[f"all {size}"] else "-" for size in (2, 4)
    ]
    return [op, target, *(str(counts[key]) for key in ("cases", "failing", "agree")), *shares]


def study(op: str | None, show: Show) -> bool:
    if devices.load().torch.type != "cuda":
        raise CannotVerify("comparing emulation with a GPU needs one")
    lines, total = [], Counter[str]()
    for declared in map(ops.load, chosen_ops(op)):
        has_peer = declared.name in ("swiglu", "cross_entropy") and importlib.util.find_spec("liger_kernel")
        for name in ("triton", "liger") if has_peer else ("triton",):
            counts = sum((compare(declared, name, dtype, show) for dtype in declared.meaning.dtypes), Counter[str]())
            lines.append(line(declared.name, name, counts))
            total += counts
    header = "op", "target", "cases", "failing", "same verdict", "same 16-bit outputs", "same fp32 outputs"
    show(text.table(header, [*lines, line("all", "", total)], left=2))
    return total["agree"] == total["cases"]

"""Does emulation give a GPU's bits? Every operation on edge values, and seeded random kernels, on both."""

from __future__ import annotations

from collections import Counter

import torch

from fkverify.emulation import emulate
from fkverify.errors import CannotVerify, one_line, unknown
from fkverify.records import text
from fkverify.studies import Show
from fkverify.studies._trials import GROUPS, PTX_GROUPS
from fkverify.studies._trials.ptx_trial import PtxTrial
from fkverify.studies._trials.trial import Trial, bits

_CLAIM = 0.99  # of each group's results
_COLUMNS = "kernels", "the same throughout", "results", "the same"


def _compare(trial: Trial | PtxTrial, arch: str, show: Show) -> Counter[str]:
    try:
        real = trial.run("cuda")
    except RuntimeError as error:
        show(f"{trial.name}: left out, as it does not run here: {one_line(error)}")
        return Counter()
    with emulate(arch):
        emulated = trial.run("cpu")
    same = bits(real) == bits(emulated)
    if not same.all():
        at = same.argmin()
        show(f"{trial.name}: {(~same).sum()} differ; result {at} is {real[at]}, and emulated {emulated[at]}")
    return Counter(dict(zip(_COLUMNS, (1, int(same.all()), same.size, int(same.sum())), strict=True)))


def study(group: str | None, show: Show) -> bool:
    """The groups whose names start with "ptx-" are for the PTX machine, and need a Hopper GPU."""
    groups = GROUPS | PTX_GROUPS
    if group is not None and group not in groups:
        raise CannotVerify(unknown("group", group, groups))
    if not torch.cuda.is_available():
        raise CannotVerify("comparing emulation with a GPU needs one")
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    if group in PTX_GROUPS and arch != "sm_90":
        raise CannotVerify(f"the trials {group} are written for sm_90, and this GPU is {arch}")
    counts = {
        name: sum((_compare(trial, arch, show) for trial in groups[name]()), Counter[str]())
        for name in ([group] if group else groups if arch == "sm_90" else GROUPS)
    }
    lines = [[name, *(str(count[column]) for column in _COLUMNS)] for name, count in counts.items()]
    show(text.table((torch.cuda.get_device_name(), *_COLUMNS), lines, left=1))
    return all(count["the same"] >= _CLAIM * count["results"] for count in counts.values())

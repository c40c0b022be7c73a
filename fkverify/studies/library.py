"""What `fkverify run --compare` is worth on a library: how many kernels get a verdict, and how many faults it catches.

Run it in the library's folder. Its subject is pytest's arguments in one string, which may end in `--time MINUTES`.
It prints every finding, since only a reader can tell the false ones.
"""

from __future__ import annotations

import argparse
import shlex
import time
from collections import Counter
from collections.abc import Callable

from fkverify.checking.programs import executing
from fkverify.checking.programs.library import table
from fkverify.checking.programs.settings import RunSettings
from fkverify.errors import CannotVerify
from fkverify.studies import _planting
from fkverify.studies._planting import Fate, PlantedResult

_MINUTES = 30
_WITH_A_VERDICT, _CAUGHT = 0.8, 0.9  # the claims, as shares


def study(tests: str | None, show: Callable[[str], None]) -> bool:
    if not tests:
        raise CannotVerify('this study needs pytest\'s arguments, such as "tests/ -n 2", and was given none')
    parser = argparse.ArgumentParser("fkverify study library", add_help=False, allow_abbrev=False)
    parser.add_argument("--time", type=float, default=_MINUTES)
    options, arguments = parser.parse_known_args(shlex.split(tests))
    settings, planted = RunSettings(started=time.time(), seconds=60 * options.time), list[PlantedResult]()

    def listen(event: object) -> None:
        if isinstance(event, PlantedResult):
            planted.append(event)

    arguments = ["-p", _planting.__name__, "-W", "ignore::pytest.PytestAssertRewriteWarning", *arguments]
    gathered = executing.run_library("pytest", arguments, is_module=True, settings=settings, listen=listen)
    kernels = gathered.kernels()
    show(table.closing_text(gathered, kernels, gathered.run(kernels), None))
    for each in planted:
        show(f"{each.kernel}: {each.change}: {each.fate.value}" + f", at {each.distance:.0e}" * bool(each.distance))
    fates, judged = Counter(each.fate for each in planted), sum(kernel.has_logic_verdict for kernel in kernels)
    counted = fates[Fate.CAUGHT] + fates[Fate.MISSED]
    show(f"{judged} of the {len(kernels)} kernels that were launched have a logic verdict")
    show(f"{fates[Fate.CAUGHT]} of the {counted} planted faults that the library's test passes were caught")
    return bool(counted) and judged >= _WITH_A_VERDICT * len(kernels) and fates[Fate.CAUGHT] >= _CAUGHT * counted

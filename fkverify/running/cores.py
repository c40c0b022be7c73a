"""How many cores a check may keep busy."""

from __future__ import annotations

import multiprocessing
import os

from fkverify.errors import CannotVerify

VARIABLE = "FKVERIFY_JOBS"
_MOST = 12  # each is a fork of torch, and a check has only a few dozen cases or kernels at a time


def available(bytes_each: int = 0) -> int:
    """Those that the user allows, or else the machine's, as far as half its memory goes. A pool's worker gets one."""
    if given := os.environ.get(VARIABLE, "").strip():
        if not given.isdecimal() or int(given) < 1:
            raise CannotVerify(f"{VARIABLE} must be a number of processes, such as 1 or 8, and not {given!r}")
        return int(given)
    if "PYTEST_XDIST_WORKER" in os.environ or multiprocessing.current_process().daemon:
        return 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(_MOST, len(os.sched_getaffinity(0)), memory // max(2 * bytes_each, 1)))

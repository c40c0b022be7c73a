"""All that is done with one test: its ordinary run, its sharpened comparisons, and its calls of paired functions."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from fkverify.checking.programs import watching
from fkverify.checking.programs.library import sharpening
from fkverify.checking.programs.library.events import Paired, Ran, RunStatus
from fkverify.checking.programs.library.pairs import Pairing
from fkverify.checking.programs.library.sharpening import Exercise

_SHARE_OF_OVERRIDES = 0.25  # of the time so far, if time is limited: the tests that are still to run come first


class Examiner:
    """It lives as long as its process."""

    def __init__(self) -> None:
        self._started, self._seconds_on_overrides = time.monotonic(), 0.0

    def examine(
        self,
        exercise: Exercise,
        status_of: Callable[[], RunStatus],
        compared: Sequence[Paired] = (),
        starting: Callable[[], None] = lambda: None,
    ) -> None:
        """`status_of` tells how the ordinary run ended. `starting` is called before each further piece of work."""
        watcher = watching.current()
        settings, faults = watcher.settings, watcher.faults
        pairing = Pairing(settings, compared)
        with pairing.collecting():
            ordinary = sharpening.run_ordinarily(exercise)
        status, tracer = status_of(), ordinary.tracer
        if status is RunStatus.FAILED and watcher.faults > faults:
            status = RunStatus.FAULTED
        features = frozenset({*tracer.features, *tracer.lines, *(key[0] for key in ordinary.claims)})
        watcher.log.add(
            Ran(exercise.name, status, ordinary.failure, tuple(tracer.launched), features, frozenset(tracer.lines))
        )
        starting()
        for verdict in sharpening.sharpened(exercise, ordinary, settings.project.contract.approximates):
            watcher.log.add(verdict)
        for call in pairing.calls:
            began = time.monotonic()
            has_time = settings.seconds is None or self._seconds_on_overrides <= _SHARE_OF_OVERRIDES * (
                began - self._started
            )
            if call.is_named or has_time:
                starting()
                pairing.compare(call)
                self._seconds_on_overrides += 0 if call.is_named else time.monotonic() - began

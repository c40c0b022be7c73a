"""All that is done with one test: its ordinary run, its sharpened comparisons, and its calls of paired functions."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from enum import Enum, auto

from fkverify.checking.programs import watching
from fkverify.checking.programs.library import reruns
from fkverify.checking.programs.library.events import Located, Paired, Ran, RunStatus, Sharpened, Sharpness
from fkverify.checking.programs.library.pairs import Pairing
from fkverify.checking.programs.library.reruns import Exercise, Ordinary
from fkverify.checking.programs.library.sharpening import Sharpening

_SHARE_OF_OVERRIDES = 0.25  # of the time so far, if time is limited: the tests that are still to run come first


class Work(Enum):
    """What follows a test's ordinary run."""

    SHARPENING = auto()
    PAIR = auto()


class Examiner:
    """Does all that is done with each test of one process."""

    def __init__(self) -> None:
        self._started, self._seconds_on_overrides = time.monotonic(), 0.0
        self._located: set[str] = set()  # the comparisons' lines

    def _has_time_for_an_override(self) -> bool:
        allowed = _SHARE_OF_OVERRIDES * (time.monotonic() - self._started)
        return watching.current().settings.seconds is None or self._seconds_on_overrides <= allowed

    def examine(
        self,
        exercise: Exercise,
        status_of: Callable[[], RunStatus],
        compared: Sequence[Paired] = (),
        starting: Callable[[Work], None] = lambda work: None,
    ) -> tuple[Ordinary, list[Sharpened]]:
        """Runs one test, sharpens its comparisons and compares its pairs.

        `status_of` tells how the ordinary run ended. `starting` is called before each further piece of work.
        """
        watcher = watching.current()
        settings, faults = watcher.settings, watcher.faults
        pairing = Pairing(settings, compared)
        with pairing.collecting():
            ordinary = reruns.run_ordinarily(exercise)
        status, tracer = status_of(), ordinary.tracer
        if status in (RunStatus.FAILED, RunStatus.UNUSABLE) and watcher.faults > faults:
            status = RunStatus.FAULTED
        features = frozenset({*tracer.features, *tracer.lines, *(key[0] for key in ordinary.claims)})
        reached = tuple(tracer.launched), features, frozenset(tracer.lines), frozenset(tracer.results)
        watcher.log.add(Ran(exercise.name, status, ordinary.failure, *reached))
        starting(Work.SHARPENING)
        sharpening = Sharpening(exercise, ordinary, settings.project.contract.approximates)
        for verdict in (verdicts := sharpening.verdicts()):
            watcher.log.add(verdict)
        for call in pairing.calls:
            if call.is_named or self._has_time_for_an_override():
                starting(Work.PAIR)
                began = time.monotonic()
                pairing.compare(call)
                self._seconds_on_overrides += 0 if call.is_named else time.monotonic() - began
        disagreeing = (verdict for verdict in verdicts if verdict.result is Sharpness.DISAGREES)
        wrong = min(disagreeing, key=lambda verdict: len(verdict.kernels), default=None)
        if wrong and wrong.where not in self._located:
            starting(Work.SHARPENING)
            self._located.add(wrong.where)
            watcher.log.add(Located(exercise.name, wrong.where, sharpening.locate(wrong)))
        return ordinary, verdicts

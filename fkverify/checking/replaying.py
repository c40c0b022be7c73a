"""Runs a run's cases again."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from fkverify import ops, targets
from fkverify.analysis.explaining import Account
from fkverify.analysis.explaining.cases import of_case, title
from fkverify.checking import causes, logic, offsets, own_sizes
from fkverify.checking.findings import finding
from fkverify.checking.judge import Judge
from fkverify.checking.problems import Outcome
from fkverify.declaring.comparing import subjects
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.declaring.comparing.subject import Subject
from fkverify.errors import CannotVerify
from fkverify.records import budgets, capture_file
from fkverify.records.cases import Case
from fkverify.records.results import EMULATED, Check, Gap, emulated_arch
from fkverify.records.runs import Run
from fkverify.running import devices, fallbacks
from fkverify.running.refusals import Cause
from fkverify.running.storing import environment, journal
from fkverify.running.storing.recording import PathLike, load_to_replay, recorded

# This process's latest comparisons, which it can replay even if they cannot be imported.
_compared: collections.deque[tuple[str, Subject]] = collections.deque(maxlen=8)


def remember(declaration: Declaration) -> None:
    _compared.appendleft((declaration.id, declaration.subject))


def _subject(asked: Check, target: Any) -> Subject:
    stored = asked.comparison
    assert stored is not None
    if not (stored.reference and (target or asked.target_source) and (stored.saved or stored.inputs)):
        for known_as, subject in _compared:
            if (known_as, subject.target) == (stored.id, asked.target):
                return replace(subject, kernel=target or subject.kernel) if not isinstance(target, str) else subject
    subject = subjects.of_check(asked, target)
    return replace(
        subject, name=asked.op, target=subject.target if target else asked.target, is_inference=stored.inference
    )


def _judge(
    asked: Check, target: Any, budget: PathLike | None, where: devices.Device
) -> tuple[Judge, Any, Declaration | None]:
    """The judge of a stored check, the user's own function, and a comparison's declaration."""
    contract, declaration = asked.promised(), None
    if asked.comparison:
        declaration = Declaration(_subject(asked, target), contract, asked.seed, [asked.dtype], where.torch)
        op, kernel, function = declaration.op, declaration.target, declaration.subject.kernel
    elif target or asked.target_source:
        kernel = targets.load(op := ops.load(asked.op_source), target or asked.target_source)
        function = kernel.function
    else:
        raise CannotVerify(f"the run does not say where to import {asked.target} from: give --target")
    limits = budgets.load(budget or asked.budget)
    limits.require_selectors_known(op.name, op.meaning.results, ops.NAMES)
    return Judge(op, kernel, limits, where, contract), function, declaration


def _asked(stored: Run, op: str, target: str, case: Case, device: str) -> Check:
    """The check that a case came from, on that device if there is one."""
    fitting = [
        check
        for check in stored.checks
        if (check.op, check.target, check.comparison and check.comparison.id) == (op, target, case.example)
    ]
    if not fitting:
        raise CannotVerify(f"the run does not say where to import {target} from: give --target")
    return next((check for check in fitting if check.device == device), fitting[0])


def _not_repeated(stored: Run, asked: Check, case: Case, outcome: Outcome) -> dict[str, str]:
    """What the stored run tested on this case and this one could not, and why."""
    subject, gaps = (asked.op, asked.target), {}
    found = [one for one in stored.findings if (one.op, one.target) == subject and one.case == case]
    worst = [row for row in stored.rows if (row.op, row.target) == subject and row.worst and row.worst.case == case]
    tested = {one.output for one in found} | {row.output for row in worst}
    missing = tested - {row.output for row in outcome.rows}
    if outcome.without_backward and missing:
        gaps[", ".join(sorted(missing))] = f"`{outcome.without_backward[0]}` has no grad_fn"
    if logic.NOT_COVERED in outcome.notes and any(one.kind == "logic" for one in found):
        gaps[logic.NOT_COVERED] = outcome.notes[logic.NOT_COVERED]
    return gaps


def _replay_case(judge: Judge, case: Case, run: Run, stored: Run, asked: Check) -> None:
    outcome = judge(case)
    for what, reason in _not_repeated(stored, asked, case, outcome).items():
        run.add_gap(Gap(judge.op.name, judge.target.name, what, reason, case.dtype, blocking=True))
    if outcome.failure and outcome.failure.declined and not outcome.problems:
        run.add_gap(Gap(judge.op.name, judge.target.name, "a case", f"it declines it: {outcome.failure.reason}"))
    if outcome.failure and outcome.failure.cause is Cause.NO_GPU:
        reason = f"PyTorch needs a GPU for them: {outcome.failure.reason}"
        run.add_gap(Gap(judge.op.name, judge.target.name, "some cases", reason, case.dtype, blocking=True))
    else:
        run.findings += [finding(judge, case, problem, outcome=outcome) for problem in outcome.problems]
    for row in outcome.rows:
        run.add_row(row)
    journal.current().keep(run)


def _replay_vast_sizes(judge: Judge, declaration: Declaration | None, case: Case, run: Run, stored: Run) -> None:
    """A finding at a size that no memory holds has the usual case, from which that size is made again."""
    found = (one for one in stored.findings if one.case == case and one.op == judge.op.name)
    needs = {need for one in found for need in one.needs}
    if offsets.NEED in needs:
        offsets.check(judge, declaration, case, run)
    if own_sizes.NEED in needs and declaration:
        own_sizes.check(judge, declaration, case, run)


def replay(
    run: PathLike | Run,
    *,
    only: str | None = None,
    target: str | Callable[..., Any] | None = None,
    budget: PathLike | None = None,
    device: object = None,
    json: PathLike | None = None,
) -> Run:
    """Runs the cases of a run's findings again, on the target as it is now. With no finding, each row's worst case.

    This imports the code that the run names.

    Args:
        run: A run, or its file.
        only: The id of one finding or row.
        target: A target to run in place of the stored one.
        budget: A budget in place of the stored one.
        device: "cuda", "cuda:N", or "cpu" to emulate.
        json: A file to save the new run in.

    Returns:
        The new run.
    """
    stored, again = load_to_replay(run, only, json), Run()
    with recorded(again, json), capture_file.read_once(), (usual := devices.load(device)).active():
        again.environment = dict(environment.describe(usual.label))
        cases: dict[tuple[int, devices.Device], tuple[Check, list[Case]]] = {}
        for (op, target_name, label), distinct in stored.cases_by_device(only).items():
            arch = emulated_arch(label)
            is_other_arch = arch and label != EMULATED and (device is None or usual.emulated)
            where = devices.load("cpu", arch) if is_other_arch else usual
            for case in distinct.values():
                asked = _asked(stored, op, target_name, case, label)
                if case not in (listed := cases.setdefault((id(asked), where), (asked, []))[1]):
                    listed.append(case)
        for (_, where), (asked, listed) in cases.items():
            with where.active() if where != usual else contextlib.nullcontext():
                judge, function, declaration = _judge(asked, target, budget, where)
                with fallbacks.noticed(again, judge.op.name, judge.target.name, function, where):
                    known = len(again.findings)
                    for case in listed:
                        _replay_case(judge, case, again, stored, asked)
                        if where.lost():
                            return again
                        _replay_vast_sizes(judge, declaration, case, again, stored)
                if asked.comparison:
                    again.findings[known:] = causes.merged(again.findings[known:], judge.contract, example_ran=False)
    return again


def explained(stored: Run, only: str | None, target: str | None, arch: str | None) -> Iterator[tuple[str, Account]]:
    """A title and an account for each case that `replay` would run. One that was emulated is so for the same GPU."""
    for (op, target_name, label), distinct in stored.cases_by_device(only).items():
        where = devices.load("cpu", arch or emulated_arch(label))
        for case in distinct.values():
            with where.active(), capture_file.read_once():
                judge, *_ = _judge(_asked(stored, op, target_name, case, label), target, "strict", where)
                try:
                    account = of_case(judge.op, judge.target, case, where)
                except CannotVerify as error:  # a crash's case, say, among others that can be explained
                    account = Account(notes=[str(error)])
            yield title(judge.op, judge.target, case, where), account

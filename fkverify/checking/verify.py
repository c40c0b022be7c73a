"""`check` and `compare`."""

from __future__ import annotations

import contextlib
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fkverify import ops, targets
from fkverify.checking import benchmarks, causes, large_examples, own_sizes, replaying
from fkverify.checking.checker import carry_out
from fkverify.checking.glance import Glance
from fkverify.checking.judge import Judge
from fkverify.checking.plan import Plan, wanted_dtypes
from fkverify.checking.replaying import replay as replay
from fkverify.declaring.comparing import subjects
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.declaring.comparing.large_examples import affordable, require_affordable, smaller
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify
from fkverify.generating import captures
from fkverify.hooks import activity
from fkverify.records import budgets, capture_file, profiles
from fkverify.records import dtypes as formats
from fkverify.records.contracts import Contract
from fkverify.records.files import sources
from fkverify.records.profiles import Profile
from fkverify.records.results import NO_KERNEL, Gap
from fkverify.records.runs import Run
from fkverify.reporting.progress import for_a_call
from fkverify.running import devices
from fkverify.running.storing import context, environment, journal
from fkverify.running.storing.recording import PathLike, Progress, recorded

_SEEDS = 1 << 24


def _start(
    run: Run, profile: str | None, device: object, arch: str | Iterable[str] | None, seed: int | None
) -> tuple[list[devices.Device], Profile, int]:
    arch = arch or (None if device else context.architectures)
    names: list[str | None] = [arch] if arch is None or isinstance(arch, str) else [*arch] or [None]
    places = list(dict.fromkeys(devices.load(device, name) for name in names))
    effort = profiles.load(profile or context.profile or profiles.DEFAULT)
    if seed is None:
        seed = journal.current().once("seed", lambda: secrets.randbelow(_SEEDS)) if effort.searched else 0
    if seed < 0:
        raise CannotVerify(f"the seed must be 0 or more, not {seed}")
    labels = ", ".join(sorted(place.label for place in places))
    run.environment = {**environment.describe(places[0].label), "device": labels, "profile": effort.name, "seed": seed}
    return places, effort, seed


def _contract(given: object) -> Contract:
    given = sources.load(given) if isinstance(given, str) else given
    if not isinstance(given, Contract | None):
        raise CannotVerify(f"the contract must be an fkverify.Contract, not a {type(given).__name__}")
    return given or Contract()


def check(
    op: str | Op,
    target: str | Callable[..., Any] | None = None,
    *,
    budget: PathLike | None = None,
    contract: Contract | str | None = None,
    profile: str | None = None,
    dtypes: object = None,
    device: object = None,
    arch: str | Iterable[str] | None = None,
    inputs: PathLike | None = None,
    seed: int | None = None,
    json: PathLike | None = None,
    shard: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
) -> Run:
    """Checks every property of `target` on generated cases of `op`, and returns all that it found.

    Args:
        op: A built-in op's name, an `Op`, or where to find one, as "file.py:NAME".
        target: A function with the op's signature, a built-in target's name, or "file.py:function".
        budget: "strict" (the default for kernels that are not ours), "relaxed", "measured" or a TOML file.
        dtypes: One dtype or several. By default all of the op's.
        inputs: A file of real tensors (see `capture`), to check on in place of generated cases.
        shard: With `(i, n)`, only every n-th case runs, from the i-th on.
        contract: What the kernel promises, or where to find that, as "file.py:NAME".
        profile: "quick", "ci" or "deep". It is "ci" unless pytest names another.
        device: "cuda", "cuda:N", or "cpu" to emulate. By default the current GPU, if there is one.
        arch: The GPU to emulate, such as "sm_90", or several.
        seed: By default 0, and a fresh one under "deep".
        json: A file to save the run in.
        progress: Called after each case with a label, the cases done and their total. By default a terminal
            gets a bar.

    Returns:
        The run, which is true only if it is verified.

    Raises:
        CannotVerify: On bad usage.
    """
    run = Run()
    with recorded(run, json) as checkpoint, contextlib.ExitStack() as stack:
        places, effort, seed = _start(run, profile, device, arch, seed)
        if not 0 <= shard[0] < shard[1]:
            raise CannotVerify(f"a shard (i, n) must have 0 <= i < n; got {shard}")

        # The op's file may import the kernels, and they may ask for a GPU.
        stack.enter_context(places[0].active())
        stack.enter_context(capture_file.read_once())
        declared = ops.load(op)
        names, kernel = wanted_dtypes(declared, dtypes), targets.load(declared, target)
        limits = budgets.load(budget or ("ours" if kernel.ours else "strict"))
        limits.require_selectors_known(declared.name, declared.meaning.results, ops.NAMES)
        promised, meaning = _contract(contract).promising_the_unsaid(), declared.meaning
        sent = map(meaning.name_of_gradient, meaning.output_names)
        promised.require_known([*meaning.positional, *meaning.optional_tensors, *meaning.output_names, *sent])
        if promised.keep:
            raise CannotVerify("`keep` is for an example's values; give a declared op's tensor its own `values`")
        captured = []
        if inputs is not None:
            captured = captures.cases(declared, inputs, None if dtypes is None else names, kernel.options)
            names = list(dict.fromkeys(case.dtype for case in captured))
        elif dtypes is None:
            names = list(declared.catalogue.target_dtypes.get(kernel.source, names))
        plan = Plan(
            judge=Judge(declared, kernel, limits, places[0], promised),
            op_source=op if isinstance(op, str) else declared.source,
            profile=effort,
            seed=seed,
            shard=shard[0],
            shards=shard[1],
            dtypes=names,
            captured=captured,
            promises_strides=bool(_contract(contract).strided),
        )

        carry_out(plan, places, kernel.function, run, checkpoint, stack.enter_context(for_a_call(progress)))
    return run


def compare(
    kernel: Any,
    reference: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    sizes: Mapping[str, Iterable[int]] | None = None,
    contract: Contract | str | None = None,
    budget: PathLike = budgets.MEASURED,
    profile: str | None = None,
    dtypes: object = None,
    device: object = None,
    arch: str | Iterable[str] | None = None,
    seed: int | None = None,
    json: PathLike | None = None,
    progress: Progress | None = None,
) -> Run:
    """Checks `kernel` against `reference`, which is the same function in plain PyTorch. Either may be a module.

    The reference defines the domain. The example is one point in it, from which other sizes, values, scalars and
    layouts are made. Under `torch.no_grad()` or `torch.inference_mode()`, no backward pass is asked for.

    Args:
        kernel: The function or module under test.
        reference: One with the same signature, which PyTorch can run in float64.
        args: An example of their arguments, a file of them, or a function of the `sizes` that makes them.
            `requires_grad` says which gradients to check.
        kwargs: Further arguments of both, by keyword.
        sizes: The values that each argument of that function may have. All of a list run, and some of a range.
        budget: "measured", "strict", "relaxed" or a TOML file.
        dtypes: One dtype or several, to try in place of the example's narrowest.
        contract: What the kernel promises, or where to find that, as "file.py:NAME".
        profile: "quick", "ci" or "deep". It is "ci" unless pytest names another.
        device: "cuda", "cuda:N", or "cpu" to emulate. By default the current GPU, if there is one.
        arch: The GPU to emulate, such as "sm_90", or several.
        seed: By default 0, and a fresh one under "deep".
        json: A file to save the run in.
        progress: Called after each case with a label, the cases done and their total. By default a terminal
            gets a bar.

    Returns:
        The run, which is true only if it is verified.

    Raises:
        CannotVerify: On bad usage.
    """
    run, caller = Run(), sys._getframe(1).f_globals.get("__name__", "")
    with recorded(run, json) as checkpoint, contextlib.ExitStack() as stack:
        places, effort, seed = _start(run, profile, device, arch, seed)
        stack.enter_context(places[0].active())
        promised, limits = _contract(contract), budgets.load(budget or budgets.MEASURED)
        is_inference = not torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        subject = replace(subjects.of(kernel, reference, args, kwargs, sizes, caller), is_inference=is_inference)
        show = stack.enter_context(for_a_call(progress))
        declared = partial(
            Declaration, contract=promised, seed=seed, wanted=formats.parse_all(dtypes), device=places[0].torch
        )
        require_affordable(subject, seed)
        whole = declared(subject)
        small = smaller(whole, effort, places[0].torch)
        declaration = declared(small.subject) if small else whole
        op, effort = declaration.op, affordable(declaration, effort)
        limits.require_selectors_known(op.name, op.meaning.results, ops.NAMES)
        judge = Judge(op, declaration.target, limits, places[0], promised, Glance(promised))
        plan = Plan(
            judge=judge,
            profile=effort,
            seed=seed,
            dtypes=list(op.meaning.dtypes),
            declaration=declaration,
            promises_strides=bool(promised.strided),
        )
        replaying.remember(declaration)
        example_ran = small is None
        try:
            with activity.observed() as seen:
                carry_out(plan, places, subject.kernel, run, checkpoint, show)
            if small:
                show("the example itself", 0, 1)
                example_ran = large_examples.check(plan, whole, small.changes, run)
            if subject.own_sizes:
                show("the problem's own sizes", 0, 1)
                benchmarks.check_own_sizes(plan, run)
        finally:
            run.findings = causes.merged(run.findings, promised, example_ran)
        if subject.only_pytorch and not seen.launches and run.rows and not own_sizes.found_other_launches(run):
            gap = Gap(op.name, subject.target, NO_KERNEL, "the solution only calls PyTorch", device=places[0].label)
            run.not_covered = [gap, *(other for other in run.not_covered if other.key != gap.key)]
    return run

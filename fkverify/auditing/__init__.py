"""Proves that no kernel is silently widened to fp64, and lists the instructions that give up accuracy.

There are two views: what the installed `torch.compile` generates, and each eager launch compiled with its floats
typed both ways, since a kernel also ships to users of other torch versions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from fkverify import context, devices, environment, ops, profiles, regimes, sources, targets
from fkverify.auditing import capture
from fkverify.auditing.auditor import Auditor
from fkverify.dry_run import Invocation
from fkverify.generate import Space
from fkverify.hooks import architecture
from fkverify.op import Op
from fkverify.recording import PathLike, Progress, recorded
from fkverify.runs import Run
from fkverify.targets import Target


def _architectures(names: str | Iterable[str] | None) -> list[architecture.Architecture]:
    wanted = [names] if isinstance(names, str) else names or architecture.ARCHITECTURES
    return list(dict.fromkeys(map(architecture.load, wanted)))


def _invocations(op: Op, target: Target, device: torch.device, quick: bool) -> list[Invocation]:
    """Every combination of options in one dtype at a model's size; the two extremes in each dtype, and when small."""
    spaces = {dtype: Space(op, target.options, dtype, profiles.load("ci"), 0) for dtype in op.dtypes}
    main = spaces.get("bf16") or spaces[op.dtypes[0]]
    combinations, large = main.option_combinations(), {**(op.large[0] if op.large else {}), "large": True}
    extremes = [combinations[-1]] if quick else [combinations[0], combinations[-1]]
    plan = [(main, {**large, **combinations[-1]}, (False, True)), (main, large, (False,) * (len(combinations) > 1))]
    plan += [(main, {**large, **pins}, ()) for pins in combinations[1:-1] if not quick]
    plan += [(space, {**large, **pins}, ()) for space in spaces.values() for pins in extremes]
    plan += [(main, pins, ()) for pins in (*op.large[1:], *extremes)]

    made: dict[tuple[Any, ...], torch.Tensor] = {}
    invocations = []
    for space, pins, modes in plan:
        case, tensors = space.case(space.usual(pins)), {}
        for name, recipe in case.tensors.items():
            key, dtype = (name, recipe.dtype, *recipe.shape), regimes.torch_dtype(recipe.dtype)
            if key not in made:  # no kernel runs, so any valid values will do
                made[key] = torch.full(recipe.shape, int(dtype.is_floating_point), dtype=dtype, device=device)
            tensors[name] = made[key].requires_grad_(name in case.requires_grad)
        options = {name: tensors.get(name, case.options.get(name, op.options[name])) for name in target.options}
        invocations.append(Invocation(tuple(tensors[name] for name in op.inputs), options, modes))
    return invocations


def audit(
    op: str | Op,
    target: str | Callable[..., Any] | None = None,
    *,
    arch: str | Iterable[str] | None = None,
    profile: str | None = None,
    json: PathLike | None = None,
    progress: Progress = lambda what, done, total: None,
) -> Run:
    """Audits a target, forward and backward, across the op's options, for each architecture (by default all six).

    The profile "quick" tries only all options off and all on.
    """
    run, auditor = Run(), None
    with recorded(run, json):
        wanted, where = _architectures(arch), devices.load()
        quick = profiles.load(profile or context.profile or profiles.DEFAULT).deals
        run.environment = dict(environment.describe(where.label))
        for done, each in enumerate(wanted):
            # The target is loaded in here, as it may ask for the GPU when imported.
            with capture.as_if_on(each, where.torch.type == "cuda"):
                declared = ops.load(op)
                kernel = targets.load(declared, target)
                progress(f"audit of {declared.name}", done, len(wanted))
                auditor = auditor or Auditor(run, declared.name, kernel.name)
                if kernel.source not in declared.cute:
                    auditor.add(kernel.function, _invocations(declared, kernel, where.torch, quick), each)
            if kernel.source in declared.cute:
                auditor.add_cute(declared.cute[kernel.source], each)
        assert auditor is not None
        auditor.finish()
    return run


def assert_no_fp64(
    function: Callable[..., Any], /, *args: Any, arch: str | Iterable[str] | None = None, **kwargs: Any
) -> None:
    """Raises AssertionError if typing floats as fp64 widens or breaks a kernel of `function(*args, **kwargs)`.

    The backward pass is audited too if a result needs a gradient. It also raises if it saw no kernel. No kernel runs,
    the arguments are left alone, and `torch.compile`'s in-memory caches are reset.
    """
    __tracebackhide__ = True
    wanted, run, invocation = _architectures(arch), Run(), Invocation(args, kwargs, compile_modes=(False, True))
    auditor = Auditor(run, "", sources.name_of(function)[0])
    with recorded(run, None):
        for each in wanted:
            with capture.as_if_on(each, invocation.on_gpu):
                auditor.add(function, [invocation], each)
        auditor.finish()
        run.findings = [finding for finding in run.findings if finding.kind == "fp64"]
    run.assert_ok()

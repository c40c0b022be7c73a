"""Proves that no kernel is silently widened to fp64, and lists the instructions that give up accuracy.

There are two views: what the installed `torch.compile` generates, and each eager launch compiled with its floats
typed both ways, since a kernel also ships to users of other torch versions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fkverify import ops, targets
from fkverify.analysis.auditing import observe
from fkverify.analysis.auditing.auditor import Auditor
from fkverify.declaring.choice import AxisValues, Extent
from fkverify.declaring.op import Op
from fkverify.declaring.target import Target
from fkverify.generating.space import Space
from fkverify.hooks import architecture
from fkverify.records import profiles
from fkverify.records.cases import Case
from fkverify.records.dtypes import torch_dtype
from fkverify.records.files import sources
from fkverify.records.runs import Run
from fkverify.running import devices
from fkverify.running.dry_run import Invocation
from fkverify.running.storing import context, environment
from fkverify.running.storing.recording import PathLike, Progress, recorded

# Values of torch.compile's `dynamic`.
_STATIC_AND_DYNAMIC, _STATIC, _NOT_COMPILED = (False, True), (False,), ()


def _architectures(names: str | Iterable[str] | None) -> list[architecture.Architecture]:
    wanted = [names] if isinstance(names, str) else names or architecture.ARCHITECTURES
    return list(dict.fromkeys(map(architecture.load, wanted)))


def _cases(op: Op, target: Target, quick: bool) -> Iterator[tuple[Case, tuple[bool, ...]]]:
    """The cases to audit, each with the values of torch.compile's `dynamic` to try on it.

    Every combination of options is tried in one dtype at a model's size, and the two extremes in each dtype and small.
    """
    spaces = {dtype: Space(op, target.options, dtype, profiles.load("ci"), seed=0) for dtype in op.meaning.dtypes}
    main = spaces.get("bf16") or spaces[op.meaning.dtypes[0]]
    combinations = main.option_combinations()
    all_off, all_on = combinations[0], combinations[-1]
    extremes = [all_on] if quick else [all_off, all_on]
    model_size, *other_sizes = op.cases.large or [{}]

    def large(space: Space, options: AxisValues) -> Case:
        return space.case(space.usual({**model_size, **options}, Extent.LARGE))

    # Inductor takes seconds a call, so it sees two cases. All the others are audited as they are launched.
    yield large(main, all_on), _STATIC_AND_DYNAMIC
    yield large(main, {}), _STATIC if len(combinations) > 1 else _NOT_COMPILED
    for space in spaces.values():
        for options in extremes:
            yield large(space, options), _NOT_COMPILED
    for settings in (*other_sizes, *extremes):
        yield main.case(main.usual(settings)), _NOT_COMPILED
    if not quick:  # last, since only a kernel's first variants are assembled
        for options in combinations[1:-1]:
            yield large(main, options), _NOT_COMPILED


def _invocations(op: Op, target: Target, device: torch.device, quick: bool) -> list[Invocation]:
    made: dict[tuple[Any, ...], torch.Tensor] = {}  # tensors of a model's size, which the cases share
    invocations = []
    for case, modes in _cases(op, target, quick):
        tensors = {}
        for name, recipe in case.tensors.items():
            key, dtype = (name, recipe.dtype, *recipe.shape), torch_dtype(recipe.dtype)
            if key not in made:  # no kernel runs, so any valid values will do
                made[key] = torch.full(recipe.shape, int(dtype.is_floating_point), dtype=dtype, device=device)
            tensors[name] = made[key].requires_grad_(name in case.requires_grad)
        invocations.append(Invocation(*target.bind(op, case, tensors), compile_modes=modes))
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
    """Looks for fp64 and TF32 that nobody asked for in a target's kernels, forward and backward. No kernel runs.

    Args:
        op: The op whose options are tried: a built-in one's name, "path/file.py:name" or an `Op`.
        target: The kernel, as a name, "path/file.py:function" or a function. It is ours by default.
        arch: One or several architectures to compile for, all by default.
        profile: "quick" tries only all options off and all on, and takes its figures from each kernel's first
            variant. "ci" tries every combination, and takes them from the first 8 variants, and "deep" from all.
        json: Where to save the run file.
        progress: Called with a title, the steps done and their total.

    Returns:
        The run. Its `audits` list each kernel's registers, spills and lossy instructions.
    """
    run, auditor = Run(), None
    with recorded(run, json):
        wanted, where = _architectures(arch), devices.load()
        effort = profiles.load(profile or context.profile or profiles.DEFAULT)
        run.environment = dict(environment.describe(where.label))
        for done, gpu in enumerate(wanted):
            # The target is loaded in here, as it may ask for the GPU when imported.
            with observe.as_if_on(gpu, on_gpu=where.torch.type == "cuda"):
                declared = ops.load(op)
                kernel = targets.load(declared, target)
                progress(f"audit of {declared.name}", done, len(wanted))
                auditor = auditor or Auditor(run, declared.name, kernel.name, effort)
                if kernel.source not in declared.catalogue.cute:
                    auditor.add(kernel.function, _invocations(declared, kernel, where.torch, effort.abridged), gpu)
            if kernel.source in declared.catalogue.cute:
                auditor.add_cute(declared.catalogue.cute[kernel.source], gpu)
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
    wanted, run = _architectures(arch), Run()
    invocation = Invocation(args, kwargs, compile_modes=_STATIC_AND_DYNAMIC)
    name, _ = sources.name_of(function)
    auditor = Auditor(run, op="", target=name)
    with recorded(run, None):
        for gpu in wanted:
            with observe.as_if_on(gpu, on_gpu=invocation.on_gpu):
                auditor.add(function, [invocation], gpu)
        auditor.finish()
        run.findings = [finding for finding in run.findings if finding.kind == "fp64"]
    run.assert_ok()

"""`fkverify sweep`: every fp32 input of a one-argument function, or every pair of 16-bit inputs of an op.

Without a GPU it takes a sample, and says so.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import mpmath
import torch
from torch import Tensor

from fkverify import ops, targets
from fkverify.declaring.meaning import Call
from fkverify.declaring.op import Op
from fkverify.emulation import launcher
from fkverify.errors import CannotVerify, unknown
from fkverify.files import sources
from fkverify.records import budgets, text
from fkverify.records.dtypes import torch_dtype
from fkverify.records.results import Finding, Gap, Swept
from fkverify.records.runs import Run
from fkverify.references.model import Arithmetic, Piece, U
from fkverify.running import devices, fallbacks
from fkverify.running.devices import Device
from fkverify.storing import environment, journal
from fkverify.storing.recording import PathLike, Progress, recorded
from fkverify.sweeps.extremes import Extreme, Extremes, absolute_error
from fkverify.sweeps.primitives import PRIMITIVES, TWINS, ZERO_OR_NAN_AT_MINUS_INFINITY, Primitive, in_float64

_CHUNK = 1 << 25
_SAMPLED_INPUTS, _SAMPLED_SECONDS = 1 << 20, 32  # without a GPU: of a function, and of an op's second input
_SPECIAL = (math.inf, -math.inf, math.nan, -0.0)  # a sample at even steps would miss these
_SPECIAL_COPIES = 256  # which fill a block of 1024, so that a function need not take a ragged size


def _patterns(start: int, count: int, step: int, dtype: torch.dtype, device: Device) -> Tensor:
    integers = torch.arange(count, device=device.torch).mul_(step).add_(start)
    return integers.to(torch.int32 if dtype.itemsize == 4 else torch.int16).view(dtype)


def _called(name: str, function: Callable[..., Any], *inputs: Tensor) -> Tensor:
    if death := journal.current().recall(name):
        raise CannotVerify(f"{name} cannot be swept: {death.message}")
    try:
        with journal.current().calling_target(name), launcher.unswallowed():
            got = function(*inputs)
    except (CannotVerify, KeyboardInterrupt):
        raise
    except BaseException as error:  # `sys.exit` and `pytest.skip` too
        raise CannotVerify(f"{name} raised {type(error).__name__}: {error}") from error
    if not isinstance(got, Tensor) or (got.shape, got.dtype) != (inputs[0].shape, inputs[0].dtype):
        raise CannotVerify(f"{name} must return a tensor of its input's shape and dtype")
    return got.detach()


def _fp32_inputs(device: Device) -> tuple[int, Iterator[Tensor]]:
    """How many chunks there are, and each of them."""
    if device.emulated:
        return 2, iter(
            [
                _patterns(0, _SAMPLED_INPUTS, 4099, torch.float32, device),
                torch.tensor(_SPECIAL * _SPECIAL_COPIES, dtype=torch.float32),
            ]
        )
    starts = range(0, 2**32, _CHUNK)
    return len(starts), (_patterns(start, _CHUNK, 1, torch.float32, device) for start in starts)


def _unary(name: str, primitive: Primitive, device: Device, progress: Progress) -> Extremes:
    extremes, reference, tiny = Extremes(), in_float64(primitive.reference), torch.finfo(torch.float32).tiny
    total, chunks = _fp32_inputs(device)
    for done, x in enumerate(chunks):
        progress(f"sweep of {name}", done, total)
        wide = x.double()
        got, exact = _called(name, primitive.function, x.clone()), reference(wide)
        (error, ulp), size = absolute_error(got, exact), exact.abs()
        allowed = primitive.allowed(wide, size, ulp) if primitive.allowed else None
        if primitive.reference in ZERO_OR_NAN_AT_MINUS_INFINITY:
            error.masked_fill_((x == -math.inf) & (got == 0), 0.0)
        if primitive.flushes:
            error.masked_fill_((got == 0) & (size < tiny * (1 + 2.0**-16)), 0.0)
        extremes.add([x], got, exact, error, ulp, allowed)
    return extremes


def _pairs(
    op: Op, target: targets.Target, dtype: str, limit: budgets.Limit, device: Device, progress: Progress
) -> Extremes:
    extremes, kind = Extremes(), torch_dtype(dtype)
    first = _patterns(0, 1 << 16, 1, kind, device)
    if device.emulated:
        blocks = torch.cat([_patterns(0, _SAMPLED_SECONDS, 2053, kind, device), torch.tensor(_SPECIAL, dtype=kind)])[
            None
        ]
    else:
        blocks = first.view(-1, _CHUNK >> 16)
    for done, second in enumerate(blocks):
        progress(f"sweep of {op.name} {dtype}", done, len(blocks))
        # Rows of 4096: a kernel that takes a row a program may refuse a wider one.
        inputs = [each.reshape(-1, 4096) for each in torch.broadcast_tensors(first[None], second[:, None])]
        got = _called(target.name, target.function, *(each.clone() for each in inputs))
        arguments = {**op.meaning.defaults, **dict(zip(op.meaning.positional, inputs, strict=True))}
        for piece in op.meaning.reference(Call(arguments, {}, Arithmetic(limit.arithmetic, kind), {})):
            assert isinstance(piece, Piece)
            where, (exact, scale, *_) = piece.where, piece.exact
            error, ulp = absolute_error(got[where], exact)
            # As in a check, a waiver does not let a number stand for a NaN or an infinity.
            error.masked_fill_(scale.isinf() & (exact.isfinite() | ~got[where].isfinite()), 0.0)
            allowed = (ulp * limit.max_ulp).add_(scale.nan_to_num(0.0, 0.0), alpha=limit.cond * U)
            extremes.add([each[where] for each in inputs], got[where], exact, error, ulp, allowed)
    return extremes


def _confirm(extreme: Extreme, twin: Callable[..., mpmath.mpf]) -> None:
    """A worst case that is the reference's fault would be worthless."""
    if extreme.value > 0 and all(map(math.isfinite, [*extreme.inputs, extreme.exact])) and abs(extreme.exact) > 1e-200:
        with mpmath.workprec(200):
            true = twin(*map(mpmath.mpf, extreme.inputs))
            if abs(true - extreme.exact) > 2.0**-40 * abs(true):
                raise CannotVerify(
                    f"at {extreme.inputs} float64 gives {extreme.exact} but mpmath {mpmath.nstr(true, 17)}"
                )


def _record(
    run: Run,
    key: tuple[str, ...],
    bound: str,
    limit: budgets.Limit | None,
    extremes: Extremes,
    twin: Callable[..., Any],
) -> None:
    name, target, dtype, device = key
    worst, share = extremes.ulp, extremes.share
    for extreme in (worst, share):
        _confirm(extreme, twin)
    figures = worst.value, worst.inputs, worst.got, worst.exact, extremes.relative.value, extremes.flushed
    run.sweeps.append(
        Swept(name, target, dtype, device, extremes.count, *figures, bound, share.value if bound else None, limit)
    )
    if share.value > 1:
        element = f"at {share.inputs}: got {share.got!r}, exact {share.exact!r}"
        message = f"{text.percent(share.value)} of the bound, {bound}, {element}"
        run.findings.append(Finding("sweep", name, "", None, message, target, dtype, device))
    if extremes.count < 2**32:
        run.add_gap(
            Gap(name, target, "most inputs", "without a GPU a sweep takes a sample, in emulation", device=device)
        )


def _own_function(name: str, reference: str | None, max_ulp: float | None) -> Primitive:
    function, reference = sources.load(name), reference or name.rpartition(":")[2]
    if reference not in TWINS:
        raise CannotVerify(f"say what it computes with --reference: {unknown('reference', reference, TWINS)}")
    if max_ulp is None:
        return Primitive(function, reference)
    if not 0 < max_ulp < math.inf:
        raise CannotVerify(f"--max-ulp must be a finite number above 0, not {max_ulp}")
    return Primitive(function, reference, f"{max_ulp:g} ULP", lambda x, size, ulp: max_ulp * ulp)


def _sweepable() -> Iterator[Op]:
    return (op for op in map(ops.load, ops.NAMES) if op.meaning.pairwise)


def _sweep_function(
    run: Run, name: str, primitive: Primitive, max_ulp: float | None, where: Device, progress: Progress
) -> None:
    with fallbacks.noticed(run, name, "", primitive.function, where):
        extremes = _unary(name, primitive, where, progress)
        flat = budgets.Limit(max_ulp=max_ulp, cond=0, rms=0, bias=0, arithmetic="fp32") if max_ulp else None
        _record(run, (name, "", "fp32", where.label), primitive.bound, flat, extremes, TWINS[primitive.reference])


def _sweep_op(
    run: Run, op: Op, kernel: targets.Target, budget: PathLike | None, where: Device, progress: Progress
) -> None:
    assert op.meaning.pairwise is not None
    if unable := op.why_not_runnable(kernel.source, not where.emulated):
        raise CannotVerify(unable)
    limits = budgets.load(budget or ("ours" if kernel.ours else "strict"))
    limits.require_selectors_known(op.name, op.meaning.results, ops.NAMES)
    with fallbacks.noticed(run, op.name, kernel.name, kernel.function, where):
        for dtype in ("bf16", "fp16"):
            limit = limits.limit(op.name, kernel.name, op.meaning.output_names[0], dtype, dtype, where.label)
            extremes = _pairs(op, kernel, dtype, limit, where, progress)
            bound = f"{limit.max_ulp:g} ULP + {limit.cond:g} u of the {limit.arithmetic} scale"
            _record(run, (op.name, kernel.name, dtype, where.label), bound, limit, extremes, op.meaning.pairwise)


def sweep(
    name: str,
    target: str | Callable[..., Any] | None = None,
    *,
    reference: str | None = None,
    max_ulp: float | None = None,
    budget: PathLike | None = None,
    device: object = None,
    json: PathLike | None = None,
    progress: Progress = lambda what, done, total: None,
) -> Run:
    """`name` is a primitive, an op with two elementwise inputs (then `target` and `budget` apply), or
    `path/file.py:function` for a function of one fp32 tensor (then `reference` and `max_ulp` do)."""
    run = Run()
    with recorded(run, json) as checkpoint:

        def step(what: str, done: int, total: int) -> None:
            checkpoint()
            progress(what, done, total)

        where, pairwise = devices.load(device), {op.name: op for op in _sweepable()}
        if name not in (*PRIMITIVES, *pairwise) and ":" not in name:
            raise CannotVerify(f"{unknown('sweep', name, [*PRIMITIVES, *pairwise])}, or path/file.py:function")
        if (":" not in name and (reference or max_ulp is not None)) or (name not in pairwise and (target or budget)):
            raise CannotVerify(
                "a target and --budget go with an op; --reference and --max-ulp, with a function of yours"
            )
        run.environment = dict(environment.describe(where.label))
        with where.active(), torch.no_grad():
            if name in pairwise:
                _sweep_op(run, pairwise[name], targets.load(pairwise[name], target), budget, where, step)
            else:
                primitive = PRIMITIVES.get(name) or _own_function(name, reference, max_ulp)
                _sweep_function(run, name, primitive, max_ulp, where, step)
    return run

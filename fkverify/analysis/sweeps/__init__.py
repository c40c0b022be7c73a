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
from fkverify.analysis.sweeps import inputs
from fkverify.analysis.sweeps.extremes import Extreme, Extremes, absolute_error
from fkverify.analysis.sweeps.primitives import (
    IN_MPMATH,
    PRIMITIVES,
    ZERO_OR_NAN_AT_MINUS_INFINITY,
    Primitive,
    in_float64,
)
from fkverify.declaring.meaning import Call
from fkverify.declaring.op import Op
from fkverify.emulation.core import launches
from fkverify.errors import CannotVerify, unknown
from fkverify.numerics.inequality import Tolerance
from fkverify.records import budgets, text
from fkverify.records.dtypes import torch_dtype
from fkverify.records.files import sources
from fkverify.records.results import Finding, Gap, Swept
from fkverify.records.runs import Run
from fkverify.references.model import Arithmetic, Piece
from fkverify.running import devices, fallbacks
from fkverify.running.devices import Device
from fkverify.running.storing import environment, journal
from fkverify.running.storing.recording import PathLike, Progress, recorded

_MPMATH_BITS = 200
# The reference may be this far from mpmath: 2**-16 of an fp32 rounding, and thousands of float64's.
_REFERENCE_ERROR = 2.0**-40
_SMALLEST_CONFIRMED = 1e-200  # far below fp32's range, and far above where float64 loses digits
_FLUSH_MARGIN = 1 + 2.0**-16  # a result just above the smallest normal number may be computed just below it


def _called(name: str, function: Callable[..., Any], *tensors: Tensor) -> Tensor:
    if death := journal.current().recall(name):
        raise CannotVerify(f"{name} cannot be swept: {death.message}")
    try:
        with journal.current().calling_target(name), launches.unswallowed():
            got = function(*tensors)
    except (CannotVerify, KeyboardInterrupt):
        raise
    except BaseException as error:  # `sys.exit` and `pytest.skip` too
        raise CannotVerify(f"{name} raised {type(error).__name__}: {error}") from error
    if not isinstance(got, Tensor) or (got.shape, got.dtype) != (tensors[0].shape, tensors[0].dtype):
        raise CannotVerify(f"{name} must return a tensor of its input's shape and dtype")
    return got.detach()


def _unary(name: str, primitive: Primitive, device: Device, progress: Progress) -> Extremes:
    extremes, reference, tiny = Extremes(), in_float64(primitive.reference), torch.finfo(torch.float32).tiny
    total, chunks = inputs.fp32_values(device)
    for done, x in enumerate(chunks):
        progress(f"sweep of {name}", done, total)
        wide = x.double()
        got, exact = _called(name, primitive.function, x.clone()), reference(wide)
        (error, ulp), size = absolute_error(got, exact), exact.abs()
        allowed = primitive.allowed(wide, size, ulp) if primitive.allowed else None
        if primitive.reference in ZERO_OR_NAN_AT_MINUS_INFINITY:
            error.masked_fill_((x == -math.inf) & (got == 0), 0.0)
        if primitive.flushes:
            error.masked_fill_((got == 0) & (size < tiny * _FLUSH_MARGIN), 0.0)
        extremes.add([x], got, exact, error=error, ulp=ulp, allowed=allowed)
    return extremes


def _pairs(
    op: Op, target: targets.Target, dtype: str, limit: budgets.Limit, device: Device, progress: Progress
) -> Extremes:
    extremes, storage = Extremes(), torch_dtype(dtype)
    total, chunks = inputs.pairs(storage, device)
    for done, pair in enumerate(chunks):
        progress(f"sweep of {op.name} {dtype}", done, total)
        got = _called(target.name, target.function, *(tensor.clone() for tensor in pair))
        arguments = {**op.meaning.defaults, **dict(zip(op.meaning.positional, pair, strict=True))}
        call = Call(arguments=arguments, upstream={}, arithmetic=Arithmetic(limit.arithmetic, storage), results={})
        for piece in op.meaning.reference(call):
            assert isinstance(piece, Piece)
            tolerance, part = Tolerance(piece.exact, storage, limit), got[piece.where]
            error, given = tolerance.error(part).abs_(), [tensor[piece.where] for tensor in pair]
            extremes.add(given, part, tolerance.exact, error=error, ulp=tolerance.ulp, allowed=tolerance.allowed)
    return extremes


def _confirm(extreme: Extreme, in_mpmath: Callable[..., mpmath.mpf]) -> None:
    """Holds the float64 reference to mpmath at a worst case, which would be worthless if it were the reference's."""
    is_finite = all(map(math.isfinite, [*extreme.inputs, extreme.exact]))
    if not (extreme.value > 0 and is_finite and abs(extreme.exact) > _SMALLEST_CONFIRMED):
        return
    with mpmath.workprec(_MPMATH_BITS):
        true = in_mpmath(*map(mpmath.mpf, extreme.inputs))
        if abs(true - extreme.exact) > _REFERENCE_ERROR * abs(true):
            raise CannotVerify(f"at {extreme.inputs} float64 gives {extreme.exact} but mpmath {mpmath.nstr(true, 17)}")


def _record(
    run: Run,
    extremes: Extremes,
    *,
    name: str,
    target: str,
    dtype: str,
    device: str,
    bound: str,
    limit: budgets.Limit | None,
    in_mpmath: Callable[..., Any],
) -> None:
    """Adds a sweep's results to the run. `bound` is the promise in words, and empty if there is none."""
    worst, share = extremes.ulp, extremes.share
    for extreme in (worst, share):
        _confirm(extreme, in_mpmath)
    swept = Swept(
        name=name,
        target=target,
        dtype=dtype,
        device=device,
        inputs=extremes.count,
        max_ulp=worst.value,
        at=worst.inputs,
        got=worst.got,
        exact=worst.exact,
        max_relative=extremes.relative.value,
        flushed=extremes.flushed,
        bound=bound,
        budget_used=share.value if bound else None,
        limit=limit,
    )
    run.sweeps.append(swept)
    if share.value > 1:
        element = f"at {share.inputs}: got {share.got!r}, exact {share.exact!r}"
        message = f"{text.percent(share.value)} of the bound, {bound}, {element}"
        run.findings.append(
            Finding("sweep", op=name, output="", case=None, message=message, target=target, dtype=dtype, device=device)
        )
    if extremes.count < inputs.EVERY_INPUT:
        reason = "without a GPU a sweep takes a sample, in emulation"
        run.add_gap(Gap(op=name, target=target, what="most inputs", reason=reason, device=device))


def _own_function(name: str, reference: str | None, max_ulp: float | None) -> Primitive:
    function, reference = sources.load(name), reference or name.rpartition(":")[2]
    if reference not in IN_MPMATH:
        raise CannotVerify(f"say what it computes with --reference: {unknown('reference', reference, IN_MPMATH)}")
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
        subject = {"name": name, "target": "", "dtype": "fp32", "device": where.label}
        _record(run, extremes, **subject, bound=primitive.bound, limit=flat, in_mpmath=IN_MPMATH[primitive.reference])


def _sweep_op(
    run: Run, op: Op, kernel: targets.Target, budget: PathLike | None, where: Device, progress: Progress
) -> None:
    assert op.meaning.pairwise is not None
    if unable := op.why_not_runnable(kernel.source, where.arch):
        raise CannotVerify(unable)
    limits = budgets.load(budget or ("ours" if kernel.ours else "strict"))
    limits.require_selectors_known(op.name, op.meaning.results, ops.NAMES)
    with fallbacks.noticed(run, op.name, kernel.name, kernel.function, where):
        for dtype in ("bf16", "fp16"):
            limit = limits.limit(op.name, kernel.name, op.meaning.output_names[0], dtype, dtype, where.label)
            extremes = _pairs(op, kernel, dtype, limit, where, progress)
            bound = f"{limit.max_ulp:g} ULP + {limit.cond:g} u of the {limit.arithmetic} scale"
            subject = {"name": op.name, "target": kernel.name, "dtype": dtype, "device": where.label}
            _record(run, extremes, **subject, bound=bound, limit=limit, in_mpmath=op.meaning.pairwise)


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
    """Finds the largest error of a function over all its inputs, or without a GPU over a sample.

    Args:
        name: A primitive such as "tl.exp", an op with two elementwise inputs such as "swiglu", or
            "path/file.py:function" for a function of one fp32 tensor.
        target: For an op, the kernel to sweep. It is ours by default.
        reference: For a function of yours, what it computes, such as "gelu". It is the function's name by default.
        max_ulp: For a function of yours, the bound on its error. With none, the error is only measured.
        budget: For an op, "strict", "relaxed" or a TOML file.
        device: "cuda", "cuda:N", or "cpu" to emulate. It is the current GPU by default, if there is one.
        json: Where to save the run file.
        progress: Called with a title, the steps done and their total.

    Returns:
        The run. Its `sweeps` have the worst input of each.
    """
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

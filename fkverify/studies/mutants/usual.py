"""What the usual tests catch: `randn` inputs of one ordinary shape, with every option off and then on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from fkverify import ops, targets
from fkverify.declaring.choice import Extent
from fkverify.declaring.meaning import Call
from fkverify.declaring.op import Op
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.records import profiles
from fkverify.records.cases import Case
from fkverify.references.model import FP32, Piece
from fkverify.running import devices
from fkverify.running.arena import POISONS
from fkverify.running.execution import execute

_SHAPES = {
    "swiglu": {"rows": 42, "columns": 431},
    "cross_entropy": {"rows": 33, "classes": 32000},
    "router_logits": {"tokens": 64, "experts": 64, "hidden size": 1024},
    "route": {"tokens": 129, "experts": 64},
    "gate_up": {"tokens": 64, "hidden size": 256, "intermediate size": 128},
    "moe": {"tokens": 64, "hidden size": 128, "intermediate size": 64, "experts": 8},
    "gated_mlp": {"tokens": 64, "hidden size": 128, "intermediate size": 64},
    "linear_cross_entropy": {"rows": 33, "classes": 1000, "hidden size": 64},
    "rms_norm": {"rows": 33, "size": 1024},
    "add_rms_norm": {"rows": 33, "size": 1024},
    "rope": {"tokens": 33, "size": 64},
    "rms_norm_rope": {"tokens": 33, "size": 64},
}
# (atol, rtol) in fp32 and bf16, from Liger-Kernel's own tests. An op that it lacks gets those of its nearest.
_LIGER = dict.fromkeys(("swiglu", "gate_up", "gated_mlp"), ((1.0, 1e-5), (1e4, 1e-2)))
_LIGER |= dict.fromkeys(("cross_entropy", "route"), ((1e-8, 1e-6), (1e-8, 5e-2)))
_LIGER |= {"linear_cross_entropy": ((1e-5, 5e-4), (5e-3, 5e-2)), "rope": ((1e-5, 1e-5), (1e-1, 1e-5))}
_LIGER |= dict.fromkeys(("rms_norm", "add_rms_norm", "rms_norm_rope"), ((1e-4, 1e-6), (2e-1, 2e-2)))
_LIGER |= dict.fromkeys(("moe", "router_logits"), ((1e-3, 1e-4), (1e-1, 1e-2)))


@dataclass
class _Output:
    op: str
    got: Tensor
    exact: Tensor
    eager: Tensor


def _assert_close(output: _Output, **tolerances: float) -> bool:
    try:
        torch.testing.assert_close(output.got, output.exact.to(output.got.dtype), **tolerances)  # type: ignore[arg-type]
    except AssertionError:
        return False
    return True


def _liger(output: _Output) -> bool:
    atol, rtol = _LIGER[output.op][output.got.element_size() == 2]
    return _assert_close(output, atol=atol, rtol=rtol)


RULES: dict[str, Callable[[_Output], bool]] = {
    "assert_close": _assert_close,
    "Liger's tolerances": _liger,
    "twice eager's error": lambda o: bool((o.got - o.exact).abs().max() <= 2 * (o.eager - o.exact).abs().max()),
}


def _results(op: Op, target: str, case: Case) -> dict[str, Tensor]:
    return execute(op, targets.load(op, target), case, materialise(op, case), devices.load("cpu"), POISONS[0]).results


@cache
def _problems(name: str) -> list[tuple[Case, dict[str, Tensor], dict[str, Tensor]]]:
    """(case, exact, eager)."""
    op, problems = ops.load(name), []
    for dtype in ("fp32", "bf16"):
        space = Space(op, tuple(op.meaning.defaults), dtype, profiles.load("ci"), 0)
        all_on = {
            **space.option_combinations()[-1],
            **({"reduction": "mean"} if "reduction" in op.meaning.defaults else {}),
        }
        for settings in ({}, all_on) if all_on else ({},):
            case = space.case(space.usual({**_SHAPES[name], **settings}, Extent.LARGE))
            values, eager = materialise(op, case), _results(op, "torch", case)
            arguments = op.bind(case, values)
            upstream = {key: values[op.meaning.name_of_gradient(key)] for key in case.upstream if op.meaning.gradients}
            exact = {
                key: torch.zeros_like(each, dtype=torch.float64)
                for key, each in eager.items()
                if each.is_floating_point()
            }
            for piece in op.meaning.reference(Call(arguments, upstream, FP32, eager)):
                assert isinstance(piece, Piece)
                exact[piece.output][piece.where] = piece.exact.value
            problems.append((case, exact, eager))
    return problems


def failures(name: str) -> Iterator[tuple[str, ...]]:
    """(rule, op, target, case, output) for each comparison that our kernels, as they now are, fail. A crash fails all,
    though on a GPU a stray load seldom is one."""
    op = ops.load(name)
    for target in (each for each in op.catalogue.ours if each not in (*op.catalogue.cute, *op.catalogue.target_dtypes)):
        for case, exact, eager in _problems(name):
            got = _results(op, target, case)
            for key in exact:
                for rule, passes in RULES.items():
                    if key not in got or not passes(_Output(name, got[key], exact[key], eager[key])):
                        yield rule, name, target, str(case.digest()), key

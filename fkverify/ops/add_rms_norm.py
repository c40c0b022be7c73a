"""RMSNorm of `input + residual`, which also returns that sum."""

from __future__ import annotations

from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.meaning import Argument, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.ops import _norms

OP = Op(
    meaning=Meaning(
        name="add_rms_norm",
        arguments=(
            Argument("input", differentiable=True),
            Argument("residual", differentiable=True),
            Argument("weight", Role.PARAMETER, differentiable=True),
            Argument("eps", Role.OPTION, default=_norms.EPS),
        ),
        outputs=(Result("out"), Result("total")),
        reference=_norms.reference,
    ),
    cases=_norms.cases(has_residual=True),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.targets.ours:add_rms_norm",
            "torch": "fkverify.targets.pytorch:add_rms_norm",
            "torch-compile": "fkverify.targets.pytorch:add_rms_norm_compiled",
            "liger": "fkverify.targets.liger:add_rms_norm",
            "quack": "fkverify.targets.quack:add_rms_norm",
        },
        ours=("triton",),
    ),
)

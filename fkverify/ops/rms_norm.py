"""RMSNorm over the last dimension."""

from __future__ import annotations

from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.meaning import Argument, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.ops import _norms

OP = Op(
    meaning=Meaning(
        name="rms_norm",
        arguments=(
            Argument("input", differentiable=True),
            Argument("weight", Role.PARAMETER, differentiable=True),
            Argument("eps", Role.OPTION, default=_norms.EPS),
        ),
        outputs=(Result("out"),),
        reference=_norms.reference,
    ),
    cases=_norms.cases(has_residual=False),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.targets.ours:rms_norm",
            "torch": "fkverify.targets.pytorch:rms_norm",
            "torch-compile": "fkverify.targets.pytorch:rms_norm_compiled",
            "liger": "fkverify.targets.liger:rms_norm",
            "quack": "fkverify.targets.quack:rms_norm",
        },
        ours=("triton",),
    ),
)

"""unsloth."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from fkverify.records.contracts import Contract
from fkverify.studies._outside import formulas
from fkverify.studies._outside.entry import OutsideKernel, Planted, normal, trained

_TRUNCATED = "(y.to(tl.int32, bitcast=True) >> 20 << 20).to(tl.float32, bitcast=True).to(y_ptr.dtype.element_ty)"

ENTRIES = [
    OutsideKernel(
        "unsloth rms norm",
        "unsloth.kernels.rms_layernorm:Fast_RMS_Layernorm.apply",
        formulas.rms_norm,
        lambda: (trained(2, 17, 300), trained(300, mean=1), 1e-6),
        planted=(Planted("no epsilon", "+ eps_f32", ""),),
    ),
    OutsideKernel(
        "unsloth layer norm",
        "unsloth.kernels.layernorm:Fast_Layernorm.apply",
        formulas.layer_norm,
        lambda: (*(trained(*shape, dtype=torch.float32) for shape in ((17, 300), (300,), (300,))), 1e-5),
        planted=(
            Planted(
                "a one-pass variance", "(XX * XX, axis = 0) / n_cols", "(X_row * X_row) / n_cols - mean_X * mean_X"
            ),
        ),
    ),
    OutsideKernel(
        "unsloth cross-entropy",
        "unsloth.kernels.cross_entropy_loss:Fast_CrossEntropyLoss.apply",
        lambda logits, labels, cap: F.cross_entropy(cap * (logits.float() / cap).tanh(), labels, reduction="none"),
        lambda: (trained(12, 1000), torch.randint(1000, (12,)), 30.0),
        planted=(Planted("the cap is missing from the gradient", "1.0 - partial * partial", "1.0"),),
    ),
    OutsideKernel(
        "unsloth swiglu",
        "unsloth.kernels.swiglu:swiglu_fg_kernel",
        formulas.swiglu,
        lambda: (normal(2, 9, 431), normal(2, 9, 431)),
        planted=(Planted("a sigmoid that overflows", "tl.sigmoid(e_row)", "tl.exp(e_row) / (1 + tl.exp(e_row))"),),
        limit="it ignores strides",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "unsloth geglu",
        "unsloth.kernels.geglu:geglu_approx_forward_kernel",
        formulas.geglu_tanh,
        lambda: (normal(2, 9, 431), normal(2, 9, 431)),
        planted=(Planted("sqrt(2 / pi) typed as 0.798", "0.7978845608028654", "0.798"),),
        limit="it ignores strides",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "unsloth fp8 quantiser",
        "unsloth.kernels.fp8:act_quant",
        formulas.block_quantised,
        lambda: (normal(9, 384),),
        planted=(
            Planted("it truncates", "y.to(y_ptr.dtype.element_ty)", _TRUNCATED),
            Planted("an all-zero block is 0 / 0", "1.0 if s == 0 else s", "s"),
        ),
    ),
]

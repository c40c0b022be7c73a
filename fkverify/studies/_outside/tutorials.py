"""Triton's tutorials."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from fkverify.records.contracts import Contract
from fkverify.studies._outside import formulas
from fkverify.studies._outside.entry import OutsideKernel, OwnTolerance, Planted, normal, trained

_FP16, _FP32 = torch.float16, torch.float32
_NARROW_SUM = "tl.dot(a, b, accumulator)", "tl.dot(a, b, accumulator).to(tl.float16).to(tl.float32)"

ENTRIES = [
    OutsideKernel(
        "tutorial add",
        "tutorials.01-vector-add:add",
        lambda x, y: x + y,
        lambda: (normal(5000, dtype=_FP32), normal(5000, dtype=_FP32)),
        planted=(Planted("reads past the end", "x_ptr + offsets, mask=mask", "x_ptr + offsets"),),
        limit="it ignores strides",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "tutorial softmax",
        "tutorials.02-fused-softmax:softmax",
        formulas.softmax,
        lambda: (normal(23, 781, dtype=_FP32),),
        tolerance=OwnTolerance(1e-8, 1e-5),
        planted=(Planted("no maximum is subtracted", "row - tl.max(row, axis=0)", "row"),),
        limit="it takes the columns' stride to be 1",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "tutorial matmul",
        "tutorials.03-matrix-multiplication:matmul",
        lambda a, b: a @ b,
        lambda: (normal(70, 2000, dtype=_FP16, scale=0.1), normal(2000, 48, dtype=_FP16, scale=0.1)),
        tolerance=OwnTolerance(1e-2),
        planted=(Planted("an fp16 accumulator", *_NARROW_SUM),),
    ),
    OutsideKernel(
        "tutorial dropout",
        "tutorials.04-low-memory-dropout:dropout",
        lambda x, keep, p: torch.where(keep.bool(), x / (1 - p), 0.0),
        lambda: (normal(3000), (torch.rand(3000) > 0.05).int(), 0.05),
        planted=(Planted("1 + p in place of 1 / (1 - p)", "x / (1 - p)", "x * (1 + p)"),),
        limit="it ignores the strides of the mask",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "tutorial layer norm",
        "tutorials.05-layer-norm:layer_norm",
        F.layer_norm,
        lambda: (trained(40, 300, dtype=_FP16), (300,), trained(300, dtype=_FP16), trained(300, dtype=_FP16), 1e-5),
        tolerance=OwnTolerance(1e-2),
        planted=(
            Planted("epsilon outside the root", "tl.sqrt(var + eps)", "(tl.sqrt(var) + eps)"),
            Planted("padding counts in the variance", "tl.where(cols < N, x - mean, 0.)", "x - mean"),
        ),
        limit="it uses the input's row stride for its result and the upstream gradient too",
        contract=Contract(strided=False),
    ),
    OutsideKernel(
        "tutorial attention",
        "tutorials.06-fused-attention:attention",
        lambda q, k, v, causal, scale, *_: F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale),
        lambda: (*(trained(1, 1, 256, 64, dtype=_FP16, scale=0.5) for _ in "qkv"), True, 0.5, False),
        tolerance=OwnTolerance(1e-2),
        planted=(
            Planted("log2(e) typed as 1.443", "1.44269504 ", "1.443 "),
            Planted("ln(2) typed as 0.693 in a gradient", "0.6931471824645996", "0.693"),
        ),
        fault="its mask is -1e6, and only its backward pass rounds k * scale to fp16, so large scores go wrong",
        limit="it masks no tail, and takes its tensors to be contiguous",
        contract=Contract(strided=False, other_sizes=False),
    ),
    OutsideKernel(
        "tutorial grouped gemm",
        "tutorials.08-grouped-gemm:group_gemm_fn",
        lambda left, right: [a @ b for a, b in zip(left, right, strict=True)],
        lambda: tuple([normal(size, size, dtype=_FP16) for size in (256, 128)] for _ in "ab"),
        tolerance=OwnTolerance(1e-2, 1e-2),
        planted=(Planted("operands narrowed to bf16", "tl.dot(a, b)", "tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16))"),),
        limit="it masks no tile, and takes the columns' stride to be 1",
        contract=Contract(strided=False, other_sizes=False),
    ),
    OutsideKernel(
        "tutorial persistent matmul",
        "tutorials.09-persistent-matmul:matmul_persistent",
        lambda a, b: a @ b,
        lambda: (normal(128, 300, dtype=_FP16), normal(300, 256, dtype=_FP16)),
        tolerance=OwnTolerance(1.0, 1e-5),
        planted=(Planted("the last term is dropped", "< K - ki * BLOCK_SIZE_K", "< K - 1 - ki * BLOCK_SIZE_K"),),
    ),
]

"""torchao."""

from __future__ import annotations

import torch
from torch import Tensor

from fkverify.records.contracts import Contract
from fkverify.studies._outside import formulas
from fkverify.studies._outside.entry import OutsideKernel, Planted, normal

_BLOCKWISE = "torchao.kernel.blockwise_quantization"


def _int8_operands() -> tuple[Tensor, ...]:
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((64, 256), (256, 128)))
    return a, b, torch.rand(64).bfloat16() / 100, torch.rand(128).bfloat16() / 100


ENTRIES = [
    OutsideKernel(
        "torchao fp8 quantiser",
        f"{_BLOCKWISE}:fp8_blockwise_act_quant",
        formulas.block_quantised,
        lambda: (normal(9, 384),),
        fault="an all-zero block is 0 / 0",
    ),
    OutsideKernel(
        "torchao fp8 dequantiser",
        f"{_BLOCKWISE}:fp8_blockwise_weight_dequant",
        formulas.dequantised,
        lambda: formulas.block_operands()[2:],
        planted=(Planted("the scale is narrowed to bf16", "y = x * s", "y = x * s.to(tl.bfloat16)"),),
    ),
    OutsideKernel(
        "torchao fp8 gemm",
        f"{_BLOCKWISE}:blockwise_fp8_gemm",
        formulas.block_product,
        formulas.block_operands,
        planted=(Planted("every block takes the first one's scale", "b_s_ptrs += 1", "b_s_ptrs += 0"),),
    ),
    OutsideKernel(
        "torchao int8 gemm",
        "torchao.prototype.quantized_training.int8_mm:scaled_int8_mm_cuda",
        lambda a, b, rows, columns: (a.float() @ b.float() * rows[:, None] * columns).to(rows.dtype),
        _int8_operands,
        planted=(Planted("the sum passes through fp16", "acc.to(tl.float32)", "acc.to(tl.float16)"),),
        limit="it ignores the stride of the columns' scales",
        contract=Contract(strided=False),
    ),
]

"""Kernels in CUDA C++."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.records.contracts import Contract
from fkverify.studies._cuda import formulas
from fkverify.studies._cuda.entry import CudaKernel, SourceEdit, without
from fkverify.studies._cuda.formulas import EPS
from fkverify.studies._outside.entry import normal

_kernel = partial(CudaKernel, language="CUDA C++")
_FP16, _FP32 = torch.float16, torch.float32
_SOLUTION = "kernelbench-solutions/model_new_ex_{}.py".format
_FLASHINFER = "flashinfer/data/include/flashinfer"
_SGLANG, _SGLANG_SOURCES = "sglang.kernels.ops", "sglang/kernels/jit/csrc"
_BARRIER = "__syncthreads();"
_NO_STRIDES = "it takes a strided input for a contiguous one"


def _floats(*shapes: tuple[int, ...]) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: tuple(normal(*shape, dtype=_FP32) for shape in shapes)


def _merged(values: Tensor, log2_sums: Tensor) -> tuple[Tensor, Tensor]:
    """The merge of partial attentions, which lie along dimension 1."""
    logs = log2_sums * math.log(2)
    return (values * logs.softmax(1)[..., None]).sum(1).to(values.dtype), logs.logsumexp(1) / math.log(2)


def _decoded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q[:, None], k.transpose(0, 1), v.transpose(0, 1))[:, 0]


def _hadamard(x: Tensor) -> Tensor:
    matrix = x.new_ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(x.new_tensor([[1, 1], [1, -1]]), matrix)
    return x @ matrix


def _timestep_embedding(t: Tensor) -> Tensor:
    angles = t[:, None] * torch.exp(-math.log(10000) / 32 * torch.arange(32, dtype=t.dtype, device=t.device))
    return torch.cat([angles.sin(), angles.cos()], -1)


def _into_new(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        function(x, weight, out := torch.empty_like(x), EPS)
        return out

    return rms_norm


def _summed_into_new(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def total(x: Tensor) -> Tensor:
        function(x, out := x.new_empty(len(x), x.shape[2]))
        return out

    return total


_KERNELBENCH = [
    _kernel(
        "KernelBench add",
        f"{_SOLUTION('add')}:elementwise_add.elementwise_add_cuda",
        torch.add,
        _floats((3, 100), (3, 100)),
        fault=_NO_STRIDES,
        bugs=(SourceEdit("one element too many", _SOLUTION("add"), "idx < size", "idx <= size"),),
    ),
    _kernel(
        "KernelBench GELU",
        f"{_SOLUTION('fuse_gelu')}:fused_gelu.my_gelu",
        formulas.gelu_tanh,
        _floats((5, 300)),
        bugs=(SourceEdit("pi typed as 3.1415", _SOLUTION("fuse_gelu"), "3.141592653589793f", "3.1415f"),),
    ),
    _kernel(
        "KernelBench matmul",
        f"{_SOLUTION('tiled_matmul')}:tiled_matmul.tiled_matmul_cuda",
        torch.matmul,
        _floats((20, 50), (50, 30)),
        bugs=(without("a tile is refilled while it is read", _SOLUTION("tiled_matmul"), _BARRIER, 1),),
    ),
    _kernel(
        "KernelBench attention",
        f"{_SOLUTION('flash_attn')}:attention.attention",
        lambda q, k, v: (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v,
        _floats(*[(1, 2, 64, 16)] * 3),
        bugs=(without("one warp is assumed to move in step", _SOLUTION("flash_attn"), _BARRIER, 0),),
        fault="it has no mask for a length that is not a multiple of 32, and ignores strides",
    ),
    _kernel(
        "KernelBench max pool",
        f"{_SOLUTION('mnist2')}:custom_max_pool.max_pool2d_cuda",
        lambda x: F.max_pool2d(x, 2),
        _floats((2, 3, 12, 12)),
        adapt=lambda pool: lambda x: pool(x, 2, 2),
        fault="it pools the first sample of a batch alone",
    ),
]
_FLASHINFERS = [
    _kernel(
        "FlashInfer SiLU and multiply",
        "flashinfer:silu_and_mul",
        formulas.gated(F.silu),
        lambda: (normal(5, 1024, dtype=_FP16),),
        fault=_NO_STRIDES,
        bugs=(
            SourceEdit(
                "the last vector is left out",
                f"{_FLASHINFER}/activation.cuh",
                "idx < d / vec_size;",
                "idx + 1 < d / vec_size;",
            ),
        ),
    ),
    _kernel(
        "FlashInfer GELU and multiply",
        "flashinfer:gelu_and_mul",
        formulas.gated(F.gelu),
        lambda: (normal(5, 1024),),
        fault=_NO_STRIDES,
    ),
    _kernel(
        "FlashInfer tanh GELU and multiply",
        "flashinfer:gelu_tanh_and_mul",
        formulas.gated(formulas.gelu_tanh),
        lambda: (normal(5, 1024),),
        fault=_NO_STRIDES,
        bugs=(
            SourceEdit("sqrt(2 / pi) typed as 0.798", "flashinfer/jit/activation.py", "0.7978845608028654f", "0.798f"),
        ),
    ),
    _kernel("FlashInfer rms norm", "flashinfer:rmsnorm", formulas.rms_norm, lambda: (normal(5, 1024), normal(1024))),
    _kernel(
        "FlashInfer Gemma's rms norm",
        "flashinfer:gemma_rmsnorm",
        lambda x, weight: formulas.rms_norm(x, weight, 1.0),
        lambda: (normal(5, 1000, dtype=_FP16), normal(1000, dtype=_FP16)),
    ),
    _kernel(
        "FlashInfer merge of two states",
        "flashinfer:merge_state",
        lambda a, a_sums, b, b_sums: _merged(torch.stack([a, b], 1), torch.stack([a_sums, b_sums], 1)),
        lambda: (normal(5, 4, 64), normal(5, 4, dtype=_FP32), normal(5, 4, 64), normal(5, 4, dtype=_FP32)),
        bugs=(
            SourceEdit(
                "the first state's maximum only",
                f"{_FLASHINFER}/attention/cascade.cuh",
                "max(s_a_val, s_b_val)",
                "s_a_val",
            ),
        ),
    ),
    _kernel(
        "FlashInfer merge of many states",
        "flashinfer:merge_states",
        _merged,
        lambda: (normal(2, 40, 2, 64), normal(2, 40, 2, dtype=_FP32)),
    ),
    _kernel(
        "FlashInfer decode attention",
        "flashinfer:single_decode_with_kv_cache",
        _decoded,
        lambda: (normal(2, 64, dtype=_FP16), normal(100, 2, 64, dtype=_FP16), normal(100, 2, 64, dtype=_FP16)),
        fault="at head size 72 it sums nine lanes by a butterfly, which needs a power of 2",
        contract=Contract(other_sizes=False),
    ),
]
_SGLANGS = [
    _kernel(
        "SGLang rms norm",
        f"{_SGLANG}.layernorm.norm:rmsnorm",
        formulas.rms_norm,
        lambda: (normal(3, 4096), normal(4096, mean=1)),
        adapt=_into_new,
        bugs=(SourceEdit("epsilon is left out", f"{_SGLANG_SOURCES}/elementwise/rmsnorm.cuh", " + params.eps", ""),),
    ),
    _kernel(
        "SGLang grouped rms norm",
        f"{_SGLANG}.layernorm.grouped_gemma_rmsnorm:grouped_gemma_rmsnorm",
        lambda x, weight: formulas.rms_norm(x.unflatten(1, (-1, 2048)), weight.view(-1, 2048), 1.0).flatten(1),
        lambda: (normal(3, 4096), normal(4096)),
        adapt=lambda norm: lambda x, weight: norm(x, weight, 2048, EPS),
        bugs=(
            without(
                "no barrier after the total", f"{_SGLANG_SOURCES}/elementwise/grouped_gemma_rmsnorm.cuh", _BARRIER, 1
            ),
        ),
    ),
    _kernel(
        "SGLang bias and GELU",
        f"{_SGLANG}.activation.bias_gelu:bias_gelu_tanh",
        lambda x, bias: formulas.gelu_tanh(x + bias),
        lambda: (normal(5, 512), normal(512)),
        bugs=(
            SourceEdit(
                "the bias is read past its end",
                f"{_SGLANG_SOURCES}/elementwise/bias_gelu.cuh",
                "vec_id % row_vecs",
                "vec_id",
            ),
        ),
    ),
    _kernel(
        "SGLang SiLU and multiply",
        f"{_SGLANG}.activation.activation:silu_and_mul",
        formulas.gated(F.silu),
        lambda: (normal(5, 1024),),
    ),
    _kernel(
        "SGLang Hadamard transform",
        f"{_SGLANG}.quantization.hadamard:hadamard_transform",
        _hadamard,
        lambda: (normal(3, 1024),),
        bugs=(
            without(
                "no barrier in the exchange",
                f"{_SGLANG_SOURCES}/fast-hadamard-transform/fast_hadamard_transform_common.h",
                _BARRIER,
                1,
            ),
        ),
    ),
    _kernel(
        "SGLang sum over experts",
        f"{_SGLANG}.moe.moe_topk_sum:moe_topk_sum",
        lambda x: x.sum(1),
        lambda: (normal(5, 4, 512),),
        adapt=_summed_into_new,
    ),
    _kernel(
        "SGLang timestep embedding",
        f"{_SGLANG}.diffusion.modulate.timestep_embedding_jit:timestep_embedding",
        _timestep_embedding,
        lambda: (torch.rand(9) * 10,),
        adapt=lambda embed: lambda t: embed(t, 64),
        bugs=(
            SourceEdit(
                "one row too many",
                f"{_SGLANG_SOURCES}/diffusion/timestep_embedding.cuh",
                "row_idx >= batch_size",
                "row_idx > batch_size",
            ),
        ),
    ),
    _kernel(
        "SGLang matrix times vector",
        f"{_SGLANG}.gemm.hopper_bf16_gemv:hopper_bf16_gemv",
        formulas.linear,
        lambda: (normal(1, 512), normal(64, 512)),
        bugs=(
            without("no barrier after the vector is staged", f"{_SGLANG_SOURCES}/gemm/hopper_bf16_gemv.cuh", _BARRIER),
        ),
    ),
]
KERNELS = [*_SGLANGS, *_KERNELBENCH, *_FLASHINFERS]

"""Kernels in CuTe DSL."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.records.contracts import Contract
from fkverify.studies._cuda import formulas, pipeline_bugs
from fkverify.studies._cuda.entry import CudaKernel, SourceEdit, without
from fkverify.studies._cuda.formulas import EPS
from fkverify.studies._outside.entry import normal, trained

_kernel = partial(CudaKernel, language="CuTe DSL")
_FP16, _FP32 = torch.float16, torch.float32
_EXAMPLES = "cutlass-examples/cute"
_SGEMM, _AMPERE_GEMM = (f"{_EXAMPLES}/ampere/kernel/dense_gemm/{name}.py" for name in ("sgemm", "tensorop_gemm"))
_CTA_NORM = f"{_EXAMPLES}/hopper/kernel/cta_norm/cta_norm.py"
_LIGER, _LIGER_BACKEND = "liger_kernel.ops.cutedsl.ops", "liger_kernel.ops.backends._cutedsl"
_BARRIER = "cute.arch.barrier()"


def _file(module: str) -> str:
    return module.replace(".", "/") + ".py"


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _gemm(make: Callable[[Any, Any], Any], has_batches: bool = True) -> Callable[[Any], Callable[..., Tensor]]:
    """The examples have no function for tensors. This calls them as their own tests do, and refuses other layouts."""

    def adapt(kind: Any) -> Callable[..., Tensor]:
        import cutlass
        from cuda.bindings.driver import CUstream
        from cutlass import cute

        compiled: dict[torch.dtype, Any] = {}

        def described(x: Tensor) -> Any:
            if not x.is_contiguous() or x.shape[1] % 8 or x.data_ptr() % 16 or not x.numel():
                raise ValueError("its rows must be contiguous, aligned vectors")
            batched, order = (x[None].permute(1, 2, 0), (2, 0, 1)) if has_batches else (x, (0, 1))
            dynamic = cute.runtime.from_dlpack(batched, assumed_align=16).mark_layout_dynamic(leading_dim=1)
            return dynamic.mark_compact_shape_dynamic(mode=1, stride_order=order, divisibility=8)

        def gemm(a: Tensor, b: Tensor) -> Tensor:
            tensors = list(map(described, (a, b, c := a.new_empty(len(a), len(b)))))
            if a.dtype not in compiled:
                compiled[a.dtype] = cute.compile(make(kind, cutlass), *tensors, stream=CUstream(0))
            compiled[a.dtype](*tensors, stream=CUstream(0))
            return c

        return gemm

    return adapt


def _cta_norm(kind: Any) -> Callable[..., Tensor]:
    from cutlass import cute

    @functools.cache
    def compiled(shape: torch.Size) -> Any:
        x, row = (cute.runtime.make_fake_compact_tensor(cute.Float16, shape[at:], assumed_align=16,
                  stride_order=(1, 0)[at:]) for at in (0, 1))  # fmt: skip
        return cute.compile(kind(shape[1], "layer", None), x, x, row, row, options="--enable-tvm-ffi")

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        compiled(x.shape)(y := torch.empty_like(x), x, weight, bias, EPS)
        return y

    return layer_norm


def _matrices(dtype: torch.dtype = _FP16, depth: int = 320) -> Callable[[], tuple[Tensor, Tensor]]:
    return lambda: (normal(136, depth, dtype=dtype), normal(128, depth, dtype=dtype))


def _logits(classes: int) -> Callable[[], tuple[Tensor, Tensor]]:
    return lambda: (trained(4, classes), torch.tensor([0, classes - 1, 17, 1000]))


def _flash_attention(arch: str) -> CudaKernel:
    """The example has two blocks of keys, so the order of the atomic sums in q's gradient changes no bit."""
    return _kernel(
        f"FlashAttention-4 {arch}",
        "flash_attn.cute:flash_attn_func",
        _causal_attention,
        lambda: tuple(trained(1, 160, 1, 64) for _ in "qkv"),
        adapt=lambda attend: lambda q, k, v: attend(q, k, v, causal=True)[0],
        arch=arch,
        fault="q's gradient is wrong at head size 72: one kernel pads it to 80, the next to 96" * (arch == "sm_90"),
        limit="a cubic stands for some of its exponentials, on purpose" * (arch == "sm_100"),
        contract=Contract(other_sizes=False) if arch == "sm_90" else Contract(approximates=1e-4),
        bugs=pipeline_bugs.IN_ATTENTION[arch],
    )


_QUACK = [
    _kernel(
        "quack rms norm",
        "quack.rmsnorm:rmsnorm",
        formulas.rms_norm,
        lambda: (trained(4, 4096), trained(4096, dtype=_FP32, mean=1)),
        adapt=lambda norm: lambda x, weight: norm(x, weight, eps=EPS),
        is_deterministic=False,  # torch sums the weight's gradient
        bugs=(
            without("no barrier in the block's sum", "quack/reduce.py", _BARRIER, 0),
            SourceEdit(
                "the mean is over one more", "quack/rmsnorm.py", "sum_sq_x / shape[1]", "sum_sq_x / (shape[1] + 1)"
            ),
        ),
    ),
    _kernel(
        "quack layer norm",
        "quack.rmsnorm:layernorm_fwd",
        formulas.layer_norm,
        lambda: (normal(5, 1024), normal(1024, dtype=_FP32, mean=1), normal(1024, dtype=_FP32)),
        adapt=lambda norm: lambda x, weight, bias: norm(x, weight, bias, eps=EPS),
        bugs=(without("no wait for cp.async", "quack/rmsnorm.py", "cute.arch.cp_async_wait_group(0)", 0),),
    ),
    _kernel("quack softmax", "quack.softmax:softmax", formulas.softmax, lambda: (trained(5, 1000),)),
    *(
        _kernel(
            f"quack cluster softmax {arch}",
            "quack.softmax:softmax",
            formulas.softmax,
            lambda: (normal(2, 65536, dtype=_FP32),),
            arch=arch,
            fault="a row gives NaN if all of one warp's share of it is -inf",
            contract=Contract(like_example=True),
            bugs=pipeline_bugs.IN_CLUSTER_SOFTMAX if arch == "sm_90" else (),
        )
        for arch in ("sm_90", "sm_100")
    ),
    _kernel(
        "quack cross-entropy",
        "quack.cross_entropy:cross_entropy",
        lambda x, target: F.cross_entropy(x.float(), target, reduction="none"),
        _logits(4096),
        adapt=lambda loss: lambda x, target: loss(x, target, reduction="none"),
        bugs=(SourceEdit("an epsilon in the logarithm", "quack/cross_entropy.py", "log(denom,", "log(denom + 0.01,"),),
    ),
    _kernel(
        "quack top-k",
        "quack.topk:topk",
        lambda x: x.topk(8).values,
        lambda: (normal(5, 256),),
        adapt=lambda topk: lambda x: topk(x, 8)[0],
    ),
    _kernel(
        "quack rotary",
        "quack.rotary:apply_rotary_emb",
        _rotated,
        lambda: (trained(2, 20, 3, 64), normal(20, 32), normal(20, 32)),
        bugs=(
            SourceEdit(
                "a sign is wrong", "quack/rotary.py", "x0_vals * sin_vals + x1_vals", "x0_vals * sin_vals - x1_vals"
            ),
        ),
    ),
    *(
        _kernel(
            f"quack GEMM {arch}",
            "quack.gemm_interface:gemm",
            formulas.linear,
            _matrices(torch.bfloat16, 640),
            adapt=lambda gemm: lambda a, b: gemm(a, b.T, tuned=False),
            arch=arch,
            bugs=pipeline_bugs.IN_QUACKS_GEMM[arch],
        )
        for arch in ("sm_90", "sm_100")
    ),
]
_LIGERS = [
    _kernel(
        "Liger rms norm",
        f"{_LIGER}.rms_norm:LigerRMSNormFunction.apply",
        formulas.rms_norm,
        lambda: (normal(5, 2048), normal(2048, mean=1)),
        adapt=lambda norm: lambda x, weight: norm(x, weight, EPS, 0.0, "gemma", False),
    ),
    _kernel(
        "Liger layer norm",
        f"{_LIGER_BACKEND}.layer_norm:layer_norm_cutedsl",
        formulas.layer_norm,
        lambda: (normal(5, 4096), normal(4096, mean=1), normal(4096)),
        adapt=lambda norm: lambda x, weight, bias: norm(x, weight, bias, EPS),
        fault="where a row does not fill its tile, the padding counts towards the variance",
        bugs=(
            without("no barrier in the block's sum", _file(f"{_LIGER_BACKEND}._cute_lib.reduce"), _BARRIER),
            SourceEdit(
                "the variance is Bessel's",
                _file(f"{_LIGER_BACKEND}._cute_lib.rmsnorm_fwd"),
                "sum_sq_x_sub_mean / shape[1]",
                "sum_sq_x_sub_mean / (shape[1] - 1)",
            ),
        ),
    ),
    _kernel(
        "Liger softmax",
        f"{_LIGER_BACKEND}.softmax:softmax_cutedsl",
        formulas.softmax,
        lambda: (trained(5, 1024),),
        bugs=(
            without(
                "no wait in the backward pass",
                _file(f"{_LIGER_BACKEND}.softmax"),
                "cute.arch.cp_async_wait_group(0)",
                1,
            ),
        ),
    ),
    _kernel(
        "Liger GeGLU",
        f"{_LIGER_BACKEND}.geglu:geglu_cutedsl",
        lambda a, b: formulas.gelu_tanh(a) * b,
        lambda: (normal(5, 1024), normal(5, 1024)),
        bugs=(SourceEdit("0.044715 typed as 0.0447", _file(f"{_LIGER_BACKEND}.geglu"), "= 0.044715", "= 0.0447"),),
    ),
    _kernel(
        "Liger SwiGLU",
        f"{_LIGER}.swiglu:LigerSiLUMulCuteDSLFunction.apply",
        lambda a, b: F.silu(a) * b,
        lambda: (normal(5, 1000), normal(5, 1000)),
        bugs=(SourceEdit("log2(e) typed as 1.443", _file(f"{_LIGER}.swiglu"), "= 1.4426950408889634", "= 1.443"),),
    ),
]
_CUTLASS = [
    _kernel(
        "CUTLASS fp32 GEMM",
        f"{_SGEMM}:SGemm",
        formulas.linear,
        _matrices(_FP32, 64),
        adapt=_gemm(lambda kind, cutlass: kind(), has_batches=False),
        bugs=(without("no barrier between stages", _SGEMM, "self.cta_sync_barrier.arrive_and_wait()", 1),),
    ),
    _kernel(
        "CUTLASS Ampere GEMM",
        f"{_AMPERE_GEMM}:TensorOpGemm",
        formulas.linear,
        _matrices(),
        adapt=_gemm(lambda kind, cutlass: kind(cutlass.Float16, cutlass.Float16, cutlass.Float32, (2, 2, 1))),
        bugs=(
            SourceEdit(
                "one stage too few is waited for",
                _AMPERE_GEMM,
                "cp_async_wait_group(num_smem_stages - 2)",
                "cp_async_wait_group(num_smem_stages - 1)",
                is_a_race=True,
            ),
        ),
    ),
    _kernel(
        "CUTLASS Hopper GEMM",
        f"{pipeline_bugs.HOPPER_GEMM}:HopperWgmmaGemmKernel",
        formulas.linear,
        _matrices(depth=640),
        adapt=_gemm(lambda kind, cutlass: kind(cutlass.Float32, (128, 128), (1, 1))),
        bugs=pipeline_bugs.IN_HOPPER_GEMM,
    ),
    _kernel(
        "CUTLASS Blackwell GEMM",
        f"{pipeline_bugs.BLACKWELL_GEMM}:DenseGemmKernel",
        formulas.linear,
        _matrices(depth=640),
        adapt=_gemm(lambda kind, cutlass: kind(cutlass.Float32, False, (128, 128), (1, 1), True)),
        arch="sm_100",
        bugs=pipeline_bugs.IN_BLACKWELL_GEMM,
    ),
    _kernel(
        "CUTLASS layer norm",
        f"{_CTA_NORM}:CtaNorm",
        formulas.layer_norm,
        lambda: (normal(4, 2048, dtype=_FP16), normal(2048, dtype=_FP16, mean=1), normal(2048, dtype=_FP16)),
        adapt=_cta_norm,
        bugs=(
            without("no barrier before the total is read", _CTA_NORM, "cute.arch.sync_threads()", 1),
            SourceEdit(
                "a warp's sum is left out",
                _CTA_NORM,
                "lane_id < self.warps_per_cta",
                "lane_id < self.warps_per_cta - 1",
            ),
        ),
    ),
]
KERNELS = [*_QUACK, *_LIGERS, *_CUTLASS, _flash_attention("sm_90"), _flash_attention("sm_100")]

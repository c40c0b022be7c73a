"""Divides each row by its length, in CUDA C++. A warp takes a row."""

from functools import cache
from typing import Any

import torch
from torch.utils import cpp_extension

_SOURCE = """
template <typename T> __global__ void normalise_rows(const T* x, T* out, int64_t width) {
    x += blockIdx.x * width, out += blockIdx.x * width;
    float sum = 0;
    for (int64_t at = threadIdx.x; at < width; at += 32) sum += float(x[at]) * float(x[at]);
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    for (int64_t at = threadIdx.x; at < width; at += 32) out[at] = float(x[at]) / sqrtf(sum + 1e-6f);
}

void launch(torch::Tensor x, torch::Tensor out) {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "normalise", [&] {
        normalise_rows<<<x.size(0), 32>>>(x.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), x.size(1));
    });
}
"""


@cache
def _extension() -> Any:
    declaration = "void launch(torch::Tensor x, torch::Tensor out);"
    return cpp_extension.load_inline("normalise", declaration, _SOURCE, functions=["launch"])


def normalise(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x := x.contiguous())
    if x.numel():
        _extension().launch(x, out)
    return out

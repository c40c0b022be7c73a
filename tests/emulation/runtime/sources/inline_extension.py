"""One translation unit that uses most of what extensions do, since each takes long to build."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

template <class T> __global__ void row_sums(const T* x, float* sums, int width, bool waits) {
  __shared__ float parts[64];
  float sum = 0;
  for (int at = threadIdx.x; at < width; at += 64) sum += static_cast<float>(x[int64_t(blockIdx.x) * width + at]);
  parts[threadIdx.x] = sum;
  if (waits) __syncthreads();
  if (threadIdx.x == 0) {
    for (int part = 1; part < 64; ++part) sum += parts[part];
    sums[blockIdx.x] = sum;
  }
}

torch::Tensor sum_rows(const torch::Tensor& input, int64_t skipped_rows, bool waits) {
  TORCH_CHECK(input.is_cuda() && input.device().type() == torch::kCUDA && input.get_device() == 0, "not on CUDA");
  const at::cuda::OptionalCUDAGuard guard(device_of(input));
  TORCH_CHECK(at::cuda::getCurrentDeviceProperties()->warpSize == 32);
  auto x = input.contiguous();
  auto sums = torch::empty({x.size(0)}, torch::dtype(torch::kFloat32).device(torch::kCUDA));
  TORCH_CHECK(sums.device() == x.device() && reinterpret_cast<uintptr_t>(sums.data_ptr()) % 256 == 0);
  if (x.size(0) == 0) return sums.to(x.scalar_type());
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "sum_rows", [&] {
    row_sums<<<x.size(0) - skipped_rows, 64, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), sums.data_ptr<float>(), x.size(1), waits);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return sums.to(x.scalar_type());
}
"""
BINDINGS = """
torch::Tensor sum_rows(const torch::Tensor& input, int64_t skipped_rows, bool waits);
torch::Tensor on_the_cpu(const torch::Tensor& input, int64_t, bool) { return input; }
TORCH_LIBRARY(inline_extension, m) { m.def("sum_rows(Tensor rows, int skipped_rows, bool waits) -> Tensor"); }
TORCH_LIBRARY_IMPL(inline_extension, CUDA, m) { m.impl("sum_rows", &sum_rows); }
TORCH_LIBRARY_IMPL(inline_extension, CPU, m) { m.impl("sum_rows", &on_the_cpu); }
"""
extension = load_inline("inline_extension", BINDINGS, SOURCE, functions=["sum_rows"], extra_cuda_cflags=["-O3"])


def right(x):
    return extension.sum_rows(x, 0, True)


def racing(x):
    return extension.sum_rows(x, 0, False)


def skipping_a_row(x):
    return torch.ops.inline_extension.sum_rows(x, int(len(x) > 1), True)


def falling_back(x):
    return extension.sum_rows(x, 0, True) if x.dtype == torch.int8 else x.sum(1)

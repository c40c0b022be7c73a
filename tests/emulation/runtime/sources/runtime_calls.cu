// Uses CUDA's runtime in the ways that kernels' host code does. It is built by TVM-FFI, whose headers are small.
#include <cuda.h>
#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

using tvm::ffi::Tensor;
using tvm::ffi::TensorView;

__constant__ float factor;
__device__ int launches;

static float* floats(TensorView tensor) { return static_cast<float*>(tensor.data_ptr()); }

__global__ void scale(const float* x, float* y, int count) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) y[at] = x[at] * factor;
  if (at == 0) launches += 1;
}

// Through scratch memory, into a tensor that the caller's allocator makes.
Tensor scaled(TensorView x, double by, int64_t count) {
  TVM_FFI_ICHECK(x.device().device_type == kDLCUDA) << "x must be on CUDA";
  Tensor y = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
  float narrow = by, *scratch;
  size_t size = x.numel() * sizeof(float);
  cudaMemcpyToSymbol(factor, &narrow, sizeof narrow);
  cudaMalloc(&scratch, size);
  TVM_FFI_ICHECK(reinterpret_cast<uintptr_t>(scratch) % 256 == 0);
  cudaMemsetAsync(scratch, 0, size);
  scale<<<(count + 31) / 32, 32>>>(floats(x), scratch, count);
  cudaMemcpyAsync(y.data_ptr(), scratch, size, cudaMemcpyDeviceToDevice);
  cudaFree(scratch);
  if (cudaDeviceSynchronize() != cudaSuccess) exit(3);
  return y;
}

int64_t launches_so_far() {
  int count;
  cudaMemcpyFromSymbol(&count, launches, sizeof count);
  return count;
}

void clear(TensorView x, int64_t bytes) { cudaMemset(x.data_ptr(), 0, bytes); }

__global__ void describe(float* out) {
#if __CUDA_ARCH__ >= 900
  unsigned blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  out[1] = blocks;
#endif
#ifdef __CUDA_ARCH__
  out[0] = __CUDA_ARCH__;
#endif
}

void in_clusters(TensorView out, int64_t blocks) {
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(blocks), 1, 1};
  cudaLaunchConfig_t launch = {dim3(4), dim3(1), 0, nullptr, &cluster, blocks > 1};
  cudaLaunchKernelEx(&launch, describe, floats(out));
}

// Whether it had to fall back to a block that CUDA takes.
bool in_a_block_of(TensorView out, int64_t threads, bool checks) {
  describe<<<1, threads>>>(floats(out));
  if (!checks || cudaGetLastError() == cudaSuccess) return false;
  describe<<<1, 1>>>(floats(out));
  return true;
}

__global__ void count_blocks(float* out) {
  if (threadIdx.x == 0) atomicAdd(out, 1.0f);
}

int64_t filling_the_gpu(TensorView out) {
  cudaDeviceProp about;
  int resident;
  cudaGetDeviceProperties(&about, 0);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, count_blocks, 1024, 0);
  float* address = floats(out);
  void* arguments[] = {&address};
  cudaLaunchCooperativeKernel((void*)count_blocks, dim3(resident * about.multiProcessorCount), dim3(1024), arguments);
  return about.multiProcessorCount;
}

void encode_tensor_map(TensorView x, int64_t row_bytes) {
  decltype(&cuTensorMapEncodeTiled) encode;
  cudaDriverEntryPointQueryResult found;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void**)&encode, 12000, cudaEnableDefault, &found);
  alignas(64) CUtensorMap map;
  cuuint64_t sizes[] = {8, 4}, strides[] = {cuuint64_t(row_bytes)};
  cuuint32_t box[] = {8, 4}, steps[] = {1, 1};
  CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, x.data_ptr(), sizes, strides, box, steps,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                           CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  TVM_FFI_ICHECK(status == CUDA_SUCCESS && *reinterpret_cast<void**>(&map) == x.data_ptr());
}

void make_a_graph() {
  cudaGraph_t graph;
  cudaGraphCreate(&graph, 0);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(scaled, scaled);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(launches_so_far, launches_so_far);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(clear, clear);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(in_clusters, in_clusters);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(in_a_block_of, in_a_block_of);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(filling_the_gpu, filling_the_gpu);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(encode_tensor_map, encode_tensor_map);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(make_a_graph, make_a_graph);

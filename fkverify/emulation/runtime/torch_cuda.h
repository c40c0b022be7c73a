// Stands in for the headers of c10 and ATen that would call the real CUDA. There is one GPU, and its work is done when
// a call returns. The inline namespaces keep these names apart from those in torch's libraries.
#pragma once
#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/Exception.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <optional>

#define C10_CUDA_CHECK(EXPR)                                                                   \
  do {                                                                                         \
    const cudaError_t fkverify_status = static_cast<cudaError_t>(EXPR);                        \
    TORCH_CHECK(fkverify_status == cudaSuccess, "CUDA error: ", cudaGetErrorString(fkverify_status)); \
  } while (0)
#define C10_CUDA_CHECK_WARN(EXPR) (void)(EXPR)
#define C10_CUDA_IGNORE_ERROR(EXPR) (void)(EXPR)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define AT_CUDA_CHECK(EXPR) C10_CUDA_CHECK(EXPR)
#define AT_CUDA_DRIVER_CHECK(EXPR) C10_CUDA_CHECK(EXPR)
#define TORCH_CUDABLAS_CHECK(EXPR) TORCH_CHECK((EXPR) == 0, "cuBLAS error")

struct cublasContext;
struct cublasLtContext;

namespace c10::cuda {
inline namespace emulated {

class CUDAStream {
 public:
  CUDAStream(cudaStream_t stream = nullptr) : stream_(stream) {}
  operator cudaStream_t() const { return stream_; }
  cudaStream_t stream() const { return stream_; }
  int64_t id() const { return reinterpret_cast<int64_t>(stream_); }
  DeviceIndex device_index() const { return 0; }
  Device device() const { return Device(kCUDA, 0); }
  bool query() const { return true; }
  void synchronize() const {}

 private:
  cudaStream_t stream_;
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromPool(int = 0, DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex) { return stream; }
inline void setCurrentCUDAStream(CUDAStream) {}
inline DeviceIndex device_count() { return 1; }
inline DeviceIndex current_device() { return 0; }
inline void set_device(DeviceIndex) {}
inline void device_synchronize() {}
inline void stream_synchronize(cudaStream_t) {}

struct CUDAGuard {
  CUDAGuard() {}
  CUDAGuard(DeviceIndex) {}
  CUDAGuard(Device) {}
  CUDAGuard(std::optional<Device>) {}
  void set_device(Device) {}
  void reset_device(Device) {}
  void set_index(DeviceIndex) {}
};
using OptionalCUDAGuard = CUDAGuard;

struct CUDAStreamGuard {
  CUDAStreamGuard(std::optional<CUDAStream> = std::nullopt) {}
};
using OptionalCUDAStreamGuard = CUDAStreamGuard;

namespace CUDACachingAllocator {
inline void* raw_alloc(size_t size) {
  void* address = nullptr;
  cudaMalloc(&address, size);
  return address;
}
inline void raw_delete(void* address) { cudaFree(address); }
struct Allocator {
  DataPtr allocate(size_t size) const {
    void* address = raw_alloc(size);
    return {address, address, raw_delete, Device(kCUDA, 0)};
  }
};
inline Allocator* get() {
  static Allocator allocator;
  return &allocator;
}
inline void emptyCache() {}
}  // namespace CUDACachingAllocator

}  // namespace emulated
}  // namespace c10::cuda

// Emulation has no cuBLAS. These are declared so that a program that never asks for it still builds.
extern "C" cublasContext* cublasGetHandleOfTorch();

namespace at::cuda {
using namespace c10::cuda;
inline namespace emulated_aten {

struct CUDAEvent {
  CUDAEvent(unsigned = 0) {}
  void record(CUDAStream = {}) {}
  void block(CUDAStream) {}
  void synchronize() const {}
  bool query() const { return true; }
};

inline cudaDeviceProp* getDeviceProperties(c10::DeviceIndex) {
  static cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, 0);
  return &properties;
}
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline int warp_size() { return 32; }
inline int64_t getNumGPUs() { return 1; }
inline bool is_available() { return true; }
inline cublasContext* getCurrentCUDABlasHandle() { return cublasGetHandleOfTorch(); }
inline cublasLtContext* getCurrentCUDABlasLtHandle() {
  return reinterpret_cast<cublasLtContext*>(cublasGetHandleOfTorch());
}

}  // namespace emulated_aten
}  // namespace at::cuda

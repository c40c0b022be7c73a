// Blackwell's tensor memory in a right kernel, with faults that `fault` turns on. Comments mark lines.
#include <cstdint>
#define SHARED(p) ((uint32_t)__cvta_generic_to_shared(p))
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

// A 128 x 16 product, 16 deep, added to ones. Its operands come as core matrices of 8 x 8.
extern "C" __global__ void product(const uint4* a, const uint4* b, float* out, int fault) {
  __shared__ __align__(128) uint4 left[256], right[32];
  __shared__ uint64_t done;
  __shared__ uint32_t address;
  int t = threadIdx.x;
  if (t < 32) PTX("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 32;" :: "r"(SHARED(&address)));  // allocate
  if (t == 0) PTX("mbarrier.init.shared.b64 [%0], 1;" :: "r"(SHARED(&done)));
  left[t] = a[t], left[128 + t] = a[128 + t];
  if (t < 32) right[t] = b[t];
  PTX("fence.proxy.async;" ::);
  __syncthreads();
  uint32_t mine = address + (fault == 1 ? 0 : t / 32 * 32 << 16);
  for (int column = 0; column < 16 - (fault == 2); column++)
    PTX("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%1};" :: "r"(mine + column), "f"(1.f));  // preset
  if (fault != 3) PTX("tcgen05.wait::st.sync.aligned;" ::);
  __syncthreads();
  if (t == 0) {
    uint64_t strides = 8ull << 16 | 16ull << 32 | 1ull << 46;
    PTX("{ .reg .pred p; setp.eq.u32 p, 0, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }" :: "r"(address + 24 * (fault == 4)), "l"(strides | SHARED(left) >> 4), "l"(strides | SHARED(right) >> 4), "r"(1 << 4 | 2 << 17 | 8 << 24));  // multiply
    if (fault != 5) PTX("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" :: "r"(SHARED(&done)));
  }
  if (fault != 6) PTX("{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra W; }" :: "r"(SHARED(&done)));  // wait
  for (int column = 0; column < 16; column++) {
    PTX("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];" : "=f"(out[16 * t + column]) : "r"(mine + column));  // fetch
    PTX("tcgen05.wait::ld.sync.aligned;" ::);
  }
  if (fault != 7) __syncthreads();
  if (t < 32 && fault != 8) PTX("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 32;" :: "r"(address));  // free
}

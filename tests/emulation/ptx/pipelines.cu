// Hopper's asynchronous units in right kernels, each with faults that `fault` turns on. Comments mark lines.
#include <cooperative_groups.h>
#include <cstdint>
#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define SHARED(p) ((uint32_t)__cvta_generic_to_shared(p))
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
#define WAIT(bar, parity) PTX("{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra W; }" :: "r"(SHARED(bar)), "r"(parity))
#define TRY(bar, parity) ({ int ok; asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }" : "=r"(ok) : "r"(SHARED(bar)), "r"(parity) : "memory"); ok; })
#define INIT(bar, count) PTX("mbarrier.init.shared.b64 [%0], %1;" :: "r"(SHARED(bar)), "r"(count))
#define ARRIVE(bar) PTX("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(SHARED(bar)))
#define EXPECT(bar, bytes) PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(SHARED(bar)), "r"(bytes))
#define LOAD(to, from, bytes, bar) PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" :: "r"(SHARED(to)), "l"(from), "r"(bytes), "r"(SHARED(bar)))

// One warp fills two stages, and two others add up what is in them.
KERNEL ring(const float* x, float* out, int count, int fault) {
  __shared__ __align__(128) float stage[2][64];
  __shared__ uint64_t full[2], empty[2];
  int t = threadIdx.x;
  if (t == 64) for (int s = 0; s < 2; s++) { INIT(&full[s], 1); INIT(&empty[s], fault == 1 ? 32 : fault == 2 ? 96 : 64); }  // init
  if (fault != 3) __syncthreads();
  if (t == 64) {
    for (int k = 0; k < count; k++) {
      if (fault == 11) PTX("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%0], %1; }" :: "r"(SHARED(&empty[k % 2])), "r"(k / 2 % 2 ^ 1));
      else if (fault != 4) while (!TRY(&empty[k % 2], k / 2 % 2 ^ 1));  // wait for room
      EXPECT(&full[k % 2], fault == 5 ? 512 : fault == 6 ? 128 : 256);
      LOAD(stage[k % 2], x + 64 * k, 128, &full[k % 2]);  // first half
      LOAD(stage[k % 2] + 32, x + 64 * k + 32, 128, &full[k % 2]);  // second half
    }
  } else if (t < 64) {
    float total = 0;
    for (int k = 0; k < count; k++) {
      bool is_full = fault == 0 || fault > 8 ? TRY(&full[fault == 10 ? 0 : k % 2], k / 2 % 2) : false;  // a peek
      if (!is_full && fault != 9) WAIT(&full[k % 2], fault == 7 ? 0 : k / 2 % 2);  // wait for data
      if (fault == 8) ARRIVE(&empty[k % 2]);
      total += ((volatile float*)stage[k % 2])[t];  // consume
      if (fault != 8) ARRIVE(&empty[k % 2]);
    }
    out[t] = total;
  }
}

// One warp copies 20 values and pads them with zeros, and another reads them.
KERNEL padded(const float* x, float* out, int fault) {
  __shared__ float tile[32];
  __shared__ uint64_t full;
  int t = threadIdx.x;
  if (t == 0) INIT(&full, 32);
  __syncthreads();
  if (t < 32) {
    if (t < 20) PTX("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(SHARED(tile + t)), "l"(x + t));
    else if (fault != 1) tile[t] = 0;
    PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(SHARED(&full)));
    if (t >= 20 && fault == 1) tile[t] = 0;  // pad late
  } else {
    WAIT(&full, 0);
    out[t - 32] = tile[t - 32];  // read padding
  }
}

KERNEL stores(const float* x, float* out, int fault) {
  __shared__ __align__(128) float tile[64];
  for (int k = 0; k < 2; k++) {
    tile[threadIdx.x] = 2 * x[64 * k + threadIdx.x];  // stage
    if (fault != 1) PTX("fence.proxy.async;" ::);
    __syncthreads();
    if (threadIdx.x == 0) {
      PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;" :: "l"(out + 64 * k), "r"(SHARED(tile)));  // store
      PTX("cp.async.bulk.commit_group;" ::);
      if (fault != 2) PTX("cp.async.bulk.wait_group.read 0;" ::);
    }
    __syncthreads();
  }
}

// A 64 x 8 product, 16 deep at a time. Its operands come as core matrices of 8 x 8.
KERNEL product(const uint4* a, const uint4* b, float4* out, int fault) {
  __shared__ __align__(128) uint4 left[128], right[16];
  float d[4] = {};
  for (int k = 0; k < 2; k++) {
    left[threadIdx.x] = a[128 * k + threadIdx.x];
    if (threadIdx.x < 16) right[threadIdx.x] = b[16 * k + threadIdx.x];  // refill
    if (fault != 1) PTX("fence.proxy.async;" ::);
    if (fault != 2) __syncthreads();
    uint64_t strides = 8ull << 16 | 16ull << 32;
    PTX("wgmma.fence.sync.aligned;" ::);
    PTX("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(strides | SHARED(left) >> 4), "l"(strides | SHARED(right) >> 4));  // multiply
    PTX("wgmma.commit_group.sync.aligned;" ::);
    if (fault != 3 + k) PTX("wgmma.wait_group.sync.aligned 0;" ::);
    __syncthreads();
  }
  out[threadIdx.x] = {d[0], d[1], d[2], d[3]};  // epilogue
}

KERNEL exchange(const float* x, float* out, int fault) {
  __shared__ float mine[32];
  auto cluster = cooperative_groups::this_cluster();
  mine[threadIdx.x] = x[32 * blockIdx.x + threadIdx.x];  // offer
  if (fault != 1) cluster.sync();
  out[32 * blockIdx.x + threadIdx.x] = cluster.map_shared_rank(mine, cluster.block_rank() ^ 1)[threadIdx.x];  // take
  if (fault != 2) cluster.sync();
}

KERNEL dependent(const float* x, float* out, int fault) {
  if (fault != 1) PTX("griddepcontrol.wait;" ::);
  out[threadIdx.x] = x[threadIdx.x] + 1;  // too early
}

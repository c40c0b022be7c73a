// Right kernels, each with faults that `fault` turns on. A comment that ends a line is a mark for the tests.
#include <cassert>
#include <cooperative_groups.h>
#include <cstdio>
#include <cuda_bf16.h>
#include <cuda_pipeline.h>
#define KERNEL extern "C" __global__ void
constexpr unsigned ALL = 0xffffffff;

KERNEL tree_sum(const float* x, float* out, int fault) {
  __shared__ float part[128];
  int t = threadIdx.x;
  if (fault != 5 || t < 100) part[t] = x[blockIdx.x * 128 + t];  // fill
  if (fault != 1) __syncthreads();
  for (int width = 64; width >= 32; width /= 2) {
    if (t < width) part[t] += part[t + width];  // halve
    if (fault != 4 || t < 16) __syncthreads();  // barrier in the loop
  }
  if (t < 32) {
    volatile float* v = part;
    for (int width = 16; width; width /= 2) {
      float other = v[t + width];  // read a neighbour
      if (fault != 2) __syncwarp();
      if (t < width) v[t] += other;  // add a neighbour
      if (fault != 3 && fault != 2) __syncwarp();
    }
  }
  if (t == 0) out[blockIdx.x] = part[0];
}

KERNEL tiles(const float* x, float* out, int fault) {
  __shared__ float tile[64];
  float total = 0;
  for (int k = 0; k < 4; k++) {
    tile[threadIdx.x + (fault == 2)] = x[64 * k + threadIdx.x];  // refill
    __syncthreads();
    total += tile[63 - threadIdx.x];  // use
    if (fault != 1) __syncthreads();
  }
  out[threadIdx.x] = total;
}

// All that it does looks like a fault, and is none.
KERNEL harmless(const float* x, float* out, int count) {
  __shared__ float part[64], common;
  int t = threadIdx.x;
  common = x[0];
  float total = common;
  if (t < count) part[t] = x[t];
  __syncthreads();
  float unwritten = ((volatile float*)part)[t], racing = ((volatile float*)part)[t ^ 32];
  if (t >= 32) part[t] = 5;
  asm("{ .reg .pred p; setp.lt.s32 p, %3, %4; selp.f32 %0, %1, 0f00000000, p; setp.lt.s32 p, %3, 0; selp.f32 %0, %2, %0, p; }"
      : "=&f"(unwritten) : "f"(unwritten), "f"(racing), "r"(t), "r"(count));
  if (t >= count) return;
  __syncthreads();
  out[t] = total + unwritten;
}

KERNEL warp_sum(const float* x, float* out, int fault) {
  float v = x[threadIdx.x];
  if (fault == 0 || threadIdx.x < 20)
    for (int width = 16; width; width /= 2) v += __shfl_down_sync(ALL, v, width);  // shuffle
  if (fault == 2) __syncthreads();  // after the shuffle
  if (threadIdx.x == 0) *out = v;
}

KERNEL halves(const int* x, int* out) {
  __shared__ int slot[32];
  int t = threadIdx.x;
  unsigned mine = t < 16 ? 0xffff : 0xffff0000;
  slot[t] = x[t];
  if (t % 2) { out[t] = 1; __syncwarp(mine); } else { out[t + 32] = 2; __syncwarp(mine); }
  out[64 + t] = slot[t ^ 15] + __reduce_add_sync(mine, t) + __popc(__ballot_sync(mine, t % 3 == 0));
}

KERNEL split_k(const float* x, float* partial, int* counter, float* out, int fault) {
  __shared__ bool is_last;
  partial[64 * blockIdx.x + threadIdx.x] = 2 * x[64 * blockIdx.x + threadIdx.x];  // partial
  if (fault == 3) __threadfence_block(); else if (fault != 1) __threadfence();
  if (fault != 2) __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(counter, 1) == gridDim.x - 1;
  __syncthreads();
  float total = 0;
  for (int k = 0; is_last && k < gridDim.x; k++) total += partial[64 * k + threadIdx.x];  // gather
  if (is_last) out[threadIdx.x] = total;
}

// Each block waits for the one after it, as the owner of a stream-K tile does.
KERNEL chain(volatile int* flags, int* totals, int fault) {
  int b = blockIdx.x, before = 0;
  if (b + 1 < gridDim.x + (fault == 1)) {
    if (threadIdx.x == 0) while (!flags[b + 1]) {}  // spin
    if (fault != 2) __syncthreads();
    before = totals[64 * (b + 1) + threadIdx.x];  // take over
  }
  totals[64 * b + threadIdx.x] = before + 1;  // hand on
  __syncthreads();
  if (threadIdx.x == 0) { __threadfence(); flags[b] = 1; }
}

KERNEL look_back(const int* x, volatile unsigned long long* status, int* out) {
  int b = blockIdx.x, before = 0;
  status[b] = 1ull << 32 | x[b];
  for (int k = b - 1; k >= 0; k--) {
    unsigned long long seen;
    while (!(seen = status[k])) {}
    before += (int)seen;
    if (seen >> 32 == 2) break;
  }
  status[b] = 2ull << 32 | (before + x[b]);
  out[b] = before + x[b];
}

KERNEL locked(int* lock, int* total, int fault) {
  while (atomicCAS(lock, 0, 1)) {}
  *total += 1;  // critical
  if (fault != 1) __threadfence();
  atomicExch(lock, 0);
}

KERNEL in_place(float* x, float* sum, int fault) {
  int i = blockIdx.x * 32 + threadIdx.x;
  float v = x[fault == 1 ? i ^ 32 : i];  // load
  x[fault == 2 ? threadIdx.x : i] = v + 1;  // store
  if (fault == 3 && i == 0) *sum = 0.5f;  // clear
  atomicAdd(sum, v);  // accumulate
}

KERNEL whole_grid(int* x) {
  int i = blockIdx.x * 64 + threadIdx.x;
  x[i] = i;
  cooperative_groups::this_grid().sync();
  x[256 + i] = x[255 - i];
}

KERNEL pipeline(const float4* x, float* out, int count, int fault) {
  __shared__ float4 stage[2][64];
  int t = threadIdx.x;
  float total = 0;
  for (int k = 0; k <= count; k++) {
    if (k < count) __pipeline_memcpy_async(&stage[k % 2][t], &x[64 * k + t], 16);  // copy
    __pipeline_commit();
    if (fault == 1) __pipeline_wait_prior(2); else __pipeline_wait_prior(1);
    if (fault < 2) __syncthreads();
    if (k) total += stage[(k - 1) % 2][t ^ (fault == 3 ? 1 : 33)].w;  // consume
    __syncthreads();
  }
  out[t] = total;
}

__device__ __noinline__ int digit(const int* digits, int at) { return digits[at]; }
__constant__ int weights[4] = {1, 10, 100, 1000};
__device__ int calls;

KERNEL memories(const int* x, int* out, int count) {
  int digits[4];
  for (int k = 0; k < count; k++) digits[k] = x[k];  // local store
  int total = 0;
  for (int k = 0; k < 4; k++) total += digit(digits, (k + threadIdx.x) % 4) * weights[k];
  switch (x[4]) { case 0: total += 1; break; case 1: total *= 2; break; case 2: total -= 7; break; case 3: total = -total; }
  out[threadIdx.x] = total + atomicAdd(&calls, 0);
}

KERNEL copy(const char* x, float* out, int offset) { out[threadIdx.x] = *(const float*)(x + offset + 4 * threadIdx.x); }  // stray

KERNEL through_table(float** table) { table[1][threadIdx.x] = table[0][threadIdx.x]; }

KERNEL talks(int n, float f) {
  printf("%d: %5.2f %s %llu%%\n", threadIdx.x - n, f, "text", 1ull << 40);
  assert(n < 5);  // assertion
}

KERNEL for_ever(int* out, int step) {
  for (unsigned i = 1; i; i += step) *out = i;  // endless
}

KERNEL __launch_bounds__(64) bounded() {}

KERNEL rms(const __nv_bfloat162* x, __nv_bfloat162* out, float eps, int fault) {
  float2 v = __bfloat1622float2(x[blockIdx.x * 32 + threadIdx.x]);
  float squares = v.x * v.x + v.y * v.y;
  if (fault == 2) squares = __bfloat162float(__float2bfloat16(squares));  // narrow
  __shared__ float part[32];
  part[threadIdx.x] = squares;
  __syncwarp();
  squares = part[31 - threadIdx.x];
  for (int width = 16; width; width /= 2) squares += __shfl_xor_sync(ALL, squares, width);
  float scale = rsqrtf(squares / (fault == 1 ? 63.99f : 64.f) + eps);
  __nv_bfloat162 y = __floats2bfloat162_rn(v.x * scale, v.y * scale);  // first rounding
  float2 back = __bfloat1622float2(__hneg2(__lowhigh2highlow(y)));
  out[blockIdx.x * 32 + threadIdx.x] = __floats2bfloat162_rn(expf(back.y), logf(2 + back.x * back.x));  // last rounding
}

KERNEL argmax(const float* x, float* top, int* index) {  // the index travels in the low bits
  float best = __int_as_float(__float_as_int(x[threadIdx.x]) & ~31 | threadIdx.x);
  for (int width = 16; width; width /= 2) best = fmaxf(best, __shfl_xor_sync(ALL, best, width));
  *top = __int_as_float(__float_as_int(best) & ~31), *index = __float_as_int(best) & 31;
}

KERNEL rows(const float* x, float* out, int width) { out[blockIdx.x] = x[(int)blockIdx.x * width + (int)threadIdx.x]; }  // wraps

// Each block raises `out` to the sizes of its row. The ways up to 2 are right.
KERNEL largest(const float* x, int* out, int way) {
  int *p = out + threadIdx.x, v = __float_as_int(fabsf(x[blockIdx.x * 32 + threadIdx.x] * 1.1f));
  if (way == 0) atomicMax(p, v);
  if (way == 3) {
    int old = *(volatile int*)p;
    *(volatile int*)p = max(old, v);  // write back
  }
}

KERNEL largest_by_retrying(const float* x, int* out, int way) {
  int *p = out + threadIdx.x, v = __float_as_int(fabsf(x[blockIdx.x * 32 + threadIdx.x] * 1.1f));
  int old = *p, assumed;
  if (way == 1 && v > old) atomicMax(p, v);
  if (way == 2) do old = atomicCAS(p, assumed = old, max(old, v)); while (old != assumed);
}

// The blocks take turns, and each adds to what the one before has left.
KERNEL relay(float* sums, volatile int* turn, int fault) {
  while (*turn != blockIdx.x) {}
  __threadfence();
  float before = fault ? __ldg(sums + blockIdx.x) : __ldcg(sums + blockIdx.x);  // take the baton
  sums[blockIdx.x + 1] = before + 1;  // pass the baton
  __threadfence();
  *turn = blockIdx.x + 1;
}

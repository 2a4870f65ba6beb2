// C = A x B^T through wgmma, fed by cp.async in a ring, with bugs that -DBUG=... plants in it.
//
// A is M x K and B is 16 x K, row-major, and C holds floats. One block runs, and each of its warpgroups owns
// 64 rows. A stage holds 64 of K for all the rows of B and then of A, under the 128-byte swizzle. One step's
// wgmmas are still running when the next step's are issued.
using half = unsigned short;  // only ever copied

enum Bug {
  NONE,
  UNDER_ALIGNED,
  WRONG_SWIZZLE,
  WRONG_STRIDE,
  STRIDE_PAST_THE_END,
  BASE_OFFSET,
  DESCRIPTOR_PER_WARP,
  NO_BARRIER,
  NO_PROXY_FENCE,
  PROXY_FENCE_BEFORE_WAIT,
  PROXY_FENCE_BY_ONE_THREAD,
  NO_WGMMA_FENCE,
  WRITES_AFTER_WGMMA_FENCE,
  NO_COMMIT,
  NO_LAST_WAIT,
  WAITS_FOR_TOO_FEW,
  REFILLS_EARLY,
  COPIES_NOT_WAITED_FOR,
  ONE_WARP_SKIPS
};
#ifndef BUG
#define BUG NONE
#endif

constexpr int N = 16, TILE_K = 64, ROW_BYTES = 2 * TILE_K, STAGES = 4;
constexpr int AHEAD = BUG == REFILLS_EARLY ? STAGES - 1 : STAGES - 2;

extern __shared__ __align__(BUG == UNDER_ALIGNED ? 512 : 1024) char shared[];

__device__ unsigned long long describe(unsigned address) {
  const unsigned long long swizzle = BUG == WRONG_SWIZZLE ? 0 : 1, base_offset = BUG == BASE_OFFSET;
  const unsigned long long stride = BUG == WRONG_STRIDE ? 0 : BUG == STRIDE_PAST_THE_END ? 16384 : 1024;
  return address >> 4 | stride >> 4 << 32 | base_offset << 49 | swizzle << 62;
}

__device__ void multiply(float (&d)[8], unsigned a, unsigned b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, %8, %9, 1, 1, 1, 0, 0;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
      : "l"(describe(a)), "l"(describe(b)));
}

// Stops the compiler from moving the sums' other uses across a fence or a wait.
__device__ void pin(float (&sums)[8]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

__device__ void fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

extern "C" __global__ void gemm(const half* a, const half* b, float* c, int k) {
  const int rows = N + blockDim.x / 2, steps = k / TILE_K, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  auto stage = [&](int step) -> unsigned {
    return __cvta_generic_to_shared(shared) + step % STAGES * rows * ROW_BYTES;
  };
  auto fetch = [&](int step) {
    for (int index = threadIdx.x; step < steps && index < rows * 8; index += blockDim.x) {
      const int row = index / 8, chunk = index % 8;
      const half* source = (row < N ? b + row * k : a + (row - N) * k) + step * TILE_K + 8 * chunk;
      const unsigned target = stage(step) + row * ROW_BYTES + 16 * (chunk ^ row % 8);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source));
    }
    asm volatile("cp.async.commit_group;");
  };

  float sums[8] = {};
  for (int step = 0; step < AHEAD; ++step) fetch(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if (BUG == PROXY_FENCE_BEFORE_WAIT) fence_proxy();
    asm volatile("cp.async.wait_group %0;" ::"n"(BUG == COPIES_NOT_WAITED_FOR ? AHEAD : AHEAD - 1));
    if (BUG != NO_PROXY_FENCE && BUG != PROXY_FENCE_BEFORE_WAIT &&
        (BUG != PROXY_FENCE_BY_ONE_THREAD || threadIdx.x == 0))
      fence_proxy();
    if (BUG != NO_BARRIER) __syncthreads();
    fetch(step + AHEAD);
    if (BUG == ONE_WARP_SKIPS && warp == 3) continue;

    pin(sums);
    if (BUG != NO_WGMMA_FENCE) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    if (BUG == WRITES_AFTER_WGMMA_FENCE) asm volatile("mov.f32 %0, 0f00000000;" : "=f"(sums[5]));
    const int first_row = BUG == DESCRIPTOR_PER_WARP ? warp % 2 * 8 : N + warp / 4 * 64;
#pragma unroll
    for (int offset = 0; offset < ROW_BYTES; offset += 32)
      multiply(sums, stage(step) + first_row * ROW_BYTES + offset, stage(step) + offset);
    if (BUG != NO_COMMIT) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(BUG == WAITS_FOR_TOO_FEW ? 2 : 1) : "memory");
    pin(sums);
  }
  if (BUG != NO_LAST_WAIT) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);

#pragma unroll
  for (int i = 0; i < 8; ++i)
    c[(16 * warp + lane / 4 + i / 2 % 2 * 8) * N + i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i];
}

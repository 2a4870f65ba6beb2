// C = A x B^T in half precision: a small pipelined GEMM, with bugs that -DBUG=... plants in it.
//
// A is M x K and B is N x K, row-major. A block of four warps owns a 64 x 64 tile of C, and each warp a
// quarter of it. Rows of A beyond M are filled with zeros.
#include <cuda_fp16.h>

enum Bug {
  NONE,
  NO_BARRIER,
  WAITS_FOR_TOO_FEW,
  REUSES_EARLY,
  READS_PAST_A,
  WRITES_PAST_C,
  SWAPS_OPERANDS,
  NO_SWIZZLE
};
#ifndef BUG
#define BUG NONE
#endif

constexpr int TILE = 64, TILE_K = 32, STAGES = 3, THREADS = 128, CHUNKS = TILE_K / 8;
constexpr int TILE_BYTES = TILE * TILE_K * 2, STAGE_BYTES = 2 * TILE_BYTES;

struct Problem {
  const half *a, *b;
  half* c;
  int m, n, k;
};

__device__ unsigned chunk_offset(int row, int chunk) {
  return (row * CHUNKS + (BUG == NO_SWIZZLE ? chunk : chunk ^ (row / 2 % CHUNKS))) * 16;
}

__device__ void copy_chunk(unsigned target, const half* source, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0));
#else
  *(uint4*)__cvta_shared_to_generic(target) = valid ? *(const uint4*)source : uint4{};
#endif
}

__device__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

template <int PENDING>
__device__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING));
#endif
}

__device__ void load_matrices(unsigned (&to)[4], unsigned address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address));
}

__device__ void multiply(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned a1 = a[BUG == SWAPS_OPERANDS ? 2 : 1], a2 = a[BUG == SWAPS_OPERANDS ? 1 : 2];
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
#endif
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a1), "r"(a2), "r"(a[3]), "r"(b0), "r"(b1));
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm(const __grid_constant__ Problem p) {
  extern __shared__ uint4 shared[];
  const unsigned base = __cvta_generic_to_shared(shared);
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 64 * 32,
            warp_column = threadIdx.x / 32 % 2 * 32;
  const int first_row = blockIdx.x * TILE, first_column = blockIdx.y * TILE, steps = p.k / TILE_K;

  auto fetch = [&](int step) {
    if (step < steps) {
      const unsigned stage = base + step % STAGES * STAGE_BYTES;
#pragma unroll
      for (int pass = 0; pass < TILE * CHUNKS / THREADS; ++pass) {
        const int index = pass * THREADS + threadIdx.x;
        const int row = index / CHUNKS, chunk = index % CHUNKS, k = step * TILE_K + chunk * 8;
        const unsigned target = stage + chunk_offset(row, chunk);
        copy_chunk(target, p.a + (first_row + row) * p.k + k, BUG == READS_PAST_A || first_row + row < p.m);
        copy_chunk(target + TILE_BYTES, p.b + (first_column + row) * p.k + k, true);
      }
    }
    commit_copies();
  };

  float sums[2][4][4] = {};
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if (BUG == REUSES_EARLY) fetch(step + STAGES - 1);
    wait_for_copies<BUG == WAITS_FOR_TOO_FEW || BUG == REUSES_EARLY ? STAGES - 1 : STAGES - 2>();
    if (BUG != NO_BARRIER) __syncthreads();
    if (BUG != REUSES_EARLY) fetch(step + STAGES - 1);

    const unsigned stage = base + step % STAGES * STAGE_BYTES;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
      unsigned a[2][4], b[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        load_matrices(a[i], stage + chunk_offset(warp_row + 16 * i + lane % 16, chunk + lane / 16));
        load_matrices(b[i],
                      stage + TILE_BYTES + chunk_offset(warp_column + 16 * i + lane % 16, chunk + lane / 16));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) multiply(sums[i][j], a[i], b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = first_row + warp_row + 8 * i + lane / 4;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* pair = &sums[i / 2][j][i % 2 * 2];
      half* target = p.c + row * p.n + first_column + warp_column + 8 * j + lane % 4 * 2;
      if (BUG == WRITES_PAST_C || row < p.m) *(half2*)target = __floats2half2_rn(pair[0], pair[1]);
    }
  }
}

// a · bᵀ for each head of two activations (heads.cuh). The output's pixels are a's rows, and each head's
// channels b's. A block computes 32 · ROWS pixels by 64 channels of one head.
#include "heads.cuh"

#include "config.cuh"  // ROWS, STAGES, SHARED_BYTES

constexpr int PIXELS = 32 * ROWS, SLABS = 2, STEP_CHUNKS = 4;
constexpr int STAGE_CHUNKS = (PIXELS + 32 * SLABS) * STEP_CHUNKS;
static_assert(fits(STAGES* STAGE_CHUNKS, SHARED_BYTES));

struct Params {
  Heads a, b;
  Chunk* output;
  int out_spacing, out_width;  // in chunks, the second for one head
  Divisor column_tiles;
};

// Without the bound of three blocks, ptxas spills on sm_8x to fit one more.
extern "C" __global__ void __launch_bounds__(THREADS, 3) matmul(const __grid_constant__ Params p) {
  extern __shared__ Chunk shared[];
  wait_for_previous_launch();
  const int head = blockIdx.y, image = blockIdx.z;
  const Division tile = divide(blockIdx.x, p.column_tiles);
  const int first_pixel = tile.quotient * PIXELS, first_slab = tile.remainder * SLABS;
  const Matrix a(p.a, image, head), b(p.b, image, head);

  using Operand = Tile<STEP_CHUNKS>;
  Accumulator<ROWS, SLABS> sums;
  pipeline<STAGES, STAGE_CHUNKS>(
      shared, 0, ceil_div(p.a.width, STEP_CHUNKS),
      [&](int step, Chunk* buffer, bool needed) {
        const Operand left{buffer};
        a.copy_to<PIXELS, false>(left, first_pixel, step * STEP_CHUNKS, needed);
        b.copy_to<32 * SLABS, true>(left.from_row(PIXELS), 32 * first_slab, step * STEP_CHUNKS, needed);
      },
      [&](int, Chunk* buffer, auto refill) {
        refill();
        multiply_by_transposed(sums, Operand{buffer}, Operand{buffer}.from_row(PIXELS));
      });

#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const int pixel = first_pixel + 8 * (ROWS * warp() + row) + own_row();
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int chunk = (first_slab + slab) * SLAB_CHUNKS + own_chunk();
      if (pixel >= p.a.length || chunk >= p.out_width) continue;
      p.output[(image * p.a.length + pixel) * p.out_spacing + head * p.out_width + chunk] =
          mark_overflow(rounded(sums.result(row, slab)));
    }
  }
}

// What matmul.cu computes, in fp32 on the CUDA cores. A block owns one chunk of a head's THREADS pixels.
#include "heads_fp32.cuh"

struct Params {
  Heads a, b;
  Chunk* output;
  int out_spacing, out_width;  // in chunks, the second for one head
  Divisor column_tiles;
};

extern "C" __global__ void __launch_bounds__(THREADS) matmul_fp32(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const auto [row_tile, chunk] = divide(blockIdx.x, p.column_tiles);
  const int image = blockIdx.z, head = blockIdx.y, pixel = row_tile * THREADS + threadIdx.x;
  if (pixel >= p.a.length) return;
  store<float>(p.output, (image * p.a.length + pixel) * p.out_spacing + head * p.out_width + chunk,
               products({p.a, image, head}, {p.b, image, head}, pixel, chunk), p.b.length - 8 * chunk);
}

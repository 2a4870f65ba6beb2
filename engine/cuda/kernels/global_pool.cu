// The maximum or the average of each channel over a whole image.
//
// A block owns LANES chunks of one image, and its threads take every SLICES-th pixel. The grid is (groups of
// chunks, images).
#include "vectors.cuh"

#include "config.cuh"  // MAX, LANES, SLICES, Input, Element

struct Params {
  const Chunk* input;
  Chunk* output;
  int pixels, pitch, spacing, output_spacing;
  Quantization input_quantization, quantization;
};

INLINE float combine(float a, float b) { return MAX ? maximum(a, b) : a + b; }

extern "C" __global__ void __launch_bounds__(LANES* SLICES) global_pool(const __grid_constant__ Params p) {
  static_assert(SLICES >= 8, "each of the block's channels needs a thread");
  __shared__ Vector partial[SLICES][LANES];
  wait_for_previous_launch();
  const int image = blockIdx.y, slice = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const int chunk = blockIdx.x * LANES + lane;

  Vector own = each([](int) { return MAX ? -infinity() : 0.0f; });
  if (chunk < p.pitch) {
#pragma unroll 4
    for (int pixel = slice; pixel < p.pixels; pixel += SLICES) {
      const Vector x =
          load<Input>(p.input, (image * p.pixels + pixel) * p.spacing + chunk, p.input_quantization);
      own = each([&](int i) { return combine(own[i], x[i]); });
    }
  }
  partial[slice][lane] = own;
  __syncthreads();

  const int c = threadIdx.x, channel = 8 * LANES * blockIdx.x + c;
  if (c >= 8 * LANES || channel >= 8 * p.pitch) return;
  float result = partial[0][c / 8][c % 8];
#pragma unroll
  for (int other = 1; other < SLICES; ++other) result = combine(result, partial[other][c / 8][c % 8]);
  store_channel<Element>(p.output, size_t(image) * 8 * p.output_spacing + channel,
                         MAX ? result : __fdividef(result, p.pixels), p.quantization);
}

// Each channel's mean and biased variance over all the rows of a batch, a row being one pixel of one image.
//
// It never sums raw squares, so a large mean causes no cancellation. A thread keeps a running mean and the
// squared distances from it (Welford). These summaries are merged in pairs (Chan, Golub and LeVeque), first
// in each block and then by the last block to finish. The order is fixed, so the result is deterministic.
//
// A block owns LANES chunks, and SLICES rows out of every SLICES * gridDim.x. The grid is (groups of rows,
// groups of chunks). The output is fp32, [image][mean, variance][channel], and the same for every image.
#include "vectors.cuh"

#include "config.cuh"  // LANES, SLICES

struct Params {
  const Chunk* input;
  const Chunk* restore;  // fp32 scales and shifts that undo the standardisation of `input`
  float* output;
  float* partials;     // [group of rows][count, mean, squares][channel]
  unsigned* arrivals;  // [group of chunks]
  int rows, images, channels, pitch;
};

struct Summary {
  float count, mean, squares;

  // At least one of the two must be non-empty.
  INLINE void merge(const Summary& other) {
    const float distance = other.mean - mean, share = __fdividef(other.count, count + other.count);
    mean += distance * share;
    squares += other.squares + distance * share * count * distance;
    count += other.count;
  }
};

extern "C" __global__ void __launch_bounds__(LANES* SLICES) moments(const __grid_constant__ Params p) {
  static_assert(SLICES >= 8, "each of the block's channels needs a thread");
  __shared__ Summary summaries[SLICES][8 * LANES];
  const int slice = threadIdx.x / LANES, lane = threadIdx.x % LANES, chunk = blockIdx.y * LANES + lane;

  float count = 0.0f;
  Vector mean = {}, squares = {};
  if (chunk < p.pitch) {
#pragma unroll 4
    for (int row = blockIdx.x * SLICES + slice; row < p.rows; row += gridDim.x * SLICES) {
      const Vector x = load<__half>(p.input, row * p.pitch + chunk), before = mean;
      const float share = __fdividef(1.0f, ++count);
      mean = each([&](int i) { return before[i] + (x[i] - before[i]) * share; });
      squares = each([&](int i) { return squares[i] + (x[i] - before[i]) * (x[i] - mean[i]); });
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) summaries[slice][8 * lane + i] = {count, mean[i], squares[i]};
  __syncthreads();

  // From here on, a thread owns one channel.
  const int width = 8 * p.pitch, channel = 8 * LANES * blockIdx.y + threadIdx.x;
  const bool owner = threadIdx.x < 8 * LANES && channel < width;
  const auto partial = [&](int block, int part) { return p.partials + (3 * block + part) * width + channel; };
  if (owner) {
    Summary sum = summaries[0][threadIdx.x];
    for (int other = 1; other < SLICES; ++other) sum.merge(summaries[other][threadIdx.x]);
    *partial(blockIdx.x, 0) = sum.count;
    *partial(blockIdx.x, 1) = sum.mean;
    *partial(blockIdx.x, 2) = sum.squares;
  }
  if (!last_to_arrive(p.arrivals + blockIdx.y, gridDim.x) || !owner) return;

  const auto of_block = [&](int block) {
    return Summary{__ldcg(partial(block, 0)), __ldcg(partial(block, 1)), __ldcg(partial(block, 2))};
  };
  Summary sum = of_block(0);
#pragma unroll 4
  for (int block = 1; block < gridDim.x; ++block) sum.merge(of_block(block));

  const float* restore = reinterpret_cast<const float*>(p.restore) + channel / 8 * 16 + channel % 8;
  const float scale = restore[0], shift = restore[8];
  const bool padding = channel >= p.channels;
  for (int image = 0; image < p.images; ++image) {
    p.output[2 * image * width + channel] = padding ? 0.0f : sum.mean * scale + shift;
    p.output[(2 * image + 1) * width + channel] =
        padding ? 0.0f : __fdividef(sum.squares, sum.count) * scale * scale;
  }
}

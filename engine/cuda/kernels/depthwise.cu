// output = activation(depthwise(x) + bias), and with MEANS also each channel's mean over the image, which is
// what a squeeze-excite gate starts from.
//
// A thread owns one chunk of a strip of LINES vertically adjacent pixels. Threads run along the channels and
// then across the image, so a warp's accesses are contiguous and its neighbouring columns come from L1. The
// grid is (groups of strips, groups of `p.chunks` chunks, images).
#include "epilogue.cuh"
#include "stencil.cuh"

#include "config.cuh"  // FILTER_HEIGHT, FILTER_WIDTH, STRIDE_Y, DILATION_Y, MULTIPLIER, LINES, MEANS, Activation

constexpr int MAX_THREADS = 128;

struct Params {
  Sweep input;
  const Chunk* weights;  // [tap][chunk]
  Output output;
  int out_height;
  Divisor out_width, chunks;
  int strips_per_block;
  __half* means;        // [image][channel]
  float* partial_sums;  // [image][block][channel]
  unsigned* arrivals;   // [image][group of chunks]
};

// Reduces the threads' totals to the means, within each block and then across blocks, in a fixed order.
INLINE void store_means(const Vector& total, const Params& p) {
  __shared__ Vector totals[MAX_THREADS];
  totals[threadIdx.x] = total;
  __syncthreads();

  const int channels = 8 * p.output.pitch, first = 8 * blockIdx.y * p.chunks.value;
  const int count = min(8 * p.chunks.value, channels - first);
  float* partial_sums = p.partial_sums + blockIdx.z * gridDim.x * channels + first;
  for (int c = threadIdx.x; c < count; c += blockDim.x) {
    float sum = 0.0f;
    for (int strip = 0; strip < p.strips_per_block; ++strip)
      sum += totals[strip * p.chunks.value + c / 8][c % 8];
    partial_sums[blockIdx.x * channels + c] = sum;
  }
  if (!last_to_arrive(p.arrivals + blockIdx.z * gridDim.y + blockIdx.y, gridDim.x)) return;
  for (int c = threadIdx.x; c < count; c += blockDim.x) {
    float sum = 0.0f;
    for (int block = 0; block < gridDim.x; ++block) sum += __ldcg(partial_sums + block * channels + c);
    p.means[blockIdx.z * channels + first + c] =
        __float2half(__fdividef(sum, p.out_height * p.out_width.value));
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS) depthwise(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const Sweep& in = p.input;
  const Output& out = p.output;
  const auto [strip, slot] = divide(threadIdx.x, p.chunks);
  const auto [band, x] = divide(blockIdx.x * p.strips_per_block + strip, p.out_width);
  const int image = blockIdx.z, chunk = blockIdx.y * p.chunks.value + slot, first_y = band * LINES;

  Vector total = {};
  if (first_y < p.out_height && chunk < out.pitch) {
    Vector sums[LINES];
#pragma unroll
    for (int line = 0; line < LINES; ++line) sums[line] = load_floats(out.bias, chunk);

    const int top = first_y * STRIDE_Y - in.pad_top, line_pitch = in.width * in.spacing;
    const int origin = (image * in.height + top) * line_pitch + chunk / MULTIPLIER;
    // With full unrolling, a wide filter's loads would all be hoisted and use too many registers.
    constexpr int UNROLL = FILTER_WIDTH <= 3 ? FILTER_WIDTH : 1;
#pragma unroll UNROLL
    for (int tap_x = 0; tap_x < FILTER_WIDTH; ++tap_x) {
      const int in_x = x * in.stride_x - in.pad_left + tap_x * in.dilation_x;
      const auto input = [&](int y) {
        const bool valid = within(in_x, in.width) & within(top + y, in.height);
        return repeat_channels<MULTIPLIER>(
            valid ? __ldg(in.pixels + (origin + y * line_pitch + in_x * in.spacing)) : Chunk{}, chunk);
      };
      const auto weight = [&](int tap_y) {
        return __ldg(p.weights + ((tap_y * FILTER_WIDTH + tap_x) * out.pitch + chunk));
      };
      add_filter_column<FILTER_HEIGHT, STRIDE_Y, DILATION_Y>(sums, input, weight);
    }

#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      if (first_y + line >= p.out_height) break;
      const Chunk y = Activation::finish(sums[line], out.epilogue, chunk);
      out.pixels[((image * p.out_height + first_y + line) * p.out_width.value + x) * out.spacing + chunk] = y;
      total = total + widen(y);
    }
  }
  if constexpr (MEANS) store_means(total, p);
}

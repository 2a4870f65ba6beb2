// The gradient of a depthwise convolution's filter, for each image: every tap sums gradient * input over the
// windows. The output is fp32, [image][tap][channel].
//
// A block owns LANES chunks of one tap of one image, and its threads take every SLICES-th window. Their fp32
// sums are added in a fixed order, so the result is the same on every run. The grid is (groups of chunks and
// in each the taps, images).
#include "stencil.cuh"

#include "config.cuh"  // MULTIPLIER, LANES, SLICES

struct Params {
  const Chunk* gradient;
  Sweep input;
  float* output;
  int windows, channels, pitch;
  Divisor taps, filter_width, out_width;
};

extern "C" __global__ void __launch_bounds__(LANES* SLICES)
    depthwise_filter_gradient(const __grid_constant__ Params p) {
  static_assert(SLICES >= 8, "each of the block's channels needs a thread");
  __shared__ Vector partial[SLICES][LANES];
  const Sweep& in = p.input;
  const auto [group, tap] = divide(blockIdx.x, p.taps);
  const auto [tap_y, tap_x] = divide(tap, p.filter_width);
  const int image = blockIdx.y, slice = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const int chunk = group * LANES + lane;

  Vector own = {};
  for (int window = slice; window < p.windows && chunk < p.pitch; window += SLICES) {
    const auto [out_y, out_x] = divide(window, p.out_width);
    const int y = out_y * in.stride_y - in.pad_top + tap_y * in.dilation_y;
    const int x = out_x * in.stride_x - in.pad_left + tap_x * in.dilation_x;
    if (!within(y, in.height) || !within(x, in.width)) continue;
    const int source = ((image * in.height + y) * in.width + x) * in.spacing + chunk / MULTIPLIER;
    const Vector seen = widen(repeat_channels<MULTIPLIER>(__ldg(in.pixels + source), chunk));
    const Vector dy = load<__half>(p.gradient, (image * p.windows + window) * p.pitch + chunk);
    own = each([&](int i) { return fmaf(dy[i], seen[i], own[i]); });
  }
  partial[slice][lane] = own;
  __syncthreads();

  const int c = threadIdx.x, channel = 8 * LANES * group + c;
  if (c >= 8 * LANES || channel >= 8 * p.pitch) return;
  float sum = 0.0f;
#pragma unroll
  for (int other = 0; other < SLICES; ++other) sum += partial[other][c / 8][c % 8];
  p.output[(image * p.taps.value + tap) * 8 * p.pitch + channel] = channel < p.channels ? sum : 0.0f;
}

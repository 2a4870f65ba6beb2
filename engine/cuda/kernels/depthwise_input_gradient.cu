// The gradient of a depthwise convolution's input, which is a transposed depthwise convolution: each pixel
// sums gradient * weight over the windows that covered it.
//
// A thread owns one chunk of the output and gathers its terms in fp32, so it needs no atomics and multiplies
// no inserted zeros. The convolution's output channel c read its input channel c / MULTIPLIER.
#include "vectors.cuh"

#include "config.cuh"  // MULTIPLIER

// The convolution's geometry along one axis.
struct Slide {
  int taps, padding, dilation, positions;
  Divisor stride, length;
};

struct Params {
  const Chunk* gradient;
  const Chunk* weights;  // [tap][chunk of the gradient]
  Chunk* output;
  Slide down, across;
  int count, channels, gradient_pitch;
  Divisor pitch;
};

// The output position whose `tap` reads input line or column `at`, or -1 if none does.
INLINE int window_with(int tap, int at, const Slide& slide) {
  const int start = at + slide.padding - tap * slide.dilation;
  if (start < 0) return -1;
  const auto [position, between] = divide(start, slide.stride);
  return between == 0 && position < slide.positions ? position : -1;
}

extern "C" __global__ void depthwise_input_gradient(const __grid_constant__ Params p) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.count) return;
  const auto [pixel, chunk] = divide(index, p.pitch);
  const auto [line, x] = divide(pixel, p.across.length);
  const auto [image, y] = divide(line, p.down.length);

  Vector sum = {};
#pragma unroll 1
  for (int tap_y = 0; tap_y < p.down.taps; ++tap_y) {
    const int from_y = window_with(tap_y, y, p.down);
    if (from_y < 0) continue;
#pragma unroll 1
    for (int tap_x = 0; tap_x < p.across.taps; ++tap_x) {
      const int from_x = window_with(tap_x, x, p.across);
      if (from_x < 0) continue;
      const int from = (image * p.down.positions + from_y) * p.across.positions + from_x;
#pragma unroll
      for (int part = 0; part < MULTIPLIER; ++part) {
        const int source = chunk * MULTIPLIER + part;
        if (source >= p.gradient_pitch) break;
        const Vector dy = load<__half>(p.gradient, from * p.gradient_pitch + source);
        const Vector w = load<__half>(p.weights, (tap_y * p.across.taps + tap_x) * p.gradient_pitch + source);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum[(8 * part + i) / MULTIPLIER] += dy[i] * w[i];
      }
    }
  }
  store<__half>(p.output, index, sum, p.channels - 8 * chunk);
}

// One pass of Pillow's 8-bit resize, to the bit: along the lines of every photo in a batch, or down the
// columns. Pillow's weights are fixed-point and it rounds to bytes between the passes, so integers reproduce
// it exactly. Only the pixels inside the crop are computed. A thread owns one of them; the grid is (pixels,
// photos).
#include "vectors.cuh"

#include "config.cuh"  // CHANNELS

constexpr int FRACTION_BITS = 22;

struct Pass {
  const unsigned char* input;
  unsigned char* output;
  const int* filters;  // for each output line or column: its first input, its number of taps, their weights
  int filter_pitch, in_width, out_height;
  Divisor out_width;
};

struct Params {
  const Pass* passes;
  int vertical;
};

extern "C" __global__ void resample(const __grid_constant__ Params p) {
  const Pass pass = p.passes[blockIdx.y];
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const auto [y, x] = divide(index, pass.out_width);
  if (y >= pass.out_height) return;

  const int* filter = pass.filters + (p.vertical ? y : x) * pass.filter_pitch;
  const int first = filter[0], taps = filter[1], spacing = (p.vertical ? pass.in_width : 1) * CHANNELS;
  const unsigned char* input =
      pass.input + (p.vertical ? first * pass.in_width + x : y * pass.in_width + first) * CHANNELS;

  int sums[CHANNELS] = {};
  for (int tap = 0; tap < taps; ++tap, input += spacing) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) sums[c] += input[c] * filter[2 + tap];
  }
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    pass.output[index * CHANNELS + c] =
        min(max((sums[c] + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS, 0), 255);
  }
}

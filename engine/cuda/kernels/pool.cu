// The maximum or the average over a sliding window. A thread owns one chunk of the output.
#include "vectors.cuh"

#include "config.cuh"  // MAX, WINDOW_WIDTH, Input, Element

struct Params {
  Sweep input;
  int window_height;
  // An average divides by the number of its taps that fall in this rectangle: the image, padded or not.
  int counted_top, counted_left, counted_height, counted_width;
  Chunk* output;
  int count, spacing;
  Divisor pitch, out_height, out_width;
  Quantization input_quantization, quantization;
};

extern "C" __global__ void pool(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const Sweep& in = p.input;
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.count) return;
  const auto [pixel, chunk] = divide(index, p.pitch);
  const auto [line, out_x] = divide(pixel, p.out_width);
  const auto [image, out_y] = divide(line, p.out_height);

  Vector result = each([](int) { return MAX ? -infinity() : 0.0f; });
  int taps = 0;
#pragma unroll 1
  for (int tap_y = 0; tap_y < p.window_height; ++tap_y) {
#pragma unroll 8
    for (int tap_x = 0; tap_x < WINDOW_WIDTH; ++tap_x) {
      const int y = out_y * in.stride_y - in.pad_top + tap_y * in.dilation_y;
      const int x = out_x * in.stride_x - in.pad_left + tap_x * in.dilation_x;
      taps += within(y - p.counted_top, p.counted_height) & within(x - p.counted_left, p.counted_width);
      // A tap in the padding loads a dummy pixel, because a branch would serialise the loads.
      const bool inside = within(y, in.height) & within(x, in.width);
      const int source = image * in.height * in.width + (inside ? y * in.width + x : 0);
      const Vector v = load<Input>(in.pixels, source * in.spacing + chunk, p.input_quantization);
      if (inside) result = each([&](int i) { return MAX ? maximum(result[i], v[i]) : result[i] + v[i]; });
    }
  }
  result = result * (MAX ? 1.0f : __fdividef(1.0f, taps));
  store<Element, /*MAY_OVERFLOW=*/sizeof(Input) != 2>(p.output, pixel * p.spacing + chunk, result, 8,
                                                      p.quantization);
}

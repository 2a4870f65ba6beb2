// Bilinear resizing of activations. A thread owns one chunk of the output.
#include "vectors.cuh"

#include "config.cuh"  // Element

struct Params {
  const Chunk* input;
  const float* coordinates;  // the clamped input coordinate of each output line, then of each column
  Chunk* output;
  int height, width, count, spacing, out_spacing;
  Divisor pitch, out_height, out_width;
};

extern "C" __global__ void interpolate(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.count) return;
  const auto [pixel, chunk] = divide(index, p.pitch);
  const auto [line, out_x] = divide(pixel, p.out_width);
  const auto [image, out_y] = divide(line, p.out_height);

  const float y = p.coordinates[out_y], x = p.coordinates[p.out_height.value + out_x];
  const int top = y, left = x;
  const auto corner = [&](int down, int across) {
    const int at =
        (image * p.height + min(top + down, p.height - 1)) * p.width + min(left + across, p.width - 1);
    return load<Element>(p.input, at * p.spacing + chunk);
  };
  const auto blend = [](const Vector& a, const Vector& b, float share) {
    return each([&](int i) { return a[i] + (b[i] - a[i]) * share; });
  };
  const Vector upper = blend(corner(0, 0), corner(0, 1), x - left),
               lower = blend(corner(1, 0), corner(1, 1), x - left);
  store<Element, /*MAY_OVERFLOW=*/false>(p.output, pixel * p.out_spacing + chunk,
                                         blend(upper, lower, y - top));
}

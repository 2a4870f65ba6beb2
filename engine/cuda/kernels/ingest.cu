// Converts a network's input to the activation layout. For a patch embedding, each patch becomes one pixel. A
// thread owns one chunk. Adjacent threads read adjacent input, so loads coalesce.
#include "inputs.cuh"

#include "config.cuh"  // BYTES, ROUNDED, PATCH_HEIGHT, PATCH_WIDTH, Element

constexpr unsigned PATCH = PATCH_HEIGHT * PATCH_WIDTH;

struct Params {
  Input input;
  Chunk* output;
  int count, in_width, spacing;
  Divisor image_chunks, pixels, pitch, width;  // of the output
};

extern "C" __global__ void ingest(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.count) return;
  const auto [image, place] = divide(index, p.image_chunks);
  const auto [outer, inner] = divide(place, PATCH > 1 ? p.pitch : p.pixels);
  const int pixel = PATCH > 1 ? outer : inner, chunk = PATCH > 1 ? inner : outer;
  const auto [y, x] = divide(pixel, p.width);
  const int corner = y * PATCH_HEIGHT * p.in_width + x * PATCH_WIDTH;
  const Vector values = each([&](int i) {
    const unsigned channel = 8 * chunk + i, tap = channel % PATCH;
    return read_input<BYTES, ROUNDED>(
        p.input, image, corner + tap / PATCH_WIDTH * p.in_width + tap % PATCH_WIDTH, channel / PATCH);
  });
  store<Element>(p.output, (image * p.pixels.value + pixel) * p.spacing + chunk, values, 8, p.input.rounding);
}

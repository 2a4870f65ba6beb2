// Converts a network's input to an activation. A thread owns one chunk; threads run along the pixels.
#include "inputs.cuh"

#include "config.cuh"  // BYTES, Element

struct Params {
  Input input;
  Chunk* output;
  int count;
  Divisor pixels, pitch;
};

extern "C" __global__ void ingest(const __grid_constant__ Params p) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.count) return;
  const auto [plane, pixel] = divide(index, p.pixels);
  const auto [image, chunk] = divide(plane, p.pitch);
  const Vector x = each([&](int i) { return read_input<BYTES>(p.input, image, pixel, 8 * chunk + i); });
  store<Element>(p.output, (image * p.pixels.value + pixel) * p.pitch.value + chunk, x);
}

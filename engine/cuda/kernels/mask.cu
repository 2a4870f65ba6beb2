// A segmentation mask, with a byte for each pixel: the argmax over its channels or, with LEVELS, its one
// probability quantised to that many levels. LANES threads share a pixel. An image's bytes are padded to a
// multiple of eight.
#include "epilogue.cuh"
#include "selection.cuh"

#include "config.cuh"  // Element, LANES, LEVELS, SIGMOID, INVALID_PIXEL

struct Params {
  const Chunk* input;
  unsigned char* output;
  int pixels, channels, spacing;
};

extern "C" __global__ void mask(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const int image = blockIdx.y, padded = 8 * ceil_div(p.pixels, 8);
  const int pixel = (blockIdx.x * blockDim.x + threadIdx.x) / LANES;
  const int source = image * p.pixels + min(pixel, p.pixels - 1);  // spare lanes still take part in shuffles
  const auto [score, channel] = best_channel<Element, LANES>(p.input, source * p.spacing, p.channels);
  const int byte = LEVELS ? int(ceilf(LEVELS * __saturatef(SIGMOID ? sigmoid(score) : score))) : channel;
  if (pixel < padded && threadIdx.x % LANES == 0)
    p.output[image * padded + pixel] = isnan(score) ? INVALID_PIXEL : byte;
}

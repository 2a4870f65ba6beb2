// The logits of instance masks in fp32, each only in a window around its box: at every pixel, the dot product
// of the mask's coefficients with the prototypes, which are [image][pixel][chunk].
//
// The output has the windows one after another, line by line. A thread owns one pixel, and the grid is
// (masks, groups of pixels in the largest window).
#include "vectors.cuh"

#include "config.cuh"  // Element

struct Window {
  int first_pixel;  // its top left corner, counted through all the images
  int width, pixels, first_output;
};

struct Params {
  const Chunk* prototypes;
  const Window* windows;
  const Chunk* coefficients;  // [mask][chunk] in fp32, with zeros for padding
  float* output;
  int width, pitch;
};

extern "C" __global__ void mask_logits(const __grid_constant__ Params p) {
  const int mask = blockIdx.x, index = blockIdx.y * blockDim.x + threadIdx.x;
  const Window window = p.windows[mask];
  if (index >= window.pixels) return;
  const int pixel = window.first_pixel + index / window.width * p.width + index % window.width;

  Vector sums{};
  for (int chunk = 0; chunk < p.pitch; ++chunk) {
    const Vector prototypes = load<Element>(p.prototypes, pixel * p.pitch + chunk);
    sums = sums + prototypes * load_floats(p.coefficients, mask * p.pitch + chunk);
  }
  float logit = 0.0f;
#pragma unroll
  for (int i = 0; i < 8; ++i) logit += sums[i];
  p.output[window.first_output + index] = logit;
}

// Broadcasts a constant tensor over the batch.
#include "vectors.cuh"

#include "config.cuh"  // Element

struct Params {
  const Chunk* image;
  Chunk* output;
  int chunks;  // of one image
};

extern "C" __global__ void constant(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < p.chunks) store<Element>(p.output, blockIdx.y * p.chunks + index, load_floats(p.image, index));
}

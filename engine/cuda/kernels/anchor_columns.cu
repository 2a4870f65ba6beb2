// The channels of chosen anchors, in fp32, from a value [image][anchor][chunk]: the keypoints, mask
// coefficients or angles of the boxes that the host has kept.
//
// The output is [pick][chunk]. A thread copies one chunk, and the grid is flat.
#include "vectors.cuh"

#include "config.cuh"  // Element

struct Params {
  const Chunk* input;
  const int* picks;  // image * anchors + anchor
  Chunk* output;
  Divisor pitch;
  int count;
};

extern "C" __global__ void anchor_columns(const __grid_constant__ Params p) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const auto [pick, chunk] = divide(index, p.pitch);
  if (pick >= p.count) return;
  store<float>(p.output, index, load<Element>(p.input, p.picks[pick] * p.pitch.value + chunk));
}

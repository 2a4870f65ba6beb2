// Every op that only moves values: reshape, transpose, concat, slice, pad, nearest resize. The host works
// out, once, where each element of an image comes from. A thread owns one element of the output, which is a
// whole chunk where the channels move in eights, and otherwise a single channel.
#include "vectors.cuh"

#include "config.cuh"  // Element

constexpr int SOURCE_SHIFT = 28;

struct Source {
  const void* data;
  int image_pitch;
};

struct Params {
  Source sources[8];
  const int* origins;  // source << SOURCE_SHIFT | index in its image, or negative for `fill`
  void* output;
  int count;  // in an image
  float fill;
};

extern "C" __global__ void gather(const __grid_constant__ Params p) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const size_t image = blockIdx.y;
  if (index >= p.count) return;

  Element element = bits_as<Element>(repeated(p.fill));
  if (const int origin = __ldg(p.origins + index); origin >= 0) {
    const Source& source = p.sources[origin >> SOURCE_SHIFT];
    const Element* elements = static_cast<const Element*>(source.data) + image * source.image_pitch;
    element = __ldg(elements + (origin & ((1 << SOURCE_SHIFT) - 1)));
  }
  static_cast<Element*>(p.output)[image * p.count + index] = element;
}

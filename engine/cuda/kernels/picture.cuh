// Shared by the kernels that decode and resize a batch of photos. Their grids are (work, photos). Each reads
// its sizes from its photo's header, so the host only has to copy the photo and assign its memory. They use
// grid-stride loops, so one CUDA graph serves many batches. Only jpeg_huffman needs a full-size grid.
//
// None uses programmatic dependent launch: its waiting blocks would occupy SMs that the other stream needs.
#pragma once
#include "ptx.cuh"

using Byte = unsigned char;

// `Header` in engine/pictures.py, which documents it. Pixels, a `Jpeg` or a region's `Source` follow.
struct Axis {
  int length, resized, corner, outputs;
  int start, reach, taps;
};

struct Header {
  int nbytes, scratch, decoder_scratch, scan_bytes;
  int channels, opencv, cubic, fill;
  Axis down, across;
};

// One photo's buffers in device memory.
struct Photo {
  const Header* picture;  // null past the batch's last
  Byte* scratch;
  Byte* crop;
  int* status;
};

struct Params {
  const Photo* photos;
  int step;  // for a kernel that is launched more than once
};

__device__ int clamp(int value, int low, int high) { return min(max(value, low), high); }

// Stores one of the pixels that resample.cu will read, in the model's channels. Grey is Pillow's.
__device__ void store_pixel(const Photo& photo, unsigned index, bool bgr, int red, int green, int blue) {
  Byte* pixel = photo.scratch + index * photo.picture->channels;
  if (photo.picture->channels == 1) {
    pixel[0] = (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;
  } else {
    pixel[0] = bgr ? blue : red, pixel[1] = green, pixel[2] = bgr ? red : blue;
  }
}

// Calls f(i) for each i below `count`, spread over the threads that the grid has for this photo.
template <class F>
INLINE void for_each_index(unsigned count, F f) {
#pragma unroll 1
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) f(i);
}

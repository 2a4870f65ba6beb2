// Cuts regions out of photos that this GPU has decoded and kept, and leaves their pixels for resample.cu,
// as the JPEG kernels do. A rectangle is copied. A quadrilateral is straightened as by OpenCV 5's cubic
// `warpPerspective`, with the photo's edge repeated. A thread owns one of the pixels that the crop reads.
#include "picture.cuh"

// Follows the header of a region's picture.
struct Source {
  const Byte* pixels;  // the upright photo: [height, width, 3], in RGB
  int height, width;
  int bgr;
  int warped;
  int left, top;        // of a rectangle
  float homography[9];  // of a quadrilateral: takes its pixel (x, y, 1) to the photo, from `left` and `top`
};

// Keys' kernel with a = -0.75, at the four pixels around a point that is `past` the second of them.
__device__ void cubic_weights(float past, float (&weights)[4]) {
  const float before = 1 - past;
  weights[0] = -0.75f * past * before * before;
  weights[1] = (1.25f * past - 2.25f) * past * past + 1;
  weights[2] = (1.25f * before - 2.25f) * before * before + 1;
  weights[3] = -0.75f * before * past * past;
}

INLINE void warp(const Source& source, int line, int column, int (&rgb)[3]) {
  const float* h = source.homography;
  const float depth = h[6] * column + h[7] * line + h[8];
  // The limits keep a degenerate quadrilateral's infinities and NaN from becoming addresses.
  const float x = fminf(fmaxf((h[0] * column + h[1] * line + h[2]) / depth, -1e6f), 1e6f);
  const float y = fminf(fmaxf((h[3] * column + h[4] * line + h[5]) / depth, -1e6f), 1e6f);
  const int first_x = source.left + int(floorf(x)) - 1, first_y = source.top + int(floorf(y)) - 1;
  float across[4], down[4], sums[3] = {};
  cubic_weights(x - floorf(x), across);
  cubic_weights(y - floorf(y), down);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Byte* row = source.pixels + clamp(first_y + i, 0, source.height - 1) * source.width * 3;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Byte* pixel = row + clamp(first_x + j, 0, source.width - 1) * 3;
#pragma unroll
      for (int c = 0; c < 3; ++c) sums[c] += down[i] * across[j] * pixel[c];
    }
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) rgb[c] = clamp(__float2int_rn(sums[c]), 0, 255);
}

INLINE void make_pixel(const Photo& photo, unsigned index) {
  const Header& header = *photo.picture;
  const Source& source = *reinterpret_cast<const Source*>(&header + 1);
  const int line = header.down.start + index / header.across.reach;
  const int column = header.across.start + index % header.across.reach;
  int rgb[3];
  if (source.warped) {
    warp(source, line, column, rgb);
  } else {
    const Byte* pixel = source.pixels + ((source.top + line) * source.width + source.left + column) * 3;
    rgb[0] = pixel[0], rgb[1] = pixel[1], rgb[2] = pixel[2];
  }
  store_pixel(photo, index, source.bgr, rgb[0], rgb[1], rgb[2]);
}

extern "C" __global__ void region(const __grid_constant__ Params p) {
  const Photo photo = p.photos[blockIdx.y];
  if (!photo.picture || photo.picture->scan_bytes || !photo.picture->decoder_scratch) return;
  for_each_index(photo.picture->down.reach * photo.picture->across.reach,
                 [&](unsigned i) { make_pixel(photo, i); });
}

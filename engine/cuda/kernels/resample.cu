// Pillow's 8-bit resize or OpenCV's bilinear one, bit for bit, in three launches: the filter weights, a
// horizontal pass over every photo in the batch, and a vertical pass. Both libraries use fixed-point weights,
// so integers reproduce them exactly. Between the passes a sample is 8 bits for Pillow, and 16 for OpenCV.
// Only the pixels inside the crop are computed. A thread owns one of them, or one filter.
//
// A filter is its first input, its number of taps, and their weights. One with no taps writes the padding
// colour, which the second pass leaves unchanged.
#include "picture.cuh"

#include "config.cuh"  // CHANNELS

enum Step { FILTERS, ACROSS, DOWN };

constexpr int PILLOW_BITS = 22;  // of a weight's fraction
constexpr int OPENCV_BITS = 11;

// A double that is rounded after every operation, as on the host. An FMA would change the result.
struct Real {
  double value;

  Real(double value) : value(value) {}
  friend Real operator+(Real a, Real b) { return __dadd_rn(a.value, b.value); }
  friend Real operator-(Real a, Real b) { return __dadd_rn(a.value, -b.value); }
  friend Real operator*(Real a, Real b) { return __dmul_rn(a.value, b.value); }
  friend Real operator/(Real a, Real b) { return __ddiv_rn(a.value, b.value); }
};

// The triangle, or Keys' kernel with a = -0.5.
__device__ Real weight_at(Real x, bool cubic) {
  if (!cubic) return x.value < 1 ? 1 - x : 0;
  if (x.value < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x.value < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

__device__ void pillow_filter(const Axis& axis, int output, bool cubic, int* filter) {
  const Real scale = Real(axis.length) / axis.resized, centre = (output + 0.5) * scale;
  const Real stretch = fmax(scale.value, 1.0);  // shrinking widens the filter, which is what antialiases
  const Real support = (cubic ? 2 : 1) * stretch, squeeze = 1 / stretch;
  const int first = max(int((centre - support + 0.5).value), 0);
  const int taps = min(int((centre + support + 0.5).value), axis.length) - first;
  const auto weight = [&](int tap) {
    return weight_at(fabs(((first + tap - centre + 0.5) * squeeze).value), cubic);
  };
  Real sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < taps; ++tap) sum = sum + weight(tap);
#pragma unroll 1
  for (int tap = 0; tap < taps; ++tap) {
    const Real fixed = weight(tap) / sum * (1 << PILLOW_BITS);
    filter[2 + tap] = int((fixed + (fixed.value < 0 ? -0.5 : 0.5)).value);
  }
  filter[0] = first - axis.start, filter[1] = taps;
}

// OpenCV always applies two weights. At an edge it has one tap, to which both apply.
__device__ void opencv_filter(const Axis& axis, int output, int* filter) {
  const Real scale = 1 / (Real(axis.resized) / axis.length);
  const float centre = ((output + 0.5) * scale - 0.5).value, before = floorf(centre), past = centre - before;
  const int first = clamp(before, 0, axis.length - 1), last = clamp(before + 1, 0, axis.length - 1);
  filter[0] = first - axis.start, filter[1] = last - first + 1;
  filter[2] = __float2int_rn((1 - past) * (1 << OPENCV_BITS));
  filter[3] = __float2int_rn(past * (1 << OPENCV_BITS));
}

// One output pixel, and its inputs.
struct Taps {
  const Byte* input;
  Byte* output;
  int first, spacing, index;  // in samples
  int count;
  const int* weights;
  int colour;

  int fill(int channel) const { return colour >> 8 * channel & 255; }
};

__device__ void pillow(const Taps& taps) {
  const Byte* input = taps.input + taps.first;
  int sums[CHANNELS] = {};
  for (int tap = 0; tap < taps.count; ++tap, input += taps.spacing) {
#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) sums[c] += input[c] * taps.weights[tap];
  }
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    const int rounded = (sums[c] + (1 << (PILLOW_BITS - 1))) >> PILLOW_BITS;
    taps.output[taps.index + c] = taps.count ? clamp(rounded, 0, 255) : taps.fill(c);
  }
}

// These two passes truncate low bits at the same points as OpenCV.
__device__ void opencv_across(const Taps& taps) {
  const Byte *left = taps.input + taps.first, *right = left + (taps.count - 1) * taps.spacing;
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    const int sum =
        taps.count ? left[c] * taps.weights[0] + right[c] * taps.weights[1] : taps.fill(c) << OPENCV_BITS;
    reinterpret_cast<unsigned short*>(taps.output)[taps.index + c] = sum >> 4;
  }
}

__device__ void opencv_down(const Taps& taps) {
  const unsigned short* upper = reinterpret_cast<const unsigned short*>(taps.input) + taps.first;
  const unsigned short* lower = upper + (taps.count - 1) * taps.spacing;
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    taps.output[taps.index + c] =
        taps.count ? ((upper[c] * taps.weights[0] >> 16) + (lower[c] * taps.weights[1] >> 16) + 2) >> 2
                   : taps.fill(c);
  }
}

// Makes one filter, or one pixel of a pass.
INLINE void make(const Photo& photo, int step, unsigned index) {
  const Header& header = *photo.picture;
  const Axis &down = header.down, &across = header.across;
  int* const down_filters = reinterpret_cast<int*>(photo.scratch + header.decoder_scratch);
  int* const across_filters = down_filters + down.outputs * (2 + down.taps);
  Byte* const halfway = reinterpret_cast<Byte*>(across_filters + across.outputs * (2 + across.taps));

  if (step == FILTERS) {
    const bool vertical = index < down.outputs;
    const Axis axis = vertical ? down : across;
    const int place = vertical ? index : index - down.outputs, output = axis.corner + place;
    int* filter = (vertical ? down_filters : across_filters) + place * (2 + axis.taps);
    if (output < 0 || output >= axis.resized) {
      filter[0] = filter[1] = 0;
    } else if (header.opencv) {
      opencv_filter(axis, output, filter);
    } else {
      pillow_filter(axis, output, header.cubic, filter);
    }
    return;
  }

  const bool vertical = step == DOWN;
  const int y = index / across.outputs, x = index - y * across.outputs;
  const int* filter = vertical ? down_filters + y * (2 + down.taps) : across_filters + x * (2 + across.taps);
  Taps taps = {halfway, photo.crop, 0, CHANNELS, int(index) * CHANNELS, filter[1], filter + 2, header.fill};
  if (vertical) {
    taps.first = (filter[0] * across.outputs + x) * CHANNELS, taps.spacing *= across.outputs;
  } else if (header.decoder_scratch) {  // a JPEG or a region, of which only what the crop reaches was made
    taps.input = photo.scratch, taps.output = halfway;
    taps.first = (y * across.reach + filter[0]) * CHANNELS;
  } else {
    taps.input = reinterpret_cast<const Byte*>(&header + 1), taps.output = halfway;
    taps.first = ((down.start + y) * across.length + across.start + filter[0]) * CHANNELS;
  }
  if (!header.opencv) {
    pillow(taps);
  } else if (vertical) {
    opencv_down(taps);
  } else {
    opencv_across(taps);
  }
}

extern "C" __global__ void resample(const __grid_constant__ Params p) {
  const Photo photo = p.photos[blockIdx.y];
  if (!photo.picture) return;
  const Axis &down = photo.picture->down, &across = photo.picture->across;
  const int lines = p.step == DOWN ? down.outputs : down.reach;
  const int count = p.step == FILTERS ? down.outputs + across.outputs : lines * across.outputs;
  for_each_index(count, [&](unsigned index) { make(photo, p.step, index); });
}

// Data movement that cannot be a view: reshape, transpose, concat, slice, pad, nearest resize. A thread owns
// one element of the output: a WHOLE chunk if channels move in groups of eight, and otherwise a single
// channel. It computes its source with the index maps of indexing.py. The grid is (elements, images).
#include "vectors.cuh"

#include "config.cuh"  // WHOLE, READS_BYTES, Element

// One axis of an index map. Each map's axes are listed innermost first, and its last adds the map's offset.
struct Axis {
  const int* lines;  // or null
  Divisor size;
  int stride, margin, inside, ends_map, offset;
};

// One of the concatenated inputs. Of every `Params::run` indices, it supplies `length`, from `first` on.
struct Source {
  const Chunk* data;
  Divisor pixels;
  int spacing, is_float, first, length;
  Quantization quantization;  // its scale is zero unless the input is uint8
};

struct Params {
  Axis axes[24];
  Source sources[8];
  int axis_count, source_count;
  Divisor run;
  Chunk* output;
  int pixels, channels, spacing;
  Divisor per_pixel;  // threads
  float fill;
  Quantization quantization;
};

// Maps an output index to an index in the concatenated inputs, or to -1 for padding.
INLINE int origin(int index, const Params& p) {
  int sum = 0;
#pragma unroll 1
  for (int i = 0; i < p.axis_count; ++i) {
    const Axis& axis = p.axes[i];
    const auto [rest, position] = divide(index, axis.size);
    const int line = axis.lines ? __ldg(axis.lines + position) : position;
    if (!within(line - axis.margin, axis.inside)) return -1;
    sum += line * axis.stride;
    index = rest;
    if (axis.ends_map) index = sum + axis.offset, sum = 0;
  }
  return index;
}

// Loads the chunk at an index in the concatenated inputs. Unless WHOLE, broadcasts that one value.
INLINE Vector read(int image, int index, const Params& p) {
  const auto [runs, within_run] = divide(index, p.run);
  int which = 0;
  while (which + 1 < p.source_count && within_run >= p.sources[which + 1].first) ++which;
  const Source& source = p.sources[which];
  const auto [channel, pixel] = divide(runs * source.length + within_run - source.first, source.pixels);
  const int chunk = (image * source.pixels.value + pixel) * source.spacing + channel / 8;
  if (READS_BYTES && source.quantization.scale) {
    if constexpr (WHOLE) return load<Byte>(source.data, chunk, source.quantization);
    const Byte byte = __ldg(reinterpret_cast<const Byte*>(source.data) + (8 * chunk + channel % 8));
    return each([&](int) { return (byte - source.quantization.zero_point) * source.quantization.scale; });
  }
  if constexpr (WHOLE)
    return source.is_float ? load<float>(source.data, chunk) : load<__half>(source.data, chunk);
  const int at = 8 * chunk + channel % 8;
  const float value = source.is_float ? __ldg(reinterpret_cast<const float*>(source.data) + at)
                                      : __half2float(reinterpret_cast<const __half*>(source.data)[at]);
  return each([&](int) { return value; });
}

extern "C" __global__ void gather(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const auto [pixel, slot] = divide(blockIdx.x * blockDim.x + threadIdx.x, p.per_pixel);
  if (pixel >= p.pixels) return;
  const int image = blockIdx.y, channel = WHOLE ? 8 * slot : slot;

  Vector x = {};
  if (channel < p.channels) {
    const int index = origin(channel * p.pixels + pixel, p);
    x = index < 0 ? each([&](int) { return p.fill; }) : read(image, index, p);
  }
  const int first = (image * p.pixels + pixel) * p.spacing;
  if constexpr (WHOLE) {
    store<Element>(p.output, first + slot, x, p.channels - channel, p.quantization);
  } else {
    store_channel<Element>(p.output, 8 * first + channel, x[0], p.quantization);
  }
}

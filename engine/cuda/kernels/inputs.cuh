// A network's input as the host sends it: [image][pixel][channel] bytes, which are normalised here, or
// [image][channel][pixel] floats, which are ready.
#pragma once
#include "vectors.cuh"

struct Input {
  const void* data;
  int channels, pixels;
  float scale[4], shift[4];
  Quantization rounding;  // for a model that quantises its input
};

// Returns zero for a negative `pixel`, or a channel that does not exist. It loads from a clamped address even
// then, because a branch around each load would serialise the thread's loads.
template <bool BYTES, bool ROUNDED>
INLINE float read_input(const Input& input, int image, int pixel, int channel) {
  const size_t first = size_t(image) * input.channels * input.pixels;
  const unsigned at = max(pixel, 0), plane = min(channel, input.channels - 1);
  float value;
  if constexpr (BYTES) {
    const float level =
        __ldg(static_cast<const unsigned char*>(input.data) + first + (at * input.channels + plane));
    value = level * input.scale[channel % 4] + input.shift[channel % 4];
  } else {
    value = __ldg(static_cast<const float*>(input.data) + first + (plane * input.pixels + at));
  }
  if constexpr (ROUNDED) value = requantize(value, input.rounding);
  return (pixel >= 0) & (channel < input.channels) ? value : 0.0f;
}

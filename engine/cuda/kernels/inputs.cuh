// A network's input as the host sends it: [image][pixel][channel] bytes, which are normalised here, or
// [image][channel][pixel] floats, which are ready.
#pragma once
#include "vectors.cuh"

struct Input {
  const void* data;
  int channels, pixels;
  float scale[4], shift[4];
};

template <bool BYTES>
INLINE float read_input(const Input& input, int image, int pixel, int channel) {
  if (channel >= input.channels) return 0.0f;
  if constexpr (BYTES) {
    const auto* bytes = static_cast<const unsigned char*>(input.data);
    const float level = __ldg(bytes + (size_t(image) * input.pixels + pixel) * input.channels + channel);
    return level * input.scale[channel % 4] + input.shift[channel % 4];
  } else {
    return __ldg(static_cast<const float*>(input.data) +
                 (size_t(image) * input.channels + channel) * input.pixels + pixel);
  }
}

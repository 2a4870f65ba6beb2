// The inner loop of a depthwise convolution, shared by depthwise.cu and inverted_residual.cu.
#pragma once
#include "vectors.cuh"

// Output channel c filters input channel c / MULTIPLIER, so all of an output chunk's inputs lie in one chunk.
template <int MULTIPLIER>
INLINE Chunk repeat_channels(Chunk x, int out_chunk) {
  if constexpr (MULTIPLIER == 1) return x;
  const auto channel = [&](int i) {
    const int source = (out_chunk % MULTIPLIER * 8 + i) / MULTIPLIER;
    const unsigned word = source < 2 ? x.x : source < 4 ? x.y : source < 6 ? x.z : x.w;
    return word >> (source % 2 * 16) & 0xffff;
  };
  const auto pair = [&](int i) { return channel(i) | channel(i + 1) << 16; };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Adds one column of the filter to a thread's LINES vertically adjacent outputs. Each input is loaded and
// widened once, and used by every output whose window covers it. input(y) is the chunk y rows below the first
// window's top; weight(tap) is the chunk of weights in the column's row `tap`.
template <int FILTER_HEIGHT, int STRIDE, int DILATION, int LINES, class Input, class Weight>
INLINE void add_filter_column(Vector (&sums)[LINES], Input input, Weight weight) {
  Vector weights[FILTER_HEIGHT];
#pragma unroll
  for (int tap = 0; tap < FILTER_HEIGHT; ++tap) weights[tap] = widen(weight(tap));
#pragma unroll
  for (int y = 0; y <= (LINES - 1) * STRIDE + (FILTER_HEIGHT - 1) * DILATION; ++y) {
    const Vector x = widen(input(y));  // the compiler drops the load of a row that no window covers
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      const int down = y - line * STRIDE, tap = down / DILATION;
      if (down >= 0 && down % DILATION == 0 && tap < FILTER_HEIGHT) {
        sums[line] = each([&](int i) { return fmaf(x[i], weights[tap][i], sums[line][i]); });
      }
    }
  }
}

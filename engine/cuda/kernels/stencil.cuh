// The arithmetic of a depthwise convolution, wherever its inputs lie.
#pragma once
#include "vectors.cuh"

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

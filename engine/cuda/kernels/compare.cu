// The largest difference between two activations, and the largest magnitude in the first, so that the tuner
// can check every candidate's whole output without copying it to the host. An actual NaN counts as an
// infinite difference, and a non-finite expected value is skipped. The gaps between a view's pixels must stay
// unwritten.
#include "vectors.cuh"

#include "config.cuh"  // Element

constexpr unsigned UNWRITTEN = 0xffffffff;

struct Params {
  const Chunk* expected;
  const Chunk* actual;
  unsigned* maxima;  // the difference, then the magnitude; non-negative floats order as their bits do
  int count;
};

extern "C" __global__ void compare(const __grid_constant__ Params p) {
  float maxima[2] = {};
#pragma unroll 1
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < p.count; index += gridDim.x * blockDim.x) {
    const Vector expected = load<Element>(p.expected, index), actual = load<Element>(p.actual, index);
    const int first = index * (sizeof(Element) / 2);
    if (sizeof(Element) > 1 && p.expected[first].x == UNWRITTEN && p.actual[first].x != UNWRITTEN) {
      maxima[0] = infinity();
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!isfinite(expected[i])) continue;
      maxima[0] = fmaxf(maxima[0], fminf(fabsf(actual[i] - expected[i]), infinity()));  // fminf drops a NaN
      maxima[1] = fmaxf(maxima[1], fabsf(expected[i]));
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      maxima[i] = fmaxf(maxima[i], __shfl_xor_sync(0xffffffff, maxima[i], distance));
    }
    if (threadIdx.x % 32 == 0) atomicMax(p.maxima + i, __float_as_uint(maxima[i]));
  }
}

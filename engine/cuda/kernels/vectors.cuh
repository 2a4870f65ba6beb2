// What every kernel needs. Activations are [image][pixel][chunk]: NHWC fp16, with the channels padded to
// whole chunks. A `pitch` is the number of chunks in a pixel. Padding channels may hold any finite value.
#pragma once
#include "ptx.cuh"

// A chunk's eight channels, widened to compute on.
struct Vector {
  float channels[8];

  INLINE float& operator[](int i) { return channels[i]; }
  INLINE float operator[](int i) const { return channels[i]; }
};

// The vector whose channel i is f(i).
template <class F>
INLINE Vector each(F f) {
  return {f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)};
}

INLINE Vector operator+(const Vector& a, const Vector& b) {
  return each([&](int i) { return a[i] + b[i]; });
}

INLINE Vector widen(Chunk chunk) {
  const float2 x = __half22float2(as_halves(chunk.x)), y = __half22float2(as_halves(chunk.y));
  const float2 z = __half22float2(as_halves(chunk.z)), w = __half22float2(as_halves(chunk.w));
  return {x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y};
}

INLINE Chunk narrow(const Vector& v) {
  const auto pair = [&](int i) { return as_word(__floats2half2_rn(v[i], v[i + 1])); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

INLINE Chunk repeated(float value) {
  return narrow(each([&](int) { return value; }));
}

template <bool LARGER>
INLINE Chunk extreme(Chunk a, Chunk b) {
  return {extreme_halves<LARGER>(a.x, b.x), extreme_halves<LARGER>(a.y, b.y),
          extreme_halves<LARGER>(a.z, b.z), extreme_halves<LARGER>(a.w, b.w)};
}

INLINE Chunk maximum(Chunk a, Chunk b) { return extreme<true>(a, b); }
INLINE Chunk minimum(Chunk a, Chunk b) { return extreme<false>(a, b); }

// The values for one chunk's channels, from a per-channel fp32 array such as a bias.
INLINE Vector load_floats(const Chunk* floats, int chunk) {
  const float4* values = reinterpret_cast<const float4*>(floats) + 2 * chunk;
  const float4 low = values[0], high = values[1];
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

INLINE float infinity() { return __int_as_float(0x7f800000); }

// 0 <= index < size, in one comparison.
INLINE bool within(int index, int size) { return unsigned(index) < unsigned(size); }

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// A GPU has no integer divider, so the host turns each divisor into a multiplication and a shift.
struct Divisor {
  int value;
  unsigned multiplier, shift;
};

struct Division {
  int quotient, remainder;
};

INLINE Division divide(int n, const Divisor& by) {  // for n >= 0
  const int quotient = (__umulhi(n, by.multiplier) + n) >> by.shift;
  return {quotient, n - quotient * by.value};
}

// The image that a window slides over, and how it slides.
struct Sweep {
  const Chunk* pixels;
  int height, width, pitch;
  int stride_y, stride_x, pad_top, pad_left, dilation_y, dilation_x;
};

// Called by all threads of `blocks` blocks that have each written a partial result. True in the last block to
// arrive, which may then read them all (past L1, with __ldcg). The counter is zero before and afterwards.
INLINE bool last_to_arrive(unsigned* counter, unsigned blocks) {
  __threadfence();
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Types and loads that every kernel uses. Activations are [image][pixel][chunk]: NHWC in fp16, fp32 or uint8,
// with the channels padded to whole chunks of eight. A `pitch` is the number of chunks in a pixel, and a
// `spacing` is the stride between pixels, which is larger in a view of some of a buffer's channels. Padding
// channels may hold any finite value. kernels/__init__.py lists the other terms.
//
// A value that overflows fp16 is stored as NaN, which every later op propagates to the image's output. An
// infinity would not do: a later clip, sigmoid or division would turn it into a plausible number. uint8
// cannot hold NaN, so quantised graphs use overflow_flags.py.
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

INLINE Vector operator*(const Vector& a, const Vector& b) {
  return each([&](int i) { return a[i] * b[i]; });
}

INLINE Vector operator*(const Vector& a, float scale) {
  return each([&](int i) { return a[i] * scale; });
}

INLINE void add_scaled(Vector& sum, float scale, const Vector& x) {
  sum = each([&](int i) { return fmaf(scale, x[i], sum[i]); });
}

INLINE Vector widen(Chunk chunk) {
  const float2 x = __half22float2(as_halves(chunk.x)), y = __half22float2(as_halves(chunk.y));
  const float2 z = __half22float2(as_halves(chunk.z)), w = __half22float2(as_halves(chunk.w));
  return {x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y};
}

// Only for values that cannot overflow, such as an average, or that go on to `mark_overflow`.
INLINE Chunk rounded(const Vector& v) {
  const auto pair = [&](int i) { return as_word(__floats2half2_rn(v[i], v[i + 1])); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Turns infinity into NaN and leaves other values unchanged, in one instruction for two channels.
INLINE __half2 mark_overflow(__half2 x) { return __hfma2(x, as_halves(0), x); }

INLINE Chunk mark_overflow(Chunk x) {
  const auto pair = [](unsigned word) { return as_word(mark_overflow(as_halves(word))); };
  return {pair(x.x), pair(x.y), pair(x.z), pair(x.w)};
}

// Rounds to fp16, with NaN for an overflow. It is slower than mark_overflow(rounded(v)), but keeps a value
// that is infinite in fp32 too, such as log(0).
INLINE Chunk narrow(const Vector& v) {
  const auto overflows = [](float x) { return fabsf(x) >= 65520.0f && isfinite(x); };
  return rounded(each([&](int i) { return overflows(v[i]) ? __int_as_float(0x7fffffff) : v[i]; }));
}

INLINE Chunk repeated(float value) {
  return rounded(each([&](int) { return value; }));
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

// Eight channels of a quantised activation.
using Bytes = uint2;

// A byte stands for (byte - zero_point) · scale. Kernels ignore this for values of any other type.
struct Quantization {
  float scale, inverse_scale, zero_point;
  float factor, even_offset;  // these and `flipped_bits` are for quantize_quickly
  unsigned flipped_bits;
};

// x / scale, rounded to the nearest integer with ties to even. Adding 1.5 · 2²³ leaves no bits for a
// fraction, and is several times as fast as a conversion. It is inexact only far beyond a byte's range.
INLINE float steps_from_zero(float x, const Quantization& q) {
  constexpr float NO_FRACTION = 12582912.0f;
  return fmaf(x, q.inverse_scale, NO_FRACTION) - NO_FRACTION;
}

// Rounds each channel to an integer, and clips it to 0 to 255.
INLINE Bytes nearest_bytes(const Vector& v) {
  const auto at = [&](int i) { return __float2int_rn(v[i]); };
  return {pack_bytes(at(0), at(1), at(2), at(3)), pack_bytes(at(4), at(5), at(6), at(7))};
}

INLINE Bytes quantize(const Vector& v, const Quantization& q) {
  return nearest_bytes(each([&](int i) { return steps_from_zero(v[i], q) + q.zero_point; }));
}

// `quantize` in about half the instructions, by adding the zero point before rounding. Only an even offset
// leaves ties rounding to an even step. So for an odd zero point this computes 255 - byte, whose offset is
// even, and flips its bits.
INLINE Bytes quantize_quickly(const Vector& v, const Quantization& q) {
  const Bytes bytes = nearest_bytes(each([&](int i) { return fmaf(v[i], q.factor, q.even_offset); }));
  return {bytes.x ^ q.flipped_bits, bytes.y ^ q.flipped_bits};
}

// A byte in the lowest bits of the float 2²³ adds its value to that, so no conversion is needed.
INLINE Vector widen(Bytes bytes, const Quantization& q) {
  constexpr float OFFSET = 8388608.0f;
  return each([&](int i) {
    const unsigned bits = __byte_perm(i < 4 ? bytes.x : bytes.y, __float_as_uint(OFFSET), 0x7440 + i % 4);
    return (__uint_as_float(bits) - (OFFSET + q.zero_point)) * q.scale;
  });
}

INLINE Vector widen(Chunk chunk, const Quantization&) { return widen(chunk); }
INLINE Vector widen(const Vector& v, const Quantization&) { return v; }

// The element type of an operand that does not exist.
struct Nothing {};
INLINE Vector widen(Nothing, const Quantization&) { return {}; }

// Stored<Element> is the type that holds eight channels of type Element.
Nothing stored_form(Nothing);
Bytes stored_form(Byte);
Chunk stored_form(__half);
Vector stored_form(float);
template <class Element>
using Stored = decltype(stored_form(Element()));

INLINE Nothing load_stored(const Nothing*) { return {}; }
INLINE Bytes load_stored(const Bytes* from) { return __ldg(from); }
INLINE Chunk load_stored(const Chunk* from) { return __ldg(from); }
INLINE Vector load_stored(const Vector* from) { return *from; }

// A chunk of an activation whose channels are of type Element: Byte, __half, float or int.
template <class Element>
INLINE Vector load(const Chunk* chunks, int index, const Quantization& q = {1, 1, 0}) {
  if constexpr (sizeof(Element) == 1) {
    return widen(__ldg(reinterpret_cast<const Bytes*>(chunks) + index), q);
  } else if constexpr (sizeof(Element) == 2) {
    return widen(__ldg(chunks + index));
  } else {
    const Chunk low = __ldg(chunks + 2 * index), high = __ldg(chunks + 2 * index + 1);
    const unsigned words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    return each([&](int i) { return float(bits_as<Element>(words[i])); });
  }
}

// Stores the first `channels` of a chunk as Elements, and zeros for its padding.
template <class Element, bool MAY_OVERFLOW = true>
INLINE void store(Chunk* chunks, int index, const Vector& v, int channels = 8,
                  const Quantization& q = {1, 1, 0}) {
  const Vector x = each([&](int i) { return i < channels ? v[i] : 0.0f; });
  if constexpr (sizeof(Element) == 1) {
    reinterpret_cast<Bytes*>(chunks)[index] = quantize(x, q);
  } else if constexpr (sizeof(Element) == 2) {
    chunks[index] = MAY_OVERFLOW ? narrow(x) : rounded(x);
  } else {
    const auto word = [&](int i) { return bits_as<unsigned>(Element(x[i])); };
    chunks[2 * index] = {word(0), word(1), word(2), word(3)};
    chunks[2 * index + 1] = {word(4), word(5), word(6), word(7)};
  }
}

// Stores one channel, for a kernel whose threads do not own whole chunks.
template <class Element>
INLINE void store_channel(Chunk* chunks, size_t index, float x, const Quantization& q = {1, 1, 0}) {
  if constexpr (sizeof(Element) == 1) {
    reinterpret_cast<Byte*>(chunks)[index] = quantize({x}, q).x;
  } else if constexpr (sizeof(Element) == 2) {
    reinterpret_cast<unsigned short*>(chunks)[index] = narrow({x}).x;
  } else {
    reinterpret_cast<Element*>(chunks)[index] = x;
  }
}

// Rounds to eight bits and back, for a value that stays a float. A NaN stays one.
INLINE float requantize(float x, const Quantization& q) {
  return minimum(maximum(steps_from_zero(x, q), -q.zero_point), 255.0f - q.zero_point) * q.scale;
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

// The whole grid prefetches constants to L2, so that they load from DRAM while the previous launch finishes.
INLINE void prefetch_together(const Chunk* chunks, int count) {
  constexpr int LINE = 128 / sizeof(Chunk), MOST = (16 << 20) / sizeof(Chunk);  // more might not stay in L2
  if (!LAUNCHES_OVERLAP || count > MOST) return;
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
#pragma unroll 1
  for (size_t i = size_t(threadIdx.x) * blocks + block; i * LINE < count; i += size_t(blocks) * blockDim.x) {
    prefetch_to_l2(chunks + i * LINE);
  }
}

// A convolution's or pool's input, with its stride, padding and dilation.
struct Sweep {
  const Chunk* pixels;
  int height, width, pitch, spacing;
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

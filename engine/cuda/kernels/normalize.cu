// Layer norm or softmax over each pixel's channels. LANES threads of a warp share a pixel, and make three
// passes: for the mean or maximum, for the variance or sum, and to write. Each keeps its HELD chunks in
// registers. A pixel that is too wide for that, with HELD = 0, is read again from L1.
#include "vectors.cuh"

enum class Kind { LayerNorm, Softmax, LogSoftmax };

#include "config.cuh"  // KIND, LANES, HELD, PADDED, Input, Element

struct Params {
  const Chunk* input;
  Chunk* output;
  const Chunk* affine;  // fp32: for each chunk, eight scales and then eight shifts
  int rows, channels, pitch, spacing, out_spacing;
  float epsilon;
};

// A thread's share of a pixel.
struct Share {
  const Params& p;
  int first;  // the pixel's first chunk
  Vector held[HELD ? HELD : 1];

  INLINE Share(const Params& p, int first) : p(p), first(first) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      held[i] = load<Input>(p.input, first + min(i * LANES + int(threadIdx.x % LANES), p.pitch - 1));
    }
  }

  template <class F>
  INLINE void for_each_chunk(F f) const {
    if constexpr (HELD > 0) {
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        if (const int chunk = i * LANES + threadIdx.x % LANES; chunk < p.pitch) f(chunk, held[i]);
      }
    } else {
#pragma unroll 1
      for (int chunk = threadIdx.x % LANES; chunk < p.pitch; chunk += LANES)
        f(chunk, load<Input>(p.input, first + chunk));
    }
  }

  // Folds term(x) of all of the pixel's channels with `combine`, and gives every lane the result.
  template <class Term, class Combine>
  INLINE float fold(float result, Term term, Combine combine) const {
    for_each_chunk([&](int chunk, const Vector& x) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!PADDED || 8 * chunk + i < p.channels) result = combine(result, term(x[i]));
      }
    });
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
      result = combine(result, __shfl_xor_sync(0xffffffff, result, distance));
    }
    return result;
  }
};

extern "C" __global__ void normalize(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const int row = blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES;
  const Share share(p, min(row, p.rows - 1) * p.spacing);  // spare lanes still take part in shuffles
  const auto same = [](float x) { return x; };
  const auto add = [](float a, float b) { return a + b; };

  float centre, spread;
  if constexpr (KIND == Kind::LayerNorm) {
    centre = __fdividef(share.fold(0.0f, same, add), p.channels);
    spread = share.fold(0.0f, [&](float x) { return (x - centre) * (x - centre); }, add);
  } else {
    centre = share.fold(-infinity(), same, [](float a, float b) { return maximum(a, b); });
    spread = share.fold(0.0f, [&](float x) { return __expf(x - centre); }, add);
  }
  if (row >= p.rows) return;

  share.for_each_chunk([&](int chunk, const Vector& x) {
    Vector y;
    if constexpr (KIND == Kind::LayerNorm) {
      const float gain = rsqrtf(__fdividef(spread, p.channels) + p.epsilon);
      const Vector scale = load_floats(p.affine, 2 * chunk), shift = load_floats(p.affine, 2 * chunk + 1);
      y = each([&](int i) { return (x[i] - centre) * gain * scale[i] + shift[i]; });
    } else if constexpr (KIND == Kind::Softmax) {
      y = each([&](int i) { return __fdividef(__expf(x[i] - centre), spread); });
    } else {
      y = each([&](int i) { return x[i] - centre - logf(spread); });
    }
    store<Element>(p.output, row * p.out_spacing + chunk, y, PADDED ? p.channels - 8 * chunk : 8);
  });
}

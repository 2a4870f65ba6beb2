// Layer norm or softmax over each pixel's channels. LANES threads of a warp share a pixel, and read it three
// times: for its centre, for its spread, and to write it. The second and third reads hit L1.
#include "vectors.cuh"

enum class Kind { LayerNorm, Softmax, LogSoftmax };

#include "config.cuh"  // KIND, LANES, Input, Element

struct Params {
  const Chunk* input;
  Chunk* output;
  const Chunk* affine;  // fp32: for each chunk, eight scales and then eight shifts
  int rows, channels, pitch, spacing, out_spacing;
  float epsilon;
};

// Folds term(x) of all of a pixel's channels with `combine`, and gives every lane the result.
template <class Term, class Combine>
INLINE float fold(int pixel, const Params& p, float result, Term term, Combine combine) {
#pragma unroll 1
  for (int chunk = threadIdx.x % LANES; chunk < p.pitch; chunk += LANES) {
    const Vector x = load<Input>(p.input, pixel + chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (8 * chunk + i < p.channels) result = combine(result, term(x[i]));
    }
  }
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    result = combine(result, __shfl_xor_sync(0xffffffff, result, distance));
  }
  return result;
}

extern "C" __global__ void normalize(const __grid_constant__ Params p) {
  const int row = blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES;
  const int pixel = min(row, p.rows - 1) * p.spacing;  // spare lanes still take part in shuffles
  const auto same = [](float x) { return x; };
  const auto add = [](float a, float b) { return a + b; };

  float centre, spread;
  if constexpr (KIND == Kind::LayerNorm) {
    centre = __fdividef(fold(pixel, p, 0.0f, same, add), p.channels);
    spread = fold(pixel, p, 0.0f, [&](float x) { return (x - centre) * (x - centre); }, add);
  } else {
    centre = fold(pixel, p, -infinity(), same, [](float a, float b) { return maximum(a, b); });
    spread = fold(pixel, p, 0.0f, [&](float x) { return __expf(x - centre); }, add);
  }
  if (row >= p.rows) return;

#pragma unroll 1
  for (int chunk = threadIdx.x % LANES; chunk < p.pitch; chunk += LANES) {
    const Vector x = load<Input>(p.input, pixel + chunk);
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
    store<Element>(p.output, row * p.out_spacing + chunk, y, p.channels - 8 * chunk);
  }
}

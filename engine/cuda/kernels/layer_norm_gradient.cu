// The gradient of a layer norm's input. With n = (x - mean(x)) / std(x) and g = gradient * scale, it is (g -
// mean(g) - n * mean(g * n)) / std(x), where each mean is over one pixel's channels.
//
// LANES threads of a warp share a pixel, as in normalize.cu.
#include "vectors.cuh"

#include "config.cuh"  // LANES

struct Params {
  const Chunk* gradient;
  const Chunk* input;
  const Chunk* scale;  // fp32
  Chunk* output;
  int rows, channels, pitch;
  float epsilon;
};

INLINE Vector scaled_gradient(const Params& p, int pixel, int chunk) {
  const Vector dy = load<__half>(p.gradient, pixel + chunk), scale = load_floats(p.scale, chunk);
  return each([&](int i) { return dy[i] * scale[i]; });
}

// Gives every lane the mean of term(x, g) over a pixel's channels.
template <class Term>
INLINE float mean(const Params& p, int pixel, Term term) {
  float sum = 0.0f;
#pragma unroll 1
  for (int chunk = threadIdx.x % LANES; chunk < p.pitch; chunk += LANES) {
    const Vector x = load<__half>(p.input, pixel + chunk), g = scaled_gradient(p, pixel, chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (8 * chunk + i < p.channels) sum += term(x[i], g[i]);
    }
  }
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(0xffffffff, sum, distance);
  }
  return __fdividef(sum, p.channels);
}

extern "C" __global__ void layer_norm_gradient(const __grid_constant__ Params p) {
  const int row = blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES;
  const int pixel = min(row, p.rows - 1) * p.pitch;  // spare lanes still take part in shuffles

  const float centre = mean(p, pixel, [](float x, float) { return x; });
  const float variance = mean(p, pixel, [&](float x, float) { return (x - centre) * (x - centre); });
  const float gain = rsqrtf(variance + p.epsilon);
  const float offset = mean(p, pixel, [](float, float g) { return g; });
  const float along = mean(p, pixel, [&](float x, float g) { return g * (x - centre) * gain; });
  if (row >= p.rows) return;

#pragma unroll 1
  for (int chunk = threadIdx.x % LANES; chunk < p.pitch; chunk += LANES) {
    const Vector x = load<__half>(p.input, pixel + chunk), g = scaled_gradient(p, pixel, chunk);
    const Vector dx = each([&](int i) { return (g[i] - offset - (x[i] - centre) * gain * along) * gain; });
    store<__half>(p.output, pixel + chunk, dx, p.channels - 8 * chunk);
  }
}

// output = gradient * f'(x), for an activation f. A thread owns one chunk.
#include "epilogue.cuh"

#include "config.cuh"  // FUNCTION

struct Params {
  const Chunk* gradient;
  const Chunk* input;
  Chunk* output;
  float alpha, beta;
  int count, channels;
  Divisor pitch;
};

INLINE float between(float low, float x, float high) { return low < x && x < high ? 1.0f : 0.0f; }

// From Hardswish on, f(x) = x * gate(x), whose derivative is gate(x) + x * gate'(x).
template <Function F>
INLINE float slope(float x, float alpha, float beta) {
  if constexpr (F == Function::ReLU) return x > 0.0f ? 1.0f : 0.0f;
  if constexpr (F == Function::Clip) return between(alpha, x, beta);
  if constexpr (F == Function::LeakyReLU) return x > 0.0f ? 1.0f : alpha;
  if constexpr (F == Function::Sigmoid) return sigmoid(x) * sigmoid(-x);
  if constexpr (F == Function::Tanh) return 4.0f * sigmoid(2.0f * x) * sigmoid(-2.0f * x);
  if constexpr (F == Function::Hardsigmoid) return alpha * between(0.0f, alpha * x + beta, 1.0f);
  if constexpr (F == Function::Hardswish)
    return x <= -3.0f ? 0.0f : x < 3.0f ? x * (1.0f / 3.0f) + 0.5f : 1.0f;
  if constexpr (F == Function::SiLU) return sigmoid(x) * (1.0f + x * sigmoid(-x));
  if constexpr (F == Function::GELU) {
    return 0.5f * (1.0f + erff(x * 0.70710678f)) + x * 0.39894228f * __expf(-0.5f * x * x);
  }
  if constexpr (F == Function::GELUTanh) {
    const float u = 1.59576912f * (x + 0.044715f * x * x * x);
    return sigmoid(u) * (1.0f + x * sigmoid(-u) * 1.59576912f * (1.0f + 3.0f * 0.044715f * x * x));
  }
  if constexpr (F == Function::Mish) {
    const float gate = tanhf(softplus(x));
    return gate + x * (1.0f - gate * gate) * sigmoid(x);
  }
}

extern "C" __global__ void activation_gradient(const __grid_constant__ Params p) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.count) return;
  const Vector dy = load<__half>(p.gradient, index), x = load<__half>(p.input, index);
  // Keep a NaN from the forward pass. A comparison would turn it into a plausible derivative.
  const Vector dx =
      each([&](int i) { return isnan(x[i]) ? x[i] : dy[i] * slope<FUNCTION>(x[i], p.alpha, p.beta); });
  store<__half>(p.output, index, dx, p.channels - 8 * divide(index, p.pitch).remainder);
}

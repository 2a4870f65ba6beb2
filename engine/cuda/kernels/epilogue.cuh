// The elementwise functions that run on a result while it is still in registers. Which functions is fixed at
// compile time, as a Chain; their constants arrive at run time.
#pragma once
#include "vectors.cuh"

enum class Function {
  Affine,
  Residual,  // adds the residual here, rather than before the first step
  Quantize,
  ReLU,
  Clip,
  WideClip,  // a Clip with a bound beyond fp16's range
  LeakyReLU,
  ELU,
  Sigmoid,
  Hardsigmoid,
  Hardswish,
  SiLU,
  GELU,
  GELUTanh,
  Tanh,
  Softplus,
  Mish,
  Erf,
  Exp,
  Log,
  Sqrt,
  Abs,
  Sin,
  Cos,
};

struct Constants {
  float alpha, beta;
  const Chunk* affine;  // fp32: for each chunk, eight scales and then eight shifts
  Quantization quantization;
};

struct Epilogue {
  Constants steps[6];
};

INLINE float clip(float x, float low, float high) { return minimum(maximum(x, low), high); }
INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
INLINE float softplus(float x) { return maximum(x, 0.0f) + log1pf(__expf(-fabsf(x))); }

// Reduces an angle to [-π, π], outside which the hardware's sine is inaccurate. 2π is split into two floats.
INLINE float principal_angle(float x) {
  const float turns = rintf(x * 0.159154943f);
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
}

template <Function F>
INLINE float evaluate(float x, float alpha, float beta) {
  if constexpr (F == Function::ReLU) return maximum(x, 0.0f);
  if constexpr (F == Function::Clip || F == Function::WideClip) return clip(x, alpha, beta);
  if constexpr (F == Function::LeakyReLU) return x < 0.0f ? alpha * x : x;
  if constexpr (F == Function::ELU) return x < 0.0f ? alpha * expm1f(x) : x;
  if constexpr (F == Function::Sigmoid) return sigmoid(x);
  if constexpr (F == Function::Hardsigmoid) return clip(alpha * x + beta, 0.0f, 1.0f);
  if constexpr (F == Function::Hardswish) return x * __saturatef(x * (1.0f / 6.0f) + 0.5f);
  if constexpr (F == Function::SiLU) return x * sigmoid(x);
  if constexpr (F == Function::GELU) return 0.5f * x * (1.0f + erff(x * 0.70710678f));
  // (1 + tanh(u)) / 2 = sigmoid(2u)
  if constexpr (F == Function::GELUTanh) return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
  if constexpr (F == Function::Tanh) return tanhf(x);
  if constexpr (F == Function::Softplus) return softplus(x);
  if constexpr (F == Function::Mish) return x * tanhf(softplus(x));
  if constexpr (F == Function::Erf) return erff(x);
  if constexpr (F == Function::Exp) return __expf(x);
  if constexpr (F == Function::Log) return logf(x);
  if constexpr (F == Function::Sqrt) return sqrtf(x);
  if constexpr (F == Function::Abs) return fabsf(x);
  if constexpr (F == Function::Sin) return __sinf(principal_angle(x));
  if constexpr (F == Function::Cos) return __cosf(principal_angle(x));
}

// A cheaper `evaluate`, which is accurate enough for a result that is about to be rounded to fp16.
template <Function F>
INLINE float approximate(float x, float alpha, float beta) {
  // x · sigmoid(2u) = x/2 + x/2 · tanh(u). PTX bounds the error by 2⁻¹² |x|. For a negative x the result is
  // small, so the error is small only in absolute terms.
  const auto gated_by_tanh = [&](float u) { return fmaf(0.5f * x, approximate_tanh(u), 0.5f * x); };
  if constexpr (F == Function::SiLU) {
    return gated_by_tanh(0.5f * x);
  } else if constexpr (F == Function::GELUTanh) {
    return gated_by_tanh(x * fmaf(x * x, 0.0356774081f, 0.797884561f));
  } else if constexpr (F == Function::GELU) {
    // x Φ(x) = max(x, 0) - |x| Φ(-|x|). A minimax polynomial fits log₂ Φ(-|x|), for an error under 1e-6.
    const float t = fabsf(x);
    const float log_tail =
        -1.0f + t * (-1.15102275f +
                     t * (-0.459531755f + t * (-0.0522095023f + t * (0.00722390533f - t * 0.000491614995f))));
    return fmaf(-t, exp2f(log_tail), fmaxf(x, 0.0f));
  } else {
    return evaluate<F>(x, alpha, beta);
  }
}

template <Function... FUNCTIONS>
struct Chain {
  template <Function F>
  static constexpr bool IS_JUST = sizeof...(FUNCTIONS) == 1 && ((FUNCTIONS == F) && ...);

  static constexpr bool ADDS_RESIDUAL = ((FUNCTIONS == Function::Residual) || ...);

  // `chunk` says which of the pixel's channels `x` holds.
  template <bool APPROXIMATE = false>
  static INLINE Vector apply(Vector x, const Epilogue& epilogue, int chunk, const Vector& residual = {}) {
    [[maybe_unused]] int index = 0;
    ((x = step<FUNCTIONS, APPROXIMATE>(x, epilogue.steps[index++], chunk, residual)), ...);
    return x;
  }

  // `apply`, rounded to fp16. Only the result can overflow: a huge sum that is clipped does not.
  static INLINE Chunk finish(const Vector& x, const Epilogue& epilogue, int chunk) {
    // Rounding is monotonic, so it can come first, and the clip can work on two fp16 channels at a time.
    if constexpr (IS_JUST<Function::ReLU>) {
      return mark_overflow(maximum(rounded(x), Chunk{}));
    } else if constexpr (IS_JUST<Function::Clip>) {
      return minimum(maximum(rounded(x), repeated(epilogue.steps[0].alpha)),
                     repeated(epilogue.steps[0].beta));
    } else {
      return mark_overflow(rounded(apply<true>(x, epilogue, chunk)));
    }
  }

  template <Function F, bool APPROXIMATE>
  static INLINE Vector step(const Vector& x, const Constants& constants, int chunk, const Vector& residual) {
    if constexpr (F == Function::Residual) {
      return x + residual;
    } else if constexpr (F == Function::Quantize) {
      return each([&](int i) { return requantize(x[i], constants.quantization); });
    } else if constexpr (F == Function::Affine) {
      const Vector scale = load_floats(constants.affine, 2 * chunk);
      const Vector shift = load_floats(constants.affine, 2 * chunk + 1);
      return each([&](int i) { return x[i] * scale[i] + shift[i]; });
    } else if constexpr (APPROXIMATE) {
      return each([&](int i) { return approximate<F>(x[i], constants.alpha, constants.beta); });
    } else {
      return each([&](int i) { return evaluate<F>(x[i], constants.alpha, constants.beta); });
    }
  }
};

// A layer's epilogue and destination: pixels = activation(sums · scales + bias + residual).
struct Output {
  Chunk* pixels;
  const Chunk* residual;  // or null
  const Chunk* bias;      // fp32
  int pitch, spacing, residual_spacing;
  Epilogue epilogue;
  const Chunk* scales;  // fp32, for integer sums only
  Quantization quantization, residual_quantization;
};

// An fp16 kernel tests for a residual at run time. An int8 one is short of registers, so it is compiled with
// Addend = Nothing if there is none.
template <class Addend>
INLINE bool has_residual(const Output& out) {
  return sizeof(Stored<Addend>) > sizeof(Nothing) && out.residual;
}

// Applies the activation to a chunk of sums that include the bias, and converts it to Elements.
template <class Activation, class Element>
INLINE Stored<Element> activated(const Vector& x, const Output& out, int chunk, const Vector& residual = {}) {
  if constexpr (sizeof(Stored<Element>) == sizeof(Nothing)) {
    return {};
  } else if constexpr (sizeof(Element) == 2 && !Activation::ADDS_RESIDUAL) {
    return Activation::finish(x, out.epilogue, chunk);
  } else {
    const Vector y = Activation::template apply<true>(x, out.epilogue, chunk, residual);
    if constexpr (sizeof(Element) == 1) return quantize_quickly(y, out.quantization);
    if constexpr (sizeof(Element) == 2) return mark_overflow(rounded(y));
    if constexpr (sizeof(Element) == 4) return y;
  }
}

// `activated` with a residual, which is added first unless the activation has a step for it.
template <class Activation, class Element, class Residual>
INLINE Stored<Element> activated_sum(const Vector& x, const Residual& residual, const Output& out,
                                     int chunk) {
  const Vector addend = widen(residual, out.residual_quantization);
  return activated<Activation, Element>(Activation::ADDS_RESIDUAL ? x : x + addend, out, chunk, addend);
}

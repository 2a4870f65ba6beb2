// output = activation(operator(a, b) + residual), for ops that were not fused. A thread owns one chunk.
#include "epilogue.cuh"

enum class Operator { First, Add, Sub, Mul, Div, Max, Min, Pow, PReLU };

// OPERATOR, A_IS_CONSTANT, B_IS_CONSTANT, Activation, and the types Left, Right, Residual and Element
#include "config.cuh"

// A pitch of zero broadcasts. Constants are fp32.
struct Operand {
  const Chunk* data;
  int image_pitch, pixel_pitch;
  Quantization quantization;
};

struct Params {
  Operand a, b, residual;
  Chunk* output;
  Epilogue epilogue;
  int count, channels, spacing;
  Divisor pitch, pixels;
  Quantization quantization;
  Chunk* overflow_flags;  // or null. Each image's is set to NaN if a NaN is quantised
};

template <class Element, bool CONSTANT = false>
INLINE Vector read(const Operand& operand, int image, int pixel, int chunk) {
  const int index = image * operand.image_pitch + pixel * operand.pixel_pitch + chunk;
  return CONSTANT ? load_floats(operand.data, index)
                  : load<Element>(operand.data, index, operand.quantization);
}

INLINE float operate(float a, float b) {
  if constexpr (OPERATOR == Operator::Add) return a + b;
  if constexpr (OPERATOR == Operator::Sub) return a - b;
  if constexpr (OPERATOR == Operator::Mul) return a * b;
  if constexpr (OPERATOR == Operator::Div) return __fdividef(a, b);
  if constexpr (OPERATOR == Operator::Max) return maximum(a, b);
  if constexpr (OPERATOR == Operator::Min) return minimum(a, b);
  if constexpr (OPERATOR == Operator::Pow) return powf(a, b);
  if constexpr (OPERATOR == Operator::PReLU) return a < 0.0f ? a * b : a;
  return a;
}

extern "C" __global__ void elementwise(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.count) return;
  const auto [row, chunk] = divide(index, p.pitch);
  const auto [image, pixel] = divide(row, p.pixels);

  Vector x = read<Left, A_IS_CONSTANT>(p.a, image, pixel, chunk);
  if constexpr (OPERATOR != Operator::First) {
    const Vector b = read<Right, B_IS_CONSTANT>(p.b, image, pixel, chunk);
    x = each([&](int i) { return operate(x[i], b[i]); });
  }
  if (p.residual.data) x = x + read<Residual>(p.residual, image, pixel, chunk);
  x = Activation::apply(x, p.epilogue, chunk);
  if (sizeof(Element) == 1 && p.overflow_flags) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (isnan(x[i]) && 8 * chunk + i < p.channels) store_channel<__half>(p.overflow_flags, 8 * image, x[i]);
    }
  }
  // Padding channels must stay finite, whatever a division or a logarithm made of them.
  store<Element>(p.output, row * p.spacing + chunk, x, p.channels - 8 * chunk, p.quantization);
}

// output = activation(norm(x) + r), where r is nothing, z, or norm(z), and each norm takes its mean and
// variance from moments.cu. It ends a ResNet block that uses batch statistics. A thread owns one chunk.
#include "epilogue.cuh"

#include "config.cuh"  // Activation

struct Term {
  const Chunk* data;     // or null
  const Chunk* moments;  // fp32, [mean, variance][chunk]; or null, for a term that is added as it is
  const Chunk* restore;  // fp32 scales and shifts that undo the standardisation of `data`
  const Chunk* affine;   // the norm's own scales and shifts, likewise
  float epsilon;
};

struct Params {
  Term x, z;
  Chunk* output;
  Epilogue epilogue;
  int count, channels;
  Divisor pitch;
};

INLINE Vector read(const Term& term, int index, int chunk, int pitch) {
  const Vector x = load<__half>(term.data, index);
  if (!term.moments) return x;
  const Vector mean = load_floats(term.moments, chunk), variance = load_floats(term.moments, pitch + chunk);
  const Vector unit = load_floats(term.restore, 2 * chunk), origin = load_floats(term.restore, 2 * chunk + 1);
  const Vector scale = load_floats(term.affine, 2 * chunk), shift = load_floats(term.affine, 2 * chunk + 1);
  return each([&](int i) {
    const float centred = x[i] * unit[i] + (origin[i] - mean[i]);
    return centred * rsqrtf(variance[i] + term.epsilon) * scale[i] + shift[i];
  });
}

extern "C" __global__ void batch_norm(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= p.count) return;
  const int chunk = divide(index, p.pitch).remainder;

  Vector sum = read(p.x, index, chunk, p.pitch.value);
  if (p.z.data) sum = sum + read(p.z, index, chunk, p.pitch.value);
  store<__half>(p.output, index, Activation::apply(sum, p.epilogue, chunk), p.channels - 8 * chunk);
}

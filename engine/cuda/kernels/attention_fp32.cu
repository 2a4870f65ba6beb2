// What attention.cu computes, in fp32 on the CUDA cores. A thread owns VALUE_CHUNKS chunks of one query's
// result, and takes the keys eight at a time through the same online softmax.
#include "heads_fp32.cuh"

#include "config.cuh"  // VALUE_CHUNKS, BIASED

struct Params {
  Heads queries, keys, values;
  Chunk* output;
  const Chunk* bias;                                     // [head][query][key]
  int out_spacing, bias_head_stride, bias_query_stride;  // in chunks; zero along a broadcast axis
  float scale;                                           // like the bias, it has been multiplied by log2(e)
  Divisor value_tiles;
};

extern "C" __global__ void __launch_bounds__(THREADS) attention_fp32(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const Division part = divide(blockIdx.y, p.value_tiles);
  const int image = blockIdx.z, head = part.quotient, first_chunk = part.remainder * VALUE_CHUNKS;
  const int query = blockIdx.x * THREADS + threadIdx.x;
  if (query >= p.queries.length) return;
  const FloatMatrix queries(p.queries, image, head), keys(p.keys, image, head), values(p.values, image, head);

  Vector sums[VALUE_CHUNKS] = {};
  float total = 0.0f, peak = -3.4028235e38f;  // finite, for a step that is all masked
#pragma unroll 1
  for (int step = 0; 8 * step < p.keys.length; ++step) {
    const Vector product = products(queries, keys, query, step);
    const Vector bias =
        BIASED ? load_floats(p.bias, head * p.bias_head_stride + query * p.bias_query_stride + step)
               : Vector{};
    const int real = p.keys.length - 8 * step;
    const Vector scores =
        each([&](int i) { return i < real ? fmaf(product[i], p.scale, bias[i]) : -infinity(); });

    // A NaN skips the maximum but reaches the sums.
    const float earlier_peak = peak;
#pragma unroll
    for (int key = 0; key < 8; ++key) peak = fmaxf(peak, scores[key]);
    const float decay = exp2f(earlier_peak - peak);
    total *= decay;
#pragma unroll
    for (Vector& sum : sums) sum = sum * decay;
#pragma unroll
    for (int key = 0; key < 8; ++key) {
      const float weight = exp2f(scores[key] - peak);
      total += weight;
#pragma unroll
      for (int i = 0; i < VALUE_CHUNKS; ++i)
        add_scaled(sums[i], weight, values.at(8 * step + key, first_chunk + i));
    }
  }

  const int first = (image * p.queries.length + query) * p.out_spacing + head * p.values.width + first_chunk;
#pragma unroll
  for (int i = 0; i < VALUE_CHUNKS; ++i) {
    if (first_chunk + i < p.values.width)
      store<float>(p.output, first + i, sums[i] * __fdividef(1.0f, total));
  }
}

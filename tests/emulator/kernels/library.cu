// Functions of CUDA's own headers, whose expansions use far more of PTX than their names suggest.
#include <cuda_fp16.h>

extern "C" __global__ void floats(const float* in, float* out) {
  const float x = in[threadIdx.x], size = fabsf(x);
  const float results[] = {
      expf(x),       __expf(x),        expm1f(x),     logf(size),         log1pf(size),
      tanhf(x),      erff(x),          powf(size, x), sqrtf(size),        rsqrtf(size),
      1 / x,         __fdividef(3, x), roundf(x),     __saturatef(x),     fmodf(x, 0.75f),
      float(int(x)), copysignf(2, x),  sinf(x),       float(isfinite(x)), float(double(x) / 3),
  };
  for (const float result : results) out[threadIdx.x] = result, out += blockDim.x;
}

extern "C" __global__ void halves(const half2* in, half2* out) {
  const half2 a = in[threadIdx.x], b = in[blockDim.x + threadIdx.x];
  const half2 results[] = {
      a + b,
      a * b,
      __hfma2(a, b, a),
      __hmax2(a, b),
      __hmin2(a, b),
      __hmax2_nan(a, b),
      __hmin2_nan(a, b),
      __hgt2(a, b),
      __hisnan2(a),
      __habs2(-a),
      __lowhigh2highlow(a),
      __float22half2_rn(__half22float2(a)),
      half2(a.x < b.x ? a.x : b.x, a.y < b.y ? a.y : b.y),
      __shfl_xor_sync(~0u, a, 1),
      h2floor(a),
      __h2div(a, b),
  };
  for (const half2 result : results) out[threadIdx.x] = result, out += blockDim.x;
}

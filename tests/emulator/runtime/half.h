// IEEE half precision without branches, so that loops over lanes vectorise on any host.
#pragma once

#include "machine.h"

inline f32 from_half(u32 half) {
  const u32 shifted = (half & 0x7fff) << 13, exponent = shifted & 0x0f800000;
  const u32 normal = shifted + (exponent == 0x0f800000 ? 0x70000000 : 0x38000000);
  const u32 subnormal = bits_as<u32>(f32(s32(half & 0x3ff)) * 0x1p-24f);
  return bits_as<f32>((exponent ? normal : subnormal) | (half & 0x8000) << 16);
}

inline u32 to_half(f32 value) {
  const u32 bits = bits_as<u32>(value), magnitude = bits & 0x7fffffff;
  // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
  const u32 subnormal = bits_as<u32>(bits_as<f32>(magnitude) + 0.5f) - 0x3f000000;
  const u32 normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const u32 rounded = magnitude >= 0x47800000 ? 0x7c00 : magnitude < 0x38800000 ? subnormal : normal;
  return magnitude > 0x7f800000 ? 0x7fff : rounded | (bits >> 16 & 0x8000);
}

// Rounds the magnitude up if `away`, otherwise down.
inline u32 to_half_directed(f32 value, bool away) {
  const u32 nearest = to_half(value);
  const f32 got = __builtin_fabsf(from_half(nearest)), wanted = __builtin_fabsf(value);
  return away ? nearest + (got < wanted) : nearest - (got > wanted);
}

// a * b + c on halves, rounded to odd, which makes the later rounding to half the only one that counts.
inline f32 half_fma(f32 a, f32 b, f32 c) {
  const f32 product = a * b, sum = product + c, part = sum - product;
  const f32 error = (product - (sum - part)) + (c - part);
  const u32 bits = bits_as<u32>(sum);
  const u32 odd = (bits - ((bits ^ bits_as<u32>(error)) >> 31)) | 1;
  return __builtin_fabsf(error) > 0 ? bits_as<f32>(odd) : sum;
}

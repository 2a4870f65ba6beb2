// Heads (heads.cuh) in fp32. A thread owns one row of a product, so a warp's threads all ask for the same
// chunk of the other operand at once.
#pragma once
#include "heads.cuh"

// One head's matrix in one image. Reads are clamped to its last row and its last chunk.
struct FloatMatrix {
  const Heads& heads;
  int corner;

  INLINE FloatMatrix(const Heads& of, int image, int head)
      : heads(of), corner(image * of.length * of.spacing + of.first + head * of.stride) {}

  INLINE Vector at(int row, int chunk) const {
    return load<float>(heads.chunks,
                       corner + min(row, heads.length - 1) * heads.spacing + min(chunk, heads.width - 1));
  }
};

// One chunk of one row of a · bᵀ.
INLINE Vector products(const FloatMatrix& a, const FloatMatrix& b, int row, int chunk) {
  Vector sums = {};
#pragma unroll 1
  for (int part = 0; part < a.heads.width; ++part) {
    const Vector left = a.at(row, part);
#pragma unroll
    for (int column = 0; column < 8; ++column) {
      const Vector right = b.at(8 * chunk + column, part);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[column] = fmaf(left[i], right[i], sums[column]);
    }
  }
  return sums;
}

// GEMMs whose operands are both activations, as in attention. An activation holds one matrix for each head:
// its pixels are the rows, and each head has a range of its chunks. A block has four warps, each of which
// owns 8 · ROWS rows of the result.
//
// The host cannot pack such an operand as it does weights, so its rows are shuffled on their way into shared
// memory. As in tiles.cuh, a thread's eight sums for a row are then eight consecutive columns.
#pragma once
#include "tiles.cuh"

constexpr int THREADS = 128;

struct Heads {
  const Chunk* chunks;
  int length, spacing;
  int first, stride, width;  // in chunks: head h starts at first + h · stride
};

// One head's matrix in one image.
struct Matrix {
  const Heads& heads;
  const Chunk* corner;

  INLINE Matrix(const Heads& of, int image, int head)
      : heads(of), corner(of.chunks + (image * of.length * of.spacing + of.first + head * of.stride)) {}

  // Starts copying COUNT rows into a tile, with zeros for what lies outside the matrix or is not `needed`.
  template <int COUNT, bool SHUFFLED, int PITCH>
  INLINE void copy_to(Tile<PITCH> tile, int first_row, int first_chunk, bool needed = true) const {
    spread<COUNT * PITCH, THREADS>([&](unsigned i) {
      const unsigned slot = i / PITCH, chunk = i % PITCH;
      const int row = first_row + (SHUFFLED ? (slot & ~30) | slot / 4 & 6 | slot * 4 & 24 : slot);
      const int column = first_chunk + chunk;
      copy_async(tile.at(slot, chunk), corner + (row * heads.spacing + column),
                 needed && row < heads.length && column < heads.width);
    });
  }
};

// sums += a · bᵀ, for this warp's rows of `a` and all of `b`, whose rows were shuffled.
template <int ROWS, int SLABS, int PITCH>
INLINE void multiply_by_transposed(Accumulator<ROWS, SLABS>& sums, Tile<PITCH> a, Tile<PITCH> b) {
#pragma unroll
  for (int k = 0; k < PITCH / 2; ++k) {
    Fragment left[ROWS / 2];
#pragma unroll
    for (int m = 0; m < ROWS / 2; ++m) left[m] = a.from_row(8 * ROWS * warp()).fragment(m, k);
#pragma unroll
    for (int n = 0; n < 2 * SLABS; ++n) {
      const Fragment right = b.fragment(n, k);
#pragma unroll
      for (int m = 0; m < ROWS / 2; ++m) {
        mma(sums.sums[m][n / 2][n % 2 * 2], left[m], right.words[0], right.words[2]);
        mma(sums.sums[m][n / 2][n % 2 * 2 + 1], left[m], right.words[1], right.words[3]);
      }
    }
  }
}

// Convolution as an implicit GEMM: [output pixels] × [taps · input channels] × [output channels].
//
// The left matrix is never built. A step covers TILE_K channels of one tap, so each of its rows is a run of
// chunks in the input, or zeros where the tap falls in the padding.
#pragma once
#include "tiles.cuh"

// The output pixels of the whole batch, which are the GEMM's rows.
struct Rows {
  int count;
  Divisor per_image, per_line;
};

struct Position {
  int image, y, x;
};

INLINE Position locate(int row, const Rows& rows) {
  const auto [image, pixel] = divide(row, rows.per_image);
  const auto [y, x] = divide(pixel, rows.per_line);
  return {image, y, x};
}

struct Convolution {
  Sweep input;
  const Chunk* gate;     // [image][chunk]: scales the input, in a GATED kernel
  const Chunk* weights;  // [tap][16 input channels][slab]
  int slabs, steps;
  Divisor steps_per_tap, filter_width;
  // A block's slabs lie in one group, and it reads only that group's input channels.
  Divisor slabs_per_group;
  int group_pitch;
};

// A block's TILE_M × TILE_N share of the product, divided among WARPS_M × WARPS_N warps.
template <int TILE_M, int TILE_N, int TILE_K, int WARPS_M, int WARPS_N, int STAGES, bool GATED>
struct ImplicitGemm {
  static constexpr int THREADS = 32 * WARPS_M * WARPS_N;
  static constexpr int ROWS = TILE_M / WARPS_M / 8, SLABS = TILE_N / WARPS_N / 32;
  using Sums = Accumulator<ROWS, SLABS>;

  // A stage holds a tile of inputs, one of gates if there are any, and the weights.
  static constexpr int PITCH = TILE_K / 8, TILE_CHUNKS = TILE_M * PITCH;
  static constexpr int WEIGHTS = (GATED ? 2 : 1) * TILE_CHUNKS, WEIGHTS_PITCH = TILE_N / 32 * SLAB_WEIGHTS;
  static constexpr int STAGE_CHUNKS = WEIGHTS + TILE_K / 16 * WEIGHTS_PITCH;

  static constexpr int SHARED_CHUNKS = STAGES * STAGE_CHUNKS;

  // A thread copies the same column of COPIES rows in every step.
  static constexpr int COPY_SPACING = THREADS / PITCH, COPIES = TILE_M / COPY_SPACING;
  static_assert(COPY_SPACING % 8 == 0 && COPIES * COPY_SPACING == TILE_M);

  // Where this warp's sums lie in the block's tile.
  static INLINE int warp_row() { return warp() / WARPS_N * 8 * ROWS; }
  static INLINE int warp_slab() { return warp() % WARPS_N * SLABS; }

  // Adds steps [begin, end) of the tile at (first_row, first_slab) to `sums`.
  static INLINE void accumulate(Sums& sums, Chunk* shared, const Convolution& conv, const Rows& rows,
                                int first_row, int first_slab, int begin, int end) {
    const Sweep& in = conv.input;
    const int copy_row = threadIdx.x / PITCH, copy_chunk = threadIdx.x % PITCH;
    const int first_chunk = divide(first_slab, conv.slabs_per_group).quotient * conv.group_pitch + copy_chunk;

    int top[COPIES], left[COPIES], origin[COPIES], gate[COPIES];  // of each row's window
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int row = first_row + i * COPY_SPACING + copy_row;
      const auto [image, y, x] = locate(min(row, rows.count - 1), rows);
      top[i] = y * in.stride_y - in.pad_top;
      left[i] = x * in.stride_x - in.pad_left;
      origin[i] = ((image * in.height + top[i]) * in.width + left[i]) * in.pitch;
      gate[i] = image * in.pitch;
      if (row >= rows.count) top[i] = in.height;  // below the image, for every tap
    }

    const auto load = [&](int step, Chunk* stage, bool needed) {
      const auto [tap, part] = divide(step, conv.steps_per_tap);
      const auto [tap_y, tap_x] = divide(tap, conv.filter_width);
      const int down = tap_y * in.dilation_y, across = tap_x * in.dilation_x;
      const int chunk = first_chunk + part * PITCH;
      const int offset = (down * in.width + across) * in.pitch + chunk;
#pragma unroll
      for (int i = 0; i < COPIES; ++i) {
        const bool valid = needed & (chunk < in.pitch) & within(top[i] + down, in.height) &
                           within(left[i] + across, in.width);
        Chunk* to = Tile<PITCH>{stage}.from_row(i * COPY_SPACING).at(copy_row, copy_chunk);
        copy_async(to, in.pixels + (origin[i] + offset), valid);
        if constexpr (GATED) copy_async(to + TILE_CHUNKS, conv.gate + (gate[i] + chunk), valid);
      }
      const int pitch = conv.slabs * SLAB_WEIGHTS;
      spread<TILE_K / 16 * WEIGHTS_PITCH, THREADS>([&](unsigned i) {
        const int k = step * (TILE_K / 16) + i / WEIGHTS_PITCH;
        const int column = first_slab * SLAB_WEIGHTS + i % WEIGHTS_PITCH;
        copy_async(stage + WEIGHTS + i, conv.weights + (k * pitch + column), needed & (column < pitch));
      });
    };

    const auto compute = [&](int, Chunk* stage, auto refill) {
      const auto inputs = Tile<PITCH>{stage}.from_row(warp_row());
#pragma unroll
      for (int k = 0; k < TILE_K / 16; ++k) {
        const auto fragment = [&](int m) {
          Fragment a = inputs.fragment(m, k);
          if constexpr (GATED) {
            const Fragment scale = inputs.from_row(TILE_M).fragment(m, k);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              a.words[i] = as_word(__hmul2(as_halves(a.words[i]), as_halves(scale.words[i])));
            }
          }
          return a;
        };
        sums.multiply(fragment, stage + WEIGHTS + k * WEIGHTS_PITCH + warp_slab() * SLAB_WEIGHTS);
        // Here, and with no branch, its address arithmetic overlaps with the mma instead of holding them up.
        if (k == 0) refill();
      }
    };

    pipeline<STAGES, STAGE_CHUNKS>(shared, begin, end, load, compute);
  }
};

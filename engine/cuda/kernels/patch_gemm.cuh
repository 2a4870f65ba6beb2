// A 3×3 convolution with stride 1 and padding 1, on mma, which loads each input once and not nine times.
//
// The batch's pixels are numbered line after line, so a tap's inputs are the tile's own pixels, shifted by up
// to the width plus one. The "patch" is the tile with that halo, for TILE_K channels. It stays in shared
// memory for nine steps while the next one loads, and only the weights go through the pipeline's ring. Where
// a tap falls in the padding, the shift would reach another line or image, so that lane reads zeros instead.
#pragma once
#include "convolution.cuh"

template <class T, int STAGES>
struct PatchGemm : T {
  static constexpr int TAPS = 9, MAX_REACH = 64;  // of the shifts, either way
  // Shared memory holds the ring, two patches, and a chunk of zeros in each group of banks.
  static constexpr int PATCHES = STAGES * T::WEIGHT_CHUNKS, PATCH_CHUNKS = (T::M + 2 * MAX_REACH) * T::PITCH;
  static constexpr int ZEROS = PATCHES + 2 * PATCH_CHUNKS, SHARED_CHUNKS = ZEROS + 8;
  static constexpr int ALIGNMENT = 8 * sizeof(Chunk);
  static_assert(STAGES <= TAPS, "a patch must be spent before the one after the next is asked for");

  // It does not support split-K: `begin` must be 0.
  static INLINE void accumulate(typename T::Sums& sums, Chunk* shared, const Convolution& conv,
                                const Rows& rows, int first_row, int first_slab, int, int end) {
    const Sweep& in = conv.input;
    const int reach = in.width + 1, first_chunk = first_input_chunk(conv, first_slab);
    const int lane_row = T::warp_row() + lane() % 16;  // that this lane points ldmatrix at
    const auto patch = [&](int part) { return Tile<T::PITCH>{shared + PATCHES + part % 2u * PATCH_CHUNKS}; };
    if (threadIdx.x < 8) shared[ZEROS + threadIdx.x] = T::QUANTIZED ? quantized_zeros(conv) : Chunk{};

    unsigned in_image[T::ROWS / 2];  // a bit for each tap
#pragma unroll
    for (int m = 0; m < T::ROWS / 2; ++m) {
      const auto [image, y, x] = locate(first_row + lane_row + 16 * m, rows);
      const unsigned line = (x > 0) | 2 | (x < in.width - 1) << 2;
      in_image[m] = line * ((y > 0) | 8 | (y < in.height - 1) << 6);
    }

    const auto load = [&](unsigned step, Chunk* stage, bool needed) {
      const int part = step / TAPS, tap = step % TAPS;
      T::load_weights(conv, first_slab, tap * conv.steps_per_tap.value + part, stage, needed, AsyncCopy{});
      if (tap > 0 || !needed) return;
      spread<PATCH_CHUNKS, T::THREADS>([&](unsigned i) {
        const int row = i / T::PITCH, pixel = first_row - reach + row;
        const int chunk = first_chunk + part * T::PITCH + i % T::PITCH;
        const bool valid = (row < T::M + 2 * reach) & within(pixel, rows.count) & (chunk < in.pitch);
        copy_async(patch(part).at(row, i % T::PITCH), in.pixels + (pixel * in.spacing + chunk), valid);
      });
    };
    const auto compute = [&](unsigned step, Chunk* stage, auto refill) {
      const unsigned tap = step % TAPS, row = lane_row + tap / 3 * in.width + tap % 3;
      const auto fragment = [&](int m, int k) {
        const Chunk* input = patch(step / TAPS).at(row, 2 * k + lane() / 16);
        const Chunk* zeros = shared + ZEROS + shared_address(input) / sizeof(Chunk) % 8;  // in the same banks
        return load_fragment(in_image[m] >> tap & 1 ? input + 16 * m * T::PITCH : zeros);
      };
      T::multiply(sums, fragment, stage, refill);
    };
    pipeline<STAGES, T::WEIGHT_CHUNKS>(shared, 0, end, load, compute);
  }
};

// Any convolution without a gate, with Hopper's wgmma. A warpgroup owns 64 pixels and all of the tile's
// channels.
//
// A stage holds a Tile of inputs, a row for each pixel, and one of weights, a row for each output channel. At
// a pitch of eight chunks, a Tile's swizzle is wgmma's own. The weights come swizzled from the host, and with
// their rows shuffled as tiles.cuh describes, so the sums lie in the threads just as mma's do.
#pragma once
#include "convolution.cuh"

template <class T, int STAGES>
struct WarpgroupGemm : T {
  static_assert(T::PITCH == 8 && T::ROWS == 2 && T::SLABS == T::N / 32 && T::THREADS % 128 == 0);
  static constexpr int STAGE_CHUNKS = T::INPUT_CHUNKS + T::WEIGHT_CHUNKS,
                       SHARED_CHUNKS = STAGES * STAGE_CHUNKS;
  static constexpr int ALIGNMENT = 1024;  // wgmma swizzles by the address
  // A longer ring lets one step's products queue behind the last's. A short one leaves room for a second
  // block.
  static constexpr int AHEAD = STAGES > 3 ? STAGES - 2 : STAGES - 1;

  static INLINE void accumulate(typename T::Sums& accumulator, Chunk* shared, const Convolution& conv,
                                const Rows& rows, int first_row, int first_slab, int begin, int end) {
    auto& sums = reinterpret_cast<float (&)[T::N / 2]>(accumulator.sums);
    const typename T::Windows windows(conv, rows, first_row, first_slab);
    const auto load = [&](int step, Chunk* stage, bool needed) {
      windows.template load<false>(step, {stage}, needed, AsyncCopy{});
      T::template load_weights<1>(conv, first_slab, step, stage + T::INPUT_CHUNKS, needed, AsyncCopy{});
    };
    // The shuffle shows ptxas that a warp has one value, which it can then keep in a uniform register.
    const int warpgroup = __shfl_sync(0xffffffff, threadIdx.x / 128, 0);
    const auto compute = [&](int, Chunk* stage, auto refill) {
      const auto inputs = describe_matrix(stage + 64 * warpgroup * T::PITCH);
      const auto weights = describe_matrix(stage + T::INPUT_CHUNKS);
      begin_products();
#pragma unroll
      for (int chunk = 0; chunk < T::PITCH; chunk += 2) wgmma<T::N>(sums, inputs + chunk, weights + chunk);
      commit_products();
      refill();
    };
    pin(sums);
    pipeline<STAGES, STAGE_CHUNKS, true, AHEAD>(shared, begin, end, load, compute);
    pin(sums);
  }
};

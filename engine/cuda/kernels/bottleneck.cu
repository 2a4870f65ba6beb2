// A ResNet bottleneck from its 3×3 onwards, and the first 1×1 of the next one, in one launch:
//
//   middle = MiddleActivation(conv(x))                                       never stored
//   wide   = WideActivation(pointwise(middle) + residual or pointwise(z))    stored
//   next   = NextActivation(pointwise(wide))                                 stored, if NEXT_SLABS > 0
//
// Only the first convolution reads neighbouring pixels, so nothing is computed twice. A block owns TILE_M
// pixels, and each warp owns all the channels of its pixels. So each GEMM's result stays in the registers
// that the next one reads. `wide` is computed, stored and consumed one slab (32 channels) at a time.
//
// All three convolutions read Operands: fp16 or uint8. In int8 the shortcut has its own sums and scales, and
// is added in place of the residual, as in resnet_unit.cu.
#include "convolution.cuh"

// TILE_M, WARPS, STAGES, WIDE_STAGES, MIDDLE_SLABS, SHORTCUT_SLABS, NEXT_SLABS, STASHED, SHARED_BYTES,
// the three activations, and the types Operand, Addend (of the residual), Wide and Next
#include "config.cuh"

using Gemm =
    ImplicitGemm<Tiling<Operand, TILE_M, 32 * MIDDLE_SLABS, 4 * CHUNK_CHANNELS<Operand>, WARPS, 1>, STAGES>;
using Sum = SumOf<Operand>;
constexpr int ROWS = Gemm::ROWS, SLAB_RUNS = 16 / CHUNK_CHANNELS<Operand>;
constexpr int MIDDLE_RUNS = MIDDLE_SLABS * SLAB_RUNS, HELD_RUNS = MIDDLE_RUNS + SHORTCUT_SLABS * SLAB_RUNS;
constexpr bool SHORTCUT_APART = Gemm::QUANTIZED && SHORTCUT_SLABS > 0;

// A bundle is the constants for one slab of `wide`: its weights, its tables, and its weights into `next`. A
// table has a float for each channel. The bias comes first, then in int8 the scales, and then the same two
// for the shortcut.
constexpr int TABLES = HELD_RUNS * SLAB_WEIGHTS, TABLE_CHUNKS = 2 * SLAB_CHUNKS;
constexpr int NEXT_WEIGHTS = TABLES + (SHORTCUT_APART ? 4 : Gemm::QUANTIZED ? 2 : 1) * TABLE_CHUNKS;
constexpr int BUNDLE_CHUNKS = NEXT_WEIGHTS + NEXT_SLABS * SLAB_RUNS * SLAB_WEIGHTS;
constexpr int STASH_CHUNKS = STASHED ? HELD_RUNS * ROWS / 2 * Gemm::THREADS : 0;
static_assert(fits(Gemm::SHARED_CHUNKS, SHARED_BYTES));
static_assert(fits(WIDE_STAGES* BUNDLE_CHUNKS + STASH_CHUNKS, SHARED_BYTES));

struct Params {
  Convolution convolution;
  Rows rows;
  Sweep shortcut;
  const Chunk* bundles;
  Output middle, wide, next, projected;
};

// A thread's part of the input to the `wide` GEMM: `middle`, and then the shortcut's input. If it doesn't fit
// in registers, it is STASHED in a private piece of shared memory after the bundles.
struct Held {
  Fragment* stash;
  Fragment registers[ROWS / 2][HELD_RUNS];

  INLINE Fragment& at(int m, int k) {
    return STASHED ? stash[(k * ROWS / 2 + m) * Gemm::THREADS] : registers[m][k];
  }

  template <class Chunks>
  INLINE void put(int slab, Chunks chunk_of) {
    Stored<Operand> x[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) x[row] = chunk_of(row);
#pragma unroll
    for (int i = 0; i < ROWS / 2 * SLAB_RUNS; ++i) {
      at(i / SLAB_RUNS, SLAB_RUNS * slab + i % SLAB_RUNS) = held_fragment(x, i / SLAB_RUNS, i % SLAB_RUNS);
    }
  }

  // y = runs [BEGIN, END) of the held input times a bundle's weights, plus the bias in `tables`.
  template <int BEGIN, int END>
  INLINE void project(Vector (&y)[ROWS], const Chunk* bundle, const Chunk* tables) {
    Accumulator<ROWS, 1, Sum> sums;
    if constexpr (!Gemm::QUANTIZED) sums.start_at(load_floats(tables, own_chunk()));
#pragma unroll
    for (int k = BEGIN; k < END; ++k)
      sums.multiply([&](int m) { return at(m, k); }, bundle + k * SLAB_WEIGHTS);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      y[row] = sums.result(row, 0);
      if constexpr (Gemm::QUANTIZED)
        y[row] = y[row] * load_floats(tables + TABLE_CHUNKS, own_chunk()) + load_floats(tables, own_chunk());
    }
  }
};

// Minimum blocks per multiprocessor, or 0 for no bound. Without a bound, ptxas spills to fit one more block:
// on Turing, and in the largest tile if it rounds an int8 shortcut. Elsewhere the bound only costs occupancy.
constexpr bool WOULD_SPILL = __CUDA_ARCH__ < 800 || (SHORTCUT_APART && sizeof(Addend) == 1 && TILE_M == 256);
constexpr int RESIDENT = WOULD_SPILL ? 1 : 0;

extern "C" __global__ void __launch_bounds__(Gemm::THREADS, RESIDENT)
    bottleneck(const __grid_constant__ Params p) {
  extern __shared__ Chunk shared[];
  const int own = blockIdx.x * TILE_M + Gemm::warp_row() + own_row();
  const auto pixel = [&](int row) { return own + 8 * row < p.rows.count ? own + 8 * row : -1; };
  const int wide_slabs = ceil_div(p.wide.pitch, SLAB_CHUNKS);
  prefetch_weights<Gemm::PITCH>(p.convolution);
  prefetch_together(p.bundles, wide_slabs * BUNDLE_CHUNKS);
  wait_for_previous_launch();

  Held held{reinterpret_cast<Fragment*>(shared + WIDE_STAGES * BUNDLE_CHUNKS) + threadIdx.x};
  {
    Gemm::Sums sums;
    Gemm::accumulate(sums, shared, p.convolution, p.rows, blockIdx.x * TILE_M, 0, 0, p.convolution.steps);
    auto&& floats = sums.as_floats(p.middle, 0);
#pragma unroll
    for (int slab = 0; slab < MIDDLE_SLABS; ++slab) {
      const int chunk = slab * SLAB_CHUNKS + own_chunk();
      const Vector bias = load_floats(p.middle.bias, chunk);
      held.put(slab, [&](int row) {
        return activated<MiddleActivation, Operand>(floats.result(row, slab) + bias, p.middle, chunk);
      });
    }
  }
  // With full unrolling, a wide shortcut's loads would all be hoisted and use too many registers.
  constexpr int UNROLL = STASHED ? 4 : SHORTCUT_SLABS + 1;
#pragma unroll UNROLL
  for (int slab = 0; slab < SHORTCUT_SLABS; ++slab) {
    const Sweep& z = p.shortcut;
    const int chunk = slab * SLAB_CHUNKS + own_chunk();
    held.put(MIDDLE_SLABS + slab, [&](int row) {
      const auto [image, y, x] = locate(max(pixel(row), 0), p.rows);
      const int source = (image * z.height + y * z.stride_y) * z.width + x * z.stride_x;
      const auto from = reinterpret_cast<const Stored<Operand>*>(z.pixels) + (source * z.spacing + chunk);
      return pixel(row) >= 0 && chunk < z.pitch ? __ldg(from) : Stored<Operand>{};
    });
  }

  // Each slab's residual is prefetched a whole step ahead, as soon as the previous one has been used.
  Stored<Addend> residual[ROWS] = {};
  const auto load_residual = [&](int slab) {
    const int chunk = slab * SLAB_CHUNKS + own_chunk();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const auto pixels = reinterpret_cast<const Stored<Addend>*>(p.wide.residual);
      if (SHORTCUT_SLABS == 0 && pixels && pixel(row) >= 0 && chunk < p.wide.pitch) {
        residual[row] = load_stored(pixels + (pixel(row) * p.wide.residual_spacing + chunk));
      }
    }
  };
  load_residual(0);

  Accumulator<ROWS, NEXT_SLABS ? NEXT_SLABS : 1, Sum> next;
  const auto load = [&](int slab, Chunk* stage, bool needed) {
    if (!needed) return;
    spread<BUNDLE_CHUNKS, Gemm::THREADS>(
        [&](int i) { copy_async(stage + i, p.bundles + slab * BUNDLE_CHUNKS + i); });
  };
  const auto compute = [&](int slab, const Chunk* bundle, auto refill) {
    refill();
    Vector sums[ROWS];
    if constexpr (SHORTCUT_APART) {
      held.project<MIDDLE_RUNS, HELD_RUNS>(sums, bundle, bundle + TABLES + 2 * TABLE_CHUNKS);
#pragma unroll
      for (int row = 0; row < ROWS; ++row)
        residual[row] = activated<Chain<>, Addend>(sums[row], p.projected, 0);
    }
    held.project<0, SHORTCUT_APART ? MIDDLE_RUNS : HELD_RUNS>(sums, bundle, bundle + TABLES);

    const int chunk = slab * SLAB_CHUNKS + own_chunk();
    Stored<Wide> wide[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      wide[row] = SHORTCUT_SLABS && !SHORTCUT_APART
                      ? activated<WideActivation, Wide>(sums[row], p.wide, chunk)
                      : activated_sum<WideActivation, Wide>(sums[row], residual[row], p.wide, chunk);
      if (pixel(row) >= 0 && chunk < p.wide.pitch) {
        reinterpret_cast<Stored<Wide>*>(p.wide.pixels)[pixel(row) * p.wide.spacing + chunk] = wide[row];
      }
    }
    load_residual(slab + 1);
    if constexpr (NEXT_SLABS > 0) next.multiply_held(wide, bundle + NEXT_WEIGHTS);
  };
  pipeline<WIDE_STAGES, BUNDLE_CHUNKS>(shared, 0, wide_slabs, load, compute);

  if constexpr (NEXT_SLABS > 0) {
    auto&& floats = next.as_floats(p.next, 0);
    floats.add_bias(p.next, 0);
    floats.store<NextActivation, Next, __half>(p.next, 0, pixel, {}, false);
  }
}

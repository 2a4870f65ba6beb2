// The general tensor-core convolution: output = activation(conv(x) + bias + r), where r is nothing, a
// residual, or a second convolution of another input (the projection shortcut). Batch norm is folded in.
//
// Operand is the type of the convolutions' inputs, Addend of the residual, and Element of the output. In fp16
// a shortcut adds to the same sums. In int8 it has its own scales, so it is computed first (SHORTCUT_APART)
// and kept in registers as the residual: as uint8 if the model quantises it, and otherwise as floats.
//
// Block x owns a tile of TILE_M output pixels and TILE_N channels; consecutive blocks share their pixels,
// which therefore come from L2. With SPLIT_K, gridDim.y blocks divide a tile's steps among them.
#include "patch_gemm.cuh"

// TILE_M, TILE_N, TILE_K, WARPS_M, WARPS_N, STAGES, SPLIT_K, GATED, PATCH, STAGED, SHORTCUT_APART,
// SHARED_BYTES, Activation, Operand, Addend, Element
#include "config.cuh"

template <class T>
__device__ auto choose_gemm() {
  if constexpr (PATCH) return PatchGemm<T, STAGES>();
  if constexpr (!PATCH) return ImplicitGemm<T, STAGES, GATED, STAGED>();
}

using Gemm = decltype(choose_gemm<Tiling<Operand, TILE_M, TILE_N, TILE_K, WARPS_M, WARPS_N>>());
static_assert(fits(Gemm::SHARED_CHUNKS, SHARED_BYTES));

float4 four(float);
int4 four(int);
using Sum = SumOf<Operand>;
using FourSums = decltype(four(Sum()));
using Floats = Accumulator<Gemm::ROWS, Gemm::SLABS>;
static_assert(!(SPLIT_K && SHORTCUT_APART));

struct Params {
  Convolution convolutions[2];
  int convolution_count;
  Rows rows;
  Divisor column_tiles;
  Output output;
  FourSums* partial_sums;  // [tile][split][four sums][thread]
  unsigned* arrivals;      // [tile]
  Output shortcut;
};

// Split-K's reduction. Every split stores its sums, and the last to finish adds them up in a fixed order, so
// the result is deterministic. Returns whether this block has the total.
INLINE bool combine_splits(Gemm::Sums& accumulator, const Params& p) {
  constexpr int COUNT = sizeof(accumulator.sums) / sizeof(FourSums);
  auto& sums = reinterpret_cast<Sum(&)[COUNT][4]>(accumulator.sums);
  const auto slot = [&](int split, int i) {
    return p.partial_sums + ((blockIdx.x * gridDim.y + split) * COUNT + i) * Gemm::THREADS + threadIdx.x;
  };
#pragma unroll
  for (int i = 0; i < COUNT; ++i) *slot(blockIdx.y, i) = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  if (!last_to_arrive(p.arrivals + blockIdx.x, gridDim.y)) return false;

  accumulator = {};
#pragma unroll 2
  for (int split = 0; split < gridDim.y; ++split) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const FourSums part = __ldcg(slot(split, i));
      sums[i][0] += part.x, sums[i][1] += part.y, sums[i][2] += part.z, sums[i][3] += part.w;
    }
  }
  return true;
}

// Minimum blocks per multiprocessor, or 0 for no bound. ptxas otherwise spills these to fit one more.
constexpr int RESIDENT = GATED || SHORTCUT_APART ? 1 : 0;

extern "C" __global__ void __launch_bounds__(Gemm::THREADS, RESIDENT)
    resnet_unit(const __grid_constant__ Params p) {
  extern __shared__ __align__(Gemm::ALIGNMENT) Chunk shared[];
  const auto [row_tile, column_tile] = divide(blockIdx.x, p.column_tiles);
  const int first_row = row_tile * TILE_M, first_slab = column_tile * (TILE_N / 32);
  const int split = SPLIT_K ? blockIdx.y : 0, splits_log2 = SPLIT_K ? 31 - __clz(gridDim.y) : 0;

#pragma unroll 1
  for (int i = 0; i < p.convolution_count; ++i) prefetch_weights<Gemm::PITCH>(p.convolutions[i]);
  wait_for_previous_launch();

  // There are no registers to hold the residual until the epilogue, so prefetch it to L2.
  if (const Output& out = p.output; has_residual<Addend>(out)) {
    spread<TILE_M * TILE_N / 32, Gemm::THREADS>([&](unsigned i) {
      const int row = first_row + i / (TILE_N / 32), chunk = (first_slab + i % (TILE_N / 32)) * SLAB_CHUNKS;
      if (row < p.rows.count && chunk < out.pitch)
        prefetch_to_l2(reinterpret_cast<const Stored<Addend>*>(out.residual) +
                       (row * out.residual_spacing + chunk));
    });
  }

  const auto multiply = [&](Gemm::Sums& sums, const Convolution& conv) {
    const int begin = conv.steps * split >> splits_log2, end = conv.steps * (split + 1) >> splits_log2;
    Gemm::accumulate(sums, shared, conv, p.rows, first_row, first_slab, begin, end);
  };
  Floats::Chunks<Addend> shortcut;
  if constexpr (SHORTCUT_APART) {
    Gemm::Sums sums;
    multiply(sums, p.convolutions[0]);
    shortcut = sums.as_residual<Addend>(p.shortcut, first_slab + Gemm::warp_slab());
  }
  Gemm::Sums sums;
  if constexpr (Gemm::QUANTIZED) {
    multiply(sums, p.convolutions[SHORTCUT_APART]);
  } else {
#pragma unroll 1
    for (int i = 0; i < p.convolution_count; ++i) multiply(sums, p.convolutions[i]);
  }
  if constexpr (SPLIT_K) {
    if (gridDim.y > 1 && !combine_splits(sums, p)) return;
  }

  const int own = first_row + Gemm::warp_row() + own_row(), own_slab = first_slab + Gemm::warp_slab();
  const auto pixel = [&](int row) { return own + 8 * row < p.rows.count ? own + 8 * row : -1; };
  auto&& floats = sums.as_floats(p.output, own_slab);
  if constexpr (SHORTCUT_APART) {
    floats.add_bias(p.output, own_slab);
    floats.store<Activation, Element>(p.output, own_slab, pixel, shortcut, true);
  } else {
    floats.finish<Activation, Element, Addend>(p.output, own_slab, pixel);
  }
}

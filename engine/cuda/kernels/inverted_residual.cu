// A MobileNet inverted residual in one launch, so that its wide hidden tensors never reach global memory:
//
//   hidden   = ExpandActivation(pointwise(x))          or x itself, if INPUT_STEPS is 0
//   filtered = FilterActivation(depthwise(hidden))
//   output   = ProjectActivation(pointwise(filtered) + residual)    or `filtered`, if OUTPUT_SLABS is 0
//
// A block owns a tile of output pixels, 8 across and WARPS · LINES down, and loops over the hidden channels a
// slab (32) at a time. All warps expand the tile's input patch, with its halo, into shared memory. Each
// thread then filters one chunk of LINES vertically adjacent pixels, which is exactly its mma fragment for
// the projection. Without a projection the slabs are independent, so several blocks may share them. The grid
// is (tiles across, tiles down · groups of slabs, images).
#include "stencil.cuh"
#include "tiles.cuh"

// WARPS, LINES, INPUT_STEPS, OUTPUT_SLABS, FILTER_HEIGHT, FILTER_WIDTH, STRIDE, SHARED_BYTES, activations
#include "config.cuh"

constexpr int THREADS = 32 * WARPS, TILE_HEIGHT = WARPS * LINES, TILE_WIDTH = 8;
constexpr int PATCH_WIDTH = (TILE_WIDTH - 1) * STRIDE + FILTER_WIDTH;
constexpr int PATCH_PIXELS = ((TILE_HEIGHT - 1) * STRIDE + FILTER_HEIGHT) * PATCH_WIDTH;
constexpr int PATCH_ROWS = 2 * ceil_div(PATCH_PIXELS, 16 * WARPS);  // that a thread expands
constexpr int PADDED_PIXELS = 8 * PATCH_ROWS * WARPS, HIDDEN_CHUNKS = PADDED_PIXELS * SLAB_CHUNKS;
constexpr bool EXPANDS = INPUT_STEPS > 0, PROJECTS = OUTPUT_SLABS > 0;
constexpr int INPUT_PITCH = EXPANDS ? 2 * INPUT_STEPS : 1;

// A bundle is the constants for one hidden slab: the three layers' weights and the first two's biases.
constexpr int EXPAND_BIAS = INPUT_STEPS * SLAB_WEIGHTS;
constexpr int FILTER_WEIGHTS = EXPAND_BIAS + (EXPANDS ? 2 * SLAB_CHUNKS : 0);
constexpr int FILTER_BIAS = FILTER_WEIGHTS + FILTER_HEIGHT * FILTER_WIDTH * SLAB_CHUNKS;
constexpr int PROJECT_WEIGHTS = FILTER_BIAS + 2 * SLAB_CHUNKS;
constexpr int BUNDLE_CHUNKS = PROJECT_WEIGHTS + OUTPUT_SLABS * 2 * SLAB_WEIGHTS;

// Shared memory holds two stages, then the hidden slab and the input patch. Without an expansion the hidden
// slab is copied rather than computed, and is part of each stage.
constexpr int STAGES = 2, STAGE_CHUNKS = BUNDLE_CHUNKS + (EXPANDS ? 0 : HIDDEN_CHUNKS);
static_assert(fits(STAGES* STAGE_CHUNKS + (EXPANDS ? HIDDEN_CHUNKS + PADDED_PIXELS * INPUT_PITCH : 0),
                   SHARED_BYTES));

struct Params {
  Sweep input;
  const Chunk* bundles;
  int hidden_slabs, slabs_per_share, out_height, out_width;
  Divisor shares;
  Epilogue expand, filter;
  Output output;
};

// A shared-memory access covers two pixels' slabs, without a bank conflict if one is at an even position and
// one at an odd. Writes go to adjacent pixels, but reads are STRIDE apart. At stride 2, swapping every other
// pair of pixels avoids conflicts in both.
INLINE int hidden_index(unsigned pixel, int chunk) {
  return (STRIDE == 2 ? pixel ^ (pixel >> 1 & 1) : pixel) * SLAB_CHUNKS + chunk;
}

template <class Projection, class Pixels>
INLINE void project_or_store(Projection& projection, const Chunk (&filtered)[LINES], const Chunk* weights,
                             const Output& out, int chunk, Pixels pixel) {
  if constexpr (PROJECTS) {
    projection.multiply_held(filtered, weights);
  } else {
#pragma unroll
    for (int row = 0; row < LINES; ++row) {
      if (pixel(row) >= 0 && chunk < out.pitch) out.pixels[pixel(row) * out.spacing + chunk] = filtered[row];
    }
  }
}

// No launch bounds: given the block's size, ptxas spills registers to fit one more block, for which there may
// be no shared memory. A block of up to 256 threads can launch with any number of registers.
static_assert(THREADS <= 256);
extern "C" __global__ void inverted_residual(const __grid_constant__ Params p) {
  extern __shared__ Chunk shared[];
  const Sweep& in = p.input;
  const Division down = PROJECTS ? Division{int(blockIdx.y), 0} : divide(blockIdx.y, p.shares);
  const int image = blockIdx.z, first_y = down.quotient * TILE_HEIGHT, first_x = blockIdx.x * TILE_WIDTH;
  const int first_slab = down.remainder * p.slabs_per_share;
  const auto out_pixel = [&](int row) {
    const int y = first_y + warp() * LINES + row, x = first_x + own_row();
    return y < p.out_height && x < p.out_width ? (image * p.out_height + y) * p.out_width + x : -1;
  };

  // The index in the input of a pixel of the patch, or -1 if it is padding.
  const auto source = [&](unsigned pixel) {
    const int y = first_y * STRIDE - in.pad_top + pixel / PATCH_WIDTH;
    const int x = first_x * STRIDE - in.pad_left + pixel % PATCH_WIDTH;
    const bool valid = (pixel < PATCH_PIXELS) & within(y, in.height) & within(x, in.width);
    return valid ? (image * in.height + y) * in.width + x : -1;
  };
  const auto copy_input = [&](Chunk* to, int pixel, int chunk) {
    copy_async(to, in.pixels + (source(pixel) * in.spacing + chunk),
               (source(pixel) >= 0) & (chunk < in.pitch));
  };

  prefetch_together(p.bundles, p.hidden_slabs * BUNDLE_CHUNKS);
  wait_for_previous_launch();
  Chunk* const expanded = shared + STAGES * STAGE_CHUNKS;
  const Tile<INPUT_PITCH> patch{expanded + HIDDEN_CHUNKS};
  const int first_patch_pixel = warp() * 8 * PATCH_ROWS;
  unsigned in_image = 0;  // a bit for each pixel that this thread expands
  if constexpr (EXPANDS) {
    static_assert(PATCH_ROWS <= 32);
    spread<PADDED_PIXELS * INPUT_PITCH, THREADS>([&](unsigned i) {  // joins the pipeline's first group
      copy_input(patch.at(i / INPUT_PITCH, i % INPUT_PITCH), i / INPUT_PITCH, i % INPUT_PITCH);
    });
#pragma unroll
    for (int row = 0; row < PATCH_ROWS; ++row) {
      in_image |= unsigned(source(first_patch_pixel + 8 * row + own_row()) >= 0) << row;
    }
  }

  const auto load = [&](int slab, Chunk* stage, bool needed) {
    if (!needed) return;
    spread<BUNDLE_CHUNKS, THREADS>(
        [&](int i) { copy_async(stage + i, p.bundles + slab * BUNDLE_CHUNKS + i); });
    if constexpr (!EXPANDS) {
      spread<HIDDEN_CHUNKS, THREADS>([&](unsigned i) {
        const int pixel = i / SLAB_CHUNKS, chunk = i % SLAB_CHUNKS;
        copy_input(stage + BUNDLE_CHUNKS + hidden_index(pixel, chunk), pixel, slab * SLAB_CHUNKS + chunk);
      });
    }
  };

  const auto expand = [&](int chunk, const Chunk* bundle) {
    Accumulator<PATCH_ROWS, 1> sums;
    sums.start_at(load_floats(bundle + EXPAND_BIAS, own_chunk()));
#pragma unroll
    for (int k = 0; k < INPUT_STEPS; ++k) {
      sums.multiply([&](int m) { return patch.from_row(first_patch_pixel).fragment(m, k); },
                    bundle + k * SLAB_WEIGHTS);
    }
    Chunk* to = expanded + first_patch_pixel * SLAB_CHUNKS + hidden_index(own_row(), own_chunk());
#pragma unroll
    for (int row = 0; row < PATCH_ROWS; ++row) {
      const Chunk hidden = ExpandActivation::finish(sums.result(row, 0), p.expand, chunk);
      // The depthwise pads the hidden tensor with zeros, which is not what expanding a zero pixel gives.
      to[8 * row * SLAB_CHUNKS] = in_image >> row & 1 ? hidden : Chunk{};
    }
    __syncthreads();
  };

  Accumulator<LINES, PROJECTS ? OUTPUT_SLABS : 1> projection;
  const auto compute = [&](int slab, const Chunk* bundle, auto refill) {
    refill();
    const int chunk = slab * SLAB_CHUNKS + own_chunk();
    if constexpr (EXPANDS) expand(chunk, bundle);
    const Chunk* hidden = EXPANDS ? expanded : bundle + BUNDLE_CHUNKS;

    Vector sums[LINES];
#pragma unroll
    for (int row = 0; row < LINES; ++row) sums[row] = load_floats(bundle + FILTER_BIAS, own_chunk());
    const int corner = (warp() * LINES * PATCH_WIDTH + own_row()) * STRIDE;
    constexpr int UNROLL = FILTER_WIDTH <= 3 ? FILTER_WIDTH : 1;
#pragma unroll UNROLL
    for (int x = 0; x < FILTER_WIDTH; ++x) {
      add_filter_column<FILTER_HEIGHT, STRIDE, 1>(
          sums, [&](int y) { return hidden[hidden_index(corner + y * PATCH_WIDTH + x, own_chunk())]; },
          [&](int y) { return bundle[FILTER_WEIGHTS + (y * FILTER_WIDTH + x) * SLAB_CHUNKS + own_chunk()]; });
    }

    Chunk filtered[LINES];
#pragma unroll
    for (int row = 0; row < LINES; ++row)
      filtered[row] = FilterActivation::finish(sums[row], p.filter, chunk);
    project_or_store(projection, filtered, bundle + PROJECT_WEIGHTS, p.output, chunk, out_pixel);
  };
  pipeline<STAGES, STAGE_CHUNKS>(shared, first_slab, min(first_slab + p.slabs_per_share, p.hidden_slabs),
                                 load, compute);
  if constexpr (PROJECTS) projection.finish<ProjectActivation>(p.output, 0, out_pixel);
}

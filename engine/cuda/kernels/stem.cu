// A network's first layer: output = max_pool(activation(conv(normalise(input)) + bias)), for a convolution of
// up to four channels with an even stride. A 1×1 pool means no pooling.
//
// A block convolves a tile of TILE_HEIGHT × 16 pixels, LINES lines for each warp, and then pools it. The
// input patch is in shared memory with four channels a pixel, so a chunk is two pixels and every window
// starts at a chunk. The taps of a filter row are then consecutive chunks, which ldmatrix reads in place. A
// 7×7 filter over three channels thus has K = 7 · 8 · 4 = 224 for its 147 weights. The grid is (across, down,
// images).
#include "inputs.cuh"
#include "tiles.cuh"

// BYTES, ROUNDED, WARPS, LINES, SLABS, FILTER_HEIGHT, STEPS, STRIDE, POOL, POOL_STRIDE, SHARED_BYTES,
// Activation, Element
#include "config.cuh"

constexpr int THREADS = 32 * WARPS, TILE_HEIGHT = WARPS * LINES, TILE_WIDTH = 16;
constexpr int POOLED_HEIGHT = (TILE_HEIGHT - POOL) / POOL_STRIDE + 1;
constexpr int POOLED_WIDTH = (TILE_WIDTH - POOL) / POOL_STRIDE + 1;

// A step covers four taps of a filter row. Shared memory first holds the weights and the patch, and then the
// convolved tile as [slab][pixel][chunk]. Slabs are offset by half the banks, to avoid conflicts.
constexpr int WEIGHT_CHUNKS = FILTER_HEIGHT * STEPS * SLABS * SLAB_WEIGHTS;
constexpr int PATCH_HEIGHT = STRIDE * (TILE_HEIGHT - 1) + FILTER_HEIGHT;
constexpr int PATCH_PITCH = STRIDE / 2 * (TILE_WIDTH - 1) + 2 * STEPS;
constexpr int PLANE_CHUNKS = (TILE_HEIGHT * TILE_WIDTH + 1) * SLAB_CHUNKS;
static_assert(fits(WEIGHT_CHUNKS + PATCH_HEIGHT * PATCH_PITCH, SHARED_BYTES));
static_assert(fits(SLABS* PLANE_CHUNKS, SHARED_BYTES));

struct Params {
  Input input;
  int height, width, pad_top, pad_left;
  const Chunk* weights;
  int convolved_height, convolved_width, pool_pad_top, pool_pad_left;
  int out_height, out_width;
  Output output;
};

extern "C" __global__ void __launch_bounds__(THREADS) stem(const __grid_constant__ Params p) {
  extern __shared__ Chunk shared[];
  const Output& out = p.output;
  const int image = blockIdx.z, first_y = blockIdx.y * POOLED_HEIGHT, first_x = blockIdx.x * POOLED_WIDTH;
  const int top = first_y * POOL_STRIDE - p.pool_pad_top, left = first_x * POOL_STRIDE - p.pool_pad_left;

  spread<WEIGHT_CHUNKS, THREADS>([&](int i) { copy_async(shared + i, p.weights + i); });
  commit_copies();
  wait_for_previous_launch();
  Chunk* const patch = shared + WEIGHT_CHUNKS;
  spread<PATCH_HEIGHT * PATCH_PITCH, THREADS>([&](unsigned i) {
    const int y = STRIDE * top - p.pad_top + i / PATCH_PITCH;
    patch[i] = mark_overflow(rounded(each([&](int element) {
      const int x = STRIDE * left - p.pad_left + 2 * (i % PATCH_PITCH) + element / 4;
      const bool valid = within(y, p.height) & within(x, p.width);  // padding is zero after normalising
      return read_input<BYTES, ROUNDED>(p.input, image, valid ? y * p.width + x : -1, element % 4);
    })));
  });
  wait_for_copies<0>();
  __syncthreads();

  Accumulator<2 * LINES, SLABS> sums;
  const Chunk* corner =
      patch + STRIDE * warp() * LINES * PATCH_PITCH + STRIDE / 2 * (lane() % 16) + lane() / 16;
#pragma unroll 1
  for (int tap_y = 0; tap_y < FILTER_HEIGHT; ++tap_y) {
#pragma unroll
    for (int k = 0; k < STEPS; ++k) {
      sums.multiply(
          [&](int line) { return load_fragment(corner + (STRIDE * line + tap_y) * PATCH_PITCH + 2 * k); },
          shared + (tap_y * STEPS + k) * SLABS * SLAB_WEIGHTS);
    }
  }
  __syncthreads();

#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    const int chunk = slab * SLAB_CHUNKS + own_chunk();
    const Vector bias = load_floats(out.bias, chunk);
#pragma unroll
    for (int row = 0; row < 2 * LINES; ++row) {
      const int y = warp() * LINES + row / 2, x = row % 2 * 8 + own_row();
      const bool exists = within(top + y, p.convolved_height) & within(left + x, p.convolved_width);
      shared[slab * PLANE_CHUNKS + (y * TILE_WIDTH + x) * SLAB_CHUNKS + own_chunk()] =
          exists ? Activation::finish(sums.result(row, slab) + bias, out.epilogue, chunk)
                 : repeated(-infinity());  // the pool's padding never wins
    }
  }
  __syncthreads();

  constexpr int PITCH = SLABS * SLAB_CHUNKS;
  spread<POOLED_HEIGHT * POOLED_WIDTH * PITCH, THREADS>([&](unsigned i) {
    const int y = i / PITCH / POOLED_WIDTH, x = i / PITCH % POOLED_WIDTH, chunk = i % PITCH;
    if (first_y + y >= p.out_height || first_x + x >= p.out_width || chunk >= out.pitch) return;
    const Chunk* window = shared + chunk / SLAB_CHUNKS * PLANE_CHUNKS +
                          (y * TILE_WIDTH + x) * POOL_STRIDE * SLAB_CHUNKS + chunk % SLAB_CHUNKS;
    Chunk largest = *window;
#pragma unroll
    for (int tap = 1; tap < POOL * POOL; ++tap) {
      largest = maximum(largest, window[(tap / POOL * TILE_WIDTH + tap % POOL) * SLAB_CHUNKS]);
    }
    const int index =
        ((image * p.out_height + first_y + y) * p.out_width + first_x + x) * out.spacing + chunk;
    if constexpr (sizeof(Element) == 1) {  // already quantised, and fp16 resolves all 256 levels
      reinterpret_cast<Bytes*>(out.pixels)[index] = quantize_quickly(widen(largest), out.quantization);
    } else {
      out.pixels[index] = largest;
    }
  });
}

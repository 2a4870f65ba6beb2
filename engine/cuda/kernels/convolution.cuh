// Convolution as an implicit GEMM: [output pixels] × [taps · input channels] × [output channels].
//
// The im2col matrix is never built. A step covers TILE_K channels of one tap, so each of its rows is
// consecutive chunks of the input, or zeros where the tap falls in the padding. A quantised input is padded
// with its zero point. Pitches and spacings here count 16-byte chunks, which hold 16 channels in int8.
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
  const Chunk* weights;  // [tap][run of input channels][slab]
  int slabs, steps;
  Divisor steps_per_tap, filter_width;
  // A block's slabs lie in one group, and it reads only that group's input channels.
  Divisor slabs_per_group;
  int group_pitch;
  unsigned zero_points;  // of a quantised input, in each of the four bytes
};

INLINE Chunk quantized_zeros(const Convolution& conv) {
  return {conv.zero_points, conv.zero_points, conv.zero_points, conv.zero_points};
}

INLINE int first_input_chunk(const Convolution& conv, int slab) {
  return divide(slab, conv.slabs_per_group).quotient * conv.group_pitch;
}

// PITCH is the chunks of input channels in a step.
template <int PITCH>
INLINE void prefetch_weights(const Convolution& conv) {
  prefetch_together(conv.weights, conv.steps * conv.slabs * (PITCH / 2 * SLAB_WEIGHTS));
}

// A block's TILE_M × TILE_N tile of the output, divided among WARPS_M × WARPS_N warps, and the loads of its
// operands. Each kind of GEMM derives from this. It defines SHARED_CHUNKS, and an `accumulate` that adds
// steps [begin, end) of the tile at (first_row, first_slab) to the sums.
template <class Operand, int TILE_M, int TILE_N, int TILE_K, int WARPS_M, int WARPS_N>
struct Tiling {
  static constexpr int M = TILE_M, N = TILE_N, THREADS = 32 * WARPS_M * WARPS_N;
  static constexpr int ROWS = M / WARPS_M / 8, SLABS = N / WARPS_N / 32;
  static constexpr int PITCH = TILE_K / CHUNK_CHANNELS<Operand>, RUNS = PITCH / 2;
  static constexpr int INPUT_CHUNKS = M * PITCH, WEIGHT_CHUNKS = N * PITCH;
  static constexpr int ALIGNMENT = sizeof(Chunk);  // of the shared memory
  static constexpr bool QUANTIZED = sizeof(Operand) == 1;
  using Sums = Accumulator<ROWS, SLABS, SumOf<Operand>>;

  // Where this warp's sums lie in the block's tile.
  static INLINE int warp_row() { return warp() / WARPS_N * 8 * ROWS; }
  static INLINE int warp_slab() { return warp() % WARPS_N * SLABS; }

  // The input addresses for the tile's pixels. In each step, a thread copies one chunk of COPIES pixels.
  struct Windows {
    static constexpr int SPACING = THREADS / PITCH, COPIES = M / SPACING;
    static_assert(SPACING % 8 == 0 && COPIES * SPACING == M);
    const Convolution& conv;
    int first_chunk, top[COPIES], left[COPIES], origin[COPIES], gate[COPIES];

    INLINE Windows(const Convolution& conv, const Rows& rows, int first_row, int first_slab)
        : conv(conv), first_chunk(first_input_chunk(conv, first_slab) + threadIdx.x % PITCH) {
      const Sweep& in = conv.input;
#pragma unroll
      for (int i = 0; i < COPIES; ++i) {
        const int row = first_row + i * SPACING + threadIdx.x / PITCH;
        const auto [image, y, x] = locate(min(row, rows.count - 1), rows);
        top[i] = y * in.stride_y - in.pad_top;
        left[i] = x * in.stride_x - in.pad_left;
        origin[i] = ((image * in.height + top[i]) * in.width + left[i]) * in.spacing;
        gate[i] = image * in.pitch;
        if (row >= rows.count) top[i] = in.height;  // makes every tap read padding
      }
    }

    // Fills a tile with a step's inputs, and if GATED the next tile with their gates.
    template <bool GATED, class Copy>
    INLINE void load(int step, Tile<PITCH> tile, bool needed, Copy copy) const {
      const Sweep& in = conv.input;
      const auto [tap, part] = divide(step, conv.steps_per_tap);
      const auto [tap_y, tap_x] = divide(tap, conv.filter_width);
      const int down = tap_y * in.dilation_y, across = tap_x * in.dilation_x;
      const int chunk = first_chunk + part * PITCH;
      const int offset = (down * in.width + across) * in.spacing + chunk;
#pragma unroll
      for (int i = 0; i < COPIES; ++i) {
        const bool valid = needed & (chunk < in.pitch) & within(top[i] + down, in.height) &
                           within(left[i] + across, in.width);
        Chunk* to = tile.from_row(i * SPACING).at(threadIdx.x / PITCH, threadIdx.x % PITCH);
        if constexpr (QUANTIZED) {
          copy(to, in.pixels + (origin[i] + offset), valid, quantized_zeros(conv));
        } else {
          copy(to, in.pixels + (origin[i] + offset), valid);
        }
        if constexpr (GATED) copy(to + INPUT_CHUNKS, conv.gate + (gate[i] + chunk), valid);
      }
    }
  };

  // Loads a step's weights, which are stored as [run of input channels][slab].
  template <class Copy>
  static INLINE void load_weights(const Convolution& conv, int first_slab, int step, Chunk* to, bool needed,
                                  Copy copy) {
    constexpr int RUN = WEIGHT_CHUNKS / RUNS;
    const int pitch = conv.slabs * SLAB_WEIGHTS;
    spread<WEIGHT_CHUNKS, THREADS>([&](unsigned i) {
      const int run = step * RUNS + i / RUN, column = first_slab * SLAB_WEIGHTS + i % RUN;
      copy(to + i, conv.weights + (run * pitch + column), needed & (column < pitch));
    });
  }

  // Accumulates one step with mma. fragment(m, k) is run k of the 16 pixels from 16m on, in this warp's tile.
  template <class Fragments, class Refill>
  static INLINE void multiply(Sums& sums, Fragments fragment, const Chunk* weights, Refill refill) {
#pragma unroll
    for (int k = 0; k < RUNS; ++k) {
      sums.multiply([&](int m) { return fragment(m, k); },
                    weights + (k * N / 32 + warp_slab()) * SLAB_WEIGHTS);
      // Start the next loads here, without a branch, so that their address arithmetic overlaps with the mma.
      if (k == 0) refill();
    }
  }
};

struct AsyncCopy {
  INLINE void operator()(Chunk* to, const Chunk* from, bool valid) const { copy_async(to, from, valid); }

  // cp.async can pad only with zeros, so store other padding directly. The pipeline's barrier covers both.
  INLINE void operator()(Chunk* to, const Chunk* from, bool valid, Chunk padding) const {
    if (valid) copy_async(to, from);
    if (!valid) *to = padding;
  }
};

// Any convolution, with mma. A stage holds a tile of inputs, one of gates if GATED, and the weights.
template <class T, int STAGES, bool GATED = false, bool STAGED = false>
struct ImplicitGemm : T {
  static constexpr int WEIGHTS = (GATED ? 2 : 1) * T::INPUT_CHUNKS, STAGE_CHUNKS = WEIGHTS + T::WEIGHT_CHUNKS;
  static constexpr int SHARED_CHUNKS = STAGES * STAGE_CHUNKS;

  static INLINE void accumulate(typename T::Sums& sums, Chunk* shared, const Convolution& conv,
                                const Rows& rows, int first_row, int first_slab, int begin, int end) {
    const typename T::Windows windows(conv, rows, first_row, first_slab);
    const auto load = [&]<class Copy = AsyncCopy>(int step, Chunk* stage, bool needed, Copy copy = {}) {
      windows.template load<GATED>(step, {stage}, needed, copy);
      T::load_weights(conv, first_slab, step, stage + WEIGHTS, needed, copy);
    };
    const auto compute = [&](int, Chunk* stage, auto refill) {
      const auto inputs = Tile<T::PITCH>{stage}.from_row(T::warp_row());
      const auto fragment = [&](int m, int k) {
        Fragment a = inputs.fragment(m, k);
        if constexpr (GATED) {
          const Fragment scale = inputs.from_row(T::M).fragment(m, k);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            a.words[i] = as_word(mark_overflow(__hmul2(as_halves(a.words[i]), as_halves(scale.words[i]))));
          }
        }
        return a;
      };
      T::multiply(sums, fragment, stage + WEIGHTS, refill);
    };

    if constexpr (STAGED) {
      static_assert(STAGES == 2);
      staged_pipeline<ceil_div(STAGE_CHUNKS, T::THREADS), STAGE_CHUNKS>(shared, begin, end, load, compute);
    } else {
      pipeline<STAGES, STAGE_CHUNKS>(shared, begin, end, load, compute);
    }
  }
};

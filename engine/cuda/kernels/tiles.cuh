// The vocabulary of the tensor-core kernels: a shared-memory Tile, a warp's Accumulator, and a pipeline.
//
// Pixels are the rows of every product, and output channels come in slabs of 32. The host packs weights in
// the order in which lanes read them (packing.py), and shuffles each slab's channels so that the eight sums a
// thread holds for a row are eight consecutive channels. Lane 4g + q thus owns chunk q of rows g, g + 8, ...,
// and can store it with one 16-byte write or feed it to another product, without going through shared memory.
//
// The left operand is fp16, with fp16 weights and float sums, or quantised bytes, with int8 weights and
// integer sums. Either way an mma takes two 16-byte chunks of each row (a "run" of 16 or 32 channels), so
// tiles, fragments and copies are the same for both.
#pragma once
#include "epilogue.cuh"

constexpr int SLAB_CHUNKS = 4;    // of one pixel
constexpr int SLAB_WEIGHTS = 64;  // the chunks of weights for one slab and one run of input channels

template <class Operand>
constexpr int CHUNK_CHANNELS = sizeof(Chunk) / sizeof(Operand);

// The type of the sums, for each type of operand.
float sum_of(__half);
int sum_of(Byte);
template <class Operand>
using SumOf = decltype(sum_of(Operand()));

__device__ constexpr bool fits(int chunks, int bytes) { return chunks * sizeof(Chunk) <= bytes; }

INLINE int warp() { return threadIdx.x / 32; }
INLINE int lane() { return threadIdx.x % 32; }
INLINE int own_row() { return lane() / 4; }
INLINE int own_chunk() { return lane() % 4; }

// Rows of PITCH chunks in shared memory. They are swizzled so that eight chunks fall in distinct banks both
// down a column, as ldmatrix reads them, and along the rows, as copies write them.
template <int PITCH>
struct Tile {
  Chunk* chunks;

  INLINE Chunk* at(int row, int chunk) const {
    constexpr int PERIOD = PITCH % 8 ? PITCH & -PITCH : 8;
    return chunks + row * PITCH + (chunk ^ (unsigned(row) / (8 / PERIOD) % PERIOD));
  }

  // The swizzle repeats every eight rows, so for a multiple of eight this is a constant offset.
  INLINE Tile from_row(int row) const { return {chunks + row * PITCH}; }

  // Loads the fragment for run k of the 16 rows from 16m on.
  INLINE Fragment fragment(int m, int k) const {
    return load_fragment(from_row(16 * m).at(lane() % 16, 2 * k + lane() / 16));
  }
};

// Reuses a slab of results, in registers, as another GEMM's left operand: run k (0 or 1) of the 16 pixels
// from 16m on. The channels are permuted, so that GEMM's weights must be packed to match.
template <int ROWS>
INLINE Fragment held_fragment(const Chunk (&x)[ROWS], int m, int k) {
  const Chunk upper = x[2 * m], lower = x[2 * m + 1];
  return k == 0 ? Fragment{upper.x, lower.x, upper.y, lower.y} : Fragment{upper.z, lower.z, upper.w, lower.w};
}

// In int8, a slab is a single run.
template <int ROWS>
INLINE Fragment held_fragment(const Bytes (&x)[ROWS], int m, int) {
  return {x[2 * m].x, x[2 * m + 1].x, x[2 * m].y, x[2 * m + 1].y};
}

// A warp's sums for SLABS slabs of 8 · ROWS pixels: each thread holds ROWS of the product's rows.
template <int ROWS, int SLABS, class Sum = float>
struct Accumulator {
  static_assert(ROWS % 2 == 0, "an mma covers 16 pixels");
  Sum sums[ROWS / 2][SLABS][4][4] = {};

  // Initialises the sums to the bias, which saves adding it later.
  INLINE void start_at(const Vector& bias) {
    static_assert(SLABS == 1);
#pragma unroll
    for (int i = 0; i < 8 * ROWS; ++i) sums[i / 16][0][i / 4 % 4][i % 4] = bias[i / 4 % 4 * 2 + i % 2];
  }

  // Adds a run of input channels. `fragment(m)` gives pixels 16m onwards; `weights` are SLABS slabs, in
  // shared memory.
  template <class Fragments>
  INLINE void multiply(Fragments fragment, const Chunk* weights) {
    Fragment a[ROWS / 2];
#pragma unroll
    for (int m = 0; m < ROWS / 2; ++m) a[m] = fragment(m);
#pragma unroll
    for (int n = 0; n < 2 * SLABS; ++n) {
      const Chunk b = weights[32 * n + lane()];
#pragma unroll
      for (int m = 0; m < ROWS / 2; ++m) {
        mma(sums[m][n / 2][n % 2 * 2], a[m], b.x, b.y);
        mma(sums[m][n / 2][n % 2 * 2 + 1], a[m], b.z, b.w);
      }
    }
  }

  // Accumulates a slab of input channels that are a previous GEMM's results, still in registers.
  template <class Held>
  INLINE void multiply_held(const Held (&x)[ROWS], const Chunk* weights) {
#pragma unroll
    for (int k = 0; k < sizeof(Held) / 8; ++k) {
      multiply([&](int m) { return held_fragment(x, m, k); }, weights + k * SLABS * SLAB_WEIGHTS);
    }
  }

  // This thread's chunk of pixel 8 row + own_row().
  INLINE Vector result(int row, int slab) const {
    return each([&](int i) { return float(sums[row / 2][slab][i / 2][row % 2 * 2 + i % 2]); });
  }

  // Slabs past the layer's last are computed like its last, so that nothing branches, and are never stored.
  static INLINE int chunk_of(int slab, const Output& out) {
    return min(slab * SLAB_CHUNKS + own_chunk(), out.pitch - 1);
  }

  INLINE void add(int row, int slab, const Vector& x) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[row / 2][slab][i / 2][row % 2 * 2 + i % 2] += x[i];
  }

  // Dequantises integer sums. Float sums are returned as they are, by reference.
  INLINE decltype(auto) as_floats(const Output& out, int first_slab) {
    if constexpr (IS_INTEGER<Sum>) {
      Accumulator<ROWS, SLABS> floats;
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        const Vector scales = load_floats(out.scales, chunk_of(first_slab + slab, out));
#pragma unroll
        for (int i = 0; i < 8 * ROWS; ++i) {
          floats.sums[i / 16][slab][i / 4 % 4][i % 4] =
              sums[i / 16][slab][i / 4 % 4][i % 4] * scales[i / 4 % 4 * 2 + i % 2];
        }
      }
      return floats;
    } else {
      return *this;
    }
  }

  INLINE void add_bias(const Output& out, int first_slab) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const Vector bias = load_floats(out.bias, chunk_of(first_slab + slab, out));
#pragma unroll
      for (int row = 0; row < ROWS; ++row) add(row, slab, bias);
    }
  }

  // Calls f(row, slab, address) for each of this thread's chunks that exists in an activation.
  // `pixel(row)` is an index into the activation, or negative for a row that does not exist.
  template <class Pointer, class Pixels, class F>
  static INLINE void for_each_chunk(Pointer pixels, int pitch, int spacing, int first_slab, Pixels pixel,
                                    F f) {
    const int first_chunk = first_slab * SLAB_CHUNKS + own_chunk();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const Pointer first = pixels + (pixel(row) * spacing + first_chunk);
      const int remaining = pixel(row) >= 0 ? pitch - first_chunk : 0;
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        if (slab * SLAB_CHUNKS < remaining) f(row, slab, first + slab * SLAB_CHUNKS);
      }
    }
  }

  // A thread's share of a tile of values.
  template <class Element>
  struct Chunks {
    Stored<Element> at[ROWS][SLABS];
  };

  template <class Addend, class Pixels>
  static INLINE Chunks<Addend> load_residual(const Output& out, int first_slab, Pixels pixel) {
    Chunks<Addend> residual = {};
    if (const auto pixels = reinterpret_cast<const Stored<Addend>*>(out.residual)) {
      for_each_chunk(pixels, out.pitch, out.residual_spacing, first_slab, pixel,
                     [&](int row, int slab, auto from) { residual.at[row][slab] = load_stored(from); });
    }
    return residual;
  }

  template <class Addend>
  INLINE void add(const Chunks<Addend>& x, const Quantization& q) {
#pragma unroll
    for (int i = 0; i < ROWS * SLABS; ++i) add(i / SLABS, i % SLABS, widen(x.at[i / SLABS][i % SLABS], q));
  }

  // Applies the activation to sums that have their bias. It adds the residual only if it has a step for that.
  template <class Activation, class Element, class Addend = __half>
  INLINE Chunks<Element> activate(const Output& out, int first_slab,
                                  const Chunks<Addend>& residual = {}) const {
    Chunks<Element> y;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int chunk = chunk_of(first_slab + slab, out);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        const Vector addend = widen(residual.at[row][slab], out.residual_quantization);
        y.at[row][slab] = activated<Activation, Element>(result(row, slab), out, chunk, addend);
      }
    }
    return y;
  }

  // The results of a projection shortcut, in the form in which another product's epilogue adds them.
  template <class Addend>
  INLINE auto as_residual(const Output& shortcut, int first_slab) {
    auto&& floats = as_floats(shortcut, first_slab);
    floats.add_bias(shortcut, first_slab);
    return floats.template activate<Chain<>, Addend>(shortcut, first_slab);
  }

  // Applies the residual and the activation to sums that include the bias, and stores them. All stores come
  // last, because the compiler cannot move a load above a store.
  template <class Activation, class Element, class Addend, class Pixels>
  INLINE void store(const Output& out, int first_slab, Pixels pixel, const Chunks<Addend>& residual,
                    bool present) {
    if (!Activation::ADDS_RESIDUAL && present) add(residual, out.residual_quantization);
    const Chunks<Element> y = activate<Activation, Element>(out, first_slab, residual);
    for_each_chunk(reinterpret_cast<Stored<Element>*>(out.pixels), out.pitch, out.spacing, first_slab, pixel,
                   [&](int row, int slab, auto to) { *to = y.at[row][slab]; });
  }

  // The whole epilogue, for a kernel that has no registers to hold the residual any earlier.
  template <class Activation, class Element = __half, class Addend = __half, class Pixels>
  INLINE void finish(Output out, int first_slab, Pixels pixel) {
    add_bias(out, first_slab);
    if constexpr (!Activation::ADDS_RESIDUAL) {  // adding it right away frees its registers
      if (has_residual<Addend>(out))
        add(load_residual<Addend>(out, first_slab, pixel), out.residual_quantization);
      out.residual = nullptr;
    }
    store<Activation, Element>(out, first_slab, pixel, load_residual<Addend>(out, first_slab, pixel), false);
  }
};

// Calls f(i) for each i below COUNT, spread over the block's THREADS threads.
template <int COUNT, int THREADS, class F>
INLINE void spread(F f) {
#pragma unroll
  for (int first = 0; first < COUNT; first += THREADS) {
    if (first + THREADS <= COUNT || first + threadIdx.x < COUNT) f(first + threadIdx.x);
  }
}

// Runs steps [begin, end) through a ring of STAGES buffers of STAGE_CHUNKS each, so that the copies for the
// next steps are in flight while one computes. The ring is free again on return.
//
// load(step, buffer, needed) starts a step's copies; past the end, where they are not `needed`, it must read
// nothing. compute(step, buffer, refill) runs once the whole block's copies have arrived. It must call
// refill() once, which starts the next load, at whatever point suits its own instructions.
template <int STAGES, int STAGE_CHUNKS, class Load, class Compute>
INLINE void pipeline(Chunk* ring, int begin, int end, Load load, Compute compute) {
  constexpr int AHEAD = STAGES - 1;
  const auto start = [&](int step, int offset) {
    load(step, ring + offset, step < end);
    commit_copies();  // even when empty: the wait below counts groups
  };
#pragma unroll 1
  for (int stage = 0; stage < AHEAD; ++stage) start(begin + stage, stage * STAGE_CHUNKS);

  int ready = 0, spent = AHEAD * STAGE_CHUNKS;
#pragma unroll 1
  for (int step = begin; step < end; ++step) {
    wait_for_copies<AHEAD - 1>();
    __syncthreads();  // publishes this step's copies, and frees the spent buffer
    compute(step, ring + ready, [&] { start(step + AHEAD, spent); });
    spent = ready;
    ready = ready == AHEAD * STAGE_CHUNKS ? 0 : ready + STAGE_CHUNKS;
  }
  wait_for_copies<0>();  // a load that was not needed may still be writing zeros
  __syncthreads();
}

// A double-buffered `pipeline` for Turing, which has no cp.async: the next step's COPIES chunks are staged in
// each thread's registers while this step computes. `load` takes a copy function as its fourth argument. It
// is called twice for each step: once to read from global memory, and once to write to shared memory.
template <int COPIES, int STAGE_CHUNKS, class Load, class Compute>
INLINE void staged_pipeline(Chunk* ring, int begin, int end, Load load, Compute compute) {
  Chunk held[COPIES];
  const auto fetch = [&](int step) {
    int i = 0;
    load(step, ring, step < end, [&](Chunk*, const Chunk* from, bool valid, Chunk padding = {}) {
      held[i++] = valid ? *from : padding;
    });
  };
  fetch(begin);
#pragma unroll 1
  for (int step = begin; step < end; ++step) {
    Chunk* const buffer = ring + (step & 1) * STAGE_CHUNKS;
    int i = 0;
    load(step, buffer, true, [&](Chunk* to, const Chunk*, bool, Chunk = {}) { *to = held[i++]; });
    // Fetch before the barrier, with plain loads. Otherwise ptxas delays the loads until after the mma.
    fetch(step + 1);
    __syncthreads();
    compute(step, buffer, [] {});
  }
  __syncthreads();
}

// softmax(scale · queries · keysᵀ + bias) · values for each head (heads.cuh), with no score ever stored.
//
// A block keeps 32 · ROWS queries of one head in shared memory, and streams the keys and values past them,
// KEYS at a time. Each row carries its largest score so far, and sums that are relative to it (the online
// softmax of Milakov and Gimelshein, as in Dao's FlashAttention-2). Scores stay in fp32, where they cannot
// overflow. The weights, which are at most 1, go from one product to the next in registers. Values that are
// wider than VALUE_CHUNKS are shared out among several blocks.
#include "heads.cuh"

#include "config.cuh"  // ROWS, KEYS, KEY_CHUNKS, VALUE_CHUNKS, BIASED, SHARED_BYTES

constexpr int QUERIES = 32 * ROWS, SLABS = KEYS / 32, STAGES = 2;
constexpr int STAGE_CHUNKS = KEYS * (KEY_CHUNKS + VALUE_CHUNKS);
static_assert(fits(QUERIES* KEY_CHUNKS + STAGES * STAGE_CHUNKS, SHARED_BYTES));
static_assert(fits(QUERIES* VALUE_CHUNKS, SHARED_BYTES));

struct Params {
  Heads queries, keys, values;
  Chunk* output;
  const Chunk* bias;  // fp32, [head][query][key], with the keys padded to whole steps
  int out_spacing, bias_head_stride, bias_query_stride;  // in chunks; zero along a broadcast axis
  float scale;                                           // like the bias, it has been multiplied by log2(e)
  Divisor value_tiles;
};

// Reduces across the four threads that share a row.
template <class Combine>
INLINE float across_row(float x, Combine combine) {
  x = combine(x, __shfl_xor_sync(0xffffffff, x, 1));
  return combine(x, __shfl_xor_sync(0xffffffff, x, 2));
}

// The online softmax's state for a warp. A thread holds two channels of each chunk, for ROWS rows.
struct RunningMeans {
  float sums[ROWS / 2][VALUE_CHUNKS][4] = {};
  float totals[ROWS] = {};  // of this thread's own weights
  float peaks[ROWS];

  INLINE RunningMeans() {
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      peaks[row] = -3.4028235e38f;  // finite, for a step that is all masked
  }

  INLINE float& sum(int row, int chunk, int i) { return sums[row / 2][chunk][row % 2 * 2 + i]; }

  // Turns a row's next scores into weights, and rescales its sums. A NaN skips the maximum, not the sums.
  INLINE void weigh(int row, Vector (&scores)[SLABS]) {
    float peak = peaks[row];
#pragma unroll
    for (int i = 0; i < 8 * SLABS; ++i) peak = fmaxf(peak, scores[i / 8][i % 8]);
    peak = across_row(peak, [](float a, float b) { return fmaxf(a, b); });
    const float decay = exp2f(peaks[row] - peak);
    peaks[row] = peak;
    totals[row] *= decay;
#pragma unroll
    for (int i = 0; i < 2 * VALUE_CHUNKS; ++i) sum(row, i / 2, i % 2) *= decay;
#pragma unroll
    for (int i = 0; i < 8 * SLABS; ++i)
      totals[row] += scores[i / 8][i % 8] = exp2f(scores[i / 8][i % 8] - peak);
  }

  // Accumulates the values of 32 keys. The values' rows were shuffled in the same way as the keys'.
  INLINE void add(const Chunk (&weights)[ROWS], Tile<VALUE_CHUNKS> values) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
      for (int chunk = 0; chunk < VALUE_CHUNKS; chunk += 2) {
        const Fragment b =
            load_transposed_fragment(values.from_row(16 * k).at(lane() % 16, chunk + lane() / 16));
#pragma unroll
        for (int m = 0; m < ROWS / 2; ++m) {
          mma(sums[m][chunk], held_fragment(weights, m, k), b.words[0], b.words[1]);
          mma(sums[m][chunk + 1], held_fragment(weights, m, k), b.words[2], b.words[3]);
        }
      }
    }
  }

  // Normalises the sums, and writes them to the warp's rows of a tile. Four threads fill each chunk.
  INLINE void finish(Tile<VALUE_CHUNKS> tile) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const float share = __fdividef(1.0f, across_row(totals[row], [](float a, float b) { return a + b; }));
#pragma unroll
      for (int chunk = 0; chunk < VALUE_CHUNKS; ++chunk) {
        const __half2 mean = __floats2half2_rn(sum(row, chunk, 0) * share, sum(row, chunk, 1) * share);
        reinterpret_cast<unsigned*>(tile.at(8 * row + own_row(), chunk))[own_chunk()] =
            as_word(mark_overflow(mean));
      }
    }
  }
};

// The minimum blocks per multiprocessor. Without a bound, ptxas spills registers to fit one more.
constexpr int RESIDENT = ROWS == 2 && KEY_CHUNKS <= 8 && VALUE_CHUNKS <= 8 ? 3 : 2;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attention(const __grid_constant__ Params p) {
  extern __shared__ Chunk shared[];
  wait_for_previous_launch();
  const Division part = divide(blockIdx.y, p.value_tiles);
  const int image = blockIdx.z, head = part.quotient, first_chunk = part.remainder * VALUE_CHUNKS;
  const int first_query = blockIdx.x * QUERIES;
  const Matrix keys(p.keys, image, head), values(p.values, image, head);

  const Tile<KEY_CHUNKS> queries{shared};
  Matrix(p.queries, image, head)
      .copy_to<QUERIES, false>(queries, first_query, 0);  // completes with the first keys

  // Scales, biases and masks this thread's eight products of one row and one slab.
  const auto scores_of = [&](const Vector& products, int row, int chunk) {
    Vector bias = {};
    if constexpr (BIASED) {
      const int query = min(first_query + 8 * (ROWS * warp() + row) + own_row(), p.queries.length - 1);
      bias = load_floats(p.bias, head * p.bias_head_stride + query * p.bias_query_stride + chunk);
    }
    const int real = p.keys.length - 8 * chunk;
    return each([&](int i) { return i < real ? fmaf(products[i], p.scale, bias[i]) : -infinity(); });
  };

  RunningMeans means;
  pipeline<STAGES, STAGE_CHUNKS>(
      shared + QUERIES * KEY_CHUNKS, 0, ceil_div(p.keys.length, KEYS),
      [&](int step, Chunk* buffer, bool needed) {
        keys.copy_to<KEYS, true>(Tile<KEY_CHUNKS>{buffer}, step * KEYS, 0, needed);
        values.copy_to<KEYS, true>(Tile<VALUE_CHUNKS>{buffer + KEYS * KEY_CHUNKS}, step * KEYS, first_chunk,
                                   needed);
      },
      [&](int step, Chunk* buffer, auto refill) {
        refill();
        Accumulator<ROWS, SLABS> products;
        multiply_by_transposed(products, queries, Tile<KEY_CHUNKS>{buffer});
        Chunk weights[SLABS][ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
          Vector scores[SLABS];
#pragma unroll
          for (int slab = 0; slab < SLABS; ++slab) {
            scores[slab] =
                scores_of(products.result(row, slab), row, (step * SLABS + slab) * SLAB_CHUNKS + own_chunk());
          }
          means.weigh(row, scores);
#pragma unroll
          for (int slab = 0; slab < SLABS; ++slab) weights[slab][row] = rounded(scores[slab]);
        }
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
          means.add(weights[slab], Tile<VALUE_CHUNKS>{buffer + KEYS * KEY_CHUNKS}.from_row(32 * slab));
        }
      });

  const Tile<VALUE_CHUNKS> results{shared};
  means.finish(results.from_row(8 * ROWS * warp()));
  __syncthreads();
  spread<QUERIES * VALUE_CHUNKS, THREADS>([&](unsigned i) {
    const int query = first_query + i / VALUE_CHUNKS, chunk = first_chunk + i % VALUE_CHUNKS;
    if (query >= p.queries.length || chunk >= p.values.width) return;
    p.output[(image * p.queries.length + query) * p.out_spacing + head * p.values.width + chunk] =
        *results.at(i / VALUE_CHUNKS, i % VALUE_CHUNKS);
  });
}

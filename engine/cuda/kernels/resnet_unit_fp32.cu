// What resnet_unit.cu and depthwise.cu compute, with activations and weights in fp32, on the CUDA cores.
//
// A thread owns one chunk of ROWS output pixels, and a warp four chunks of 8 · ROWS pixels. So each input
// load is shared by four threads and each weight load by eight, and other warps find the weights in L1.
#include "convolution.cuh"

#include "config.cuh"  // ROWS, GATED, DEPTHWISE, Activation

constexpr int THREADS = 128;

// The output's chunks come in groups, each of which reads only its own `group_pitch` input chunks.
struct Filter {
  Sweep input;
  const Chunk* gate;     // [image][chunk]: scales the input, in a GATED kernel
  const Chunk* weights;  // [tap][a group's input channel][output chunk], or if DEPTHWISE [tap][chunk]
  int taps, group_pitch;
  Divisor width, chunks_per_group;
};

struct Params {
  Filter filters[2];
  int filter_count;
  Rows rows;
  Divisor column_tiles;
  Output output;
};

INLINE void accumulate(Vector (&sums)[ROWS], const Filter& filter, int first_row, int chunk,
                       const Params& p) {
  const Sweep& in = filter.input;
  const int first_chunk = divide(chunk, filter.chunks_per_group).quotient * filter.group_pitch;
  const int parts = min(filter.group_pitch, in.pitch - first_chunk);  // the last group may be cut short
#pragma unroll 1
  for (int tap = 0; tap < filter.taps; ++tap) {
    const auto [tap_y, tap_x] = divide(tap, filter.width);
    int origin[ROWS], gate[ROWS];  // the first is negative where the tap falls in the padding
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const Position at = locate(min(first_row + 8 * row, p.rows.count - 1), p.rows);
      const int y = at.y * in.stride_y - in.pad_top + tap_y * in.dilation_y;
      const int x = at.x * in.stride_x - in.pad_left + tap_x * in.dilation_x;
      const bool inside = within(y, in.height) & within(x, in.width);
      origin[row] = inside ? ((at.image * in.height + y) * in.width + x) * in.spacing + first_chunk : -1;
      gate[row] = at.image * in.pitch + first_chunk;
    }
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      Vector inputs[ROWS] = {};
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
        if (origin[row] >= 0) inputs[row] = load<float>(in.pixels, origin[row] + part);
        if constexpr (GATED) inputs[row] = inputs[row] * load<float>(filter.gate, gate[row] + part);
      }
      if constexpr (DEPTHWISE) {
        const Vector weights = load<float>(filter.weights, tap * p.output.pitch + chunk);
#pragma unroll
        for (int row = 0; row < ROWS; ++row) sums[row] = sums[row] + inputs[row] * weights;
      } else {
#pragma unroll
        for (int c = 0; c < 8; ++c) {
          const int line = 8 * (tap * filter.group_pitch + part) + c;
          const Vector weights = load<float>(filter.weights, line * p.output.pitch + chunk);
#pragma unroll
          for (int row = 0; row < ROWS; ++row) add_scaled(sums[row], inputs[row][c], weights);
        }
      }
    }
  }
}

// The minimum blocks per multiprocessor. Without a bound, ptxas spills registers to fit one more.
constexpr int RESIDENT = ROWS == 1 ? 6 : ROWS <= 4 && !GATED ? 3 : 2;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    resnet_unit_fp32(const __grid_constant__ Params p) {
  wait_for_previous_launch();
  const Output& out = p.output;
  const auto [row_tile, column_tile] = divide(blockIdx.x, p.column_tiles);
  const int first_row = 8 * ROWS * (THREADS / 32 * row_tile + warp()) + own_row();
  const int chunk = SLAB_CHUNKS * column_tile + own_chunk();
  if (first_row >= p.rows.count || chunk >= out.pitch) return;

  Vector sums[ROWS] = {};
#pragma unroll 1
  for (int i = 0; i < p.filter_count; ++i) accumulate(sums, p.filters[i], first_row, chunk, p);

  const Vector bias = load_floats(out.bias, chunk);
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const int pixel = first_row + 8 * row;
    if (pixel >= p.rows.count) break;
    const Vector residual =
        out.residual ? load<float>(out.residual, pixel * out.residual_spacing + chunk) : Vector{};
    const Vector sum = Activation::ADDS_RESIDUAL ? sums[row] + bias : sums[row] + bias + residual;
    store<float>(out.pixels, pixel * out.spacing + chunk,
                 Activation::apply(sum, out.epilogue, chunk, residual));
  }
}

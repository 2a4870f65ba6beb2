// output = activation(conv(x) + bias + r), as in resnet_unit.cu but with no gate on the input, by Hopper's
// copy engine (TMA) and wgmma.
//
// Blocks are persistent: block b computes tiles b, b + gridDim.x, ..., each of TILE_M output pixels and
// TILE_N channels. Its warps are specialised. Two threads of the first warpgroup are the producers, of inputs
// and of weights, which keep a ring of stages full from one tile into the next. The other warpgroups are
// consumers, in TEAMS teams of WARPGROUPS. A team shares a tile's pixels. Two teams take turns at the tensor
// cores ("ping-pong"), so that one's epilogue runs behind the other's products.
//
// A stage is one step: a Tile of inputs, with a row for each pixel and TILE_K channels of one tap, and a Tile
// of weights, with a row for each output channel. The copy engine gathers, pads and swizzles the inputs. The
// weights come swizzled from the host, with their rows shuffled as tiles.cuh describes. The copy engine pads
// with zero bytes, so a quantised input that is padded must have a zero point of 0.
#include "convolution.cuh"

// TILE_M, TILE_N, TILE_K, WARPGROUPS, TEAMS, STAGES, SHORTCUT_APART, SHARED_BYTES, Activation, Operand,
// Addend, Element
#include "config.cuh"

constexpr int CONSUMERS = WARPGROUPS * TEAMS, THREADS = 128 * (1 + CONSUMERS);
constexpr int PITCH = TILE_K / CHUNK_CHANNELS<Operand>;
constexpr int INPUT_CHUNKS = TILE_M * PITCH, STAGE_CHUNKS = (TILE_M + TILE_N) * PITCH;
constexpr int PRODUCTS = TILE_M / WARPGROUPS / 64;  // of a warpgroup, each for 64 pixels
using Sum = SumOf<Operand>;
using Sums = Accumulator<2 * PRODUCTS, TILE_N / 32, Sum>;
using Floats = Accumulator<2 * PRODUCTS, TILE_N / 32>;

struct Params {
  TensorMap inputs[2];
  Convolution convolutions[2];
  int convolution_count, steps;
  Rows rows;
  int tiles;
  Divisor column_tiles;
  Output output, shortcut;
};

// The block's steps are numbered through all its tiles. Step s goes through stage s % STAGES.
struct Ring {
  Chunk stages[STAGES][STAGE_CHUNKS];
  Barrier full[STAGES], empty[STAGES];
  Barrier turn[TEAMS];  // a phase ends when the other team has started the last step of a tile
};
static_assert(sizeof(Ring) <= SHARED_BYTES && STAGE_CHUNKS * sizeof(Chunk) % 1024 == 0);

struct Corner {
  int row, slab;
};

INLINE Corner corner_of(int tile, const Params& p) {
  const auto [row_tile, column_tile] = divide(tile, p.column_tiles);
  return {row_tile * TILE_M, column_tile * (TILE_N / 32)};
}

// Calls f(corner, index of the convolution) for each run of steps that the block computes, in order.
template <class F>
INLINE void for_each_run(const Params& p, F f) {
#pragma unroll 1
  for (int tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
#pragma unroll 1
    for (int i = 0; i < p.convolution_count; ++i) f(corner_of(tile, p), i);
  }
}

// Waits until the step's stage is free, and returns its index. Its `full` barrier then expects `bytes` more.
INLINE int acquire(Ring& ring, unsigned step, int bytes) {
  const int stage = step % STAGES;
  if (step >= STAGES) ring.empty[stage].wait(step / STAGES - 1);
  ring.full[stage].arrive_expecting(bytes);
  return stage;
}

INLINE void produce_inputs(Ring& ring, const Params& p) {
  unsigned step = 0;
  for_each_run(p, [&](Corner corner, int i) {
    const Convolution& conv = p.convolutions[i];
    const Sweep& in = conv.input;
    const Position first = locate(corner.row, p.rows);
    const int top = first.y * in.stride_y - in.pad_top, left = first.x * in.stride_x - in.pad_left;
    const int first_channel = CHUNK_CHANNELS<Operand> * first_input_chunk(conv, corner.slab);
    const int parts = conv.steps_per_tap.value, filter_width = conv.filter_width.value;
    int part = 0, tap_y = 0, tap_x = 0;
    wait_for_previous_launch();
#pragma unroll 1
    for (const unsigned end = step + conv.steps; step < end; ++step) {
      const int stage = acquire(ring, step, INPUT_CHUNKS * sizeof(Chunk));
      copy_windows(ring.stages[stage], p.inputs[i], first_channel + part * TILE_K, first.image, top, left,
                   tap_y * in.dilation_y, tap_x * in.dilation_x, ring.full[stage]);
      if (++part == parts) part = 0, ++tap_x;
      if (tap_x == filter_width) tap_x = 0, ++tap_y;
    }
  });
}

// Weights are constants, so their first stages fill while the previous launch ends.
INLINE void produce_weights(Ring& ring, const Params& p) {
  constexpr int SLAB_ROWS = 32 * PITCH;  // in chunks
  unsigned step = 0;
  for_each_run(p, [&](Corner corner, int i) {
    const Convolution& conv = p.convolutions[i];
    // The rows of slabs past the layer's last keep whatever they held, and make sums that are never stored.
    const int bytes = min(TILE_N / 32, conv.slabs - corner.slab) * SLAB_ROWS * sizeof(Chunk);
    const Chunk* weights = conv.weights + corner.slab * SLAB_ROWS;
#pragma unroll 1
    for (const unsigned end = step + conv.steps; step < end; ++step, weights += conv.slabs * SLAB_ROWS) {
      const int stage = acquire(ring, step, bytes);
      copy_bulk(ring.stages[stage] + INPUT_CHUNKS, weights, bytes, ring.full[stage]);
    }
  });
}

// Starts a step's products for the warpgroup whose pixels begin at `first_row` of the tile.
INLINE void multiply(Sums& accumulator, const Chunk* stage, int first_row) {
  auto& sums = reinterpret_cast<Sum(&)[PRODUCTS][TILE_N / 2]>(accumulator.sums);
  const auto inputs = describe_matrix<PITCH>(stage + first_row * PITCH);
  const auto weights = describe_matrix<PITCH>(stage + INPUT_CHUNKS);
  begin_products();
#pragma unroll
  for (int chunk = 0; chunk < PITCH; chunk += 2) {
#pragma unroll
    for (int m = 0; m < PRODUCTS; ++m)
      wgmma<TILE_N>(sums[m], inputs + (64 * m * PITCH + chunk), weights + chunk);
  }
  commit_products();
}

INLINE void pin(Sums& sums) { pin(reinterpret_cast<Sum(&)[PRODUCTS * TILE_N / 2]>(sums.sums)); }

// Adds steps [begin, end) to the sums, and frees their stages. `started()` runs once the last has started.
template <class F>
INLINE void accumulate(Sums& sums, Ring& ring, unsigned begin, unsigned end, int first_row, F started) {
  const auto release = [&](unsigned step) {
    if (lane() == 0) ring.empty[step % STAGES].arrive();
  };
#pragma unroll 1
  for (unsigned step = begin; step < end; ++step) {
    ring.full[step % STAGES].wait(step / STAGES);
    multiply(sums, ring.stages[step % STAGES], first_row);
    wait_for_products<1>();
    if (step > begin) release(step - 1);
  }
  started();
  wait_for_products<0>();
  pin(sums);
  release(end - 1);
}

INLINE void consume(Ring& ring, const Params& p, int consumer) {
  const int team = consumer / WARPGROUPS, first_row = consumer % WARPGROUPS * 64 * PRODUCTS;
#pragma unroll 1
  for (int count = team; blockIdx.x + count * gridDim.x < p.tiles; count += TEAMS) {
    const Corner corner = corner_of(blockIdx.x + count * gridDim.x, p);
    const auto pixel = [&, own = corner.row + first_row + warp() % 4 * 16 + own_row()](int row) {
      const int index = own + row / 2 * 64 + row % 2 * 8;
      return index < p.rows.count ? index : -1;
    };
    Sums sums;
    if constexpr (!IS_INTEGER<Sum>) sums.add_bias(p.output, corner.slab);
    wait_for_previous_launch();
    Floats::Chunks<Addend> residual;  // loads while the wgmmas run
    if constexpr (!SHORTCUT_APART) residual = Floats::load_residual<Addend>(p.output, corner.slab, pixel);
    pin(sums);

    if (TEAMS > 1 && count > 0) ring.turn[team].wait((count - 1) / TEAMS);
    unsigned begin = count * p.steps;
    const unsigned end = begin + p.steps;
    if constexpr (SHORTCUT_APART) {
      accumulate(sums, ring, begin, begin + p.convolutions[0].steps, first_row, [] {});
      begin += p.convolutions[0].steps;
      residual = sums.as_residual<Addend>(p.shortcut, corner.slab);
      sums = {};
      pin(sums);
    }
    accumulate(sums, ring, begin, end, first_row, [&] {
      if (TEAMS > 1 && lane() == 0) ring.turn[(team + 1) % TEAMS].arrive();
    });
    auto&& floats = sums.as_floats(p.output, corner.slab);
    if constexpr (IS_INTEGER<Sum>) floats.add_bias(p.output, corner.slab);
    floats.store<Activation, Element>(p.output, corner.slab, pixel, residual,
                                      SHORTCUT_APART || has_residual<Addend>(p.output));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, CONSUMERS > 1 ? 1 : 2)
    resnet_unit_tma(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) Chunk shared[];  // the swizzle depends on the address
  Ring& ring = *reinterpret_cast<Ring*>(shared);
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; ++i) ring.full[i].initialize(2), ring.empty[i].initialize(4 * WARPGROUPS);
    for (Barrier& turn : ring.turn) turn.initialize(4 * WARPGROUPS);
    Barrier::publish_to_copy_engine();
  }
#pragma unroll 1
  for (int i = 0; i < p.convolution_count; ++i) {
    if (threadIdx.x == 32) prefetch(p.inputs[i]);
    prefetch_weights<PITCH>(p.convolutions[i]);
  }
  __syncthreads();

  // The shuffle tells ptxas that the value is warp-uniform, so that it can use a uniform register.
  const int warp_index = __shfl_sync(0xffffffff, warp(), 0);
  if (warp_index < 4) {
    if constexpr (CONSUMERS > 1) shrink_registers<CONSUMERS == 2 ? 40 : 32>();
    if (warp_index == 0 && elected()) produce_inputs(ring, p);
    if (warp_index == 1 && elected()) produce_weights(ring, p);
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<CONSUMERS == 2 ? 232 : 160>();
    consume(ring, p, warp_index / 4 - 1);
  }
}

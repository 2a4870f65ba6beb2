// Turns JPEGs' coded data into coefficients, in parallel although no code's start is known before the last
// one's end. It relies on Huffman codes falling back into step (Weißenberger and Schmidt, arXiv 2111.09219).
//
// A thread owns a piece of 128 bytes, and a block a span of 128 pieces. There are three launches:
//   GUESS  Each thread decodes its piece as if an MCU began there, and publishes the state in which it
//   leaves.
//          One whose neighbour left in another state than it assumed decodes again, until none does.
//   JOIN   The same, with each span entered as the one before it was left. Then the pieces' counts are
//   summed. WRITE  Each thread now knows its MCU and DC values, and decodes once more to store and to check.
// So the serial work is at most two spans. Data that stays out of step for longer, as megapixels of one flat
// colour do, is flagged for the host. So is anything that libjpeg would warn of or refuse.
#include "jpeg.cuh"

#include "config.cuh"  // THREADS, PIECE_BYTES

enum Step { GUESS, JOIN, WRITE };

constexpr int ROW_BYTES = PIECE_BYTES + 16;  // a piece's last symbol, or a marker, may end in the next one
constexpr int MARK_WORDS = ROW_BYTES / 32 + 1;
constexpr int LOOKUP_BITS = 10;
constexpr int NO_CODE = 17;  // as a length
constexpr int RST0 = 0xD0, EOI = 0xD9;

// What a stretch of data holds. MCUs and DC differences count from its last marker, which resets them.
struct Tally {
  int markers, mcus, ended;
  int dc[3];
};

__device__ Tally operator+(const Tally& a, Tally b) {
  if (!b.markers) b.mcus += a.mcus, b.dc[0] += a.dc[0], b.dc[1] += a.dc[1], b.dc[2] += a.dc[2];
  b.markers += a.markers, b.ended |= a.ended;
  return b;
}

// A state is a byte each for the bit in the piece, the coefficient in the block and the block in the MCU.
struct Piece {
  int entry, exit;
  Tally tally;  // its own after GUESS, and that of the span's earlier pieces after JOIN
};

struct Span {
  int guessed_exit, exit;
  Tally tally;
};

struct Codes {
  // For each length: the first 16 bits that begin with a longer code, and a code's offset to its symbol.
  int limits[NO_CODE], offsets[NO_CODE];
  unsigned short lookup[1 << LOOKUP_BITS];  // length << 8 | symbol, or zero for a longer code
};

// A piece without the zero that is stuffed after each 0xFF, in big-endian words.
struct Row {
  unsigned words[ROW_BYTES / 4];
  unsigned marks[MARK_WORDS];  // a bit for each byte that begins a marker

  Byte& byte(int index) { return reinterpret_cast<Byte*>(words)[index ^ 3]; }
  unsigned peek(int bit) const { return __funnelshift_l(words[bit / 32 + 1], words[bit / 32], bit); }

  int next_marker(int bit) const {
    for (int from = (bit + 7) / 8; from < 32 * MARK_WORDS; from = (from | 31) + 1) {
      if (const unsigned later = marks[from / 32] >> from % 32) return 8 * (from + __ffs(later) - 1);
    }
    return 1 << 30;
  }
};
static_assert(sizeof(Row) / 4 % 2, "an odd pitch spreads a warp's rows over the banks");

__shared__ Codes codes[4];
__shared__ Row rows[THREADS];
__shared__ Tally sums[THREADS];
__shared__ int exits[THREADS];

// The entry for the code that 16 bits begin with, which is at least `length` long.
__device__ int search(const Jpeg& jpeg, int table, int bits, int length) {
  while (length < NO_CODE && bits >= codes[table].limits[length]) ++length;
  if (length == NO_CODE) return NO_CODE << 8;
  const int index = codes[table].offsets[length] + (bits >> (16 - length));
  return length << 8 | byte_of(jpeg.tables[table].symbols, index & 255);
}

__device__ void build_codes(const Job& job, const Jpeg& jpeg) {
  if (const int table = threadIdx.x; table < 4) {
    int code = 0, symbols = 0;
#pragma unroll 1
    for (int length = 1; length < NO_CODE; ++length, code *= 2) {
      const int count = byte_of(jpeg.tables[table].counts, length - 1);
      codes[table].offsets[length] = symbols - code;
      code += count, symbols += count;
      codes[table].limits[length] = code << (16 - length);
    }
    if (code >= 2 << 16) atomicOr(job.status, DAMAGED);  // too many codes, or one that is all ones
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < 4 << LOOKUP_BITS; i += THREADS) {
    const int table = i >> LOOKUP_BITS, prefix = i % (1 << LOOKUP_BITS), bits = prefix << (16 - LOOKUP_BITS);
    codes[table].lookup[prefix] = bits < codes[table].limits[LOOKUP_BITS] ? search(jpeg, table, bits, 1) : 0;
  }
  __syncthreads();
}

// Fills the thread's row from the piece at `start`, of which `left` bytes remain. Returns the piece's bits.
__device__ int unstuff(const Jpeg& jpeg, int start, int left) {
  const unsigned* data = reinterpret_cast<const unsigned*>(&jpeg + 1) + start / 4;
  Row& row = rows[threadIdx.x];
  for (unsigned& word : row.marks) word = 0;
  int previous = start ? data[-1] >> 24 : 0, kept = 0, own = 0;
#pragma unroll 1
  for (int at = 0; at < ROW_BYTES; at += 4) {
    const unsigned word = at < left ? data[at / 4] : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int byte = at + i < left ? word >> 8 * i & 255 : 0;
      if (previous == 0xFF && byte && kept) row.marks[(kept - 1) / 32] |= 1u << (kept - 1) % 32;
      if (previous != 0xFF || byte) row.byte(kept++) = byte;
      if (at + i < min(left, PIECE_BYTES)) own = kept;
      previous = byte;
    }
  }
  return 8 * own;
}

// Where the MCU that a tally has reached belongs.
struct Place {
  long long mcu;
  bool expected;
  Block* blocks;  // null outside the window

  Place() = default;
  Place(const Job& job, const Tally& tally) : blocks(nullptr) {
    const Jpeg& jpeg = jpeg_of(job);
    mcu = 1ll * tally.markers * jpeg.restart_interval + tally.mcus;
    expected = mcu < jpeg.mcus && tally.mcus < jpeg.restart_interval;
    const unsigned y = unsigned(mcu) / jpeg.mcus_across - jpeg.window_top;
    const unsigned x = unsigned(mcu) % jpeg.mcus_across - jpeg.window_left;
    if (y < jpeg.window_height && x < jpeg.window_width) {
      blocks = blocks_of(job) + (y * jpeg.window_width + x) * jpeg.mcu_blocks;
    }
  }
};

// Decodes the symbols that begin in the thread's first `end` bits, from `state`, and adds them to the tally.
// Returns the next piece's state, or when WRITING the bits to set in the status. Every turn consumes a bit.
template <bool WRITING>
__device__ int decode(const Job& job, int end, int state, Tally& tally) {
  const Jpeg& jpeg = jpeg_of(job);
  Row& row = rows[threadIdx.x];
  const int second = jpeg.components[1].first_block, third = jpeg.components[2].first_block;
  const int mcu_blocks = jpeg.mcu_blocks;
  int tables = 0;
#pragma unroll
  for (int c = 0; c < 3; ++c)
    tables |= (jpeg.components[c].dc_table | jpeg.components[c].ac_table << 2) << 4 * c;

  int bit = state & 255, k = state >> 8 & 255, block = state >> 16, marker = row.next_marker(bit);
  Place place;
  if (WRITING) place = Place(job, tally);
  while (bit < end) {
    const int component = (block >= second) + (block >= third),
              table = tables >> (4 * component + (k ? 2 : 0)) & 3;
    const unsigned bits = row.peek(bit);
    int entry = codes[table].lookup[bits >> (32 - LOOKUP_BITS)];
    if (!entry) entry = search(jpeg, table, bits >> 16, LOOKUP_BITS + 1);
    const int length = entry >> 8, zeros = entry >> 4 & 15, size = entry & 15;

    if (bit + length + size > marker) {  // the ones that pad a byte are no whole code
      const int code = row.byte(marker / 8 + 1);
      if (WRITING) {
        if (k || block || marker - bit > 7) return DAMAGED;
        if (code == EOI) return place.mcu == jpeg.mcus ? ENDED : DAMAGED;
        const bool due = tally.mcus == jpeg.restart_interval && place.mcu < jpeg.mcus;
        if (!due || code != RST0 + tally.markers % 8) return DAMAGED;
      }
      tally = {tally.markers + 1, 0, tally.ended || (code & ~7) != RST0, {}};
      bit = marker + 16, k = block = 0, marker = row.next_marker(bit);
      if (WRITING) place = Place(job, tally);
      continue;
    }

    bit += length + size;
    const unsigned extra =
        bits << length;  // a negative value begins with a zero, and counts up from the least
    int value = __funnelshift_l(extra, 0, size) - (extra >> 31 ? 0 : (1 << size) - 1);
    const bool stored = size || !k;
    if (k) {
      k += size || zeros == 15 ? zeros : 64;  // no size means 16 zeros, or the block's end
    } else {
      int dc = 0;
#pragma unroll
      for (int c = 0; c < 3; ++c) {
        if (c == component) dc = tally.dc[c] += value;
      }
      value = dc;
    }
    if (WRITING) {
      if (!place.expected || length == NO_CODE || (stored && k > 63) || value != short(value)) return DAMAGED;
      if (stored && place.blocks) reinterpret_cast<short*>(place.blocks + block)[k] = value;
    }
    if (++k < 64) continue;
    k = 0;
    if (++block < mcu_blocks) continue;
    block = 0, ++tally.mcus;
    if (WRITING) place = Place(job, tally);
  }
  return WRITING ? 0 : (bit - end) | k << 8 | block << 16;
}

// Leaves in `sums` each thread's tally, added to those of all the threads before it.
__device__ void accumulate(Tally tally) {
  sums[threadIdx.x] = tally;
#pragma unroll 1
  for (int distance = 1; distance < THREADS; distance *= 2) {
    __syncthreads();
    if (threadIdx.x >= distance) tally = sums[threadIdx.x - distance] + tally;
    __syncthreads();
    sums[threadIdx.x] = tally;
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) jpeg_huffman(const __grid_constant__ Params p) {
  const Job job = p.jobs[blockIdx.y];
  const int span = blockIdx.x, thread = threadIdx.x, start = (span * THREADS + thread) * PIECE_BYTES;
  const int left = job.picture->scan_bytes - start;
  if (span * THREADS * PIECE_BYTES >= job.picture->scan_bytes) return;
  const Jpeg& jpeg = jpeg_of(job);
  Span* const spans = reinterpret_cast<Span*>(job.scratch + jpeg.spans_at);
  Piece& saved = reinterpret_cast<Piece*>(job.scratch + jpeg.pieces_at)[span * THREADS + thread];
  Piece piece = saved;
  build_codes(job, jpeg);
  const int end = left > 0 ? unstuff(jpeg, start, left) : 0;

  if (p.step == WRITE) {
    const int share = (span + THREADS - 1) / THREADS;
    Tally tally = {};
#pragma unroll 1
    for (int i = thread * share; i < min((thread + 1) * share, span); ++i) tally = tally + spans[i].tally;
    accumulate(tally);
    tally = sums[THREADS - 1] + piece.tally;
    if (left <= 0 || tally.ended) return;  // phones append other images, and videos
    const bool in_step = thread || !span || piece.entry == spans[span - 1].exit;
    if (const int status = in_step ? decode<true>(job, end, piece.entry, tally) : DAMAGED) {
      atomicOr(job.status, status);
    }
    return;
  }

  int entry = p.step == JOIN && span && !thread ? spans[span - 1].guessed_exit : piece.entry;
  bool stale = left > 0 && (p.step == GUESS || entry != piece.entry);
  while (__syncthreads_or(stale)) {  // each round settles at least the first stale piece for good
    if (stale) {
      piece.entry = entry, piece.tally = {};
      piece.exit = decode<false>(job, end, entry, piece.tally);
    }
    exits[thread] = piece.exit;
    __syncthreads();
    if (thread) entry = exits[thread - 1];
    stale = left > 0 && entry != piece.entry;
  }
  if (p.step == GUESS) {
    if (thread == THREADS - 1) spans[span].guessed_exit = piece.exit;
  } else {
    accumulate(piece.tally);
    if (thread == THREADS - 1) spans[span].exit = piece.exit, spans[span].tally = sums[thread];
    piece.tally = thread ? sums[thread - 1] : Tally{};
  }
  saved = piece;
}

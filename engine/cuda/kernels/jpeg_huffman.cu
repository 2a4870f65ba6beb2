// Huffman-decodes JPEGs in parallel, although a code's start is unknown until the previous one is decoded. It
// relies on Huffman codes self-synchronising (Weißenberger and Schmidt, arXiv 2111.09219).
//
// A thread owns a "piece" of 128 bytes, and a block a "span" of 128 pieces. There are three launches:
//   GUESS  Each thread decodes its piece as if an MCU began there, and publishes its final state. It decodes
//          again whenever its left neighbour's final state differs from the one it started in.
//   JOIN   The same, but each span starts in the previous span's final state. Then all count their MCUs.
//   WRITE  Each thread now knows its MCU and DC values, and decodes once more to store and validate.
// So the serial work is at most two spans. Data that takes longer to synchronise, such as megapixels of one
// flat colour, is flagged for the host to decode. So is anything that libjpeg would warn about or refuse.
#include "jpeg_codes.cuh"  // with config.cuh: THREADS, PIECE_BYTES

enum Step { GUESS, JOIN, WRITE };

constexpr int ROW_BYTES = PIECE_BYTES + 16;  // a piece's last symbol, or a marker, may end in the next one
constexpr int MARK_WORDS = ROW_BYTES / 32 + 1;
constexpr int RST0 = 0xD0, EOI = 0xD9;

// Counts over a stretch of data, for a prefix sum. A restart marker resets the MCUs and the DC differences.
struct Tally {
  int markers, mcus, ended;
  int dc[3];
};

__device__ Tally operator+(const Tally& a, Tally b) {
  if (!b.markers) b.mcus += a.mcus, b.dc[0] += a.dc[0], b.dc[1] += a.dc[1], b.dc[2] += a.dc[2];
  b.markers += a.markers, b.ended |= a.ended;
  return b;
}

// `entry` and `exit` are decoder states: a byte each for the bit, the coefficient and the block in the MCU.
struct Piece {
  int entry, exit;
  Tally tally;  // that of the span's earlier pieces, after JOIN
};

struct Span {
  int guessed_exit, exit;
  Tally tally;
};

// A piece without the zero that is stuffed after each 0xFF, in big-endian words.
struct Row {
  unsigned words[ROW_BYTES / 4];
  unsigned marks[MARK_WORDS];  // a bit for each byte that begins a marker

  Byte& byte(int index) { return reinterpret_cast<Byte*>(words)[index ^ 3]; }

  int next_marker(int bit) const {
    for (int from = (bit + 7) / 8; from < 32 * MARK_WORDS; from = (from | 31) + 1) {
      if (const unsigned later = marks[from / 32] >> from % 32) return 8 * (from + __ffs(later) - 1);
    }
    return 1 << 30;
  }
};
static_assert(sizeof(Row) / 4 % 2, "an odd pitch spreads a warp's rows over the banks");

// Keeps the next bits in registers, so that no load lies between one symbol's length and the next's look-up.
struct BitReader {
  const Row& row;
  int bit;
  unsigned words[3];

  void seek(int to) {
    bit = to;
#pragma unroll
    for (int i = 0; i < 3; ++i) words[i] = row.words[bit / 32u + i];
  }

  unsigned peek() const { return __funnelshift_l(words[1], words[0], bit); }

  void skip(int count) {  // under 32
    const bool crosses = (bit ^ bit + count) & 32;
    bit += count;
    if (crosses) words[0] = words[1], words[1] = words[2], words[2] = row.words[bit / 32u + 2];
  }
};

__shared__ Codes codes[TABLES];
__shared__ Row rows[THREADS];
__shared__ Tally sums[THREADS];
__shared__ int exits[THREADS];

__device__ void load_codes(const Photo& photo) {
  const uint4* from = reinterpret_cast<const uint4*>(codes_of(photo));
#pragma unroll
  for (int first = 0; first < sizeof(codes) / sizeof(uint4); first += THREADS) {
    const int i = first + threadIdx.x;
    if (i < sizeof(codes) / sizeof(uint4)) reinterpret_cast<uint4*>(codes)[i] = from[i];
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

// The output position of the current MCU. It copies the JPEG's geometry into registers, because the compiler
// would otherwise reload it after every store.
struct Place {
  Block* window;
  int mcus, mcus_across, restart_interval, mcu_blocks, top, height, left, width;
  long long mcu;
  unsigned y, x;

  Place(const Photo& photo, const Jpeg& jpeg)
      : window(blocks_of(photo)),
        mcus(jpeg.mcus),
        mcus_across(jpeg.mcus_across),
        restart_interval(jpeg.restart_interval),
        mcu_blocks(jpeg.mcu_blocks),
        top(jpeg.window_top),
        height(jpeg.window_height),
        left(jpeg.window_left),
        width(jpeg.window_width) {}

  void seek(const Tally& tally) {
    mcu = 1ll * tally.markers * restart_interval + tally.mcus;
    y = unsigned(mcu) / mcus_across, x = unsigned(mcu) % mcus_across;
  }

  void next() {
    ++mcu;
    if (++x == mcus_across) x = 0, ++y;
  }

  void store(int block, int k, short value) const {
    if ((y - top < height) & (x - left < width)) {
      reinterpret_cast<short*>(window + (((y - top) * width + x - left) * mcu_blocks + block))[k] = value;
    }
  }
};

// Decodes the symbols that begin in the thread's first `end` bits, from `state`, and adds them to the tally.
// Returns the next piece's state or, when WRITING, the bits to set in the status. Every iteration consumes at
// least one bit, so the loop ends on any input.
//
// The common cases use selects and not branches, to avoid divergence.
template <bool WRITING>
__device__ int decode(const Photo& photo, int end, int state, Tally& tally) {
  const Jpeg& jpeg = jpeg_of(photo);
  Row& row = rows[threadIdx.x];
  const int second = jpeg.components[1].first_block, third = jpeg.components[2].first_block;
  const int mcu_blocks = jpeg.mcu_blocks;
  const auto component_of = [&](int block) { return (block >= second) + (block >= third); };
  unsigned dc_tables = 0, ac_tables = 0;  // two bits for each block of an MCU
#pragma unroll 1
  for (int block = 0; block < mcu_blocks; ++block) {
    const Component& component = jpeg.components[component_of(block)];
    dc_tables |= component.dc_table << 2 * block, ac_tables |= component.ac_table << 2 * block;
  }

  BitReader reader{row};
  reader.seek(state & 255);
  int k = state >> 8 & 255, block = state >> 16, marker = row.next_marker(reader.bit);
  Place place(photo, jpeg);
  if (WRITING) place.seek(tally);
  while (reader.bit < end) {
    const int table = (k ? ac_tables : dc_tables) >> 2 * block & 3;
    const unsigned bits = reader.peek();
    Symbol symbol = codes[table].look_up(bits >> 16);
    if (!symbol.packed | (reader.bit + symbol.bits() > marker)) {
      if (!symbol.packed) symbol = codes[table].search_unlisted(bits >> 16);
      if (reader.bit + symbol.bits() > marker) {  // only padding bits remain before the marker
        const int code = row.byte(marker / 8 + 1);
        if (WRITING) {
          if (k || block || marker - reader.bit > 7) return DAMAGED;
          if (code == EOI) return place.mcu == place.mcus ? ENDED : DAMAGED;
          const bool due = tally.mcus == place.restart_interval && place.mcu < place.mcus;
          if (!due || code != RST0 + tally.markers % 8) return DAMAGED;
        }
        tally = {tally.markers + 1, 0, tally.ended || (code & ~7) != RST0, {}};
        reader.seek(marker + 16);
        k = block = 0, marker = row.next_marker(reader.bit);
        if (WRITING) place.seek(tally);
        continue;
      }
    }
    reader.skip(symbol.bits());

    // JPEG's EXTEND: a value whose first bit is 0 is negative.
    const unsigned extra = bits << symbol.length();
    const int coded = __funnelshift_l(extra, 0, symbol.size()) - (extra >> 31 ? 0 : (1 << symbol.size()) - 1);
    const int changed = k ? -1 : component_of(block), next = k ? k + symbol.advance() : 1;
    int value = coded;
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      tally.dc[c] += c == changed ? coded : 0;
      value = c == changed ? tally.dc[c] : value;
    }
    if (WRITING) {
      const bool stored = symbol.size() || !k;
      const bool expected = (place.mcu < place.mcus) & (tally.mcus < place.restart_interval);
      if (!expected | (symbol.length() == NO_CODE) | (stored & (next > 64)) | (value != short(value)))
        return DAMAGED;
      if (stored) place.store(block, next - 1, value);
    }
    const bool block_ends = next >= 64, mcu_ends = block_ends & (block + 1 == mcu_blocks);
    k = block_ends ? 0 : next;
    block = mcu_ends ? 0 : block + block_ends;
    tally.mcus += mcu_ends;
    if (WRITING && mcu_ends) place.next();
  }
  return WRITING ? 0 : (reader.bit - end) | k << 8 | block << 16;
}

// An inclusive prefix sum of the threads' tallies, into `sums`.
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
  const Photo photo = p.photos[blockIdx.y];
  if (!photo.picture) return;
  const int span = blockIdx.x, thread = threadIdx.x, start = (span * THREADS + thread) * PIECE_BYTES;
  const int left = photo.picture->scan_bytes - start;
  if (span * THREADS * PIECE_BYTES >= photo.picture->scan_bytes) return;
  const Jpeg& jpeg = jpeg_of(photo);
  Span* const spans = reinterpret_cast<Span*>(photo.scratch + jpeg.spans_at);
  Piece& saved = reinterpret_cast<Piece*>(photo.scratch + jpeg.pieces_at)[span * THREADS + thread];
  Piece piece = saved;
  load_codes(photo);
  const int end = left > 0 ? unstuff(jpeg, start, left) : 0;

  if (p.step == WRITE) {
    const int share = (span + THREADS - 1) / THREADS;
    Tally tally = {};
#pragma unroll 1
    for (int i = thread * share; i < min((thread + 1) * share, span); ++i) tally = tally + spans[i].tally;
    accumulate(tally);
    tally = sums[THREADS - 1] + piece.tally;
    if (left <= 0 || tally.ended) return;  // phones append other images and videos after EOI
    const bool in_step = thread || !span || piece.entry == spans[span - 1].exit;
    if (const int status = in_step ? decode<true>(photo, end, piece.entry, tally) : DAMAGED) {
      atomicOr(photo.status, status);
    }
    return;
  }

  int entry = p.step == JOIN && span && !thread ? spans[span - 1].guessed_exit : piece.entry;
  bool stale = left > 0 && (p.step == GUESS || entry != piece.entry);
  while (__syncthreads_or(stale)) {  // each round fixes at least the first stale piece
    if (stale) {
      Tally unused = {};  // a dead tally halves the instructions of these rounds
      piece.entry = entry, piece.exit = decode<false>(photo, end, entry, unused);
    }
    exits[thread] = piece.exit;
    __syncthreads();
    if (thread) entry = exits[thread - 1];
    stale = left > 0 && entry != piece.entry;
  }
  if (p.step == GUESS) {
    if (thread == THREADS - 1) spans[span].guessed_exit = piece.exit;
  } else {
    if (left > 0) decode<false>(photo, end, piece.entry, piece.tally);
    accumulate(piece.tally);
    if (thread == THREADS - 1) spans[span].exit = piece.exit, spans[span].tally = sums[thread];
    piece.tally = thread ? sums[thread - 1] : Tally{};
  }
  saved = piece;
}

// Look-up tables that decode the Huffman code at the start of 16 bits, nearly always in one access.
#pragma once
#include "jpeg.cuh"

#include "config.cuh"  // CODES_BYTES, and whatever the kernel takes

constexpr int NO_CODE = 17;  // as a length

// A decoded Huffman symbol. `bits` counts the code and the `size` value bits that follow it. For an AC code,
// `advance` is the number of coefficients that it covers.
struct Symbol {
  unsigned short packed;  // zero for a code that is not in the look-up table

  static INLINE Symbol of(int length, int symbol) {
    const int zeros = symbol >> 4, size = symbol & 15;
    const int advance = size || zeros == 15 ? zeros + 1 : 64;  // no size means 16 zeros, or the block's end
    return {static_cast<unsigned short>(advance << 9 | size << 5 | length + size)};
  }

  INLINE int bits() const { return packed & 31; }
  INLINE int size() const { return packed >> 5 & 15; }
  INLINE int length() const { return bits() - size(); }
  INLINE int advance() const { return packed >> 9; }
};

// The codes of one length: they count up from `first_code`, and stand for the symbols from `first_symbol` on.
struct CodesOfLength {
  int length, first_code, first_symbol;

  INLINE int count(const Table& table) const { return byte_of(table.counts, length - 1); }
  INLINE CodesOfLength next(const Table& table) const {
    return {length + 1, 2 * (first_code + count(table)), first_symbol + count(table)};
  }
};

// The slow path, which tries every code length from that of `codes` on.
INLINE Symbol search(const Table& table, int bits, CodesOfLength codes = {1, 0, 0}) {
#pragma unroll 1
  for (; codes.length < NO_CODE; codes = codes.next(table)) {
    const int place = (bits >> (16 - codes.length)) - codes.first_code;
    if (place < codes.count(table)) {
      return Symbol::of(codes.length, byte_of(table.symbols, (codes.first_symbol + place) & 255));
    }
  }
  return Symbol::of(NO_CODE, 0);
}

// The look-up table for one Huffman table. Codes of up to ten bits are indexed by their first ten bits.
// Nearly all longer ones begin with six ones, and are indexed by their last ten. The rest use `search`.
struct alignas(16) Codes {
  static constexpr int INDEX_BITS = 10, HALF = 1 << INDEX_BITS, FIRST_LONG = (1 << 16) - HALF;
  Symbol symbols[2 * HALF];
  Table table;
  CodesOfLength shortest_long;

  static INLINE Symbol listed_at(const Table& table, int index) {
    if (index >= HALF) return search(table, FIRST_LONG + index - HALF);
    const Symbol symbol = search(table, index << (16 - INDEX_BITS));
    return symbol.length() <= INDEX_BITS ? symbol : Symbol{};
  }

  INLINE void prepare_search(const Table& from) {
    CodesOfLength codes = {1, 0, 0};
#pragma unroll 1
    while (codes.length <= INDEX_BITS) codes = codes.next(from);
    table = from, shortest_long = codes;
  }

  INLINE Symbol look_up(int bits) const {
    return symbols[bits >= FIRST_LONG ? bits - FIRST_LONG + HALF : bits >> (16 - INDEX_BITS)];
  }

  INLINE Symbol search_unlisted(int bits) const { return search(table, bits, shortest_long); }
};

constexpr int TABLES = 4;
static_assert(TABLES * sizeof(Codes) == CODES_BYTES);

__device__ Codes* codes_of(const Photo& photo) {
  return reinterpret_cast<Codes*>(photo.scratch + jpeg_of(photo).codes_at);
}

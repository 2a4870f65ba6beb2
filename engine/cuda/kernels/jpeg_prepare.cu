// Initialises each photo's status. For a JPEG, also builds its Huffman look-up tables, and zeroes its
// coefficients and the state of jpeg_huffman.cu.
#include "jpeg_codes.cuh"

// Whether a table has too many codes, or one that is all ones.
INLINE bool is_overfull(const Table& table) {
  int covered = 0;  // how many 16-bit strings begin with a code
#pragma unroll
  for (int length = 1; length <= 16; ++length) covered += byte_of(table.counts, length - 1) << (16 - length);
  return covered >= 1 << 16;
}

extern "C" __global__ void jpeg_prepare(const __grid_constant__ Params p) {
  const Photo photo = p.photos[blockIdx.y];
  if (!photo.picture) return;
  const bool is_jpeg = photo.picture->scan_bytes;
  const Jpeg& jpeg = jpeg_of(photo);
  if (blockIdx.x == 0) {
    const bool damaged =
        __syncthreads_or(is_jpeg && threadIdx.x < TABLES && is_overfull(jpeg.tables[threadIdx.x]));
    if (threadIdx.x == 0) *photo.status = damaged ? DAMAGED : 0;
  }
  if (!is_jpeg) return;

  uint4* const zeros = blocks_of(photo)->rows;
  for_each_index((jpeg.codes_at - jpeg.blocks_at) / sizeof(uint4), [&](unsigned i) { zeros[i] = {}; });
  Codes* const codes = codes_of(photo);
  for_each_index(TABLES, [&](unsigned i) { codes[i].prepare_search(jpeg.tables[i]); });
  for_each_index(TABLES * 2 * Codes::HALF, [&](unsigned i) {
    const int table = i / (2 * Codes::HALF), index = i % (2 * Codes::HALF);
    codes[table].symbols[index] = Codes::listed_at(jpeg.tables[table], index);
  });
}

// A baseline JPEG, as parsed by the host. The sizes and offsets are trusted, but the Huffman tables and the
// entropy-coded data come from the file and may hold anything.
//
// The components are interleaved in MCUs, each a few 8×8 blocks of every component. Only the window of MCUs
// that the crop reads is stored, MCU by MCU. A block is 64 coefficients in zigzag order, and the IDCT
// overwrites its first half with 64 samples. The decoded, upright pixels come first in scratch memory.
#pragma once
#include "picture.cuh"

// Bits of a photo's status. Decoding has succeeded only if the status is exactly ENDED.
constexpr int ENDED = 1, DAMAGED = 2;

struct Component {
  int log_across, log_down;  // log2 of its blocks in an MCU
  int first_block;           // its first block's index in an MCU, or `mcu_blocks` if it is absent
  int dc_table, ac_table;
  unsigned quantizers[16];  // bytes, in zigzag order
};

struct Table {
  unsigned counts[4];    // bytes: how many codes have each length
  unsigned symbols[64];  // bytes, in the order of their codes
};

// The header of a JPEG picture. The entropy-coded data follows it in memory.
struct Jpeg {
  int height, width;  // as stored
  int orientation;    // EXIF's, from 1 to 8
  int grey, ycc, bgr;
  int log_across, log_down, mcu_blocks;  // the largest sampling factors, and all blocks in an MCU
  int mcus_across, mcus, restart_interval;
  int window_top, window_height, window_left, window_width;  // in MCUs
  int blocks_at, pieces_at, spans_at, codes_at;              // offsets in the scratch memory
  Component components[3];
  Table tables[4];
};

struct Block {
  uint4 rows[8];
};

__device__ const Jpeg& jpeg_of(const Photo& photo) {
  return *reinterpret_cast<const Jpeg*>(photo.picture + 1);
}

__device__ Block* blocks_of(const Photo& photo) {
  return reinterpret_cast<Block*>(photo.scratch + jpeg_of(photo).blocks_at);
}

__device__ int byte_of(const unsigned* words, int index) {
  return reinterpret_cast<const Byte*>(words)[index];
}

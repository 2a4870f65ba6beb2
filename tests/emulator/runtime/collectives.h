// Operations that exchange data among the lanes of a warp.
//
// A register of packed halves, read as 64 values in lane order, is one row-major 8x8 matrix. That is the
// whole layout of ldmatrix, and of mma's A operand (rows by k) and B operand (columns by k).
#pragma once

#include "half.h"
#include "machine.h"
#include "memory.h"

using RowOrder = s32 __attribute__((vector_size(32)));
using RowBits = u32 __attribute__((vector_size(32)));

inline void unpack_matrix(const Register& packed, Row* rows) {
#ifdef __F16C__
  using Halves = short __attribute__((vector_size(16)));
  for (int row = 0; row < 8; ++row)
    rows[row] = __builtin_ia32_vcvtph2ps256(reinterpret_cast<const Halves*>(packed.lane)[row]);
#else
  for (int index = 0; index < 64; ++index)
    reinterpret_cast<f32*>(rows)[index] = from_half(reinterpret_cast<const u16*>(packed.lane)[index]);
#endif
}

// A register of packed bytes is an 8x16 matrix, which becomes two: its even columns and its odd ones. A
// product takes both operands apart alike, and its sums of 32 products of bytes are exact in f32.
inline void unpack_bytes(const Register& packed, bool is_signed, Matrix& even, Matrix& odd) {
  const u16* pairs = reinterpret_cast<const u16*>(packed.lane);
  const s32 sign = is_signed ? 128 : 0;
  for (int index = 0; index < 64; ++index) {
    reinterpret_cast<f32*>(even.rows)[index] = ((pairs[index] & 0xff) ^ sign) - sign;
    reinterpret_cast<f32*>(odd.rows)[index] = ((pairs[index] >> 8) ^ sign) - sign;
  }
}

// Three perfect shuffles transpose an 8x8 matrix.
inline void transpose(Row* rows) {
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    Row mixed[8];
#pragma GCC unroll 4
    for (int row = 0; row < 4; ++row) {
      mixed[2 * row] = __builtin_shuffle(rows[row], rows[row + 4], RowOrder{0, 8, 1, 9, 2, 10, 3, 11});
      mixed[2 * row + 1] = __builtin_shuffle(rows[row], rows[row + 4], RowOrder{4, 12, 5, 13, 6, 14, 7, 15});
    }
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) rows[row] = mixed[row];
  }
}

// D = A x B + C for 16 rows and 8 columns. D is operands 0 to 3, and C the four from operand `C`: of each, 0
// and 1 are the even and odd columns of the top 8 rows, and 2 and 3 those of the bottom 8. B has k down its
// rows. With HALVES = 1 there are only the top 8. Integer sums wrap.
template <int STEPS, bool INTEGER = false, int HALVES = 2>
inline void accumulate(Warp& warp, const Instruction& in, const Matrix* a, const Matrix* b, int C) {
  Row result[4][4];
  const auto add = [](Row to, Row x) {
    return INTEGER ? Row(RowBits(to) + RowBits(__builtin_convertvector(x, RowOrder))) : to + x;
  };
  for (int half = 0; half < HALVES; ++half) {
    const Row* even = reinterpret_cast<const Row*>(warp.operand(in, C + 2 * half).lane);
    const Row* odd = reinterpret_cast<const Row*>(warp.operand(in, C + 2 * half + 1).lane);
    Row sum[8] = {};
    for (int step = 0; step < STEPS; ++step) {
      for (int k = 0; k < 8; ++k) {
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row)
          sum[row] += reinterpret_cast<const f32*>(&a[HALVES * step + half].rows[row])[k] * b[step].rows[k];
      }
    }
#pragma GCC unroll 4
    for (int pair = 0; pair < 4; ++pair) {
      const Row upper = sum[2 * pair], lower = sum[2 * pair + 1];
      result[2 * half][pair] =
          add(even[pair], __builtin_shuffle(upper, lower, RowOrder{0, 2, 4, 6, 8, 10, 12, 14}));
      result[2 * half + 1][pair] =
          add(odd[pair], __builtin_shuffle(upper, lower, RowOrder{1, 3, 5, 7, 9, 11, 13, 15}));
    }
  }
  for (int index = 0; index < 2 * HALVES; ++index)
    memcpy(&warp.operand(in, index), result[index], sizeof(Register));
  if (SiteCounts* site = warp.site(in)) site->macs += 8 * HALVES * 8 * 8 * STEPS;
}

// Operands: D (4), A (2 for every 8 of k), B (1 for every 8 of k), C (4).
template <int K>
void multiply(Warp& warp, const Instruction& in, u32) {
  constexpr int STEPS = K / 8, A = 4, B = A + 2 * STEPS, C = B + STEPS;
  Matrix a[2 * STEPS], b[STEPS];
  for (int index = 0; index < 2 * STEPS; ++index) unpack_matrix(warp.operand(in, A + index), a[index].rows);
  for (int step = 0; step < STEPS; ++step)
    unpack_matrix(warp.operand(in, B + step), b[step].rows), transpose(b[step].rows);
  accumulate<STEPS>(warp, in, a, b, C);
}

// The same for unsigned bytes times signed ones. Each register of A or B holds 16 of k.
template <int M, int K>
void multiply_bytes(Warp& warp, const Instruction& in, u32) {
  constexpr int HALVES = M / 8, PARTS = K / 16, A = 2 * HALVES, B = A + HALVES * PARTS, C = B + PARTS;
  Matrix a[2 * PARTS][HALVES], b[2 * PARTS];
  for (int part = 0; part < PARTS; ++part) {
    for (int half = 0; half < HALVES; ++half)
      unpack_bytes(warp.operand(in, A + HALVES * part + half), false, a[2 * part][half],
                   a[2 * part + 1][half]);
    unpack_bytes(warp.operand(in, B + part), true, b[2 * part], b[2 * part + 1]);
  }
  for (Matrix& matrix : b) transpose(matrix.rows);
  accumulate<2 * PARTS, true, HALVES>(warp, in, a[0], b, C);
}

// Each group of eight lanes points at the rows of one matrix.
template <Direction DIRECTION, bool TRANSPOSED>
void move_matrices(Warp& warp, const Instruction& in, u32) {
  const u32 lanes = ALL_LANES >> (WARP_SIZE - 8 * in.count);
  Request request;
  access(warp, in, request, lanes, 16, DIRECTION);
  if (request.shared_lanes != lanes) fail("a matrix lies outside shared memory");
  auto move = [](u16* held, u16* stored, int bytes) {
    DIRECTION == READ ? memcpy(held, stored, bytes) : memcpy(stored, held, bytes);
  };
  for (int matrix = 0; matrix < in.count; ++matrix) {
    u16* held = reinterpret_cast<u16*>(warp.operand(in, 1 + matrix).lane);
    for (int row = 0; row < 8; ++row) {
      u16* stored = reinterpret_cast<u16*>(request.host[8 * matrix + row]);
      if (!TRANSPOSED) move(held + 8 * row, stored, 16);
      for (int column = 0; TRANSPOSED && column < 8; ++column)
        move(held + 8 * column + row, stored + column, 2);
    }
  }
}

enum Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// Operands: result, whether the source lane was in range, value, lane or offset, segment mask and clamp.
template <Shuffle MODE>
void shuffle(Warp& warp, const Instruction& in, u32 lanes) {
  const Register value = warp.operand(in, 2);
  LANES_OF(lanes, index) {
    const int lane = index, b = warp.operand(in, 3)[lane] & 31, c = warp.operand(in, 4)[lane];
    const int segment = c >> 8 & 31, first = lane & segment, limit = first | (c & 31 & ~segment);
    const int wanted = MODE == UP          ? lane - b
                       : MODE == DOWN      ? lane + b
                       : MODE == BUTTERFLY ? lane ^ b
                                           : first | (b & ~segment);
    const bool in_range = MODE == UP ? wanted >= limit : wanted <= limit;
    const int source = in_range ? wanted : lane;
    warp.operand(in, 0)[lane] = lanes >> source & 1 ? value[source] : ~0u;
    warp.operand(in, 1)[lane] = in_range;
  }
}

// Operands: the leader's lane, and whether this lane is the leader. PTX doesn't promise lane 0, so it is the
// last.
inline void elect(Warp& warp, const Instruction& in, u32 lanes) {
  LANES_OF(lanes, lane) {
    const u32 leader = 31 - __builtin_clz(warp.registers[in.members][lane] & lanes);
    warp.operand(in, 0)[lane] = leader, warp.operand(in, 1)[lane] = lane == leader;
  }
}

#define VOTE(name, ...)                                                                    \
  {name, Kind::COLLECTIVE, [](Warp& warp, const Instruction& in, u32 lanes) {              \
     const u32 ballot = mask_of(warp.operand(in, 1));                                      \
     LANES_OF(lanes, lane) {                                                               \
       const u32 voters = warp.registers[in.members][lane] & lanes, yes = ballot & voters; \
       warp.operand(in, 0)[lane] = __VA_ARGS__;                                            \
     }                                                                                     \
   }},

// clang-format off
constexpr Operation COLLECTIVE_OPERATIONS[] = {
  {"mma.m16n8k16.row.col.f32.f16.f16.f32", Kind::COLLECTIVE, multiply<16>},
  {"mma.m16n8k8.row.col.f32.f16.f16.f32", Kind::COLLECTIVE, multiply<8>},
  {"mma.m16n8k32.row.col.s32.u8.s8.s32", Kind::COLLECTIVE, multiply_bytes<16, 32>},
  {"mma.m8n8k16.row.col.s32.u8.s8.s32", Kind::COLLECTIVE, multiply_bytes<8, 16>},
  {"ldmatrix.m8n8.b16", Kind::COLLECTIVE, move_matrices<READ, false>},
  {"ldmatrix.m8n8.trans.b16", Kind::COLLECTIVE, move_matrices<READ, true>},
  {"stmatrix.m8n8.b16", Kind::COLLECTIVE, move_matrices<WRITE, false>},
  {"stmatrix.m8n8.trans.b16", Kind::COLLECTIVE, move_matrices<WRITE, true>},
  {"shfl.up.b32", Kind::COLLECTIVE, shuffle<UP>},
  {"shfl.down.b32", Kind::COLLECTIVE, shuffle<DOWN>},
  {"shfl.bfly.b32", Kind::COLLECTIVE, shuffle<BUTTERFLY>},
  {"shfl.idx.b32", Kind::COLLECTIVE, shuffle<INDEX>},
  {"bar.warp", Kind::COLLECTIVE, [](Warp&, const Instruction&, u32) {}},
  {"elect", Kind::COLLECTIVE, elect},
  VOTE("vote.ballot.b32", yes)
  VOTE("vote.any.pred", yes != 0)
  VOTE("vote.all.pred", yes == voters)
};
// clang-format on

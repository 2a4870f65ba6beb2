// A YOLO's output [4 + CLASSES, anchors] in fp32, from the convolutions that end each of its levels: every
// anchor's box, and then the sigmoids of its class logits. Anchors are the levels' pixels, one level after
// another. It can also write each anchor's best class, as best_classes.cu would from that output.
//
// Four adjacent threads own an anchor. Each turns one side's BINS logits into a distance, by the expectation
// of their softmax; with no BINS the convolution gives the distances themselves. Each then computes one of
// the box's four numbers, and takes every fourth chunk of the classes. The grid is (anchors, images).
#include "epilogue.cuh"
#include "selection.cuh"

#include "config.cuh"  // Element, BINS, CLASSES, THREADS

struct Level {
  const Chunk* sides;
  const Chunk* logits;
  int side_spacing, logit_spacing, first_anchor, pixels;
};

struct Params {
  Level levels[8];
  int level_count, anchors;
  float bin_values[32];
  // A box coordinate is the dot product of its factors with the four distances, plus its offset.
  const float4* factors;  // [anchor][4]
  const float* offsets;   // [anchor][4]
  float4* output;
  float* best;  // or null
};

constexpr int LANES = 4, CLASS_CHUNKS = ceil_div(CLASSES, 8);
// The output is written in quads of four channels. The box is quad 0, so class chunk k is 2k + 1 and 2k + 2.
constexpr int QUADS = 2 * ceil_div(4 + CLASSES, 8);
// In a round, each lane takes one chunk. A thread has the loads of several rounds in flight at once.
constexpr int ROUNDS = ceil_div(QUADS, 2 * LANES), ROUNDS_AT_ONCE = ROUNDS < 3 ? ROUNDS : 3;

struct Logits {
  Vector rounds[ROUNDS_AT_ONCE];
};

INLINE Logits load_logits(const Chunk* chunks, int index, int first_round) {
  Logits logits;
#pragma unroll
  for (int i = 0; i < ROUNDS_AT_ONCE; ++i) {
    const int chunk = LANES * (first_round + i) + threadIdx.x % LANES;
    logits.rounds[i] = load<Element>(chunks, index + min(chunk, CLASS_CHUNKS - 1));
  }
  return logits;
}

// The distance to one side, for the pixel whose first chunk is at `index`.
INLINE float distance(const Chunk* chunks, int index, int side, const Params& p) {
  if constexpr (BINS == 0) {
    return load_channel<Element>(chunks, index, side);
  } else {
    Vector logits[BINS / 8 + (BINS == 0)];
    float largest = -infinity(), total = 0.0f, weighted = 0.0f;
#pragma unroll
    for (int i = 0; i < BINS / 8; ++i) logits[i] = load<Element>(chunks, index + side * (BINS / 8) + i);
#pragma unroll
    for (int bin = 0; bin < BINS; ++bin) largest = fmaxf(largest, logits[bin / 8][bin % 8]);
#pragma unroll
    for (int bin = 0; bin < BINS; ++bin) {
      const float power = __expf(logits[bin / 8][bin % 8] - largest);  // restores a NaN that fmaxf dropped
      total += power, weighted = fmaf(power, p.bin_values[bin], weighted);
    }
    return __fdividef(weighted, total);
  }
}

// Gathers one value from each of an anchor's four threads.
INLINE float4 from_lanes(float own) {
  const auto from = [&](int lane) { return __shfl_sync(0xffffffff, own, lane, LANES); };
  return {from(0), from(1), from(2), from(3)};
}

// Selects field by field, since selecting between whole structs would put them in local memory.
INLINE float4 choose(bool first, float4 a, float4 b) {
  return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w};
}

extern "C" __global__ void __launch_bounds__(THREADS) yolo_head(const __grid_constant__ Params p) {
  // Spare threads repeat the last anchor, to take part in shuffles, and store nothing.
  const int slot = (blockIdx.x * THREADS + threadIdx.x) / LANES, anchor = min(slot, p.anchors - 1);
  const int image = blockIdx.y, lane = threadIdx.x % LANES;
  int which = 0;
  while (which + 1 < p.level_count && anchor >= p.levels[which + 1].first_anchor) ++which;
  const Level& level = p.levels[which];
  const int pixel = image * level.pixels + anchor - level.first_anchor;

  const float4 factors = __ldg(p.factors + (LANES * anchor + lane));
  const float offset = __ldg(p.offsets + (LANES * anchor + lane));
  wait_for_previous_launch();
  Logits logits = load_logits(level.logits, pixel * level.logit_spacing, 0);
  const float4 sides = from_lanes(distance(level.sides, pixel * level.side_spacing, lane, p));
  const float4 box = from_lanes(factors.x * sides.x + factors.y * sides.y + factors.z * sides.z +
                                factors.w * sides.w + offset);

  float4* const quads = p.output + (image * p.anchors + anchor) * QUADS;
  const auto store_quad = [&](int quad, const float4& values) {
    if (slot < p.anchors && quad < QUADS) quads[quad] = values;
  };
  // The box offsets the classes by half of a 32-byte sector. So that every store instruction still fills
  // whole sectors, adjacent lanes store adjacent quads, and the last lane delays its upper quad by a round.
  float4 held = box;
  BestChannel best;
#pragma unroll 1
  for (int first = 0; first < ROUNDS; first += ROUNDS_AT_ONCE) {
    if (first > 0) logits = load_logits(level.logits, pixel * level.logit_spacing, first);
#pragma unroll
    for (int i = 0; i < ROUNDS_AT_ONCE; ++i) {
      const int chunk = LANES * (first + i) + lane;
      const Vector scores = each([&](int c) {
        // Padding scores zero, and loses a tie to any class. A product needs no branch.
        const float score = sigmoid(logits.rounds[i][c]) * (8 * chunk + c < CLASSES);
        best.add(score, 8 * chunk + c);
        return score;
      });
      const float4 lower{scores[0], scores[1], scores[2], scores[3]};
      const float4 upper{scores[4], scores[5], scores[6], scores[7]};
      const bool odd = lane % 2, last = lane == LANES - 1;
      store_quad(2 * chunk + (odd ? 1 : 2), choose(odd, lower, upper));
      store_quad(2 * chunk + (last  ? 2 - 2 * LANES
                              : odd ? 2
                                    : 1),
                 choose(last, held, choose(odd, upper, lower)));
      held = upper;
    }
  }

  if (p.best) {
    const Best found = best.among<LANES>();
    if (slot < p.anchors && lane == 0) store_best(p.best, image, anchor, p.anchors, found);
  }
}

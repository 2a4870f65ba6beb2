// A detector's best boxes, as rows of box, score, class and anchor in fp32. Anchors are the inputs' pixels.
//
// An image's blocks share out its anchors, LANES threads to each, and write every anchor's best class to
// scratch. The last block to finish ranks them. With EVERY_CLASS it then ranks all the classes of the
// winners: no other anchor can hold one of the best pairs.
#include "selection.cuh"

#include "config.cuh"  // Box, Score, Objectness, EVERY_CLASS, CAPACITY, LANES, THREADS

struct Params {
  const Chunk* boxes;
  const Chunk* scores;
  const Chunk* objectness;  // or null
  float* output;
  float2* best;  // each anchor's score and class
  unsigned* arrivals;
  Divisor classes;
  int anchors, count, box_spacing, score_spacing, objectness_spacing;
};

extern "C" __global__ void __launch_bounds__(THREADS) candidates(const __grid_constant__ Params p) {
  const int image = blockIdx.y, first = image * p.anchors, classes = p.classes.value;
  {
    // Spare lanes still take part in shuffles.
    const int anchor = (blockIdx.x * THREADS + threadIdx.x) / LANES,
              pixel = first + min(anchor, p.anchors - 1);
    Best best = best_channel<Score, LANES>(p.scores, pixel * p.score_spacing, classes);
    if (p.objectness) best.score *= load_channel<Objectness>(p.objectness, pixel * p.objectness_spacing, 0);
    if (anchor < p.anchors && threadIdx.x % LANES == 0) p.best[pixel] = {best.score, float(best.channel)};
  }
  if (!last_to_arrive(p.arrivals + image, gridDim.x)) return;

  __shared__ Ranking<CAPACITY> ranking;
  bool spoilt = false;
  ranking.rank(p.count, p.anchors, [&](int anchor) {
    const float score = __ldcg(p.best + first + anchor).x;
    spoilt |= !isfinite(score);
    return key_of(score, anchor);
  });
  if constexpr (EVERY_CLASS) {
    __shared__ int winners[CAPACITY];
    for (int row = threadIdx.x; row < p.count; row += THREADS) winners[row] = index_of(ranking.keys[row]);
    __syncthreads();
    ranking.rank(p.count, p.count * classes, [&](int pair) {
      const auto [row, channel] = divide(pair, p.classes);
      const float score = load_channel<Score>(p.scores, (first + winners[row]) * p.score_spacing, channel);
      return key_of(score, winners[row] * classes + channel);
    });
  }

  write_rows<7>(p.output, image, p.count, __syncthreads_or(spoilt), [&](int row, float (&cells)[7]) {
    const int index = index_of(ranking.keys[row]);
    const auto [anchor, channel] =
        EVERY_CLASS ? divide(index, p.classes) : Division{index, int(__ldcg(p.best + first + index).y)};
    const Vector box = load<Box>(p.boxes, (first + anchor) * p.box_spacing);
#pragma unroll
    for (int i = 0; i < 4; ++i) cells[i] = box[i];
    cells[4] = score_of(ranking.keys[row]), cells[5] = channel, cells[6] = anchor;
  });
}

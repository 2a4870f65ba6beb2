// A detector's top boxes, as rows of box, score, class and anchor in fp32, from each anchor's best class.
//
// The grid is (groups of output rows, images). Every block reads all of its image's best scores, and selects
// and sorts only the ranks of its own rows, so blocks need not wait for each other. With EVERY_CLASS an image
// has one block, which then ranks all the classes of the top anchors. That is exact, because every top
// (anchor, class) pair belongs to a top anchor.
#include "selection.cuh"

#include "config.cuh"  // Box, Score, EVERY_CLASS, CAPACITY, THREADS

struct Params {
  const float* best;
  const Chunk* boxes;
  const Chunk* scores;  // only with EVERY_CLASS
  float* output;
  Divisor classes;
  int anchors, count, rows_per_block, first_coordinate, box_spacing, first_class, score_spacing;
};

extern "C" __global__ void __launch_bounds__(THREADS) candidates(const __grid_constant__ Params p) {
  __shared__ Ranking<CAPACITY> ranking;
  const int image = blockIdx.y, first = image * p.anchors, classes = p.classes.value;
  const int first_row = blockIdx.x * p.rows_per_block, end_row = min(first_row + p.rows_per_block, p.count);
  const float* const best = p.best + best_index(image, p.anchors);

  wait_for_previous_launch();
  bool invalid = false;
  const int skipped = ranking.rank(first_row, end_row, p.anchors, [&](int anchor) {
    const float score = __ldg(best + anchor);
    invalid |= !isfinite(score);
    return key_of(score, anchor);
  });
  if constexpr (EVERY_CLASS) {
    __shared__ int winners[CAPACITY];
    for (int row = threadIdx.x; row < p.count; row += THREADS) winners[row] = index_of(ranking.keys[row]);
    __syncthreads();
    ranking.rank(0, p.count, p.count * classes, [&](int pair) {
      const auto [row, label] = divide(pair, p.classes);
      const int pixel = first + winners[row];
      const float score = load_channel<Score>(p.scores, pixel * p.score_spacing, p.first_class + label);
      return key_of(score, winners[row] * classes + label);
    });
  }

  invalid = __syncthreads_or(invalid);
  write_rows<7>(p.output, image, first_row, end_row, p.count, invalid, [&](int row, float (&cells)[7]) {
    const Key key = ranking.keys[row - skipped];
    const int index = index_of(key);
    const auto [anchor, label] =
        EVERY_CLASS ? divide(index, p.classes) : Division{index, int(__ldg(best + p.anchors + index))};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      cells[i] = load_channel<Box>(p.boxes, (first + anchor) * p.box_spacing, p.first_coordinate + i);
    }
    cells[4] = score_of(key), cells[5] = label, cells[6] = anchor;
  });
}

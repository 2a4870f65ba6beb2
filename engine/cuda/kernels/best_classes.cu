// Each anchor's best class and its score, for candidates.cu, or the same for each step along a line of text.
// Anchors are the inputs' pixels, and LANES adjacent threads share one. The grid is (anchors, images).
#include "selection.cuh"

#include "config.cuh"  // Score, Objectness, LANES

struct Params {
  const Chunk* scores;
  const Chunk* objectness;  // or null
  float* best;
  int anchors, first_class, classes, score_spacing, objectness_channel, objectness_spacing;
};

extern "C" __global__ void best_classes(const __grid_constant__ Params p) {
  // Spare lanes still take part in shuffles.
  const int image = blockIdx.y, anchor = (blockIdx.x * blockDim.x + threadIdx.x) / LANES;
  const int pixel = image * p.anchors + min(anchor, p.anchors - 1);
  wait_for_previous_launch();
  Best best = best_channel<Score, LANES>(p.scores, pixel * p.score_spacing, p.classes, p.first_class);
  if (p.objectness) {
    best.score *= load_channel<Objectness>(p.objectness, pixel * p.objectness_spacing, p.objectness_channel);
  }
  if (anchor < p.anchors && threadIdx.x % LANES == 0) store_best(p.best, image, anchor, p.anchors, best);
}

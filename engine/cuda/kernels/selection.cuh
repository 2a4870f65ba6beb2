// Shared by the top-k, box and mask kernels: a pixel's argmax, and a block-wide top-k. Among equal scores the
// lower index wins, so both are deterministic.
#pragma once
#include "vectors.cuh"

INLINE float not_a_number() { return __int_as_float(0x7fffffff); }

// One channel of the chunk at `index`, or of one that follows it.
template <class Element>
INLINE float load_channel(const Chunk* chunks, int index, int channel) {
  return float(reinterpret_cast<const Element*>(chunks)[8 * index + channel]);
}

struct Best {
  float score;  // NaN if any channel is not finite
  int channel;
};

// A running argmax. Add the channels in ascending order.
struct BestChannel {
  Best best{-infinity(), 0};
  float nan_if_invalid = 0.0f;

  INLINE void add(float score, int channel) {
    nan_if_invalid = fmaf(score, 0.0f, nan_if_invalid);
    if (score > best.score) best = {score, channel};
  }

  // Reduces over LANES adjacent threads.
  template <int LANES>
  INLINE Best among() {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
      const Best other{__shfl_xor_sync(0xffffffff, best.score, distance),
                       __shfl_xor_sync(0xffffffff, best.channel, distance)};
      if (other.score > best.score || (other.score == best.score && other.channel < best.channel))
        best = other;
      nan_if_invalid += __shfl_xor_sync(0xffffffff, nan_if_invalid, distance);
    }
    return {best.score + nan_if_invalid, best.channel};
  }
};

// The best of `channels` channels, counted from `first`, in the pixel whose first chunk is at `index`. LANES
// adjacent threads share the pixel.
template <class Element, int LANES>
INLINE Best best_channel(const Chunk* chunks, int index, int channels, int first = 0) {
  BestChannel best;
#pragma unroll 1
  for (int chunk = first / 8 + threadIdx.x % LANES; 8 * chunk < first + channels; chunk += LANES) {
    const Vector x = load<Element>(chunks, index + chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (const int channel = 8 * chunk + i - first; within(channel, channels)) best.add(x[i], channel);
    }
  }
  return best.among<LANES>();
}

// The offset of an image in the table of best classes, which has every anchor's score and then their classes.
INLINE int best_index(int image, int anchors) { return image * 8 * ceil_div(2 * anchors, 8); }

INLINE void store_best(float* table, int image, int anchor, int anchors, const Best& best) {
  float* const score = table + best_index(image, anchors) + anchor;
  score[0] = best.score, score[anchors] = best.channel;
}

// A score and its index in one number. No two are equal, and the best is the smallest.
using Key = unsigned long long;

// Maps a float's bits to an integer that sorts in descending order of the float. It is its own inverse.
INLINE unsigned falling(unsigned bits) { return bits >> 31 ? bits : bits ^ 0x7fffffff; }

INLINE Key key_of(float score, int index) {
  return Key(falling(__float_as_uint(score + 0.0f))) << 32 | index;  // the sum turns -0 into 0
}

INLINE float score_of(Key key) { return __uint_as_float(falling(key >> 32)); }
INLINE int index_of(Key key) { return unsigned(key); }

// Calls visit(key(i)) for each i below `count`, spread over the block. A thread loads several keys at once.
template <class Keys, class Visit>
INLINE void for_each_key(int count, Keys key, Visit visit) {
  constexpr int AT_ONCE = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += AT_ONCE * blockDim.x) {
    Key keys[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) keys[i] = key(min(first + i * int(blockDim.x), count - 1));
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (first + i * int(blockDim.x) < count) visit(keys[i]);
    }
  }
}

// A range of keys from `first` to `last`. It contains `inside` keys, and `before` keys rank ahead of it.
struct KeyRange {
  Key first, last;
  int before, inside;
};

// A block-wide top-k in shared memory: a radix select, then a bitonic sort. CAPACITY is a power of two.
template <int CAPACITY>
struct alignas(16) Ranking {
  Key keys[CAPACITY];
  int histogram[256], found;

  // Fills `keys` with a sorted subset of key(0) ... key(count - 1) that includes the ranks [begin, end).
  // Returns the rank of keys[0]. Spare CAPACITY reduces the number of passes over the keys.
  template <class Keys>
  INLINE int rank(int begin, int end, int count, Keys key) {
    const int spare = (CAPACITY - (end - begin)) / 2;
    const KeyRange low = range_of(begin, count, key, [&](KeyRange r) { return begin - r.before <= spare; });
    const KeyRange high = range_of(end - 1, count, key,
                                   [&](KeyRange r) { return r.before + r.inside - low.before <= CAPACITY; });
    for (int i = threadIdx.x; i < CAPACITY; i += blockDim.x) keys[i] = ~Key(0);
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    for_each_key(count, key, [&](Key k) {
      if (low.first <= k && k <= high.last) keys[atomicAdd(&found, 1)] = k;
    });
    __syncthreads();
    sort();
    return low.before;
  }

  // Radix select: narrows down the range that holds the key of this rank, one byte a pass.
  template <class Keys, class Test>
  INLINE KeyRange range_of(int rank, int count, Keys key, Test narrow_enough) {
    KeyRange range{0, ~Key(0), 0, count};
    auto& [first, last, before, inside] = range;
#pragma unroll 1
    for (int shift = 56; !narrow_enough(range); shift -= 8) {
      for (int i = threadIdx.x; i < 256; i += blockDim.x) histogram[i] = 0;
      __syncthreads();
      for_each_key(count, key, [&](Key k) {
        if (range.first <= k && k <= range.last) atomicAdd(histogram + (k >> shift) % 256, 1);
      });
      __syncthreads();
      int byte = 8 * skip_full_groups(rank + 1, before);
      while (before + (inside = histogram[byte]) <= rank) before += inside, ++byte;
      first += Key(byte) << shift;
      last = first + ((Key(1) << shift) - 1);
      __syncthreads();
    }
    return range;
  }

  // Counts the leading groups of eight bins that end before the `wanted`-th key. Adds their keys to `before`.
  INLINE int skip_full_groups(int wanted, int& before) const {
    const int group = threadIdx.x % 32;
    int own = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) own += histogram[8 * group + i];
    int through = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(0xffffffff, through, distance);
      if (group >= distance) through += earlier;
    }
    const int groups = __popc(__ballot_sync(0xffffffff, before + through < wanted));
    before += __shfl_sync(0xffffffff, through - own, groups);
    return groups;
  }

  // A bitonic sort.
  INLINE void sort() {
#pragma unroll 1
    for (int run = 2; run <= CAPACITY; run *= 2) {
#pragma unroll 1
      for (int distance = run / 2; distance > 0; distance /= 2) {
        for (int pair = threadIdx.x; pair < CAPACITY / 2; pair += blockDim.x) {
          const int low = 2 * pair - (pair & (distance - 1)), high = low + distance;
          const Key a = keys[low], b = keys[high];
          if ((a > b) == !(low & run)) keys[low] = b, keys[high] = a;
        }
        __syncthreads();
      }
    }
  }
};

// Writes rows [begin, end) of this image's fp32 table [count, COLUMNS], which is stored column by column, and
// any padding after them. fill(row, cells) computes a row. If the image is `invalid`, all cells are NaN.
template <int COLUMNS, class Fill>
INLINE void write_rows(float* tables, int image, int begin, int end, int count, bool invalid, Fill fill) {
  const int padded = 8 * ceil_div(count, 8);
  for (int row = begin + threadIdx.x; row < (end < count ? end : padded); row += blockDim.x) {
    float cells[COLUMNS] = {};
    if (row < count && !invalid) fill(row, cells);
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
      tables[(image * COLUMNS + i) * padded + row] = invalid ? not_a_number() : cells[i];
    }
  }
}

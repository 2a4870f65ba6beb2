// What the selections share: a pixel's best channel, and a block's ranking of many scores. Of equal scores
// the lower index wins, so neither depends on the order in which threads run.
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

// The best channel of the pixel whose first chunk is at `index`. LANES adjacent threads share the pixel.
template <class Element, int LANES>
INLINE Best best_channel(const Chunk* chunks, int index, int channels) {
  Best best{-infinity(), 0};
  float spoilage = 0.0f;
#pragma unroll 1
  for (int chunk = threadIdx.x % LANES; 8 * chunk < channels; chunk += LANES) {
    const Vector x = load<Element>(chunks, index + chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (8 * chunk + i >= channels) break;
      spoilage = fmaf(x[i], 0.0f, spoilage);
      if (x[i] > best.score) best = {x[i], 8 * chunk + i};
    }
  }
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    const Best other{__shfl_xor_sync(0xffffffff, best.score, distance),
                     __shfl_xor_sync(0xffffffff, best.channel, distance)};
    if (other.score > best.score || (other.score == best.score && other.channel < best.channel)) best = other;
    spoilage += __shfl_xor_sync(0xffffffff, spoilage, distance);
  }
  return {best.score + spoilage, best.channel};
}

// A score and its index in one number. No two are equal, and the best is the smallest.
using Key = unsigned long long;

// Turns a float's bits into an integer that falls as the float rises, and back.
INLINE unsigned falling(unsigned bits) { return bits >> 31 ? bits : bits ^ 0x7fffffff; }

INLINE Key key_of(float score, int index) {
  return Key(falling(__float_as_uint(score + 0.0f))) << 32 | index;  // the sum turns -0 into 0
}

INLINE float score_of(Key key) { return __uint_as_float(falling(key >> 32)); }
INLINE int index_of(Key key) { return unsigned(key); }

// Shared memory in which a block finds the best few of many keys. CAPACITY is a power of two.
template <int CAPACITY>
struct Ranking {
  Key keys[CAPACITY];
  int histogram[256], found;

  // Puts the best `wanted` of key(0) ... key(count - 1) at the start of `keys`, in order.
  template <class Keys>
  INLINE void rank(int wanted, int count, Keys key) {
    const Key last = cutoff(wanted, count, key);
    for (int i = threadIdx.x; i < CAPACITY; i += blockDim.x) keys[i] = ~Key(0);
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      if (const Key k = key(i); k <= last) keys[atomicAdd(&found, 1)] = k;
    }
    __syncthreads();
    sort();
  }

  // A bound that from `wanted` to CAPACITY keys lie within: a radix selection, which settles a byte a pass.
  template <class Keys>
  INLINE Key cutoff(int wanted, int count, Keys key) {
    Key first = 0, last = ~Key(0);  // the range that holds the last wanted key
    int before = 0;                 // how many keys lie before it
#pragma unroll 1
    for (int shift = 56, inside = count; before + inside > CAPACITY; shift -= 8) {
      for (int i = threadIdx.x; i < 256; i += blockDim.x) histogram[i] = 0;
      __syncthreads();
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        if (const Key k = key(i); first <= k && k <= last) atomicAdd(histogram + (k >> shift) % 256, 1);
      }
      __syncthreads();
      int byte = 8 * skip_full_groups(wanted, before);
      while (before + (inside = histogram[byte]) < wanted) before += inside, ++byte;
      first += Key(byte) << shift;
      last = first + ((Key(1) << shift) - 1);
      __syncthreads();
    }
    return last;
  }

  // How many groups of eight bins hold only wanted keys, short of the last. Adds their keys to `before`.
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

// Writes this image's fp32 table [count, COLUMNS], which is stored column by column. fill(row, cells) gives
// a row, unless the image is `spoilt`: then all is NaN.
template <int COLUMNS, class Fill>
INLINE void write_rows(float* tables, int image, int count, bool spoilt, Fill fill) {
  const int padded = 8 * ceil_div(count, 8);
  for (int row = threadIdx.x; row < padded; row += blockDim.x) {
    float cells[COLUMNS] = {};
    if (row < count && !spoilt) fill(row, cells);
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) {
      tables[(image * COLUMNS + i) * padded + row] = spoilt ? not_a_number() : cells[i];
    }
  }
}

// Turns each block of coefficients into samples, in place, as libjpeg's accurate integer inverse DCT does:
// Loeffler, Ligtenberg and Moschytz's factorisation, down the columns and then along the rows. A thread owns
// a block, and keeps it in registers.
//
// libjpeg-turbo's SIMD code works in 16 bits, and overflows on values that no real photo has. A block that
// comes near those is flagged for the host to decode.
#include "jpeg.cuh"

constexpr int FRACTION_BITS = 13;  // of the constants
constexpr int KEPT_BITS = 2;       // between the passes

__device__ consteval int fixed(double x) { return x * (1 << FRACTION_BITS) + 0.5; }

// The place in zigzag order of the coefficient in row y and column x.
__device__ constexpr int zigzag(int y, int x) {
  const bool late = y + x > 7;  // the second half mirrors the first
  if (late) y = 7 - y, x = 7 - x;
  const int diagonal = y + x, place = diagonal * (diagonal + 1) / 2 + (diagonal % 2 ? y : x);
  return late ? 63 - place : place;
}

// Transforms the eight values that lie SPACING apart, and rounds off SHIFT bits.
template <int SPACING, int SHIFT>
__device__ __forceinline__ void transform(int* values) {
  const auto in = [&](int i) { return values[i * SPACING]; };
  const int sum = (in(0) + in(4)) * (1 << FRACTION_BITS) + (1 << (SHIFT - 1));
  const int difference = (in(0) - in(4)) * (1 << FRACTION_BITS) + (1 << (SHIFT - 1));
  const int turned = (in(2) + in(6)) * fixed(0.541196100);
  const int outer = turned + in(2) * fixed(0.765366865), inner = turned - in(6) * fixed(1.847759065);
  const int even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};

  const int all = (in(1) + in(3) + in(5) + in(7)) * fixed(1.175875602);
  const int z17 = (in(1) + in(7)) * -fixed(0.899976223), z35 = (in(3) + in(5)) * -fixed(2.562915447);
  const int z37 = all - (in(3) + in(7)) * fixed(1.961570560),
            z15 = all - (in(1) + in(5)) * fixed(0.390180644);
  const int odd[4] = {in(1) * fixed(1.501321110) + z17 + z15, in(3) * fixed(3.072711026) + z35 + z37,
                      in(5) * fixed(2.053119869) + z35 + z15, in(7) * fixed(0.298631336) + z17 + z37};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i * SPACING] = (even[i] + odd[i]) >> SHIFT;
    values[(7 - i) * SPACING] = (even[i] - odd[i]) >> SHIFT;
  }
}

// Whether any magnitude reaches `limit`, a power of two.
__device__ __forceinline__ bool reaches(const int (&values)[64], int limit) {
  int bits = 0;
#pragma unroll
  for (int i = 0; i < 64; ++i) bits |= abs(values[i]);
  return bits >= limit;
}

extern "C" __global__ void jpeg_idct(const __grid_constant__ Params p) {
  const Photo photo = p.photos[blockIdx.y];
  if (!photo.picture || *photo.status != ENDED) return;
  const Jpeg& jpeg = jpeg_of(photo);
  const int count = jpeg.window_height * jpeg.window_width * jpeg.mcu_blocks;
  for_each_index(count, [&](unsigned index) {
    const int place = index % jpeg.mcu_blocks;
    const int component =
        (place >= jpeg.components[1].first_block) + (place >= jpeg.components[2].first_block);
    Block& block = blocks_of(photo)[index];
    unsigned words[32];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 row = block.rows[i];
      words[4 * i] = row.x, words[4 * i + 1] = row.y, words[4 * i + 2] = row.z, words[4 * i + 3] = row.w;
    }
    int values[64];
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int k = zigzag(i / 8, i % 8);
      const int quantizer = jpeg.components[component].quantizers[k / 4] >> 8 * (k % 4) & 255;
      values[i] = short(words[k / 2] >> 16 * (k % 2)) * quantizer;
    }
    bool wild = reaches(values, 1 << 13);
#pragma unroll
    for (int x = 0; x < 8; ++x) transform<8, FRACTION_BITS - KEPT_BITS>(values + x);
    wild |= reaches(values, 1 << 14);
#pragma unroll
    for (int y = 0; y < 8; ++y) transform<1, FRACTION_BITS + KEPT_BITS + 3>(values + 8 * y);
    if (wild | reaches(values, 1 << 9)) atomicOr(photo.status, DAMAGED);

    const auto four = [&](int i) {
      const auto sample = [&](int j) { return unsigned(clamp(values[4 * i + j] + 128, 0, 255)) << 8 * j; };
      return sample(0) | sample(1) | sample(2) | sample(3);
    };
#pragma unroll
    for (int i = 0; i < 4; ++i)
      block.rows[i] = {four(4 * i), four(4 * i + 1), four(4 * i + 2), four(4 * i + 3)};
  });
}

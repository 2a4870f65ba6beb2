// All of the engine's inline PTX, and all of its differences between architectures.
#pragma once
#include <cuda_fp16.h>

#define INLINE __device__ __forceinline__

// Eight fp16 channels: the 16 bytes in which everything is addressed, loaded and stored.
using Chunk = uint4;

// One channel of a quantised activation.
using Byte = unsigned char;

// A warp's left operand: 16 rows of two chunks, which is 16 fp16 columns or 32 bytes. With g = lane / 4 and
// q = lane % 4, a thread holds word q of the first chunk of rows g and g + 8, then that of their second
// chunk.
struct alignas(16) Fragment {
  unsigned words[4];
};

INLINE unsigned shared_address(const Chunk* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts copying a chunk from global to shared memory. If it is not `valid`, reads nothing and writes zeros.
INLINE void copy_async(Chunk* to, const Chunk* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0)
               : "memory");
#else
  *to = valid ? __ldg(from) : Chunk{};  // Turing has no asynchronous copy: other warps must hide this load.
#endif
}

INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

[[maybe_unused]] constexpr bool LAUNCHES_OVERLAP = __CUDA_ARCH__ >= 900;

// From Hopper on, a launch starts while the previous one is still running (programmatic dependent launch).
// Until it calls this, a thread may read constants, but must not read activations or write global memory. The
// next launch is released only afterwards, so that no more than two ever overlap.
INLINE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Closes a group: the copies that this thread has started since the last one.
INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's newest PENDING groups. Other threads see the data after a barrier.
template <int PENDING>
INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// ldmatrix. Each lane points at one chunk in shared memory: that of row lane % 16, in column half lane / 16.
INLINE Fragment load_fragment(const Chunk* chunk) {
  Fragment a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.words[0]), "=r"(a.words[1]), "=r"(a.words[2]), "=r"(a.words[3])
               : "r"(shared_address(chunk))
               : "memory");
  return a;
}

// The same with each 8×8 quarter transposed: a thread's words hold rows 2q and 2q + 1 of column g.
INLINE Fragment load_transposed_fragment(const Chunk* chunk) {
  Fragment a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a.words[0]), "=r"(a.words[1]), "=r"(a.words[2]), "=r"(a.words[3])
               : "r"(shared_address(chunk))
               : "memory");
  return a;
}

// sums (16×8) += a (16×16) · b (16×8). A thread gives rows 2q, 2q + 1 (`b_low`) and 2q + 8, 2q + 9 (`b_high`)
// of b's column g, and holds the sums of columns 2q and 2q + 1 in row g, then in row g + 8.
INLINE void mma(float (&sums)[4], const Fragment& a, unsigned b_low, unsigned b_high) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b_low), "r"(b_high));
#else
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.words[2 * part]), "r"(a.words[2 * part + 1]), "r"(part ? b_high : b_low));
  }
#endif
}

// sums (16×8) += a (16×32, unsigned bytes) · b (32×8, signed bytes). The words lie as they do for fp16.
INLINE void mma(int (&sums)[4], const Fragment& a, unsigned b_low, unsigned b_high) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b_low), "r"(b_high));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
                 : "r"(a.words[i]), "r"(i / 2 ? b_high : b_low));
  }
#endif
}

// Four integers, each clipped to 0 to 255, as the bytes of a word from the lowest up.
INLINE unsigned pack_bytes(int a, int b, int c, int d) {
  unsigned word;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(d), "r"(c));
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(b), "r"(a));
  return word;
}

// Hopper's wgmma, which needs sm_90a. The four warps of a warpgroup start a product together, and the tensor
// cores then read its operands from shared memory and update the sums in the background.

// The wgmma descriptor of a matrix that is two chunks wide, within a Tile<PITCH> that is aligned to 1024
// bytes. `corner` is the unswizzled address of its first chunk.
template <int PITCH>
INLINE unsigned long long describe_matrix(const Chunk* corner) {
  static_assert(PITCH == 8 || PITCH == 4 || PITCH == 2);
  constexpr unsigned long long GROUP_STRIDE = 128 * PITCH, UNUSED_STRIDE = 16;
  constexpr unsigned long long SWIZZLE = PITCH == 8 ? 1 : PITCH == 4 ? 2 : 3;
  return shared_address(corner) % (1 << 18) / 16 | UNUSED_STRIDE / 16 << 16 | GROUP_STRIDE / 16 << 32 |
         SWIZZLE << 62;
}

// Call it before a group of wgmmas, and after any other write to their accumulators.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest PENDING groups. Until then, their sums and operands must not be touched.
template <int PENDING>
INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler, which doesn't know that wgmma is asynchronous, from moving uses of the sums past here.
template <int COUNT>
INLINE void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int COUNT>
INLINE void pin(int (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

template <class Sum>
constexpr bool IS_INTEGER = Sum(0.5f) == 0;

// clang-format off
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define SUMS_4(c, i) c(sums[i]), c(sums[i + 1]), c(sums[i + 2]), c(sums[i + 3])
#define SUMS_16(c, i) SUMS_4(c, i), SUMS_4(c, i + 4), SUMS_4(c, i + 8), SUMS_4(c, i + 12)
#define SUMS_OF_32(c) SUMS_16(c, 0)
#define SUMS_OF_64(c) SUMS_OF_32(c), SUMS_16(c, 16)
#define SUMS_OF_96(c) SUMS_OF_64(c), SUMS_16(c, 32)
#define SUMS_OF_128(c) SUMS_OF_96(c), SUMS_16(c, 48)
#define SUMS_OF_192(c) SUMS_OF_128(c), SUMS_16(c, 64), SUMS_16(c, 80)
#define SUMS_OF_256(c) SUMS_OF_192(c), SUMS_16(c, 96), SUMS_16(c, 112)
#define WGMMA_OF(n, operands)                                                                          \
  if constexpr (N == n && IS_INTEGER<Sum>)                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.u8.s8 " operands ", 1;"               \
                 : SUMS_OF_##n("+r") : "l"(a), "l"(b) : "memory");                                     \
  else if constexpr (N == n)                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 " operands ", 1, 1, 1, 0, 0;" \
                 : SUMS_OF_##n("+f") : "l"(a), "l"(b) : "memory")

// Starts sums (64×N) += a · bᵀ, of two described matrices: of fp16 for float sums, and of unsigned and signed
// bytes for integer sums. Warp w of the warpgroup holds rows 16w onwards, as N / 8 of mma's results side by side.
template <int N, class Sum>
INLINE void wgmma(Sum (&sums)[N / 2], unsigned long long a, unsigned long long b) {
  static_assert(N == 32 || N == 64 || N == 96 || N == 128 || N == 192 || N == 256);
  WGMMA_OF(32, "{" TEN() "%10, %11, %12, %13, %14, %15}, %16, %17");
  WGMMA_OF(64, "{" TEN() TEN(1) TEN(2) "%30, %31}, %32, %33");
  WGMMA_OF(96, "{" TEN() TEN(1) TEN(2) TEN(3) "%40, %41, %42, %43, %44, %45, %46, %47}, %48, %49");
  WGMMA_OF(128, "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, %64, %65");
  WGMMA_OF(192, "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8)
           "%90, %91, %92, %93, %94, %95}, %96, %97");
  WGMMA_OF(256, "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
           "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129");
}
// clang-format on

// Hopper's copy engine (TMA) moves a whole tile at one thread's request, and signals an mbarrier.

// An mbarrier. A phase ends once its arrivals and its expected bytes are all in, and then the next begins.
struct Barrier {
  unsigned long long state;

  INLINE unsigned address() const { return __cvta_generic_to_shared(this); }

  // Other threads and the copy engine may use it after `publish_to_copy_engine` and a __syncthreads.
  INLINE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  static INLINE void publish_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of a phase, counted from 0. The barrier tracks only the parity, so it must currently be
  // in this phase or the next.
  INLINE void wait(int phase) {
    unsigned ended;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(address()), "r"(phase & 1)
          : "memory");
    } while (!ended);
  }
};

// The driver's description of an activation, and of the tiles in which the copy engine reads it.
struct alignas(64) TensorMap {
  unsigned opaque[32];
};

INLINE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

INLINE void copy_bulk(Chunk* to, const Chunk* from, int bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(landed.address())
      : "memory");
}

// An im2col TMA copy of one filter tap for consecutive windows. It starts at the window whose corner is
// (image, y, x), and wraps into the following lines and images. The tap is `down` and `across` from each
// corner. Reads outside the tensor give zeros.
INLINE void copy_windows(Chunk* to, const TensorMap& map, int channel, int image, int y, int x,
                         unsigned short down, unsigned short across, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(shared_address(to)),
      "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(image), "r"(landed.address()), "h"(across), "h"(down)
      : "memory");
}

// True in one lane of the warp. ptxas knows that, and so keeps the lane's values in uniform registers.
INLINE bool elected() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// setmaxnreg: a warpgroup shrinks to COUNT registers a thread, or waits until it can grow to that many.
template <int COUNT>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// One instruction, with a relative error of at most 2⁻¹¹.
INLINE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fmaxf and fminf, these keep a NaN, so that a ReLU cannot turn an overflow into a plausible zero.
INLINE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

INLINE float minimum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

// The first bytes of `from`, as another type.
template <class To, class From>
INLINE To bits_as(const From& from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

INLINE __half2 as_halves(unsigned word) { return bits_as<__half2_raw>(word); }
INLINE unsigned as_word(__half2 halves) { return bits_as<unsigned>(__half2_raw(halves)); }

// NaN-propagating maximum or minimum of two packed fp16 pairs. Turing has to build it from comparisons.
template <bool LARGER>
INLINE unsigned extreme_halves(unsigned a, unsigned b) {
  const __half2 x = as_halves(a), y = as_halves(b);
#if __CUDA_ARCH__ >= 800
  return as_word(LARGER ? __hmax2_nan(x, y) : __hmin2_nan(x, y));
#else
  const unsigned keep_a = (LARGER ? __hgt2_mask(x, y) : __hlt2_mask(x, y)) | __hneu2_mask(x, x);
  return (a & keep_a) | (b & ~keep_a);
#endif
}

// Operations on registers alone, one a line, named as translate.py spells them: without the modifiers that
// change nothing here (.ftz, .rn, .approx), and with .bN where the sign doesn't matter.
#pragma once

#include <limits>
#include <type_traits>

#include "half.h"
#include "machine.h"

template <class T>
inline T get(const Register* from, int lane) {
  if constexpr (sizeof(T) == 8)
    return bits_as<T>(from[0][lane] | u64(from[1][lane]) << 32);
  else if constexpr (std::is_same_v<T, f32>)
    return bits_as<f32>(from[0][lane]);
  else
    return T(from[0][lane]);
}

template <class T>
inline void put(Register* to, int lane, T value) {
  if constexpr (sizeof(T) == 8)
    to[0][lane] = bits_as<u64>(value), to[1][lane] = bits_as<u64>(value) >> 32;
  else if constexpr (std::is_same_v<T, f32>)
    to[0][lane] = bits_as<u32>(value);
  else
    to[0][lane] = value;
}

template <class T>
constexpr u32 BITS = 8 * sizeof(T);

// Inactive lanes hold anything, so these must be defined for every input.
template <class T>
inline T quotient(T a, T b) {
  if (b == 0) return T(-1);
  return std::is_signed_v<T> && b == T(-1) ? T(-a) : T(a / b);
}

template <class T>
inline T shift_right(T a, u32 by) {
  return by < BITS<T> ? a >> by : a < 0 ? T(-1) : T(0);
}

template <class T>
inline T extract_bits(T a, u32 start, u32 length) {
  start &= 0xff, length &= 0xff;
  const T shifted = shift_right(a, start);
  if (length == 0 || length >= BITS<T>) return length ? shifted : 0;
  return T(shifted << (BITS<T> - length)) >> (BITS<T> - length);
}

template <class T>
inline T insert_bits(T field, T base, u32 start, u32 length) {
  start &= 0xff, length &= 0xff;
  if (start >= BITS<T>) return base;
  const T mask = (length < BITS<T> ? (T(1) << length) - 1 : ~T(0)) << start;
  return (base & ~mask) | (field << start & mask);
}

inline u32 permuted_byte(u32 a, u32 b, u32 selector) {
  const u32 byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
  return selector & 8 ? (byte >> 7) * 0xff : byte;
}

inline u32 permute(u32 a, u32 b, u32 c) {
  return permuted_byte(a, b, c) | permuted_byte(a, b, c >> 4) << 8 | permuted_byte(a, b, c >> 8) << 16 |
         permuted_byte(a, b, c >> 12) << 24;
}

inline u32 truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

inline u32 reversed(u32 a) {
  u32 result = 0;
  for (int bit = 0; bit < 32; ++bit) result |= (a >> bit & 1) << (31 - bit);
  return result;
}

template <class A, class B>
inline u32 dot4(u32 a, u32 b, u32 sum) {
  return sum + A(a) * B(b) + A(a >> 8) * B(b >> 8) + A(a >> 16) * B(b >> 16) + A(a >> 24) * B(b >> 24);
}

template <class To, class From>
inline To saturate(From a) {
  constexpr To low = std::numeric_limits<To>::min(), high = std::numeric_limits<To>::max();
  return a != a ? 0 : a <= From(low) ? low : a >= From(high) ? high : To(a);
}

template <class T>
inline T least(T a, T b) {
  return (a < b) | (b != b) ? a : b;
}

template <class T>
inline T greatest(T a, T b) {
  return (a > b) | (b != b) ? a : b;
}

inline f32 keeping_nan(f32 a, f32 b, f32 result) { return (a != a) | (b != b) ? __builtin_nanf("") : result; }
inline f32 relu(f32 a) { return a < 0 ? 0 : a; }

// The result has type D; the sources a, b, c and e have types A, B, C and u32.
#define MIXED(name, D, A, B, C, ...)                                                                      \
  {name, Kind::ARITHMETIC, nullptr,                                                                       \
   [](Register* result, const Register* ra, const Register* rb, const Register* rc, const Register* re) { \
     EVERY_LANE(lane) {                                                                                   \
       const A a = get<A>(ra, lane);                                                                      \
       const B b = get<B>(rb, lane);                                                                      \
       const C c = get<C>(rc, lane);                                                                      \
       const u32 e = get<u32>(re, lane);                                                                  \
       put<D>(result, lane, __VA_ARGS__);                                                                 \
     }                                                                                                    \
   },                                                                                                     \
   sizeof(D) == 8 ? 2 : 1},
#define FROM(name, D, T, ...) MIXED(name, D, T, T, T, __VA_ARGS__)
#define SAME(name, T, ...) FROM(name, T, T, __VA_ARGS__)

#define ON_HALF(shift, ...)                                                                     \
  [](f32 a, f32 b, f32 c) { return __VA_ARGS__; }(from_half(a >> shift), from_half(b >> shift), \
                                                  from_half(c >> shift))
// The upper half of a 16-bit register is undefined, so the packed form serves .f16 as well.
#define HALVES(name, ...) \
  SAME(name ".f16x2", u32, to_half(ON_HALF(0, __VA_ARGS__)) | to_half(ON_HALF(16, __VA_ARGS__)) << 16)

// Likewise, these don't depend on the upper bits of their sources, so .b32 serves .b16 and .pred.
#define WRAPPING(N)                                           \
  SAME("mov.b" #N, u##N, a)                                   \
  SAME("add.b" #N, u##N, a + b)                               \
  SAME("sub.b" #N, u##N, a - b)                               \
  SAME("neg.b" #N, u##N, -a)                                  \
  SAME("mul.lo.b" #N, u##N, (a * b))                          \
  SAME("mad.lo.b" #N, u##N, (a * b + c))                      \
  SAME("and.b" #N, u##N, (a & b))                             \
  SAME("or.b" #N, u##N, a | b)                                \
  SAME("xor.b" #N, u##N, a ^ b)                               \
  SAME("not.b" #N, u##N, ~a)                                  \
  MIXED("shl.b" #N, u##N, u##N, u32, u32, b < N ? a << b : 0) \
  MIXED("selp.b" #N, u##N, u##N, u##N, u32, (c & 1) ? a : b)

// translate.py swaps the sources of gt and ge.
#define ORDERED(T)                    \
  FROM("setp.lt." #T, u32, T, a < b)  \
  FROM("setp.le." #T, u32, T, a <= b) \
  SAME("min." #T, T, least(a, b))     \
  SAME("max." #T, T, greatest(a, b))

#define INTEGER(T, Wide)                        \
  ORDERED(T)                                    \
  SAME("div." #T, T, quotient(a, b))            \
  SAME("rem." #T, T, a - quotient(a, b) * b)    \
  SAME("mul.hi." #T, T, Wide(a) * b >> BITS<T>) \
  MIXED("shr." #T, T, T, u32, u32, shift_right(a, b))

#define INTEGERS(N, SignedWide, UnsignedWide) \
  INTEGER(s##N, SignedWide)                   \
  INTEGER(u##N, UnsignedWide)                 \
  SAME("abs.s" #N, s##N, a < 0 ? -a : a)      \
  FROM("setp.eq.b" #N, u32, u##N, a == b)     \
  FROM("setp.ne.b" #N, u32, u##N, a != b)

#define WIDENING(T, Wide)                    \
  FROM("mul.wide." #T, Wide, T, Wide(a) * b) \
  MIXED("mad.wide." #T, Wide, T, T, Wide, Wide(a) * b + c)

// `f` is the suffix of the C library's functions for T.
#define FLOATING(T, f)                                 \
  ORDERED(T)                                           \
  SAME("add." #T, T, a + b)                            \
  SAME("sub." #T, T, a - b)                            \
  SAME("mul." #T, T, (a * b))                          \
  SAME("div." #T, T, a / b)                            \
  SAME("rcp." #T, T, 1 / a)                            \
  SAME("neg." #T, T, -a)                               \
  SAME("fma." #T, T, __builtin_fma##f(a, b, c))        \
  SAME("abs." #T, T, __builtin_fabs##f(a))             \
  SAME("sqrt." #T, T, __builtin_sqrt##f(a))            \
  SAME("rsqrt." #T, T, 1 / __builtin_sqrt##f(a))       \
  SAME("copysign." #T, T, __builtin_copysign##f(b, a)) \
  SAME("sat." #T, T, a > 0 ? a < 1 ? a : 1 : 0)        \
  SAME("round.rni." #T, T, __builtin_rint##f(a))       \
  SAME("round.rzi." #T, T, __builtin_trunc##f(a))      \
  SAME("round.rmi." #T, T, __builtin_floor##f(a))      \
  SAME("round.rpi." #T, T, __builtin_ceil##f(a))       \
  FROM("setp.eq." #T, u32, T, a == b)                  \
  FROM("setp.ne." #T, u32, T, (a < b) | (a > b))       \
  FROM("setp.equ." #T, u32, T, !((a < b) | (a > b)))   \
  FROM("setp.neu." #T, u32, T, a != b)                 \
  FROM("setp.ltu." #T, u32, T, !(a >= b))              \
  FROM("setp.leu." #T, u32, T, !(a > b))               \
  FROM("setp.num." #T, u32, T, (a == a) & (b == b))    \
  FROM("setp.nan." #T, u32, T, (a != a) | (b != b))    \
  FROM("cvt." #T ".s32", T, s32, a)                    \
  FROM("cvt." #T ".u32", T, u32, a)                    \
  FROM("cvt." #T ".s64", T, s64, a)                    \
  FROM("cvt." #T ".u64", T, u64, a)                    \
  FROM("cvt.s32." #T, s32, T, saturate<s32>(a))        \
  FROM("cvt.u32." #T, u32, T, saturate<u32>(a))        \
  FROM("cvt.s64." #T, s64, T, saturate<s64>(a))        \
  FROM("cvt.u64." #T, u64, T, saturate<u64>(a))

// clang-format off
constexpr Operation ARITHMETIC_OPERATIONS[] = {
  WRAPPING(32)
  WRAPPING(64)
  INTEGERS(16, s32, u32)
  INTEGERS(32, s64, u64)
  INTEGERS(64, __int128_t, __uint128_t)
  WIDENING(s16, s32)
  WIDENING(u16, u32)
  WIDENING(s32, s64)
  WIDENING(u32, u64)
  SAME("mad.hi.s32", s32, s32(s64(a) * b >> 32) + c)
  SAME("mad.hi.u32", u32, u32(u64(a) * b >> 32) + c)
  SAME("mul24.lo.s32", s32, (a << 8 >> 8) * (b << 8 >> 8))
  SAME("mul24.lo.u32", u32, (a & 0xffffff) * (b & 0xffffff))
  SAME("dp4a.u32.u32", u32, dot4<u8, u8>(a, b, c))
  SAME("dp4a.u32.s32", u32, dot4<u8, s8>(a, b, c))
  SAME("dp4a.s32.s32", u32, dot4<s8, s8>(a, b, c))
  SAME("bfe.s32", s32, extract_bits(a, b, c))
  SAME("bfe.u32", u32, extract_bits(a, b, c))
  MIXED("bfe.s64", s64, s64, u32, u32, extract_bits(a, b, c))
  MIXED("bfe.u64", u64, u64, u32, u32, extract_bits(a, b, c))
  SAME("bfi.b32", u32, insert_bits(a, b, c, e))
  MIXED("bfi.b64", u64, u64, u64, u32, insert_bits(a, b, c, e))
  SAME("prmt.b32", u32, permute(a, b, c))
  SAME("lop3.b32", u32, truth_table(a, b, c, e))
  SAME("shf.l.wrap.b32", u32, (u64(b) << 32 | a) << (c & 31) >> 32)
  SAME("shf.r.wrap.b32", u32, (u64(b) << 32 | a) >> (c & 31))
  SAME("shf.l.clamp.b32", u32, (u64(b) << 32 | a) << least(c, 32u) >> 32)
  SAME("shf.r.clamp.b32", u32, (u64(b) << 32 | a) >> least(c, 32u))
  SAME("popc.b32", u32, __builtin_popcount(a))
  SAME("clz.b32", u32, a ? __builtin_clz(a) : 32)
  SAME("brev.b32", u32, reversed(a))
  SAME("bfind.u32", u32, a ? 31 - __builtin_clz(a) : ~0u)
  SAME("bfind.shiftamt.u32", u32, a ? __builtin_clz(a) : ~0u)
  SAME("cvt.pack.sat.u8.s32.b32", s32, u32(c) << 16 | saturate<u8>(a) << 8 | saturate<u8>(b))
  SAME("pack.b16", u32, (a & 0xffff) | b << 16)
  FROM("pack.b32", u64, u32, a | u64(b) << 32)
  FROM("extend.s8", s32, s8, a)
  FROM("extend.u8", u32, u8, a)
  FROM("extend.s16", s32, s16, a)
  FROM("extend.u16", u32, u16, a)
  FROM("extend.s32", s64, s32, a)
  FROM("extend.u32", u64, u32, a)

  FLOATING(f32, f)
  FLOATING(f64, )
  SAME("min.NaN.f32", f32, keeping_nan(a, b, least(a, b)))
  SAME("max.NaN.f32", f32, keeping_nan(a, b, greatest(a, b)))
  SAME("ex2.f32", f32, __builtin_exp2f(a))
  SAME("lg2.f32", f32, __builtin_log2f(a))
  SAME("sin.f32", f32, __builtin_sinf(a))
  SAME("cos.f32", f32, __builtin_cosf(a))
  SAME("tanh.f32", f32, __builtin_tanhf(a))
  FROM("testp.finite.f32", u32, f32, __builtin_isfinite(a))
  FROM("testp.infinite.f32", u32, f32, __builtin_isinf(a) != 0)
  SAME("relu.f32", f32, relu(a))
  FROM("cvt.f64.f32", f64, f32, a)
  FROM("cvt.f32.f64", f32, f64, a)
  FROM("cvt.f32.f16", f32, u32, from_half(a))
  FROM("cvt.f16.f32", u32, f32, to_half(a))
  FROM("cvt.rz.f16.f32", u32, f32, to_half_directed(a, false))
  FROM("cvt.rm.f16.f32", u32, f32, to_half_directed(a, a < 0))
  FROM("cvt.rp.f16.f32", u32, f32, to_half_directed(a, a > 0))

  HALVES("add", a + b)
  HALVES("sub", a - b)
  HALVES("mul", a * b)
  HALVES("fma", half_fma(a, b, c))
  HALVES("fma.relu", relu(half_fma(a, b, c)))
  HALVES("min", least(a, b))
  HALVES("max", greatest(a, b))
  HALVES("min.NaN", keeping_nan(a, b, least(a, b)))
  HALVES("max.NaN", keeping_nan(a, b, greatest(a, b)))
  HALVES("sat", a > 0 ? least(a, 1.0f) : 0)
  HALVES("ex2", __builtin_exp2f(a))
  HALVES("tanh", __builtin_tanhf(a))
  SAME("neg.f16x2", u32, a ^ 0x80008000)
  SAME("abs.f16x2", u32, a & 0x7fff7fff)
};
// clang-format on

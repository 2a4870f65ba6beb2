// One warp runs one instruction on registers that the test supplies and reads back, lane by lane.

template <int K>
__device__ void multiply(const unsigned* a, const unsigned* b, float* c) {
  a += threadIdx.x * K / 4, b += threadIdx.x * K / 8, c += threadIdx.x * 4;
  if constexpr (K == 8)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]));
#if __CUDA_ARCH__ >= 800
  else
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
}

extern "C" __global__ void m16n8k8(const unsigned* a, const unsigned* b, float* c) { multiply<8>(a, b, c); }
extern "C" __global__ void m16n8k16(const unsigned* a, const unsigned* b, float* c) { multiply<16>(a, b, c); }

extern "C" __global__ void m8n8k16(const unsigned* a, const unsigned* b, int* c) {
  c += threadIdx.x * 2;
  asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+r"(c[0]), "+r"(c[1])
      : "r"(a[threadIdx.x]), "r"(b[threadIdx.x]));
}

#if __CUDA_ARCH__ >= 800
extern "C" __global__ void m16n8k32(const unsigned* a, const unsigned* b, int* c) {
  a += threadIdx.x * 4, b += threadIdx.x * 2, c += threadIdx.x * 4;
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

// Four integers to four saturated bytes, in the operand order of CUTLASS's NumericArrayConverter.
extern "C" __global__ void pack_bytes(const int4* integers, unsigned* bytes) {
  const int4 x = integers[threadIdx.x];
  asm("{ .reg .u32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0; cvt.pack.sat.u8.s32.b32 %0, %2, %1, high; }"
      : "=r"(bytes[threadIdx.x])
      : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}

// Each lane points at the row that it brought. The rows lie in reverse, so that only the pointers order them.
#define LDMATRIX(name, modifiers, registers)                                               \
  extern "C" __global__ void name(const uint4* rows, uint4* fragments) {                   \
    __shared__ uint4 shared[32];                                                           \
    shared[31 - threadIdx.x] = rows[threadIdx.x];                                          \
    __syncwarp();                                                                          \
    uint4 r = {};                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8" modifiers ".shared.b16 " registers ", [%4];" \
                 : "+r"(r.x), "+r"(r.y), "+r"(r.z), "+r"(r.w)                              \
                 : "r"(unsigned(__cvta_generic_to_shared(&shared[31 - threadIdx.x])))      \
                 : "memory");                                                              \
    fragments[threadIdx.x] = r;                                                            \
  }

LDMATRIX(SM75_U32x1_LDSM_N, ".x1", "{%0}")
LDMATRIX(SM75_U32x2_LDSM_N, ".x2", "{%0, %1}")
LDMATRIX(SM75_U32x4_LDSM_N, ".x4", "{%0, %1, %2, %3}")
LDMATRIX(SM75_U16x2_LDSM_T, ".x1.trans", "{%0}")
LDMATRIX(SM75_U16x4_LDSM_T, ".x2.trans", "{%0, %1}")
LDMATRIX(SM75_U16x8_LDSM_T, ".x4.trans", "{%0, %1, %2, %3}")

// Each lane reads the element that the test picks for it, from shared and then from global memory.

template <class T>
__device__ void read(const T* global, const int* indices, T* out) {
  __shared__ T shared[1024];
  for (int index = threadIdx.x; index < 1024; index += 32) shared[index] = T{};
  __syncwarp();
  const int index = indices[threadIdx.x];
  if (index >= 0) out[threadIdx.x] = shared[index], out[32 + threadIdx.x] = __ldg(global + index);
}

extern "C" __global__ void read2(const short* global, const int* indices, short* out) {
  read(global, indices, out);
}
extern "C" __global__ void read4(const int* global, const int* indices, int* out) {
  read(global, indices, out);
}
extern "C" __global__ void read8(const int2* global, const int* indices, int2* out) {
  read(global, indices, out);
}
extern "C" __global__ void read16(const int4* global, const int* indices, int4* out) {
  read(global, indices, out);
}

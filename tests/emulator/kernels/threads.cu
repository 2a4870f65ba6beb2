// Small kernels for control flow, the address spaces, and cooperation among threads.

#define KERNEL extern "C" __global__ void
constexpr unsigned ALL = ~0u;

KERNEL increment(int* data) { ++data[blockIdx.x * blockDim.x + threadIdx.x]; }

KERNEL coordinates(int* out) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = block * 1000 + thread;
}

// Every lane loops a different number of times, and then all must meet again.
KERNEL collatz(int* out) {
  int steps = 0;
  for (unsigned n = threadIdx.x + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  out[threadIdx.x] = __shfl_xor_sync(ALL, steps, 1);
}

KERNEL jump_table(int* out) {
  int value;
  asm volatile(
      "{ table: .branchtargets zero, one, two; brx.idx %1, table;"
      "zero: mov.u32 %0, 10; bra done; one: mov.u32 %0, 21; bra done; two: mov.u32 %0, 32; done: }"
      : "=r"(value)
      : "r"(threadIdx.x % 3));
  out[threadIdx.x] = value;
}

// Odd lanes jump past the store and then back to it, as they do when the compiler moves a rare path away.
KERNEL detour(int* out) {
  asm volatile(
      "{ .reg .pred odd; .reg .u32 value; setp.ne.u32 odd, %1, 0; mov.u32 value, 1; @odd bra rare;"
      "join: st.u32 [%0], value; ret; rare: mov.u32 value, 2; bra join; }" ::"l"(out + threadIdx.x),
      "r"(threadIdx.x % 2));
}

struct Table {
  char pad;
  int values[8];
};
__constant__ int constants[8] = {0, -10, -20, -30, -40, -50, -60, -70};

// Reads one value from each address space, first directly and then through a generic pointer.
KERNEL spaces(const __grid_constant__ Table table, const int* global, int* out) {
  __shared__ int shared[32];
  int local[8];
  for (int i = 0; i < 8; ++i) local[i] = 100 * threadIdx.x + i;
  shared[threadIdx.x] = 7 * threadIdx.x;
  __syncwarp();
  const int index = global[threadIdx.x];
  const int* volatile pointers[] = {table.values, constants, local, shared, global};
  out += threadIdx.x * 6;
  out[0] = table.values[index], out[1] = constants[index], out[2] = local[index], out[3] = shared[index];
  out[4] = global[index], out[5] = pointers[threadIdx.x % 5][index];
}

KERNEL exchanges(int* out) {
  const int value = threadIdx.x;
  out += threadIdx.x * 8;
  out[0] = __shfl_up_sync(ALL, value, 3, 8);
  out[1] = __shfl_down_sync(ALL, value, 3, 16);
  out[2] = __shfl_sync(ALL, value, 5, 8);
  out[3] = __ballot_sync(ALL, value % 3 == 0);
  out[4] = __syncthreads_count(value % 3 == 0);
  out[5] = __syncthreads_or(value == 40) + 2 * __syncthreads_and(value != 40);
  out[6] = __any_sync(ALL, value == 40) + 2 * __all_sync(ALL, value != 40);
  out[7] = value % 32 < 16 ? __shfl_xor_sync(0xffff, value, 1) : __shfl_xor_sync(0xffff0000, value, 2);
}

// Like split-K: the block that arrives last sums what all have written.
KERNEL last_block_sums(unsigned* counter, int* partial, int* arrivals, int* total) {
  __shared__ bool last;
  if (threadIdx.x == 0) {
    partial[blockIdx.x] = blockIdx.x;
    __threadfence();
    const unsigned arrival = atomicInc(counter, gridDim.x - 1);
    arrivals[arrival] = blockIdx.x, last = arrival == gridDim.x - 1;
  }
  __syncthreads();
  if (last && threadIdx.x < gridDim.x) atomicAdd(total, ((volatile int*)partial)[threadIdx.x]);
}

KERNEL warp_order(int* arrivals) {
  if (threadIdx.x % 32 == 0) arrivals[1 + atomicAdd(arrivals, 1)] = threadIdx.x / 32;
}

KERNEL neighbours(unsigned char* out, int synchronize) {
  __shared__ volatile unsigned char shared[32];
  shared[threadIdx.x] = threadIdx.x;
  out[32 + threadIdx.x] = shared[threadIdx.x];
  if (synchronize) __syncwarp();
  out[threadIdx.x] = shared[threadIdx.x ^ 1];
}

KERNEL unwritten_shared(float* out) {
  __shared__ volatile float shared[32];
  out[threadIdx.x] = shared[threadIdx.x];
}

KERNEL divergent_barrier(int* out, int threads) {
  if (threadIdx.x < threads) __syncthreads(), out[threadIdx.x] = 1;
  __syncthreads();
}

KERNEL divergent_shuffle(int* out, int threads) {
  if (threadIdx.x < threads) out[threadIdx.x] = __shfl_xor_sync(ALL, threadIdx.x, 1);
  __syncthreads();
}

KERNEL spin(const volatile int* flag) {
  while (*flag) continue;
}

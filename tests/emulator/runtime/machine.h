// The state of an emulated launch, and the table of operations that act on it.
//
// One instruction runs for a whole warp at a time. A register is an array of 32 lanes, so the host compiler
// turns each operation into a few vector instructions and the cost of interpreting is shared by 32 threads.
#pragma once

#include <array>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using f32 = float;
using f64 = double;

constexpr int WARP_SIZE = 32, WARPGROUP_SIZE = 128;
constexpr u32 ALL_LANES = ~0u;
constexpr int POISON = 0xff;  // repeated, it is a NaN in every float format

#define EVERY_LANE(lane) _Pragma("GCC ivdep") for (int lane = 0; lane < WARP_SIZE; ++lane)
#define LANES_OF(mask, lane) \
  for (u32 rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

// One register of a warp. Narrower values leave the upper bits undefined, a predicate is 0 or 1, and a
// 64-bit value takes two neighbours: the low words, then the high words.
struct alignas(64) Register {
  u32 lane[WARP_SIZE];
  u32& operator[](int index) { return lane[index]; }
  u32 operator[](int index) const { return lane[index]; }
};

// The definitions from here to `Launch` are mirrored in native.py.

enum Slot { ZERO, TID = 2, NTID = 5, CTAID = 8, NCTAID = 11, LANEID = 14, WARPID, DYNAMIC_SHARED_BYTES };
enum Space : u8 { GENERIC, GLOBAL, SHARED, LOCAL, PARAM, CONST };
enum Rounding : u8 { NEAREST, TOWARD_ZERO, DOWNWARD, UPWARD };

// An address is a window number above an offset, so one shift finds the allocation that it belongs to.
// Windows start beyond any host address; the first few hold the generic addresses of each `Space`.
constexpr int WINDOW_BITS = 36;
constexpr u64 FIRST_WINDOW = 1 << 12, WINDOWS = 1 << 16;

struct Region {
  u64 start, size;
  u8* host;
  s64 device;

  u8& written_by_kernel() const { return host[-1]; }
};

struct Instruction {
  u16 operation;
  u16 guard;  // ZERO: always
  bool guard_negated;
  Space space;
  Rounding rounding;
  u8 width, count;  // a memory access moves `count` registers of `width` bytes
  u16 members;      // a collective's lane mask; ZERO: the whole warp
  u16 operand[14];
  s64 immediate[2];  // address offsets, or a branch target
};

// Axes run from the innermost outwards. An im2col map's box is its channels and its pixels.
struct TensorMap {
  static constexpr u32 SIGNATURE = 0x70616d74;
  u64 address;
  u16 rank, im2col;
  u32 signature;
  u64 sizes[4], strides[4];  // in elements, and in bytes
  u16 box[4], element_strides[4];
  s16 lower[4], upper[4];
  u32 swizzle_bytes;  // 0 without a swizzle
};

struct SiteCounts {
  u64 requests, wavefronts, ideal_wavefronts, sectors, bytes_used, macs;
};

struct Footprint;

struct Launch {
  const Instruction* code;
  const u64* constants;  // each fills two registers, from `first_constant` on
  u8* parameters;
  const Region* windows;
  const Region* pinned;
  SiteCounts* sites;  // one per instruction; null unless counting
  Footprint *read, *written;
  u32 registers, first_constant, constant_count, parameter_bytes, pinned_count;
  u32 shared_start, shared_bytes, dynamic_shared_bytes, local_bytes;
  u32 grid[3], block[3];
  u32 device, seed, corrupt, starts_early, has_warpgroups;
  u32 registers_per_thread;  // as ptxas gives them to a kernel with setmaxnreg
  u32 failed_at;
  char error[1000];
};

struct Fault {
  char message[900];
};

[[noreturn]] __attribute__((format(printf, 1, 2), cold)) inline void fail(const char* format, ...) {
  Fault fault;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(fault.message, sizeof fault.message, format, arguments);
  va_end(arguments);
  throw fault;
}

// One cp.async of a warp, until every lane has waited for it.
struct PendingCopy {
  u32 lanes, bytes;
  u32 group[WARP_SIZE], target[WARP_SIZE], source_bytes[WARP_SIZE];
  const u8* source[WARP_SIZE];
};

using Row = f32 __attribute__((vector_size(32)));

struct Matrix {
  Row rows[8];
};

// Counters that only grow. Those never advanced are 0, and take no storage or time.
class VectorClock {
 public:
  u32 operator[](u32 index) const { return index < counts.size() ? counts[index] : 0; }

  void advance(u32 index, u32 count) {
    if (index >= counts.size()) counts.resize(index + 1);
    if (count > counts[index]) counts[index] = count;
  }

  void join(const VectorClock& other) {
    const size_t size = other.counts.size();
    if (size > counts.size()) counts.resize(size);
    u32* own = counts.data();
    const u32* theirs = other.counts.data();
#pragma omp simd
    for (size_t index = 0; index < size; ++index)
      own[index] = own[index] > theirs[index] ? own[index] : theirs[index];
  }

 private:
  std::vector<u32> counts;
};

// What is known to have happened; see ordering.h.
struct Knowledge {
  VectorClock accessed_until;    // by thread: its accesses to shared memory before this time
  VectorClock fenced_until;      // by thread: the time of its last fence.proxy.async
  VectorClock groups_completed;  // by warp: the groups of wgmmas that it has waited for
  VectorClock phases_ended;      // by mbarrier

  void join(const Knowledge& other) {
    accessed_until.join(other.accessed_until), fenced_until.join(other.fenced_until);
    groups_completed.join(other.groups_completed), phases_ended.join(other.phases_ended);
  }
};

// 16 bytes of a bulk copy. Those past `source_bytes` are zeros.
struct CopiedChunk {
  const u8* source;
  u32 target, source_bytes;
};

// A bulk copy has landed once an mbarrier has ended so many phases. With none, there was no copy.
struct Landing {
  u32 mbarrier, phases;
  bool operator!=(const Landing& other) const { return mbarrier != other.mbarrier || phases != other.phases; }
};

struct Mbarrier {
  u32 index, offset;  // in `Block::mbarriers`, and in shared memory
  u32 initialized;    // the stamp of that write
  u32 arrivals, missing_arrivals;
  u32 phase, expected_bytes, copied_bytes;
  std::vector<CopiedChunk> in_flight;
  struct {
    u32 warp, pc;
  } last_copy;
  Knowledge arrived, ended;  // from all arrivals so far, and from those in the phases that have ended
};

constexpr u32 NAMED_BARRIERS = 16;

struct NamedBarrier {
  u32 threads, arrived_warps, waiting_warps;
  Knowledge arrived;
};

// One instruction of a whole warpgroup, as the first of its warps ran it.
struct Step {
  struct Issue {
    u32 pc;
    u64 a, b;  // descriptors
    bool adds;
  } issue;
  std::vector<Matrix> a, b;
  // What wrote the matrices, which each of the warps must be sure to see.
  struct Write {
    u32 stamp, address;
  };
  struct Copy {
    Landing landing;
    u32 address;
  };
  std::vector<Write> writes;
  std::vector<Copy> copies;
};

// A warp numbers its groups of wgmmas from 1, so that 0 is none.
struct Warpgroup {
  // A ring. A warp that is this far ahead of another waits for it, as it would much sooner on a GPU.
  std::array<Step, 32> steps;
  u32 step_count;               // since the last barrier of the whole block
  std::vector<u32> read_until;  // per 16 bytes of shared memory, the last group to read them
  u32 released;                 // the last group that all four warps waited for before that barrier

  Step& step(u32 index) { return steps[index % steps.size()]; }
};

// What last happened to a register that a wgmma may hold. Times count the warp's wgmma.fences.
struct RegisterUse {
  u32 written_at, read_at, lent_at, group, columns;
};

struct WgmmaState {
  u32 steps, fences, committed, completed;
  // The accesses known at the warp's last fence.proxy.async: all before this time, and each thread's before
  // these.
  u32 proxy_fenced_until;
  VectorClock proxy_fenced;
  std::vector<RegisterUse> registers;
  Matrix a[8];  // of the wgmma being issued
};

// What a blocked warp waits for. It is put into words only if the block deadlocks.
struct Obstacle {
  const char* format;
  std::array<u32, 4> values;
};

struct Warp;

struct Block {
  const Launch& launch;
  std::vector<Warp> warps;
  std::vector<u8> shared, local;
  std::vector<u32> last_read, last_write;  // per word of shared memory; see races.h
  std::vector<Landing> last_copy;          // per 16 bytes of it; empty until a bulk copy starts
  u32 clock, synchronized_at;              // now, and at the last barrier of the whole block
  Knowledge knowledge;                     // of every thread, since that barrier
  bool early;                              // no thread has waited for the previous launch
  std::vector<Mbarrier> mbarriers;
  NamedBarrier named_barriers[NAMED_BARRIERS];
  std::vector<Warpgroup> warpgroups;  // empty in a kernel without wgmma or setmaxnreg
  u32 spare_registers;                // that warps have given up, per thread of one warp
};

struct Warp {
  Block* block;
  Register* registers;
  u32 first_thread;
  u32 live;   // lanes that have not exited
  u32 early;  // lanes that may be running beside the previous launch: they have yet to wait for it
  u32 pc[WARP_SIZE];
  u32 branches;  // since the last barrier of the whole block
  u32 running;   // the instruction to blame for a fault
  u32 accessed_at,
      synchronized_at;            // the times of its last access to shared memory, and of its last collective
  Knowledge knowledge, unshared;  // of all lanes, and of the `informed` lanes until the next collective
  u32 informed;
  u32 timed_out;  // lanes whose last mbarrier.try_wait failed
  Obstacle obstacle;
  u32 registers_per_thread;
  u32 committed_groups[WARP_SIZE];
  std::vector<PendingCopy> copies;
  WgmmaState wgmma;

  u32 index() const { return first_thread / WARP_SIZE; }
  Register& operand(const Instruction& in, int index) { return registers[in.operand[index]]; }
  SiteCounts* site(const Instruction& in) {
    const Launch& launch = block->launch;
    return launch.sites ? &launch.sites[&in - launch.code] : nullptr;
  }
};

// A swizzle acts on the shared address itself: bits 7 to 9 flip as many of bits 4 to 6 as its width in bytes
// spans. A width of 16 is no swizzle.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 3 & (width - 16)); }

inline u32 mask_of(const Register& predicate) {
  u32 mask = 0;
  EVERY_LANE(lane) mask |= (predicate[lane] & 1) << lane;
  return mask;
}

inline void assign(Register& to, const Register& from, u32 lanes) {
  EVERY_LANE(lane) {
    const u32 take = -(lanes >> lane & 1);
    to[lane] = (from[lane] & take) | (to[lane] & ~take);
  }
}

enum class Kind : u8 {
  ARITHMETIC,  // computes all 32 lanes; the scheduler keeps the active ones
  ACCESS,      // acts for the active lanes only
  COLLECTIVE,  // waits for the lanes that it names
  BRANCH,
  INDEXED_BRANCH,
  BARRIER,
  EXIT,
};

using Compute = void (*)(Register* result, const Register*, const Register*, const Register*,
                         const Register*);
using Act = void (*)(Warp&, const Instruction&, u32 lanes);
// Returns the lanes that can't act yet, and sets the warp's `obstacle`.
using Blocked = u32 (*)(Warp&, const Instruction&, u32 lanes);

struct Operation {
  const char* name;
  Kind kind;
  Act act;
  Compute compute;
  u8 result_registers;
  Blocked blocked;  // null if it never waits for another warp
};

template <class To, class From>
inline To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

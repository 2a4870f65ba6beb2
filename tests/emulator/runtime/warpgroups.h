// Hopper's wgmma: four warps multiply matrices that they read from shared memory, asynchronously.
//
// The product is computed when it is issued. That can't be told from computing it at any time up to its wait,
// because whatever could tell is a fault: touching its registers (checked here, with the help of watched.py),
// or writing to its matrices (races.h). The first warp of a warpgroup to issue a wgmma reads the matrices for
// all four, since PTX doesn't say which warp reads what, and the others must issue the same.
#pragma once

#include "collectives.h"
#include "machine.h"
#include "races.h"

// A matrix in shared memory, as 8x8 core matrices whose rows are 16 bytes each.
struct Descriptor {
  u32 start, leading_offset, stride_offset;
  u32 width;  // in bytes, of the swizzle; 16 without one
  bool k_major;

  Descriptor(u64 bits, bool transposed)
      : start((bits & 0x3fff) << 4),
        leading_offset((bits >> 16 & 0x3fff) << 4),
        stride_offset((bits >> 32 & 0x3fff) << 4),
        width(bits >> 62 ? 256 >> (bits >> 62) : 16),
        k_major(!transposed) {
    if (bits & 0x3ff1c000c000c000) fail("descriptor %#lx sets reserved bits", bits);
    if (width > 16 && bits >> 49 & 7)  // without a swizzle the field means nothing
      fail("descriptor %#lx has a base offset, which the emulator can't vouch for", bits);
  }

  // The address of a core matrix's first row, before the swizzle. `outer` counts along M or N.
  u32 core(u32 outer, u32 k) const {
    if (width == 16) return start + outer * stride_offset + k * leading_offset;
    const u32 across = width / 16;
    const u32 address =
        k_major ? start + outer * stride_offset + k * 16
                : start + outer % across * 16 + outer / across * leading_offset + k * stride_offset;
    if (address % (8 * width) >= width)
      fail(
          "misaligned: a descriptor leads to shared byte %u, outside the first row of a %u-byte swizzle "
          "pattern",
          address, 8 * width);
    return address;
  }

  u32 row(u32 core, u32 index) const { return swizzled(core + index * width, width); }
};

inline Warpgroup& warpgroup_of(Warp& warp) {
  const u32 index = warp.first_thread / WARPGROUP_SIZE;
  if (index >= warp.block->warpgroups.size()) fail("divergent warpgroup: the block ends partway through it");
  return warp.block->warpgroups[index];
}

enum class Operand { HALVES, UNSIGNED_BYTES, SIGNED_BYTES };

// Reads an operand's core matrices, two for every 8 of `extent`, each with K down its rows or along them. A
// core matrix of bytes becomes two.
inline void read_matrix(Warp& warp, Step& step, const Descriptor& matrix, u32 extent, bool k_down,
                        Operand type, std::vector<Matrix>& to) {
  Block& block = *warp.block;
  to.resize(type == Operand::HALVES ? extent / 4 : extent / 2);
  u32* read_until = warpgroup_of(warp).read_until.data();
  for (u32 index = 0; index < extent / 4; ++index) {
    const u32 core = matrix.core(index / 2, index % 2);
    Register packed;
    for (u32 row = 0; row < 8; ++row) {
      const u32 address = matrix.row(core, row), offset = address - block.launch.shared_start;
      if (u64(offset) + 16 > block.launch.shared_bytes)
        fail("out of bounds: wgmma reads 16 bytes at offset %d of %u bytes of shared memory", s32(offset),
             block.launch.shared_bytes);
      note_async_read(block, address, step);
      read_until[address / 16] = warp.wgmma.committed + 1;
      memcpy(&packed[4 * row], &block.shared[address], 16);
    }
    if (type == Operand::HALVES)
      unpack_matrix(packed, to[index].rows);
    else
      unpack_bytes(packed, type == Operand::SIGNED_BYTES, to[2 * index], to[2 * index + 1]);
  }
  if (k_down == matrix.k_major)
    for (Matrix& core : to) transpose(core.rows);
}

inline u32 blocked_by_warpgroup(Warp& warp, const Instruction&, u32 lanes) {
  const u32 lead = warpgroup_of(warp).steps.size(), first = warp.index() / 4 * 4;
  for (u32 member = first; member < first + 4; ++member) {
    if (warp.wgmma.steps < warp.block->warps[member].wgmma.steps + lead) continue;
    warp.obstacle = {"warp %u to run the same wgmma instructions", {member}};
    return lanes;
  }
  return 0;
}

// Matches an instruction with what the rest of the warpgroup ran. True for the first warp to get there.
inline bool take_step(Warp& warp, const Step::Issue& issue) {
  Warpgroup& group = warpgroup_of(warp);
  const u32 index = warp.wgmma.steps++;
  if (index < group.step_count) {
    const Step::Issue& first = group.step(index).issue;
    if (first.pc != issue.pc) fail("divergent warpgroup: another of its warps ran a different instruction");
    if (first.a != issue.a || first.b != issue.b || first.adds != issue.adds)
      fail("divergent warpgroup: another of its warps gave different descriptors or scale-d");
    return false;
  }
  group.step(group.step_count++).issue = issue;
  return true;
}

template <class T>
inline T uniform(const Register& operand) {
  u32 differing = 0;
  EVERY_LANE(lane) differing |= get<T>(&operand, lane) != get<T>(&operand, 0);
  if (differing) fail("divergent warpgroup: its threads give different descriptors or scale-d");
  return get<T>(&operand, 0);
}

inline bool in_flight(const Warp& warp, const RegisterUse& use) { return use.group > warp.wgmma.completed; }

// Gives a register to a wgmma: as an accumulator of so many columns, or with 0 as part of A.
inline void lend_register(Warp& warp, u16 slot, u32 columns) {
  WgmmaState& state = warp.wgmma;
  RegisterUse& use = state.registers[slot];
  if (use.written_at == state.fences || use.read_at == state.fences)
    fail("no wgmma.fence since the kernel began, or since another instruction used this one's registers");
  if (use.lent_at == state.fences && use.columns != columns)
    fail("no wgmma.fence since a wgmma of another shape used this one's registers");
  if (in_flight(warp, use) && !use.columns != !columns)
    fail("a register changes between accumulator and A before the wait for its wgmma");
  use.group = state.committed + 1, use.lent_at = state.fences, use.columns = columns;
}

// As in translate.py. With INTEGER, B is signed bytes.
enum WgmmaFlag {
  NEGATED = 1,
  TRANSPOSED_A = 2,
  TRANSPOSED_B = 4,
  A_IN_REGISTERS = 8,
  INTEGER = 16,
  SIGNED_A = 32
};

// Operands: the descriptors of A and B, scale-d, and A's four registers. Immediates: N, and the flags.
inline void start_product(Warp& warp, const Instruction& in, u32) {
  WgmmaState& state = warp.wgmma;
  const u32 columns = in.immediate[0], flags = in.immediate[1];
  const Step::Issue issue{warp.running, uniform<u64>(warp.operand(in, 0)), uniform<u64>(warp.operand(in, 1)),
                          bool(uniform<u32>(warp.operand(in, 2)) & 1)};
  const bool first = take_step(warp, issue);
  Step& step = warpgroup_of(warp).step(state.steps - 1);
  if (first) {
    step.writes.clear(), step.copies.clear();
    const Operand b = flags & INTEGER ? Operand::SIGNED_BYTES : Operand::HALVES;
    const Operand a = flags & INTEGER && !(flags & SIGNED_A) ? Operand::UNSIGNED_BYTES : b;
    if (!(flags & A_IN_REGISTERS))
      read_matrix(warp, step, {issue.a, bool(flags & TRANSPOSED_A)}, 64, false, a, step.a);
    read_matrix(warp, step, {issue.b, bool(flags & TRANSPOSED_B)}, columns, true, b, step.b);
  }
  check_async_reads(warp, step);

  const int steps = flags & INTEGER ? 4 : 2, first_half = warp.first_thread % WARPGROUP_SIZE / WARP_SIZE * 2;
  for (int index = 0; index < 2 * steps; ++index) {
    if (flags & A_IN_REGISTERS) {
      lend_register(warp, in.operand[3 + index], 0);
      unpack_matrix(warp.operand(in, 3 + index), state.a[index].rows);
    } else {
      state.a[index] = step.a[(first_half + index % 2) * steps + index / 2];
    }
    if (flags & NEGATED)
      for (Row& row : state.a[index].rows) row = -row;
  }
}

// Eight columns of the wgmma just started. Operands: their accumulators. Immediates: N, and which eight.
template <int STEPS, bool INTEGER_SUMS>
void continue_product(Warp& warp, const Instruction& in, u32) {
  const Step& step = warpgroup_of(warp).step(warp.wgmma.steps - 1);
  for (int index = 0; index < 4; ++index) {
    lend_register(warp, in.operand[index], in.immediate[0]);
    if (!step.issue.adds) warp.operand(in, index) = {};
  }
  accumulate<STEPS, INTEGER_SUMS>(warp, in, warp.wgmma.a, &step.b[STEPS * in.immediate[1]], 0);
}

// Completes all but the newest `immediate[0]` groups: the least that the hardware promises.
inline void wait_for_products(Warp& warp, const Instruction& in, u32) {
  WgmmaState& state = warp.wgmma;
  take_step(warp, {warp.running});
  state.completed = greatest<s64>(state.completed, state.committed - in.immediate[0]);
  warp.knowledge.groups_completed.advance(warp.index(), state.completed);
}

// setmaxnreg's immediate is the warp's new count of registers. It takes them from those that others have
// given up.

inline u32 blocked_without_registers(Warp& warp, const Instruction& in, u32 lanes) {
  const u32 available = warp.registers_per_thread + warp.block->spare_registers;
  if (in.immediate[0] <= available) return blocked_by_warpgroup(warp, in, lanes);
  warp.obstacle = {"%u registers a thread, while the block's total leaves %u",
                   {u32(in.immediate[0]), available}};
  return lanes;
}

template <bool INCREASES>
void set_register_count(Warp& warp, const Instruction& in, u32) {
  const u32 count = in.immediate[0], before = warp.registers_per_thread;
  take_step(warp, {warp.running});
  if (INCREASES ? count < before : count > before)
    fail("setmaxnreg.%s goes from %u registers to %u", INCREASES ? "inc" : "dec", before, count);
  warp.block->spare_registers += before - count;
  warp.registers_per_thread = count;
}

// These three precede any other instruction that uses a watched register, which is operand 0.

inline void watch_read(Warp& warp, const Instruction& in, u32) {
  RegisterUse& use = warp.wgmma.registers[in.operand[0]];
  if (in_flight(warp, use) && use.columns) fail("an accumulator is read before the wait for its wgmma");
  use.read_at = warp.wgmma.fences;
}

inline void watch_write(Warp& warp, const Instruction& in, u32) {
  RegisterUse& use = warp.wgmma.registers[in.operand[0]];
  if (in_flight(warp, use)) fail("a register is written before the wait for the wgmma that uses it");
  use = {.written_at = warp.wgmma.fences};
}

// A copy of operand 1 only gives it another name, as it does once ptxas has coalesced the two.
inline void watch_copy(Warp& warp, const Instruction& in, u32 lanes) {
  const RegisterUse source = warp.wgmma.registers[in.operand[1]];
  if (!in_flight(warp, source)) watch_write(warp, in, lanes);
  (warp.wgmma.registers[in.operand[0]] = source).read_at = 0;
}

inline void start_warpgroups(Block& block) {
  block.spare_registers = 0;
  block.warpgroups.resize(block.warps.size() / 4);
  for (Warpgroup& group : block.warpgroups) {
    group.step_count = group.released = 0;
    group.read_until.assign(block.shared.size() / 16 + 1, 0);
  }
  for (Warp& warp : block.warps) {
    warp.registers_per_thread = block.launch.registers_per_thread;
    warp.wgmma = {};
    warp.wgmma.registers.resize(block.launch.registers);
  }
}

// At a barrier of the whole block, and at its end, the warps of a warpgroup must have run the same
// instructions.
inline void synchronize_warpgroups(Block& block, Warp*& current) {
  for (u32 index = 0; index < block.warpgroups.size(); ++index) {
    Warpgroup& group = block.warpgroups[index];
    group.released = ~0u;
    for (u32 member = 4 * index; member < 4 * index + 4; ++member) {
      WgmmaState& state = block.warps[member].wgmma;
      if (state.steps < group.step_count) {
        current = &block.warps[member];
        current->running = group.step(state.steps).issue.pc;
        fail("divergent warpgroup: warp %u doesn't run it with the others", member);
      }
      group.released = least(group.released, state.completed);
      state.steps = 0;
    }
    group.step_count = 0;
  }
}

#define COUNTING(counter) \
  [](Warp& warp, const Instruction&, u32) { take_step(warp, {warp.running}), ++warp.wgmma.counter; }

// An instruction that the four warps must all run.
constexpr Operation step_operation(const char* name, Act act, Blocked blocked = blocked_by_warpgroup) {
  return {.name = name, .kind = Kind::COLLECTIVE, .act = act, .blocked = blocked};
}

constexpr Operation WARPGROUP_OPERATIONS[] = {
    step_operation("wgmma.start", start_product),
    {"wgmma.continue.f32", Kind::ACCESS, continue_product<2, false>},
    {"wgmma.continue.s32", Kind::ACCESS, continue_product<4, true>},
    step_operation("wgmma.fence", COUNTING(fences)),
    step_operation("wgmma.commit_group", COUNTING(committed)),
    step_operation("wgmma.wait_group", wait_for_products),
    step_operation("setmaxnreg.dec", set_register_count<false>),
    step_operation("setmaxnreg.inc", set_register_count<true>, blocked_without_registers),
    {"fence.proxy.async", Kind::ACCESS, fence_proxy},
    {"watch.read", Kind::ACCESS, watch_read},
    {"watch.write", Kind::ACCESS, watch_write},
    {"watch.copy", Kind::ACCESS, watch_copy},
};

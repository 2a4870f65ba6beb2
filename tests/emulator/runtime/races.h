// Finds a read and a write of the same shared memory by two threads with no synchronisation between them.
//
// Shuffling the warps exposes most missing barriers, but never one inside a warp, whose lanes run together
// here. So each word remembers its last read and its last write: when, by which thread, and which bytes.
#pragma once

#include "machine.h"

constexpr u32 THREAD_SHIFT = 4, TIME_SHIFT = 14, END_OF_TIME = 1 << (32 - TIME_SHIFT);

inline u32 thread_of(u32 stamp) { return stamp % (1 << TIME_SHIFT) >> THREAD_SHIFT; }

inline void forget_accesses(Block& block) {
  const size_t words = block.shared.size() / 4 + 1;
  block.last_read.assign(words, 0);
  block.last_write.assign(words, 0);
  block.clock = block.synchronized_at = 1;
}

inline u32 tick(Block& block) {
  if (++block.clock == END_OF_TIME) fail("the block synchronises more often than the emulator can track");
  return block.clock;
}

inline void synchronize_block(Block& block) { block.synchronized_at = tick(block); }

inline void synchronize_warp(Warp& warp) {
  if (warp.touched_shared) warp.synchronized_at = tick(*warp.block);
  warp.touched_shared = false;
}

template <u32 WORDS>
inline void note_words(Warp& warp, const u64* address, u32 lanes, u32 byte_mask, bool writing) {
  Block& block = *warp.block;
  u32* own = (writing ? block.last_write : block.last_read).data();
  const u32* opposed = (writing ? block.last_read : block.last_write).data();
  const u32 since_barrier = block.synchronized_at << TIME_SHIFT, now = block.clock << TIME_SHIFT;
  const u32 since_warp_sync = warp.synchronized_at << TIME_SHIFT;
  LANES_OF(lanes, lane) {
    const u32 offset = address[lane], first = offset / 4, bytes = byte_mask << offset % 4;
    const u32 thread = warp.first_thread + lane, stamp = now | thread << THREAD_SHIFT | bytes;
    u32 latest = 0;
    for (u32 word = 0; word < WORDS; ++word)
      latest = latest > (opposed + first)[word] ? latest : (opposed + first)[word];
    for (u32 word = first; latest >= since_barrier && word < first + WORDS; ++word) {
      const u32 earlier = opposed[word];
      if (earlier >= since_barrier && (earlier & bytes)) {
        const u32 other = thread_of(earlier);
        const bool same_warp = other / WARP_SIZE == thread / WARP_SIZE;
        if (other != thread && (!same_warp || earlier >= since_warp_sync))
          fail("race: thread %u %s shared byte %u, which thread %u %s with no %s between them", thread,
               writing ? "writes" : "reads", word * 4, other, writing ? "read" : "wrote",
               same_warp ? "__syncwarp" : "barrier");
      }
    }
    for (u32 word = 0; word < WORDS; ++word) (own + first)[word] = stamp;
  }
}

// A wgmma reads through the async proxy, which sees a write only if a fence.proxy.async lies on the way from
// the one to the other: the writer's before the barrier between them, or the reading warp's after it.

inline void fence_proxy(Warp& warp, const Instruction&, u32 lanes) {
  Block& block = *warp.block;
  const u32 now = tick(block);
  LANES_OF(lanes, lane) block.fenced_at[warp.first_thread + lane] = now;
  if (lanes == ALL_LANES) warp.wgmma.proxy_fenced_until = block.synchronized_at;
}

// Notes a wgmma's read of 16 bytes, and keeps in `unfenced` the latest write that the reader must fence.
inline void note_async_read(const Block& block, u32 address, Write& unfenced) {
  const u32* stamps = &block.last_write[address / 4];
  for (u32 word = 0, previous = 0; word < 4; previous = stamps[word++]) {
    const u32 stamp = stamps[word];
    if (stamp != previous && stamp >> TIME_SHIFT >= block.published_at[thread_of(stamp)] &&
        stamp > unfenced.stamp)
      unfenced = {stamp, address + 4 * word};
  }
}

inline void check_proxy_fence(const Warp& warp, Write unfenced) {
  const u32 time = unfenced.stamp >> TIME_SHIFT;
  if (unfenced.stamp && time >= warp.wgmma.proxy_fenced_until)
    fail("race: wgmma reads shared byte %u, which thread %u wrote with no %s between them", unfenced.address,
         thread_of(unfenced.stamp), time >= warp.block->synchronized_at ? "barrier" : "fence.proxy.async");
}

inline void check_no_wgmma_reads(const Warp& warp, const u64* address, u32 lanes) {
  for (const Warpgroup& group : warp.block->warpgroups) {
    LANES_OF(lanes, lane) {
      if (group.read_until[u32(address[lane]) / 16] > group.released)
        fail(
            "race: thread %u writes shared byte %u, which a wgmma may read until its wait and then a barrier",
            warp.first_thread + lane, u32(address[lane]));
    }
  }
}

inline void note_shared_access(Warp& warp, const u64* address, u32 lanes, u32 bytes, bool writing) {
  warp.touched_shared = true;
  if (writing) check_no_wgmma_reads(warp, address, lanes);
  if (bytes == 16)
    note_words<4>(warp, address, lanes, 0xf, writing);
  else if (bytes == 8)
    note_words<2>(warp, address, lanes, 0xf, writing);
  else
    note_words<1>(warp, address, lanes, (1 << bytes) - 1, writing);
}

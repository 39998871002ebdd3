// The blocks that a warp takes at once, and their way between global and shared memory.
//
// The warp goes through an array in the order of its addresses, whichever thread then needs each value. It moves
// 4 bytes a thread, so no row need be aligned, and it asks for the whole tile before it waits for any of it.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/team.h"

namespace adablock {

// Starts a copy from global to shared memory, which `Tile::wait` completes. A byte cannot be copied so.
template <class T>
ADABLOCK_DEVICE void request(T& to, const T& from) {
  if constexpr (sizeof(T) == 4) {
    __pipeline_memcpy_async(&to, &from, sizeof(T));
  } else {
    to = from;
  }
}

template <class Team>
class Tile {
 public:
  const int size;  // Of its blocks, which is at most the team's.

  // Takes consecutive blocks of the segment, from `first` on. The last tile may have too few.
  ADABLOCK_DEVICE Tile(const Geometry& p, const Segment& segment, int64_t first)
      : size(segment.size),
        inner_(p.inner),
        blocks_(first + Team::kBlocks < segment.count ? Team::kBlocks : segment.count - first) {
    if (Team::member() == 0) origins()[Team::block()] = origin(p, segment, first + Team::block());
    __syncwarp();
    is_end_to_end_ = inner_ == 1 && origins()[blocks_ - 1] - origins()[0] == (blocks_ - 1) * size;
  }

  // Whether this thread's block exists, and has a coordinate i.
  ADABLOCK_DEVICE bool has(int i) const { return Team::block() < blocks_ && i < size; }
  // Where that coordinate is in the leaf.
  ADABLOCK_DEVICE int64_t index(int i) const { return origins()[Team::block()] + i * inner_; }

  // Calls `move(block, i, k, entry)` for each of the `stride` entries that a coordinate has in `array`, up to `width`.
  template <bool kUnrolled = true, class T, class Width, class Move>
  ADABLOCK_DEVICE void for_each_entry(T* array, unsigned stride, const Width& width, Move move) const {
    if constexpr (kUnrolled && Team::kBlocks > 1) {
      if (is_end_to_end_) return walk<true, true>(array, stride, width, move);
    }
    walk<false, kUnrolled>(array, stride, width, move);
  }

  template <class T, int kLength>
  ADABLOCK_DEVICE void fetch(const T* array, T (&vectors)[Team::kBlocks][kLength]) const {
    for_each_entry(array, 1, Fixed<1>{}, [&](int block, int i, int, const T& x) { request(vectors[block][i], x); });
  }

  static ADABLOCK_DEVICE void wait() {
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncwarp();
  }

  ADABLOCK_DEVICE void store(float* array, const typename Team::template Vectors<>& vectors) const {
    for_each_entry(array, 1, Fixed<1>{}, [&](int block, int i, int, float& x) { x = vectors[block][i]; });
  }

 private:
  static ADABLOCK_DEVICE int64_t* origins() {
    __shared__ int64_t origins[Team::kBlocks];
    return origins;
  }

  // As a rule, blocks lie side by side, so that a coordinate's `major` index is i and its `minor` one is its block.
  // If they lie end to end with no gap, the two swap. The first 32 coordinates have 32 * width entries, which the warp
  // takes in `width` turns. In each, a thread goes on to the same entry of every further 32 coordinates.
  template <bool kEndToEnd, bool kUnrolled, class T, class Width, class Move>
  ADABLOCK_DEVICE void walk(T* array, unsigned stride, const Width& width, Move move) const {
    constexpr unsigned kMinors = kEndToEnd ? Team::kSize : Team::kBlocks, kLeap = kWarp / kMinors;
    const unsigned count = width.value(), majors = kEndToEnd ? blocks_ : size, minors = kEndToEnd ? size : blocks_;
    const uint64_t inner = kEndToEnd ? 1 : inner_, leap = kLeap * stride * (kEndToEnd ? size : inner);
#pragma unroll 1
    for (unsigned entry = Team::lane(); entry < kWarp * count; entry += kWarp) {
      const unsigned place = width.into(entry), k = entry - place * count;
      unsigned major = place / kMinors, minor = place % kMinors;
      const unsigned &block = kEndToEnd ? major : minor, &i = kEndToEnd ? minor : major;
      if (k >= stride || minor >= minors) continue;
      T* next = array + ((origins()[block] + i * inner) * stride + k);
      const auto visit = [&](int) { move(block, i, k, *next), major += kLeap, next += leap; };
      if (kUnrolled && majors == kLeap * Team::kRows) {
        each<Team::kRows>(visit);
      } else {
#pragma unroll 1
        while (major < majors) visit(0);
      }
    }
  }

  const int64_t inner_;
  const int blocks_;
  bool is_end_to_end_;
};

}  // namespace adablock

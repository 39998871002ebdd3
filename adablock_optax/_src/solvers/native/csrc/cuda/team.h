// A team: the threads of one warp that share a block.
//
// One thread cannot hold a V of 32 in its 255 registers. So member t of a team of
// G keeps the whole rows t, t + G, t + 2G, ... For blocks of 16 and a team of 4,
// member 1 has rows 1, 5, 9 and 13, and its `rows[2][j]` is V[9, j]. Vectors are
// shared out in the same way. Every thread of a warp must reach every shuffle.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstring>

#include "problem.h"

#define ADABLOCK_DEVICE __device__ __forceinline__

namespace adablock {

// A thread's lane type is a plain float. These must be declared before the algorithm that uses them.
ADABLOCK_INLINE bool any(bool test) { return test; }
ADABLOCK_INLINE float select(bool test, float a, float b) { return test ? a : b; }
ADABLOCK_INLINE float min(float a, float b) { return b < a ? b : a; }
ADABLOCK_INLINE float max(float a, float b) { return a < b ? b : a; }
ADABLOCK_INLINE float sqrt(float a) { return ::sqrtf(a); }
ADABLOCK_INLINE float abs(float a) { return ::fabsf(a); }
ADABLOCK_INLINE float copysign(float a, float b) { return ::copysignf(a, b); }
ADABLOCK_INLINE float nearest(float a) { return ::rintf(a); }
ADABLOCK_INLINE float as_signed(uint32_t bits) { return static_cast<float>(static_cast<int32_t>(bits)); }
ADABLOCK_INLINE float masked(float a, int32_t mask) {
  int32_t bits;
  memcpy(&bits, &a, sizeof(bits));
  bits &= mask;
  memcpy(&a, &bits, sizeof(bits));
  return a;
}

// An int that is known at compile time. An array stays in registers only if every index into it is one.
template <int n>
struct Fixed {
  ADABLOCK_INLINE constexpr operator int() const { return n; }
};

// The build of the kernel for blocks of up to `size`. Smaller ones are padded with zeros.
template <int size, int members, int threads = 128>
struct Team {
  static constexpr int kSize = size, kMembers = members, kThreads = threads;
  static constexpr int kRows = size / members;       // That each member keeps.
  static constexpr int kBlocks = threads / members;  // That a group of threads solves at once.
  static constexpr bool kInRegisters = size <= 64;

  // How far the loops over a block of n go. In local memory they need not be unrolled, nor cover the padding.
  static ADABLOCK_DEVICE auto extent(int n) {
    if constexpr (kInRegisters)
      return Fixed<size>{};
    else
      return n < 2 ? 2 : n;
  }

  static ADABLOCK_DEVICE int block() { return threadIdx.x / members; }
  static ADABLOCK_DEVICE int member() { return threadIdx.x % members; }
  // The coordinate of this member's r-th row.
  static ADABLOCK_DEVICE int coordinate(int r) { return r * members + member(); }
  static ADABLOCK_DEVICE bool owns(int i) { return member() == i % members; }

  // Entry i of a vector that is shared out.
  static ADABLOCK_DEVICE float entry(const float (&vector)[kRows], int i) {
    return members == 1 ? vector[i] : __shfl_sync(kWholeWarp, vector[i / members], i % members, members);
  }

  // The sum over the team, the same to the last bit in every member.
  static ADABLOCK_DEVICE float total(float x) {
#pragma unroll
    for (int step = members / 2; step > 0; step /= 2) x += __shfl_xor_sync(kWholeWarp, x, step, members);
    return x;
  }

  // Sums the members' whole vectors, and shares the result out. At each step a
  // member hands half of its remaining entries to a partner, and takes the other half.
  static ADABLOCK_DEVICE void total(float (&whole)[size], float (&own)[kRows]) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) own[r] = share_of_total<members / 2>(whole + r * members);
  }

 private:
  static constexpr unsigned kWholeWarp = 0xffffffff;

  template <int step>
  static ADABLOCK_DEVICE float share_of_total(float* entries) {
    if constexpr (step == 0) {
      return entries[0];
    } else {
      const bool upper = member() & step;
#pragma unroll
      for (int i = 0; i < step; ++i) {
        const float low = entries[i], high = entries[i + step];
        entries[i] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, step, members);
      }
      return share_of_total<step / 2>(entries);
    }
  }
};

// Calls `function` with the smallest team that takes this size. `KERNEL_SIZES` in cuda.py lists the same sizes.
template <class Function>
auto with_team(int size, Function function) {
  if (size <= 4) return function(Team<4, 1>{});
  if (size <= 8) return function(Team<8, 2>{});
  if (size <= 16) return function(Team<16, 4>{});
  if (size <= 32) return function(Team<32, 8>{});
  if (size <= 64) return function(Team<64, 32>{});
  return function(Team<kMaxSize, 32, 32>{});  // One such V fills a group's shared memory.
}

}  // namespace adablock

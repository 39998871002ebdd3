// A team: the threads of one warp that share a block. A group of threads is one warp, which waits for no other.
//
// Member t of a team of G keeps the coordinates t, t + G, t + 2G, ... For blocks of 32 and a team of 4, member 1's
// `vector[2]` is entry 9. Every thread of the warp must reach every shuffle, vote and barrier.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <utility>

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

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffff;

// An int that is known at compile time, which can stand in for a `Divisor`.
template <int n>
struct Fixed {
  static constexpr int kValue = n;
  ADABLOCK_INLINE constexpr operator int() const { return n; }
  ADABLOCK_INLINE constexpr int value() const { return n; }
  // Exact while number * n < 2^20. From a plain `/` in a loop, the compiler makes a chain of 64-bit products.
  ADABLOCK_INLINE constexpr unsigned into(unsigned number) const { return number * (((1 << 20) + n - 1) / n) >> 20; }
};

// Calls `step(i)` for i from 0 to n - 1. An array stays in registers only if every loop over it is unrolled.
template <int n, bool kUnrolled = true, class Step>
ADABLOCK_DEVICE void each(Step step) {
#pragma unroll(kUnrolled ? n : 1)
  for (int i = 0; i < n; ++i) step(i);
}

// The same, where `step` needs i as a constant. Its argument is a `Fixed<i>`.
template <class Step, int... i>
ADABLOCK_DEVICE void each_constant(std::integer_sequence<int, i...>, Step step) {
  (step(Fixed<i>{}), ...);
}

// The build of the kernels for blocks of up to `size`.
template <int size, int members>
struct Team {
  static constexpr int kSize = size, kMembers = members;
  static constexpr int kRows = size / members;      // That each member keeps.
  static constexpr int kBlocks = kWarp / members;   // That a warp takes at once.
  static constexpr bool kInRegisters = size <= 64;  // Or else V is in local memory, and the loops over it are rolled.

  // One vector for each of those blocks, in shared memory. The odd length keeps the blocks in different banks.
  template <class T = float>
  using Vectors = T[kBlocks][size + 1];

  static ADABLOCK_DEVICE int lane() { return threadIdx.x % kWarp; }
  static ADABLOCK_DEVICE int block() { return lane() / members; }
  static ADABLOCK_DEVICE int member() { return lane() % members; }
  static ADABLOCK_DEVICE int coordinate(int r) { return r * members + member(); }

  // What each member has written to shared memory, the others may then read.
  static ADABLOCK_DEVICE void meet() {
    if (members > 1) __syncwarp();
  }

  // The x of member t ^ j, in each member t.
  static ADABLOCK_DEVICE float across(int j, float x) { return j == 0 ? x : __shfl_xor_sync(kWholeWarp, x, j); }

  // The sum over the team, the same to the last bit in every member.
  static ADABLOCK_DEVICE float total(float x) {
#pragma unroll
    for (int j = members / 2; j > 0; j /= 2) x += across(j, x);
    return x;
  }
};

// Calls `function` with the smallest team that takes this size. `KERNEL_SIZES` in cuda.py lists the same sizes.
template <class Function>
auto with_team(int size, Function function) {
  if (size <= 4) return function(Team<4, 1>{});
  if (size <= 8) return function(Team<8, 1>{});
  if (size <= 16) return function(Team<16, 1>{});
  if (size <= 32) return function(Team<32, 4>{});
  if (size <= 64) return function(Team<64, 32>{});
  return function(Team<kMaxSize, 32>{});
}

}  // namespace adablock

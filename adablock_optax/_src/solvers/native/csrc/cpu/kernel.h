// The CPU kernel, in one build for each instruction set.
#pragma once

#include "algorithm/spectrum.h"
#include "cpu/workspace.h"

namespace adablock {

// No kernel solves more blocks at once, and each one's width divides this.
inline constexpr int kMaxTile = 64;

// Room for one value of the widest lane type.
struct alignas(64) TileRow {
  float lanes[kMaxTile];
};

// TileRows of memory that a kernel needs.
template <class Real>
ADABLOCK_INLINE int memory_rows(const Problem<Real>& p) {
  return workspace_lanes(p.size) + (p.method == Method::kSpectrum ? tape_lanes(p.size) : 0);
}

template <class Real>
ADABLOCK_INLINE int memory_rows(const CodeAccumulation<Real>& p) {
  return accumulation_lanes(p.size);
}

template <class Real>
ADABLOCK_INLINE int memory_rows(const FloatAccumulation<Real>&) {
  return kRingBytes / sizeof(TileRow);
}

// Does the task for the segment's blocks from `begin` up to `end`.
template <class Task>
using Kernel = void(const Task&, const Segment&, int64_t begin, int64_t end, TileRow* memory);

Kernel<Problem<float>> solve_baseline, solve_avx2, solve_avx512;
Kernel<Problem<double>> solve_baseline, solve_avx2, solve_avx512;
Kernel<FloatAccumulation<float>> solve_baseline, solve_avx2, solve_avx512;
Kernel<FloatAccumulation<double>> solve_baseline, solve_avx2, solve_avx512;
Kernel<CodeAccumulation<float>> solve_baseline, solve_avx2, solve_avx512;
Kernel<CodeAccumulation<double>> solve_baseline, solve_avx2, solve_avx512;

// The fastest kernel that this processor runs.
template <class Task>
ADABLOCK_INLINE Kernel<Task>* best_kernel() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) return solve_avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return solve_avx2;
#endif
  return solve_baseline;
}

}  // namespace adablock

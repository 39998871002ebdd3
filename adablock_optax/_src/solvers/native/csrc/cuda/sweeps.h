// The kernel for QL sweeps, which cannot be shared out, so that one thread takes each block.
//
// The solve runs before it, to leave each block's T in scratch memory, and again after it, to finish the step.
#pragma once

#include "cuda/team.h"
// After the operations on a float lane.
#include "algorithm/spectrum.h"

namespace adablock {

// The scratch of so many blocks, from block `first` on. Their floats are interleaved, so that the accesses coalesce.
struct Records {
  enum Part { kDiagonal, kCoupling, kVector, kLifts, kUnit, kTape };  // Each but the tape has room for `size` floats.

  struct Array {
    float* start;
    int stride;
    ADABLOCK_INLINE float& operator[](int i) const { return start[i * stride]; }
  };

  float* data;
  int64_t first;
  int blocks, size;

  static int floats_for_a_block(int size) { return kTape * size + tape_lanes(size); }
  ADABLOCK_DEVICE Array of(int64_t block, Part part) const {
    return {data + part * size * blocks + (block - first), blocks};
  }
};

// A warp's shared memory has room for 32 blocks of up to 32, and for fewer larger ones.
inline constexpr int kSweptFloats = kWarp * 33;
ADABLOCK_INLINE int swept_by_a_warp(int size) { return size <= 32 ? kWarp : size <= 64 ? kWarp / 2 : kWarp / 4; }

static __global__ void __launch_bounds__(kWarp)
    sweep_blocks(const Problem<float> p, const Segment segment, const Records records) {
  __shared__ float parts[Records::kUnit][kSweptFloats], peaks[kSweptFloats];
  __shared__ int sweeps[kSweptFloats];
  const int n = segment.size, lane = threadIdx.x, own = lane * (n | 1);
  const int64_t block = records.first + int64_t{blockIdx.x} * swept_by_a_warp(n) + lane;
  if (lane >= swept_by_a_warp(n) || block >= segment.count) return;
  const int64_t at = origin(p, segment, block);
  for (int i = 0; i < n; ++i) {
    each<Records::kUnit>([&](int part) { parts[part][own + i] = records.of(block, Records::Part(part))[i]; });
    if (p.peaks) peaks[own + i] = p.peaks[at + i * p.inner];
  }
  const auto part = [&](Records::Part name) { return parts[name] + own; };
  const Reduced<float, float, int, float*> t{n, part(Records::kDiagonal), part(Records::kCoupling),
                                             part(Records::kVector)};
  const Tape<Records::Array> tape{records.of(block, Records::kTape), sweeps + own, 0};
  const float unit = records.of(block, Records::kUnit)[0];
  solve_by_spectrum(t, tape, *p.scalars, unit, part(Records::kLifts), p.peaks ? peaks + own : nullptr);
  for (int i = 0; i < n; ++i) {
    records.of(block, Records::kVector)[i] = t.vector[i];
    if (p.peaks) p.new_peaks[at + i * p.inner] = peaks[own + i];
  }
}

}  // namespace adablock

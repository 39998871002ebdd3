// The blocks that a group of threads solves at once, in its shared memory.
//
// They pass through it so that the group reads and writes global memory in the
// order of its addresses, whichever thread then needs each value.
#pragma once

#include "cuda/codes.h"

namespace adablock {

template <class Team>
struct Tile {
  static constexpr int kBlocks = Team::kBlocks;
  // Odd lengths put the same entry of different blocks in different banks.
  using Vectors = float[kBlocks][Team::kSize + 1];

  int64_t origin[kBlocks];
  union {
    float matrix[kBlocks][triangle(Team::kSize) | 1];  // V's lower triangle, until it is in registers.
    int sweeps[kBlocks][Team::kSize + 1];              // Then the tape's counts.
  };
  Vectors vector, peaks;
  Vectors diagonal, coupling;  // T.
  Vectors lift;                // As in algorithm/lift.h, or 0 for a coordinate that has had no gradient.
  Vectors weight;              // Of each row's reflector.
  float unit[kBlocks];
  bool is_solved[kBlocks];

  // Takes the blocks from `first` on. Places past the segment's end repeat its last block.
  ADABLOCK_DEVICE void load(const Problem<float>& p, const Segment& segment, int64_t first) {
    if (threadIdx.x < kBlocks) {
      const int64_t block = first + threadIdx.x;
      origin[threadIdx.x] = adablock::origin(p, segment, block < segment.count ? block : segment.count - 1);
    }
    __syncthreads();
    for_each_coordinate(p, segment.size, [&](int block, int i, int64_t at) {
      vector[block][i] = p.direction[at];
      if (p.peaks) peaks[block][i] = p.peaks[at];
    });
    if (p.codes.data) {
      load_coded_moment<Team>(p, origin[Team::block()], segment.size, matrix[Team::block()]);
    } else {
      load_moment(p, segment.size);
    }
    __syncthreads();
  }

  ADABLOCK_DEVICE void store(const Problem<float>& p, const Segment& segment, int64_t first) const {
    __syncthreads();
    for_each_coordinate(p, segment.size, [&](int block, int i, int64_t at) {
      if (first + block >= segment.count) return;
      p.result[at] = vector[block][i];
      if (p.peaks) p.new_peaks[at] = is_solved[block] ? peaks[block][i] : p.peaks[at];
    });
    __syncthreads();
  }

 private:
  // Adjacent threads take adjacent blocks, or adjacent coordinates where it is those that adjoin in memory.
  template <class Function>
  ADABLOCK_DEVICE void for_each_coordinate(const Problem<float>& p, int n, Function function) const {
#pragma unroll
    for (int r = 0; r < Team::kRows; ++r) {
      const int index = r * Team::kThreads + threadIdx.x;
      const int block = p.inner == 1 ? index / Team::kSize : index % kBlocks;
      const int i = p.inner == 1 ? index % Team::kSize : index / kBlocks;
      if (i < n) function(block, i, origin[block] + i * p.inner);
    }
  }

  // Adjacent threads take adjacent slots. Each reads its slot for several coordinates
  // before it stores any, so that those loads are in flight together.
  ADABLOCK_DEVICE void load_moment(const Problem<float>& p, int n) {
    constexpr int kInFlight = Team::kSize < 16 ? Team::kSize : 16;
    const int slots = n / 2 + 1, width = kBlocks * slots, batches = (n + kInFlight - 1) / kInFlight;
    const int64_t stride = p.inner * p.slots;
    const float kept = p.scalars->kept;
#pragma unroll 1
    for (int index = threadIdx.x; index < batches * width; index += Team::kThreads) {
      const int top = index / width * kInFlight, block = index % width / slots, k = index % slots;
      const float* const from = p.moment + origin[block] * p.slots + top * stride + k;
      float values[kInFlight];
#pragma unroll
      for (int r = 0; r < kInFlight; ++r) values[r] = top + r < n ? from[r * stride] * (k == 0 ? 1 : kept) : 0;
#pragma unroll
      for (int r = 0; r < kInFlight; ++r) {
        if (top + r < n && k < slots_needed(n, top + r)) matrix[block][place_of_slot(n, top + r, k)] = values[r];
      }
    }
  }
};

}  // namespace adablock

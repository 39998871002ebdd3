// The kernel that adds a gradient to V in floats, on a GPU.
//
// A group of threads takes as many whole blocks as it has threads for their coordinates, since a slot's repair depends
// on its partner's old variance. The threads then go through those coordinates' slots in the order of their
// addresses. So V is read and written once, and the accesses coalesce.
#pragma once

#include "cuda/team.h"
// After the operations on a float lane.
#include "algorithm/products.h"

namespace adablock {

// A group's threads, and the most coordinates that it takes.
inline constexpr int kStretch = kMaxSize;

// The coordinates of a group's blocks are numbered in the order of their addresses.
struct Numbering {
  int blocks, n;
  bool side_by_side;  // Or else the blocks run along the last axis, and lie end to end.

  ADABLOCK_DEVICE int block(int number) const { return side_by_side ? number % blocks : number / n; }
  ADABLOCK_DEVICE int position(int number) const { return side_by_side ? number / blocks : number % n; }
  ADABLOCK_DEVICE int partner(int number, int slot) const {
    const int i = position(number);
    return number + ((i + slot) % n - i) * (side_by_side ? blocks : 1);
  }
};

template <int kMostSlots>
__global__ void __launch_bounds__(kStretch)
    accumulate_floats_kernel(const FloatAccumulation<float> p, const Segment segment) {
  __shared__ int64_t places[kStretch];
  __shared__ float gradient[kStretch], trust[kStretch];
  const int thread = threadIdx.x, slots = p.slots(), most_blocks = kStretch / segment.size;
  const int64_t in_a_member = segment.count / p.members, groups_in_a_member = gridDim.x / p.members;
  const int64_t member = blockIdx.x / groups_in_a_member, done = blockIdx.x % groups_in_a_member * most_blocks;
  const int64_t first = member * in_a_member + done, left = in_a_member - done;
  const Rates<float> rates = p.rates[member];
  const Numbering numbering{left < most_blocks ? static_cast<int>(left) : most_blocks, segment.size, p.inner > 1};
  const int coordinates = numbering.blocks * segment.size;

  // Each thread looks at one coordinate. The sectors of V that this reads are still cached for the loop below.
  if (thread < coordinates) {
    const int64_t at = origin(p, segment, first + numbering.block(thread)) + numbering.position(thread) * p.inner;
    places[thread] = at * slots;
    gradient[thread] = p.gradient[at];
    trust[thread] = trust_in(p.moment[at * slots], trust_if_rounded<float>(p.size), rates);
  }
  __syncthreads();

  // All of a thread's entries are asked for before any is stored, so that the loads are in flight together.
  float old[kMostSlots];
#pragma unroll
  for (int turn = 0; turn < kMostSlots; ++turn) {
    const int entry = turn * kStretch + thread;
    old[turn] = entry < coordinates * slots ? p.moment[places[entry / slots] + entry % slots] : 0;
  }
#pragma unroll
  for (int turn = 0; turn < kMostSlots; ++turn) {
    const int entry = turn * kStretch + thread, own = entry / slots, slot = entry % slots;
    if (own >= coordinates) break;
    const int partner = numbering.partner(own, slot);
    const float kept = slot == 0 ? old[turn] : trusted(old[turn], trust[own], trust[partner]);
    const float sum = added(kept, rates.weight * gradient[own], gradient[partner], rates);
    const bool is_new = slot == 0 && kept < 0;
    p.moment[places[own] + slot] = marked_as_sound<float>(is_new ? measured(kept, gradient[own], rates) : sum);
  }
}

}  // namespace adablock

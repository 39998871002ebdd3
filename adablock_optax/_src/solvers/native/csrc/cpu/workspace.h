// The memory in which the CPU solves one tile of blocks, one block in each lane.
#pragma once

#include "algorithm/reduction.h"

namespace adablock {

// The resolvents that a kernel solves at once.
inline constexpr int kTermsAtOnce = 3;

ADABLOCK_INLINE constexpr int workspace_lanes(int n) { return triangle(n) + (8 + 2 * kTermsAtOnce) * n; }

// Adding to V's codes takes those, and six entries a coordinate.
ADABLOCK_INLINE constexpr int accumulation_lanes(int n) { return triangle(n - 1) + 6 * n; }

// Adding to V in floats takes three times the rings of one strip, as in cpu/floats.h.
inline constexpr int kRingBytes = 3 * 12288;

template <class LaneType>
struct Workspace {
  using Lane = LaneType;
  using Real = typename Lane::Real;

  int size;
  Lane* memory;

  // The lower triangle of V. The reduction leaves each reflector's u in the row that it cleared.
  ADABLOCK_INLINE Lane* row(int i) const { return memory + triangle(i); }
  // V's diagonal as it was loaded.
  ADABLOCK_INLINE Lane* variance() const { return array(0); }
  // The direction on entry, and the result on exit.
  ADABLOCK_INLINE Lane* vector() const { return array(1); }
  // The weight of each row's reflector.
  ADABLOCK_INLINE Lane* weight() const { return array(2); }
  // T, and the vector.
  ADABLOCK_INLINE Reduced<Real, Lane, int, Lane*> reduced() const { return {size, array(3), array(4), vector()}; }
  // AMSGrad's largest eigenvalues so far, ascending.
  ADABLOCK_INLINE Lane* peaks() const { return array(5); }
  // Each coordinate's factor, as in algorithm/lift.h.
  ADABLOCK_INLINE Lane* lifts() const { return array(6); }
  // Consecutive arrays that any step may overwrite, 1 + 2 * kTermsAtOnce of them.
  ADABLOCK_INLINE Lane* scratch(int k) const { return array(7 + k); }

 private:
  ADABLOCK_INLINE Lane* array(int k) const { return memory + (triangle(size) + k * size); }
};

}  // namespace adablock

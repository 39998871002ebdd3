// What the CPU and the GPU share of the reduction V = Q T Q^T, where T is
// tridiagonal and Q is a product of Householder reflections. Each has its own
// loops over V, which follow from where it keeps V.
//
// All of algorithm/ is written over a lane type: a SIMD pack with one block in
// each lane, or a plain float in a CUDA thread. A lane type has arithmetic,
// comparisons, select, any, sqrt, abs, min, max and copysign. No lane's result
// depends on another's, down to the last bit.
#pragma once

#include "algorithm/precision.h"
#include "problem.h"

namespace adablock {

// NaN says that a block has no solution.
template <class Test, class Lane>
ADABLOCK_INLINE Lane nan_unless(const Test& test, const Lane& value) {
  return select(test, value, Lane(__builtin_nanf("")));
}

// A block is solved in units in which V's trace is at most 1.
template <class Lane>
struct Units {
  Lane of_matrix;  // V is multiplied by this.
  Lane root;       // m and eps are divided by this. It is NaN if V has overflowed or is a new leaf's.
};

template <class Lane, class Real>
ADABLOCK_INLINE Units<Lane> choose_units(const Lane& sum_of_variances, const Scalars<Real>& scalars, Method method) {
  const auto in_range = sum_of_variances * max(Lane(scalars.scale), Lane(1)) < Precision<Real>::kLargestTrace;
  const Lane sum = select(sum_of_variances < 0, Lane(__builtin_nanf("")), sum_of_variances);
  const Lane trace = nan_unless(in_range, max(sum, Lane(Precision<Real>::kLeastTrace)));
  const Lane root = sqrt(trace) * sqrt(Lane(scalars.scale));
  if (method == Method::kSpectrum) return {1 / trace, root};
  // The quadrature needs eps <= 1 too, so a larger eps sets the unit.
  const Lane larger = max(root, Lane(scalars.eps)), shrink = root / larger;
  return {shrink * shrink / trace, larger};
}

// A coordinate that has never had a gradient neither moves nor moves the others.
template <class Lane, class Real>
ADABLOCK_INLINE Lane unless_unseen(const Lane& value, const Lane& variance, const Scalars<Real>& scalars) {
  return select(variance * scalars.scale == 0, Lane(0), value);
}

// I - weight u u^T maps a vector x to (0, ..., 0, coupling). u is x with its last entry replaced.
template <class Lane>
struct Reflector {
  Lane last, weight, coupling;
};

// From x's squared length and its last entry.
template <class Real, class Lane>
ADABLOCK_INLINE Reflector<Lane> make_reflector(const Lane& square, const Lane& last) {
  const Lane length = copysign(sqrt(square), last);
  const auto clear = square < Precision<Real>::kNegligibleSquare;
  return {last + length, select(clear, Lane(0), 1 / (square + length * last)), select(clear, last, -length)};
}

// A block after the reduction. `Size` converts to int, and may be a compile-time constant.
template <class RealType, class LaneType, class Size, class Pointer>
struct Reduced {
  using Real = RealType;
  using Lane = LaneType;

  Size size;
  Pointer diagonal;  // T[i, i].
  Pointer coupling;  // T[i - 1, i], for i from 1.
  Pointer vector;    // y = Q^T m.
};

}  // namespace adablock

// Keeps a block's step within reason, whatever the state holds. solvers/guard.py explains the rule.
#pragma once

#include "algorithm/reduction.h"

namespace adablock {

// What the preconditioner multiplies by, where its inverse would be `denominator` with no bounds.
template <class Lane, class Real>
ADABLOCK_INLINE Lane clipped_gain(const Lane& denominator, const Scalars<Real>& scalars) {
  return min(max(1 / denominator, Lane(scalars.lower)), Lane(scalars.upper));
}

// One coordinate of Adam's step.
template <class Lane, class Real>
ADABLOCK_INLINE Lane adams_step(const Lane& direction, const Lane& variance, const Scalars<Real>& scalars) {
  const Lane gain = clipped_gain(sqrt(abs(variance) * scalars.scale) + scalars.eps, scalars);
  return unless_unseen(direction * gain, variance, scalars);
}

// The squared lengths of a block's vectors.
template <class Lane>
struct Squares {
  Lane step;   // It is not finite if the block has no solution.
  Lane adams;  // Of Adam's step.
  Lane least;  // Of the lower bound times m.

  ADABLOCK_INLINE auto is_solved() const { return step * 0 == 0; }

  // What a solved block's step is multiplied by. It is exactly 1 unless that is too long.
  template <class Real>
  ADABLOCK_INLINE Lane cut(const Scalars<Real>& scalars) const {
    const Lane limit = max(adams, Lane(scalars.reach * scalars.reach)) + least;
    return select(limit < step, sqrt(limit / step), Lane(1));
  }
};

}  // namespace adablock

// Lifts the coordinates whose variances are too small, beside their block's
// trace, for the floor to leave them alone. solvers/lifting.py explains the rule.
#pragma once

#include "algorithm/guard.h"

namespace adablock {

template <class Real, class Lane>
class Lifting {
  using Limits = Precision<Real>;

 public:
  ADABLOCK_INLINE Lifting(const Lane& trace, const Scalars<Real>& scalars)
      : scalars_(scalars), level_(trace * Limits::kLiftLevel) {}

  // A variance of 0 is left as it is, since its coordinate does not move.
  ADABLOCK_INLINE auto applies_to(const Lane& variance) const {
    return select(variance * scalars_.scale == 0, level_, variance) < level_;
  }

  // What the coordinate's entry of m, and its row and column of V, are multiplied by.
  ADABLOCK_INLINE Lane factor(const Lane& variance) const {
    const Lane least = sqrt(Lane(Limits::kLiftLevel * Limits::kLeastTrace)) * root_of_scale();
    const Lane own = gain(max(sqrt(variance) * root_of_scale() + scalars_.eps, least));
    return select(applies_to(variance), max(Lane(1), own / gain(sqrt(level_) * root_of_scale())), Lane(1));
  }

  // The variance whose root plus eps is `factor` times as large.
  ADABLOCK_INLINE Lane lifted(const Lane& variance, const Lane& factor) const {
    const Lane root = factor * sqrt(variance) + (factor - 1) * (scalars_.eps / root_of_scale());
    return select(Lane(1) < factor, root * root, variance);
  }

 private:
  ADABLOCK_INLINE Lane root_of_scale() const { return sqrt(Lane(scalars_.scale)); }
  ADABLOCK_INLINE Lane gain(const Lane& denominator) const { return clipped_gain(denominator, scalars_); }

  Scalars<Real> scalars_;
  Lane level_;
};

}  // namespace adablock

// A negative variance is that of a new leaf, and is still being measured. storage/newcomers.py explains the rule.
#pragma once

#include "problem.h"

namespace adablock {

// What such a variance becomes.
template <class Real, class Lane>
ADABLOCK_INLINE Lane measured(const Lane& variance, const Lane& gradient, const Rates<Real>& rates) {
  constexpr Real kDecay = 0.9;
  return (rates.measuring < 0 ? kDecay : -kDecay) * variance + rates.measuring * gradient * gradient;
}

}  // namespace adablock

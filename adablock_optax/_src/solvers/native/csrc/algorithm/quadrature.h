// 1 / sqrt(x) ~ sum_j weight_j / (x + node_j) on [kKnee, 1].
//
// This is the midpoint rule for (2 / pi) * integral of dt / (x + t^2), after a
// change of variable by Jacobi's elliptic functions (Hale, Higham and Trefethen,
// 2008). Under kKnee the sum levels off near 1 / sqrt(kFloor), so it applies the
// floor by itself.
#pragma once

#include "algorithm/precision.h"

namespace adablock {

template <class Real>
struct Quadrature {
  static constexpr int kTerms = Precision<Real>::kTerms;
  static constexpr Real kKnee = 30 * Precision<Real>::kFloor;

  Real node[kTerms], weight[kTerms];
};

template <class Real>
const Quadrature<Real>& quadrature();

}  // namespace adablock

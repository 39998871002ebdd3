// (sqrt(T) + eps I)^-1 y with no eigenvalues, for T's trace and eps at most 1:
//
//   1 / (sqrt(x) + eps) ~ sum_j weight_j node_j / ((node_j + eps^2) (x + node_j)),
//
// and each term is one tridiagonal solve.
#pragma once

#include "algorithm/quadrature.h"
#include "algorithm/reduction.h"

namespace adablock {

// Whether T + shift I has a pivot that is not positive. False for NaN.
template <class Block, class Lane>
ADABLOCK_INLINE auto is_indefinite(const Block& t, const Lane& shift) {
  const int n = t.size;
  Lane pivot = t.diagonal[0] + shift, least = pivot;
#pragma unroll
  for (int i = 1; i < n; ++i) {
    const Lane e = t.coupling[i];
    pivot = t.diagonal[i] + shift - e * e * (1 / pivot);  // On a GPU an inverse is cheaper than a quotient.
    least = min(least, pivot);
  }
  return least < Precision<typename Block::Real>::kTiny;
}

// The share of the way to the quadrature's first pole that a negative eigenvalue may go. Nearer to the pole, its term
// would grow without bound.
constexpr double kPoleMargin = 0.3;
// The search for a shift starts at this share of the pole, and grows by this factor. The steps are small, since too
// large a shift shortens the update.
constexpr double kFirstShift = 0.25, kShiftGrowth = 1.25;

// Rounding lets a stored V drift to eigenvalues of about -40 machine epsilons of
// its trace, beyond the first pole. Returns a shift that keeps them clear of it: 0 as a rule.
// It is NaN if one is too far below 0 to be noise, which also ends the search.
template <class Block, class Real>
ADABLOCK_INLINE typename Block::Lane drift(const Block& t, Real pole) {
  typename Block::Lane shift = 0;
#pragma unroll 1
  for (;;) {
    const auto indefinite = is_indefinite(t, shift + Real(kPoleMargin) * pole);
    if (!any(indefinite)) break;
    shift = select(indefinite, shift * Real(kShiftGrowth) + Real(kFirstShift) * pole, shift);
    shift = nan_unless(shift < Precision<Real>::kMostNoise, shift);
  }
  // Beyond ordinary drift V is noisy, and no eigenvalue is taken to be smaller than the noise.
  return shift + max(shift - Precision<Real>::kOrdinaryDrift, typename Block::Lane(0));
}

// For eps^2 under the knee the rule misses part of the integral's dip at 0. This
// is that part, to be taken off the first term's weight.
template <class Real, class Lane>
ADABLOCK_INLINE Lane missed_weight(const Quadrature<Real>& rule, const Lane& eps) {
  const Lane square = eps * eps;
  Lane inverse_root = 0;
  for (int j = 0; j < rule.kTerms; ++j) inverse_root = inverse_root + rule.weight[j] / (square + rule.node[j]);
  return select(square < Real(rule.kKnee), eps - square * inverse_root, Lane(0));
}

// One term of the sum: weight (T + shift I)^-1 y.
template <class Lane>
struct Term {
  Lane shift, weight;
};

// The terms for one block and one eps.
template <class Real, class Lane>
struct Terms {
  const Quadrature<Real>& rule;
  Lane eps, shift, missed;

  template <class Block>
  ADABLOCK_INLINE Terms(const Block& t, const Quadrature<Real>& rule, const Lane& eps)
      : rule(rule), eps(eps), shift(drift(t, rule.node[0])), missed(missed_weight(rule, eps)) {}

  ADABLOCK_INLINE Term<Lane> operator[](int j) const {
    const Lane weight = rule.weight[j] * rule.node[j] / (eps * eps + rule.node[j]);
    return {shift + rule.node[j], j == 0 ? weight - missed : weight};
  }
};

// Adds the terms to `sum`, each by T + shift I = L D L^T. Several at once hide
// the latency of each other's divisions. `scratch` holds 2 * kCount * size lanes.
template <int kCount, class Block, class Lane, class Pointer>
ADABLOCK_INLINE void add_terms(const Block& t, const Term<Lane> (&terms)[kCount], Pointer scratch, Lane* sum) {
  const int n = t.size;
  const Pointer multiplier = scratch, partial = scratch + kCount * n;

  // Downward: solve L z = y, and keep L and D^-1 z.
  Lane inverse[kCount], z[kCount];
  ADABLOCK_UNROLL_FEW
  for (int j = 0; j < kCount; ++j) {
    inverse[j] = 1 / (t.diagonal[0] + terms[j].shift);
    z[j] = t.vector[0];
  }
#pragma unroll
  for (int i = 1; i < n; ++i) {
    const Lane d = t.diagonal[i], e = t.coupling[i], y = t.vector[i];
    ADABLOCK_UNROLL_FEW
    for (int j = 0; j < kCount; ++j) {
      const Lane l = e * inverse[j];
      multiplier[kCount * (i - 1) + j] = l;
      partial[kCount * (i - 1) + j] = z[j] * inverse[j];
      inverse[j] = 1 / (d + terms[j].shift - l * e);
      z[j] = y - l * z[j];
    }
  }

  // Upward: solve L^T x = D^-1 z.
  Lane x[kCount];
  ADABLOCK_UNROLL_FEW
  for (int j = 0; j < kCount; ++j) {
    x[j] = z[j] * inverse[j];
    sum[n - 1] = sum[n - 1] + terms[j].weight * x[j];
  }
#pragma unroll
  for (int i = n - 2; i >= 0; --i) {
    Lane total = sum[i];
    ADABLOCK_UNROLL_FEW
    for (int j = 0; j < kCount; ++j) {
      x[j] = partial[kCount * i + j] - multiplier[kCount * i + j] * x[j];
      total = total + terms[j].weight * x[j];
    }
    sum[i] = total;
  }
}

}  // namespace adablock

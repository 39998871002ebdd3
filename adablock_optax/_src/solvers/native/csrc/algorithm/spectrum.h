// y <- f(T) y for any f, with no eigenvectors: shifted QL sweeps diagonalize T
// and rotate y along, f scales y, and the recorded rotations are played back.
#pragma once

#include "algorithm/reduction.h"

namespace adablock {

// The tape records each rotation as a cosine and a sine.
constexpr int kLanesPerRotation = 2;
// An eigenvalue takes about two sweeps, but all lanes wait for the slowest. So there is room for four times that.
constexpr int kSweepsPerEigenvalue = 8;
// A small block has too few eigenvalues for a slow one to average out. This many more sweeps of full length cover it.
constexpr int kSpareSweeps = 24;
// A negative eigenvalue beyond ordinary drift measures the noise in V. Adding that noise once brings the eigenvalue
// back to about 0, and adding it again leaves none smaller than the noise.
constexpr int kNoiseAdded = 2;

// The tape's length. One sweep for each eigenvalue takes triangle(n - 1) rotations in all.
ADABLOCK_INLINE constexpr int tape_lanes(int n) {
  return kLanesPerRotation * (kSweepsPerEigenvalue * triangle(n - 1) + kSpareSweeps * n);
}

template <class Pointer>
struct Tape {
  Pointer rotations;
  int* sweeps;  // How many each eigenvalue took.
  int length;
};

// Whether T[l, l + 1] still matters. False for NaN.
template <class Block>
ADABLOCK_INLINE auto is_coupled(const Block& t, int l) {
  using Limits = Precision<typename Block::Real>;
  const typename Block::Lane e = t.coupling[l + 1];
  return abs(t.diagonal[l] * t.diagonal[l + 1]) * Limits::kRelativeCoupling + Limits::kAbsoluteCoupling < e * e;
}

// The eigenvalue of T's 2 x 2 corner at l that is nearer to T[l, l].
template <class Block>
ADABLOCK_INLINE typename Block::Lane wilkinson_shift(const Block& t, int l) {
  using Lane = typename Block::Lane;
  const Lane e = t.coupling[l + 1], gap = (t.diagonal[l + 1] - t.diagonal[l]) * 0.5f;
  return t.diagonal[l] - e * e / (gap + copysign(sqrt(gap * gap + e * e), gap));
}

// One sweep over rows l and later. Lanes that are not active stay as they are.
// The shift is explicit, since an implicit one is lost at a zero coupling, and
// each lane has those in different places.
template <class Block, class Mask, class Pointer>
ADABLOCK_INLINE void sweep(const Block& t, int l, const Mask& active, Tape<Pointer>& tape) {
  using Lane = typename Block::Lane;
  const int n = t.size;
  const auto e = t.coupling, y = t.vector;
  const Lane shift = select(active, wilkinson_shift(t, l), Lane(0));
  // No rotation's squared length reaches infinity, so an inactive lane never rotates.
  const Lane least = select(active, Lane(Precision<typename Block::Real>::kTiny), Lane(__builtin_inff()));
  Lane p = t.diagonal[n - 1] - shift, c = 1, s = 0;
  for (int i = n - 2; i >= l; --i) {
    const Lane off = e[i + 1], g = c * off, h = c * p, d = t.diagonal[i] - shift;
    const Lane square = p * p + off * off, r = sqrt(square), inverse = 1 / r;
    if (i < n - 2) e[i + 2] = select(active, s * r, e[i + 2]);
    const auto rotate = least < square;
    c = select(rotate, p * inverse, Lane(1));
    s = select(rotate, off * inverse, Lane(0));
    p = c * d - s * g;
    t.diagonal[i + 1] = h + s * (c * g + s * d) + shift;

    const Lane upper = y[i], lower = y[i + 1];
    y[i] = c * upper - s * lower;
    y[i + 1] = s * upper + c * lower;
    tape.rotations[tape.length++] = c;
    tape.rotations[tape.length++] = s;
  }
  e[l + 1] = select(active, s * p, e[l + 1]);
  t.diagonal[l] = c * p + shift;
}

// Leaves the eigenvalues on the diagonal, and y in the basis of eigenvectors.
// A lane that outlasts the tape has no solution, as when LAPACK fails to converge.
template <class Block, class Pointer>
ADABLOCK_INLINE void diagonalize(const Block& t, Tape<Pointer>& tape) {
  const int n = t.size;
  for (int l = 0; l < n - 1; ++l) {
    auto active = is_coupled(t, l);
    int sweeps = 0;
    for (; any(active) && tape.length + kLanesPerRotation * (n - 1 - l) <= tape_lanes(n); ++sweeps) {
      sweep(t, l, active, tape);
      active = is_coupled(t, l);
    }
    tape.sweeps[l] = sweeps;
    t.vector[l] = select(active, typename Block::Lane(__builtin_nanf("")), t.vector[l]);
  }
}

template <class Block, class Pointer>
ADABLOCK_INLINE void rotate_back(const Block& t, Tape<Pointer>& tape) {
  using Lane = typename Block::Lane;
  const int n = t.size;
  const auto y = t.vector;
  for (int l = n - 2; l >= 0; --l) {
    for (int sweeps = tape.sweeps[l]; sweeps > 0; --sweeps) {
      Lane upper = y[l];
      for (int i = l; i < n - 1; ++i) {
        const Lane s = tape.rotations[--tape.length];
        const Lane c = tape.rotations[--tape.length];
        const Lane lower = y[i + 1];
        y[i] = c * upper + s * lower;
        upper = c * lower - s * upper;
      }
      y[n - 1] = upper;
    }
  }
}

// Sorts the lifts' factors to go with the ascending eigenvalues: see `by_rank` in solvers/lifting.py.
template <class Lane>
ADABLOCK_INLINE void sort_by_rank(int n, Lane* lifts, const Lane& largest) {
  for (int i = 0; i < n; ++i) lifts[i] = select(lifts[i] == 0, largest, lifts[i]);
  if (!any(Lane(1) < largest)) return;
  for (int i = 1; i < n; ++i) {
    for (int j = i; j > 0; --j) {
      const Lane a = lifts[j - 1], b = lifts[j];
      lifts[j - 1] = max(a, b), lifts[j] = min(a, b);
    }
  }
}

// AMSGrad: the k-th smallest eigenvalue and the k-th peak both become their
// maximum. Peaks are from before any lift, and in the caller's units, which are
// unit^2 times T's. `root` has the roots of T's eigenvalues, and is raised.
template <class Block, class Lane>
ADABLOCK_INLINE void raise_to_peaks(const Block& t, const Lane& unit, const Lane& eps, const Lane* lifts, Lane* peaks,
                                    Lane* root) {
  const int n = t.size;
  for (int i = 0; i < n; ++i) {
    const Lane own = t.diagonal[i];
    Lane rank = 0, lift = 1;
    for (int j = 0; j < i; ++j) rank = rank + select(own < t.diagonal[j], Lane(0), Lane(1));
    for (int j = i + 1; j < n; ++j) rank = rank + select(t.diagonal[j] < own, Lane(1), Lane(0));
    for (int k = 0; k < n; ++k) lift = select(rank == Lane(k), lifts[k], lift);

    const Lane unlifted = max(root[i] - (lift - 1) * eps, Lane(0)) / lift * unit;
    Lane value = unlifted * unlifted;
    for (int k = 0; k < n; ++k) {
      const auto match = rank == Lane(k);
      value = select(match, max(peaks[k], value), value);
      peaks[k] = select(match, value, peaks[k]);
    }
    root[i] = max(lift * (sqrt(value) / unit) + (lift - 1) * eps, root[i]);
  }
}

// `lifts` has each coordinate's factor, or 0 if it has had no gradient, and is
// overwritten. `peaks` is null unless AMSGrad is on.
template <class Block, class Pointer, class Real, class Lane>
ADABLOCK_INLINE void solve_by_spectrum(const Block& t, Tape<Pointer> tape, const Scalars<Real>& scalars,
                                       const Lane& unit, Lane* lifts, Lane* peaks) {
  const int n = t.size;
  diagonalize(t, tape);
  Lane noise = 0, largest_lift = 1;
  for (int i = 0; i < n; ++i) {
    noise = max(noise, -t.diagonal[i] - Precision<Real>::kOrdinaryDrift);
    largest_lift = max(largest_lift, lifts[i]);
  }
  for (int i = 0; i < n; ++i) t.vector[i] = nan_unless(noise < Precision<Real>::kMostNoise, t.vector[i]);
  Lane* const root = t.coupling;  // Nothing is coupled any more.
  for (int i = 0; i < n; ++i) root[i] = sqrt(max(t.diagonal[i] + kNoiseAdded * noise, Lane(Precision<Real>::kFloor)));
  const Lane eps = scalars.eps / unit;
  if (peaks) {
    sort_by_rank(n, lifts, largest_lift);
    raise_to_peaks(t, unit, eps, lifts, peaks, root);
  }
  // The lift has already multiplied m, so it comes off the upper bound.
  const Lane lower = unit * scalars.lower, upper = unit * (scalars.upper / largest_lift);
  for (int i = 0; i < n; ++i) t.vector[i] = t.vector[i] * min(max(1 / (root[i] + eps), lower), upper);
  rotate_back(t, tape);
}

}  // namespace adablock

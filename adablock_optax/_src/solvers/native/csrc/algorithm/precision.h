// The thresholds that depend on the floating-point type. Those that are
// compared with V apply after it has been divided by its trace.
#pragma once

namespace adablock {

template <class Real>
struct Precision;

template <>
struct Precision<float> {
  // Eigenvalues under this are rounding noise: 8 machine epsilons.
  static constexpr float kFloor = 0x1p-20f;
  // A smaller trace counts as this, so that the floor stays above what underflows.
  static constexpr float kLeastTrace = 0x1p-96f;
  // A block with a larger trace has no solution, since the trace's inverse would underflow.
  static constexpr float kLargestTrace = 0x1p126f;
  // Variances under this are lifted to it.
  static constexpr float kLiftLevel = 32 * kFloor;
  // Rounding alone leaves no eigenvalue further below 0 than this. One that is
  // measures other noise in V, as from a checkpoint that was kept in bfloat16.
  static constexpr float kOrdinaryDrift = 8 * kFloor;
  // Rounding to bfloat16 cannot take one further below 0 than this. An edit of V can, and leaves no solution.
  static constexpr float kMostNoise = 0x1p-9f;
  // A sum of squares under this is far below the floor, and its inverse could overflow.
  static constexpr float kNegligibleSquare = 1e-24f;
  // QL drops a coupling e once e^2 < kRelativeCoupling |d d'| + kAbsoluteCoupling,
  // where d and d' are its neighbours on the diagonal. That leaves an error of
  // some tens of machine epsilons, or a thousandth of the floor.
  static constexpr float kRelativeCoupling = 1e-11f, kAbsoluteCoupling = 1e-18f;
  // A pivot or a rotation's squared length under this counts as 0.
  static constexpr float kTiny = 1e-30f;
  // The terms in the quadrature, whose error falls by a fixed factor with each.
  static constexpr int kTerms = 12;
};

template <>
struct Precision<double> {
  static constexpr double kFloor = 0x1p-49;
  static constexpr double kLeastTrace = 0x1p-963, kLargestTrace = 0x1p1022;
  static constexpr double kLiftLevel = 32 * kFloor, kOrdinaryDrift = 8 * kFloor, kMostNoise = 0x1p-9;
  static constexpr double kNegligibleSquare = 1e-48;
  static constexpr double kRelativeCoupling = 1e-28, kAbsoluteCoupling = 1e-36;
  static constexpr double kTiny = 1e-100;
  static constexpr int kTerms = 42;
};

}  // namespace adablock

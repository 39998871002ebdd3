// V = Q T Q^T by Householder reflections, by a team, from the last row up.
//
// Row k gives a reflector H = I - u u^T, which turns A, the rows above it, into
//
//   H A H = A - u w^T - w u^T,   where p = A u and w = p - (u . p) u / 2.
#pragma once

#include "cuda/team.h"
// After the operations on a float lane.
#include "algorithm/reduction.h"

namespace adablock {

// A member's rows of V, in registers. V is cut into squares of G x G for a team of G, and only those on and under
// the diagonal are kept. In member t, `at[r][q][j]` is V[r G + t, q G + (t ^ j)]. So `at[r][r][0]` is a variance,
// and the entry of a vector x that goes with its column is `Team::across(j, x[q])`.
template <class Team>
struct Triangle {
  using Vector = float[Team::kRows];

  float at[Team::kRows][Team::kRows][Team::kMembers];

  // Calls `step(entry, r, q, j)` on the squares whose r and q are from `first` to `end - 1`. It goes down one column
  // after another, and so starts each at r = q.
  template <int first = 0, int end = Team::kRows, class Step>
  ADABLOCK_DEVICE void for_each(Step step) {
#pragma unroll
    for (int q = first; q < end; ++q) {
#pragma unroll(Team::kInRegisters ? Team::kMembers : 1)
      for (int j = 0; j < Team::kMembers; ++j) {
#pragma unroll
        for (int r = q; r < end; ++r) step(at[r][q][j], r, q, j);
      }
    }
  }

  // The same, with `step(entry, r, q, j, x's entry for that column)`.
  template <int first = 0, int end = Team::kRows, class Step>
  ADABLOCK_DEVICE void for_each_with(const Vector& x, Step step) {
    float of_column = 0;
    for_each<first, end>([&](float& entry, int r, int q, int j) {
      if (r == q) of_column = Team::across(j, x[q]);
      step(entry, r, q, j, of_column);
    });
  }

  // Multiplies each coordinate's row and column by its factor.
  ADABLOCK_DEVICE void scale(const Vector& factors) {
    for_each_with(factors, [&](float& entry, int r, int, int, float other) { entry = entry * factors[r] * other; });
  }
};

// What the reduction leaves in shared memory: T, and the reflectors that make Q.
template <class Team>
class Reduction {
  static constexpr int G = Team::kMembers, R = Team::kRows, kMostSquares = G == 1 ? R - 1 : R;
  using Vector = float[R];

 public:
  typename Team::template Vectors<> diagonal, coupling, vector;

  // Takes a block of n, padded with zeros. Leaves Q^T y in `vector`.
  ADABLOCK_DEVICE void tridiagonalize(Triangle<Team>& a, Vector& y, int n) {
    const int block = Team::block();
#pragma unroll 1
    for (int i = n + Team::member(); i < Team::kSize; i += G) diagonal[block][i] = coupling[block][i] = 0;
    each_constant(std::make_integer_sequence<int, kMostSquares>{}, [&](auto done) {
      constexpr int m = kMostSquares - decltype(done)::kValue;
#pragma unroll 1
      for (int k = m * G - (m == R); k > (m - 1) * G; --k) {
        if (k < n) reduce<m>(a, y, k);
      }
    });
    if (Team::member() == 0) diagonal[block][0] = a.at[0][0][0];
    each<R>([&](int r) { vector[block][Team::coordinate(r)] = y[r]; });
    Team::meet();
  }

  // y <- Q y.
  ADABLOCK_DEVICE void reflect_back(Vector& y, int n) {
    each_constant(std::make_integer_sequence<int, kMostSquares>{}, [&](auto done) {
      constexpr int m = decltype(done)::kValue + 1;
#pragma unroll(G < kWarp ? G : 1)
      for (int k = (m - 1) * G + 1; k <= m * G - (m == R); ++k) {
        if (k >= n) break;
        float u[m], along = 0;
        each<m>([&](int r) { u[r] = reflector(m, k, r)[Team::member() ^ k % G], along += u[r] * y[r]; });
        along = Team::total(along);
        each<m>([&](int r) { y[r] -= along * u[r]; });
      }
    });
  }

 private:
  // Row k's entries in square q, in its owner's order. They become that part of its reflector.
  ADABLOCK_DEVICE float* reflector(int m, int k, int q) {
    return &reflectors_[G * triangle(m - 1) + (k - 1 - (m - 1) * G) * m + q][Team::block() * G];
  }

  // Clears row k. The rows above it lie in m rows of squares. The G steps with the same m share their code.
  template <int m>
  ADABLOCK_DEVICE void reduce(Triangle<Team>& a, Vector& y, unsigned k) {
    const int t = Team::member(), block = Team::block(), owner = k % G;
    const auto publish = [&](int r) {
      each<m>([&](int q) { each<G, Team::kInRegisters>([&](int j) { reflector(m, k, q)[j] = a.at[r][q][j]; }); });
      diagonal[block][k] = a.at[r][r][0];
    };
    if (t == owner && owner > 0) publish(m - 1);
    if (t == owner && owner == 0 && m < R) publish(m % R);  // Row k = m G is the first of the next row of squares.
    Team::meet();

    Vector u;
    float square = 0;
    const int holder = (k - 1) % G;  // Of u's last entry.
    each<m>([&](int r) { u[r] = r < m - 1 || t <= holder ? reflector(m, k, r)[t ^ owner] : 0, square += u[r] * u[r]; });
    const Reflector<float> h = make_reflector<float>(Team::total(square), reflector(m, k, m - 1)[holder ^ owner]);
    if (t == holder) u[m - 1] = h.last, coupling[block][k] = h.coupling;
    Team::meet();
    each<m>([&](int r) { reflector(m, k, r)[t ^ owner] = u[r] *= sqrt(h.weight); });
    reflect<m>(a, y, u);
  }

  // A <- H A H, and y <- H y.
  template <int m>
  static ADABLOCK_DEVICE void reflect(Triangle<Team>& a, Vector& y, const Vector& u) {
    // A square under the diagonal also stands for its mirror image, whose sums go to the owners of its columns.
    float whole_u[m][G], p[R] = {}, w[R], mirrored = 0, u_dot_p = 0, u_dot_y = 0;
    a.template for_each_with<0, m>(u, [&](float entry, int r, int q, int j, float u_of_column) {
      whole_u[q][j] = u_of_column, p[r] += entry * u_of_column;
      if (r == q) return;
      mirrored = (r > q + 1 ? mirrored : j == 0 ? p[q] : 0) + entry * u[r];
      if (r == m - 1) p[q] = j == 0 ? mirrored : p[q] + Team::across(j, mirrored);
    });
    each<m>([&](int r) { u_dot_p += u[r] * p[r], u_dot_y += u[r] * y[r]; });
    u_dot_p = Team::total(u_dot_p), u_dot_y = Team::total(u_dot_y);
    each<m>([&](int r) { w[r] = p[r] - 0.5f * u_dot_p * u[r], y[r] -= u_dot_y * u[r]; });
    a.template for_each_with<0, m>(w, [&](float& entry, int r, int q, int j, float w_of_column) {
      entry = entry - u[r] * w_of_column - w[r] * whole_u[q][j];
    });
  }

  alignas(16) float reflectors_[G * triangle(R) - R][kWarp];
};

}  // namespace adablock

// V = Q T Q^T by Householder reflections, from the last row up. Q is never formed.
//
// Row i gives a reflector H = I - weight u u^T, which turns A, the rows above it, into
//
//   H A H = A - u w^T - w u^T,   where p = A u and w = weight (p - weight (u . p) u / 2).
//
// Row i - 1 is changed first, because it gives the next reflector. One pass over
// the other rows then both changes them and forms the next reflector's p.
#pragma once

#include "cpu/lanes.h"
#include "cpu/workspace.h"

namespace adablock {
namespace {  // This file is compiled once for each instruction set.

// The two changes that a pass can make. Each is for register k of the lanes, and
// `change.row(r)(entry, change.row(c))` is the new A[r, c].

// A <- factor A, before the first reflection.
template <class Lane>
struct Scaling {
  const Lane& factor;

  struct Row {
    typename Lane::Part factor;
    ADABLOCK_INLINE auto operator()(typename Lane::Part entry, const Row&) const { return entry * factor; }
  };
  ADABLOCK_INLINE Row row(int, int k) const { return {factor.part[k]}; }
};

// A <- A - u w^T - w u^T.
template <class Lane>
struct Reflection {
  const Lane *u, *w;

  struct Row {
    typename Lane::Part u, w;
    ADABLOCK_INLINE auto operator()(typename Lane::Part entry, const Row& column) const {
      return entry - u * column.w - w * column.u;
    }
  };
  ADABLOCK_INLINE Row row(int r, int k) const { return {u[r].part[k], w[r].part[k]}; }
};

// Changes the first `rows` rows, and sets p = A v with the changed A.
//
// This is most of the solve. It takes one register of the lanes and two rows at a
// time, which fills AVX2's 16 registers and halves the loads and stores of the vectors.
template <class Work, class Change, class Lane>
ADABLOCK_INLINE void change_and_multiply(const Work& work, int rows, const Change& change, const Lane* v, Lane* p) {
#pragma GCC unroll 1
  for (int k = 0; k < Lane::kParts; ++k) {
    if (rows % 2) {
      auto& corner = work.row(0)[0].part[k];
      corner = change.row(0, k)(corner, change.row(0, k));
      p[0].part[k] = corner * v[0].part[k];
    }
    for (int r = rows % 2; r < rows; r += 2) {
      Lane *const upper = work.row(r), *const lower = work.row(r + 1);
      const auto change_upper = change.row(r, k), change_lower = change.row(r + 1, k);
      const auto v_upper = v[r].part[k], v_lower = v[r + 1].part[k];

      // The 2 x 2 square on the diagonal.
      const auto first = change_upper(upper[r].part[k], change_upper);
      const auto between = change_lower(lower[r].part[k], change_upper);
      const auto second = change_lower(lower[r + 1].part[k], change_lower);
      upper[r].part[k] = first, lower[r].part[k] = between, lower[r + 1].part[k] = second;
      auto sum_upper = first * v_upper + between * v_lower, sum_lower = between * v_upper + second * v_lower;

      // The entries to its left, each of which also stands for its mirror image.
#pragma GCC unroll 2
      for (int c = 0; c < r; ++c) {
        const auto column = change.row(c, k);
        const auto a = change_upper(upper[c].part[k], column), b = change_lower(lower[c].part[k], column);
        const auto v_column = v[c].part[k];
        p[c].part[k] = p[c].part[k] + a * v_upper + b * v_lower;
        upper[c].part[k] = a, lower[c].part[k] = b;
        sum_upper += a * v_column, sum_lower += b * v_column;
      }
      p[r].part[k] = sum_upper, p[r + 1].part[k] = sum_lower;
    }
  }
}

// The sum of a[c] b[c] for c under n. Two sums take turns, so that each addition need not wait for the last.
template <class Lane>
ADABLOCK_INLINE Lane dot(const Lane* a, const Lane* b, int n) {
  Lane even = 0, odd = 0;
  if (n % 2) even = a[n - 1] * b[n - 1];
  for (int c = 0; c + 1 < n; c += 2) {
    even = even + a[c] * b[c];
    odd = odd + a[c + 1] * b[c + 1];
  }
  return even + odd;
}

// Takes row i, which is final, into T, and leaves its reflector in its place.
// `square` is the squared length of the row to the left of the diagonal.
template <class Work, class Lane>
ADABLOCK_INLINE void clear_row(const Work& work, int i, const Lane& square) {
  Lane* const u = work.row(i);
  const auto reflector = make_reflector<typename Work::Real>(square, u[i - 1]);
  work.reduced().diagonal[i] = u[i];
  work.reduced().coupling[i] = reflector.coupling;
  work.weight()[i] = reflector.weight;
  u[i - 1] = reflector.last;
}

// Applies row i's reflector to the vector and to row i - 1, and finds w from p.
// Returns the squared length of row i - 1 to the left of the diagonal.
template <class Work, class Lane>
ADABLOCK_INLINE Lane start_reflection(const Work& work, int i, const Lane* p, Lane* w) {
  Lane *const u = work.row(i), *const next = work.row(i - 1), *const y = work.vector();
  const Lane u_dot_p = dot(u, p, i), u_dot_y = dot(u, y, i);
  const Lane weight = work.weight()[i], p_along_u = weight * u_dot_p * (weight * 0.5f), y_along_u = weight * u_dot_y;
  const Lane u_last = u[i - 1], w_last = weight * p[i - 1] - p_along_u * u_last;
  next[i - 1] = next[i - 1] - (u_last + u_last) * w_last;
  y[i - 1] = y[i - 1] - y_along_u * u_last;
  Lane square = 0;
  for (int c = 0; c < i - 1; ++c) {
    const Lane u_c = u[c], w_c = weight * p[c] - p_along_u * u_c;
    const Lane entry = next[c] - w_last * u_c - u_last * w_c;
    y[c] = y[c] - y_along_u * u_c;
    w[c] = w_c;
    next[c] = entry;
    square = square + entry * entry;
  }
  return square;
}

// Reduces factor V to T, and the vector to Q^T times it. Calls prefetch(i) once
// for each row, so that the caller can have its next blocks on their way from memory.
template <class Work, class Lane, class Prefetch>
ADABLOCK_INLINE void tridiagonalize(const Work& work, const Lane& factor, const Prefetch& prefetch) {
  const int n = work.size;
  const auto t = work.reduced();
  if (n <= 2) {
    for (int i = 0; i < n; ++i) {
      prefetch(i);
      t.diagonal[i] = work.row(i)[i] * factor;
    }
    if (n == 2) t.coupling[1] = work.row(1)[0] * factor;
    return;
  }
  Lane *const p = work.scratch(0), *const w = work.scratch(1), *const last_row = work.row(n - 1);
  Lane square = 0;
  for (int c = 0; c < n; ++c) last_row[c] = last_row[c] * factor;
  for (int c = 0; c < n - 1; ++c) square = square + last_row[c] * last_row[c];
  clear_row(work, n - 1, square);
  prefetch(0);
  change_and_multiply(work, n - 1, Scaling<Lane>{factor}, last_row, p);
  prefetch(1);
  for (int i = n - 1;; --i) {
    square = start_reflection(work, i, p, w);
    prefetch(i);
    if (i == 2) break;
    clear_row(work, i - 1, square);
    change_and_multiply(work, i - 1, Reflection<Lane>{work.row(i), w}, work.row(i - 1), p);
  }
  // The first two rows are tridiagonal as they are.
  t.diagonal[0] = work.row(0)[0] - 2 * work.row(2)[0] * w[0];
  t.diagonal[1] = work.row(1)[1];
  t.coupling[1] = work.row(1)[0];
}

// y <- Q y.
template <class Work>
ADABLOCK_INLINE void reflect_back(const Work& work) {
  using Lane = typename Work::Lane;
  const int n = work.size;
  Lane* const y = work.vector();
  for (int i = 2; i < n; ++i) {
    const Lane* const u = work.row(i);
    const Lane along_u = work.weight()[i] * dot(u, y, i);
    for (int c = 0; c < i; ++c) y[c] = y[c] - along_u * u[c];
  }
}

}  // namespace
}  // namespace adablock

// V = Q T Q^T by Householder reflections, by a team, from the last row up.
//
// Row k gives a reflector H = I - weight u u^T, which turns A, the rows above it, into
//
//   H A H = A - u w^T - w u^T,   where p = A u and w = weight (p - weight (u . p) u / 2).
//
// V is symmetric, so each member finds its share of u in column k of its own rows,
// and leaves it there. As k falls, all members run out of rows at the same pace.
#pragma once

#include "cuda/tile.h"
// After the operations on a float lane.
#include "algorithm/reduction.h"

namespace adablock {

// One member's share of a block, and the reduction's steps. `n` is the block's size before padding.
template <class Team>
struct Share {
  static constexpr int kRows = Team::kRows, kSize = Team::kSize;

  float rows[kRows][kSize];
  float vector[kRows];

  // Leaves T in the tile, and Q^T times the vector in its place.
  ADABLOCK_DEVICE void tridiagonalize(Tile<Team>& tile, int n) {
    if constexpr (Team::kInRegisters) {
      reduce_from<kSize - 1>(tile, n);
    } else {
      for (int k = n - 1; k >= 2; --k) reduce(tile, k);
    }
    // The first two rows are tridiagonal as they are.
    if (Team::owns(0)) tile.diagonal[Team::block()][0] = rows[0][0];
    if (Team::owns(0)) tile.coupling[Team::block()][1] = rows[0][1];
    if (Team::owns(1)) tile.diagonal[Team::block()][1] = rows[1 / Team::kMembers][1];
  }

  // vector <- Q vector.
  ADABLOCK_DEVICE void reflect_back(const Tile<Team>& tile, int n) {
#pragma unroll
    for (int k = 2; k < Team::extent(n); ++k) {
      if (k < n) reflect_vector(k, tile.weight[Team::block()][k]);
    }
  }

 private:
  // Whether any member's r-th row is above row k.
  static ADABLOCK_DEVICE bool in_play(int r, int k) { return r * Team::kMembers < k; }

  template <int k>
  ADABLOCK_DEVICE void reduce_from(Tile<Team>& tile, int n) {
    if (k < n) reduce(tile, Fixed<k>{});
    if constexpr (k > 2) reduce_from<k - 1>(tile, n);
  }

  template <class Index>
  ADABLOCK_DEVICE void reduce(Tile<Team>& tile, Index index) {
    const int k = index;
    float u[kRows], square = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      u[r] = in_play(r, k) && Team::coordinate(r) < k ? rows[r][k] : 0;
      if (in_play(r, k)) square += u[r] * u[r];
    }
    const Reflector<float> reflector = make_reflector<float>(Team::total(square), Team::entry(u, k - 1));
    if (Team::owns(k - 1)) u[(k - 1) / Team::kMembers] = reflector.last;
    if (Team::owns(k)) {
      tile.diagonal[Team::block()][k] = rows[k / Team::kMembers][k];
      tile.coupling[Team::block()][k] = reflector.coupling;
      tile.weight[Team::block()][k] = reflector.weight;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r][k] = u[r];
    reflect_vector(k, reflector.weight);
    reflect_matrix(index, u, reflector.weight);
  }

  ADABLOCK_DEVICE void reflect_vector(int k, float weight) {
    float u_dot_y = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (in_play(r, k)) u_dot_y += rows[r][k] * vector[r];
    }
    const float along_u = weight * Team::total(u_dot_y);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (in_play(r, k)) vector[r] -= along_u * rows[r][k];
    }
  }

  template <class Index>
  ADABLOCK_DEVICE void reflect_matrix(Index index, const float (&u)[kRows], float weight) {
    const int k = index;
    float whole_u[kSize], p[kRows] = {}, w[kRows], u_dot_p = 0;
#pragma unroll
    for (int c = 0; c < k; ++c) {
      whole_u[c] = Team::entry(u, c);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (in_play(r, k)) p[r] += rows[r][c] * whole_u[c];
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (in_play(r, k)) u_dot_p += u[r] * p[r];
    }
    const float along_u = weight * Team::total(u_dot_p) * (weight * 0.5f);
#pragma unroll
    for (int r = 0; r < kRows; ++r) w[r] = weight * p[r] - along_u * u[r];
#pragma unroll
    for (int c = 0; c < k; ++c) {
      const float w_c = Team::entry(w, c);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (in_play(r, k)) rows[r][c] = rows[r][c] - u[r] * w_c - w[r] * whole_u[c];
      }
    }
  }
};

}  // namespace adablock

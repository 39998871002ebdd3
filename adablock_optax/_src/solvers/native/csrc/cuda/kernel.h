// The CUDA kernel: each group of threads solves one tile of blocks after another.
#pragma once

#include <type_traits>

#include "cuda/householder.h"
// After the operations on a float lane.
#include "algorithm/lift.h"
#include "algorithm/resolvents.h"
#include "algorithm/spectrum.h"

namespace adablock {

// Takes a member's rows and vector from the tile: lifted, in the block's units, and padded with zeros.
// Sets `variance` to their entries of V's diagonal, and returns the unit of m.
template <class Team>
ADABLOCK_DEVICE float take_share(Tile<Team>& tile, int n, const Scalars<float>& scalars, Method method,
                                 Share<Team>& share, float (&variance)[Team::kRows]) {
  const int block = Team::block();
  float* const matrix = tile.matrix[block];
  float trace = 0;
#pragma unroll
  for (int r = 0; r < Team::kRows; ++r) {
    const int i = Team::coordinate(r);
    variance[r] = i < n ? matrix[triangle(i) + i] : 0;
    trace += variance[r];
  }
  trace = Team::total(trace);
  const Units<float> units = choose_units(trace, scalars, method);
  const Lifting<float, float> lifting(trace, scalars);

  float lift[Team::kRows];
#pragma unroll
  for (int r = 0; r < Team::kRows; ++r) {
    const int i = Team::coordinate(r);
    lift[r] = lifting.factor(variance[r]);
    tile.lift[block][i] = unless_unseen(lift[r], variance[r], scalars);
    tile.diagonal[block][i] = tile.coupling[block][i] = 0;
    share.vector[r] = i < n ? unless_unseen(tile.vector[block][i] * lift[r] / units.root, variance[r], scalars) : 0;
    // Divided by what the loop below multiplies it by.
    matrix[triangle(i) + i] = lifting.lifted(variance[r], lift[r]) / lift[r] / lift[r];
  }
  __syncwarp();

#pragma unroll
  for (int j = 0; j < Team::extent(n); ++j) {
    const float column_lift = tile.lift[block][j];
#pragma unroll
    for (int r = 0; r < Team::kRows; ++r) {
      const int i = Team::coordinate(r), place = j < i ? triangle(i) + j : triangle(j) + i;
      share.rows[r][j] = i < n && j < n ? matrix[place] * lift[r] * column_lift * units.of_matrix : 0;
    }
  }
  __syncwarp();
  return units.root;
}

// The members share out the terms, and then sum them.
template <class Team>
ADABLOCK_DEVICE void solve_by_resolvents(Tile<Team>& tile, int n, const Quadrature<float>& rule, float eps,
                                         float (&result)[Team::kRows]) {
  // Without `volatile` the compiler reads T into registers once for all terms, and spills V to make room.
  const int block = Team::block();
  const Reduced<float, float, decltype(Team::extent(n)), const volatile float*> t{
      Team::extent(n), tile.diagonal[block], tile.coupling[block], tile.vector[block]};
  const Terms<float, float> terms(t, rule, eps);
  float sum[Team::kSize] = {};
#pragma unroll 1
  for (int j = Team::member(); j < rule.kTerms; j += Team::kMembers) {
    const Term<float> term[1] = {terms[j]};
    constexpr int kLength = 2 * Team::kSize + 1;
    if constexpr (Team::kSize < 64) {
      float scratch[kLength];
      add_terms(t, term, scratch, sum);
    } else {  // The registers are full, but the shared memory that V came through is free.
      static_assert(Quadrature<float>::kTerms * kLength <= triangle(Team::kSize));
      volatile float* const scratch = tile.matrix[block] + j * kLength;
      add_terms(t, term, scratch, sum);
    }
  }
  Team::total(sum, result);
}

// A thread's tape in global memory, interleaved with its group's so that they coalesce.
template <int kStride>
struct Interleaved {
  float* first;
  ADABLOCK_INLINE float& operator[](int i) const { return first[i * kStride]; }
};

// Floats of global memory for one group's tapes.
template <class Team>
ADABLOCK_INLINE int64_t tape_floats(int n) {
  return int64_t{Team::kBlocks} * tape_lanes(n);
}

// QL sweeps cannot be shared out. So the group's first threads take one block each, in shared memory.
template <class Team>
ADABLOCK_DEVICE void solve_by_spectrum(Tile<Team>& tile, int n, const Scalars<float>& scalars, bool amsgrad,
                                       float* tapes) {
  const int block = threadIdx.x;
  if (block >= Team::kBlocks) return;
  const Reduced<float, float, int, float*> t{n, tile.diagonal[block], tile.coupling[block], tile.vector[block]};
  const Tape<Interleaved<Team::kBlocks>> tape{
      {tapes + blockIdx.x * tape_floats<Team>(n) + block}, tile.sweeps[block], 0};
  solve_by_spectrum(t, tape, scalars, tile.unit[block], tile.lift[block], amsgrad ? tile.peaks[block] : nullptr);
}

// Leaves the guarded step in the tile. m is read again, since keeping it would take registers from V.
template <class Team>
ADABLOCK_DEVICE void guard(Tile<Team>& tile, const Problem<float>& p, int n, float (&step)[Team::kRows],
                           const float (&variance)[Team::kRows]) {
  const int block = Team::block();
  const Scalars<float>& scalars = *p.scalars;
  Squares<float> squares{0, 0, 0};
  float adams[Team::kRows];
#pragma unroll
  for (int r = 0; r < Team::kRows; ++r) {
    const int i = Team::coordinate(r);
    const float direction = i < n ? p.direction[tile.origin[block] + i * p.inner] : 0;
    const float least = direction * scalars.lower;
    step[r] = unless_unseen(step[r], variance[r], scalars);
    adams[r] = adams_step(direction, variance[r], scalars);
    squares = {squares.step + step[r] * step[r], squares.adams + adams[r] * adams[r], squares.least + least * least};
  }
  squares = {Team::total(squares.step), Team::total(squares.adams), Team::total(squares.least)};
  const float cut = squares.cut(scalars);
#pragma unroll
  for (int r = 0; r < Team::kRows; ++r) {
    tile.vector[block][Team::coordinate(r)] = squares.is_solved() ? step[r] * cut : adams[r];
  }
  if (Team::owns(0)) tile.is_solved[block] = squares.is_solved();
}

// Without the second bound, the compiler spills registers of the small kernels to fit more groups on a processor.
template <class Team>
__global__ void __launch_bounds__(Team::kThreads, Team::kSize <= 8 ? 6 : 0)
    solve_kernel(const Problem<float> p, const Segment segment, const __grid_constant__ Quadrature<float> rule,
                 float* tapes) {
  __shared__ Tile<Team> tile;
  const int n = segment.size, block = Team::block();
  const int64_t stride = int64_t{gridDim.x} * Team::kBlocks;
  for (int64_t first = int64_t{blockIdx.x} * Team::kBlocks; first < segment.count; first += stride) {
    tile.load(p, segment, first);
    Share<Team> share;
    float variance[Team::kRows];
    const float unit = take_share(tile, n, *p.scalars, p.method, share, variance);
    share.tridiagonalize(tile, n);
#pragma unroll
    for (int r = 0; r < Team::kRows; ++r) tile.vector[block][Team::coordinate(r)] = share.vector[r];

    if (p.method == Method::kResolvents) {
      __syncwarp();
      solve_by_resolvents(tile, n, rule, p.scalars->eps / unit, share.vector);
      __syncwarp();
    } else {
      if (Team::owns(0)) tile.unit[block] = unit;
      __syncthreads();
      solve_by_spectrum(tile, n, *p.scalars, p.peaks != nullptr, tapes);
      __syncthreads();
#pragma unroll
      for (int r = 0; r < Team::kRows; ++r) share.vector[r] = tile.vector[block][Team::coordinate(r)];
    }

    share.reflect_back(tile, n);
    guard(tile, p, n, share.vector, variance);
    tile.store(p, segment, first);
  }
}

}  // namespace adablock

// The kernel that solves. It is built apart for V in floats and in codes, so that neither pays for the other.
#pragma once

#include <type_traits>

#include "cuda/householder.h"
#include "cuda/sweeps.h"
#include "cuda/tile.h"
// After the operations on a float lane.
#include "algorithm/lift.h"
#include "algorithm/resolvents.h"

namespace adablock {

enum class Pass { kResolvents, kBeforeSweeps, kAfterSweeps };

// Lifts V and m, if any coordinate of the warp needs it.
template <class Team, int R>
ADABLOCK_DEVICE void lift(const Lifting<float, float>& lifting, Triangle<Team>& a, float (&variance)[R], float (&y)[R],
                          float (&factors)[R]) {
  bool is_needed = false;
  each<R>([&](int r) { factors[r] = 1, is_needed |= lifting.applies_to(variance[r]); });
  if (!__any_sync(kWholeWarp, is_needed)) return;
  each<R>([&](int r) {
    factors[r] = lifting.factor(variance[r]);
    variance[r] = lifting.lifted(variance[r], factors[r]), y[r] *= factors[r];
  });
  a.scale(factors);
}

// The members share out the terms, and then sum them into `y`.
template <class Team>
ADABLOCK_DEVICE void sum_resolvents(Reduction<Team>& reduced, int n, const Quadrature<float>& rule, float eps,
                                    float (&y)[Team::kRows]) {
  constexpr int kSize = Team::kSize;
  // The compiler keeps T in registers for all the terms unless it is volatile, and a large T does not fit.
  using Pointer = std::conditional_t<kSize <= 32, float*, volatile float*>;
  const int block = Team::block();
  Reduced<float, float, std::conditional_t<Team::kInRegisters, Fixed<kSize>, int>, Pointer> t{
      {}, reduced.diagonal[block], reduced.coupling[block], reduced.vector[block]};
  if constexpr (!Team::kInRegisters) t.size = n;
  const Terms<float, float> terms(t, rule, eps);
  float sum[kSize] = {}, scratch[2 * kSize];
#pragma unroll 1
  for (int j = Team::member(); j < rule.kTerms; j += Team::kMembers) {
    const Term<float> term[1] = {terms[j]};
    add_terms(t, term, &scratch[0], sum);
  }
  each<kSize, Team::kInRegisters>([&](int i) {
    const float total = Team::total(sum[i]);
    if (i % Team::kMembers == Team::member()) y[i / Team::kMembers] = total;
  });
}

template <class Team, class Moment>
__global__ void __launch_bounds__(kWarp)
    solve_blocks(const Problem<float> p, const Segment segment, const typename Moment::Layout layout,
                 const Records records, const Pass pass, const __grid_constant__ Quadrature<float> rule) {
  constexpr int R = Team::kRows, G = Team::kMembers;
  __shared__ union {
    Moment moment;  // Until it is in registers.
    Reduction<Team> reduced;
  } shared;
  __shared__ typename Team::template Vectors<> steps;  // First m, then Adam's step, and at last the result.
  const int64_t first = records.first + int64_t{blockIdx.x} * Team::kBlocks;
  const Tile<Team> tile(p, segment, first);
  const int block = Team::block();
  shared.moment.fetch(tile, p.moment, layout);
  tile.fetch(p.direction, steps);
  const Scalars<float> scalars = *p.scalars;
  const auto record = [&](Records::Part part) { return records.of(first + block, part); };
  tile.wait();

  // Note what the guard will need, since the registers are about to be full.
  float variance[R], y[R], factors[R], trace = 0;
  Squares<float> squares{0, 0, 0};
  unsigned unseen = 0;
  each<R>([&](int r) {
    const int i = Team::coordinate(r);
    variance[r] = tile.has(i) ? shared.moment.variance(i) : 0, y[r] = tile.has(i) ? steps[block][i] : 0;
    const float adams = steps[block][i] = adams_step(y[r], variance[r], scalars), least = y[r] * scalars.lower;
    squares.adams += adams * adams, squares.least += least * least, trace += variance[r];
    unseen |= (unless_unseen(1.0f, variance[r], scalars) == 0) << r;
  });
  const auto if_seen = [&](int r, float x) { return unseen >> r & 1 ? 0 : x; };
  trace = Team::total(trace);

  // Take V into registers, lifted and in the block's units.
  Triangle<Team> a;
  shared.moment.unpack(a, variance, layout);
  lift(Lifting<float, float>(trace, scalars), a, variance, y, factors);
  const Units<float> units = choose_units(trace, scalars, p.method);
  if (pass == Pass::kBeforeSweeps) {
    if (Team::member() == 0 && tile.has(0)) record(Records::kUnit)[0] = units.root;
    each<R>([&](int r) {
      if (tile.has(Team::coordinate(r))) record(Records::kLifts)[Team::coordinate(r)] = if_seen(r, factors[r]);
    });
  }
  a.for_each([&](float& entry, int, int, int) { entry *= scalars.kept * units.of_matrix; });
  each<R>([&](int r) { a.at[r][r][0] = variance[r] * units.of_matrix, y[r] = if_seen(r, y[r] * (1 / units.root)); });
  __syncwarp();

  Reduction<Team>& reduced = shared.reduced;
  reduced.tridiagonalize(a, y, tile.size);
  if (pass == Pass::kResolvents) {
    sum_resolvents(reduced, tile.size, rule, scalars.eps / units.root, y);
  } else {
#pragma unroll 1
    for (int i = Team::member(); tile.has(i); i += G) {
      if (pass == Pass::kAfterSweeps) {
        reduced.vector[block][i] = record(Records::kVector)[i];
      } else {
        record(Records::kDiagonal)[i] = reduced.diagonal[block][i];
        record(Records::kCoupling)[i] = reduced.coupling[block][i];
        record(Records::kVector)[i] = reduced.vector[block][i];
      }
    }
    if (pass == Pass::kBeforeSweeps) return;
    each<R>([&](int r) { y[r] = reduced.vector[block][Team::coordinate(r)]; });
  }
  reduced.reflect_back(y, tile.size);

  // The guard. A block with no solution keeps Adam's step, and its old peaks.
  each<R>([&](int r) { y[r] = if_seen(r, y[r]), squares.step += y[r] * y[r]; });
  squares = {Team::total(squares.step), Team::total(squares.adams), Team::total(squares.least)};
  if (squares.is_solved()) {
    const float cut = squares.cut(scalars);
    each<R>([&](int r) { steps[block][Team::coordinate(r)] = y[r] * cut; });
  } else if (p.peaks) {
#pragma unroll 1
    for (int i = Team::member(); tile.has(i); i += G) p.new_peaks[tile.index(i)] = p.peaks[tile.index(i)];
  }
  __syncwarp();
  tile.store(p.result, steps);
}

}  // namespace adablock

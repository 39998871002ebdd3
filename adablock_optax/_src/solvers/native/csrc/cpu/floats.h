// Adds a gradient to V in floats, in one pass over V.
//
// Slot k of coordinate i gains weight g[i] g[(i + k) mod n]. So each block's gradient is first copied to a ring,
// which goes on past the block's end with its start again. A block of 4, with 3 slots, has the ring
//
//   g0 g1 g2 g3 g0 g1
//
// Coordinate i's partners are then the 3 entries from i on, side by side as its slots are, and one register takes them.
#pragma once

#include <algorithm>

#include "cpu/registers.h"
#include "cpu/workspace.h"

namespace adablock {
namespace {  // This file is compiled once for each instruction set.

// Updates one coordinate's slots, `kWidth` at a time. There are at least that many.
template <int kWidth, class Real>
ADABLOCK_INLINE void add_products(Real* moment, const Real* partners, int slots, const Rates<Real>& rates) {
  using Part = typename VectorOf<Real, kWidth * sizeof(Real)>::Type;
  const Real own = rates.weight * partners[0];
  const auto updated = [&](int first) {
    Part old, others;
    std::memcpy(&old, moment + first, sizeof(Part));
    std::memcpy(&others, partners + first, sizeof(Part));
    return rates.decay * old + own * others;
  };
  // The last part may overlap the one before, so it is worked out before any is stored.
  const Part last = updated(slots - kWidth);
  for (int first = 0; first < slots - kWidth; first += kWidth) {
    const Part part = updated(first);
    std::memcpy(moment + first, &part, sizeof(Part));
  }
  std::memcpy(moment + slots - kWidth, &last, sizeof(Part));
}

// Some blocks of n that are evenly spaced. Coordinate i of block c is at `origin + i * inner + c * step`.
struct Strip {
  int64_t origin;
  int step, blocks, n;
};

// Ring c starts at `c * length`.
template <class Real>
ADABLOCK_INLINE void fill_rings(const FloatAccumulation<Real>& p, const Strip& strip, int length, Real* rings) {
  for (int place = 0, i = 0; place < length; ++place) {
    const Real* const row = p.gradient + strip.origin + i * p.inner;
#pragma GCC unroll 4
    for (int c = 0; c < strip.blocks; ++c) rings[c * length + place] = row[c * strip.step];
    if (++i == strip.n) i = 0;
  }
}

// Updates `count` coordinates that are adjacent in memory, from `at` on. Their partners lie `spacing` apart.
template <int kWidth, class Real>
ADABLOCK_INLINE void add_to_stretch(const FloatAccumulation<Real>& p, int64_t at, int count, const Real* partners,
                                    int spacing) {
  constexpr int kLine = 64, kPage = 4096;
  const Rates<Real> rates = *p.rates;
  const int slots = p.slots(), bytes = slots * sizeof(Real);
  const uintptr_t ahead = std::max<int64_t>(p.inner * bytes, kPage);  // The next row, unless that is too near.
  Real* moment = p.moment + at * slots;
  for (int j = 0; j < count; ++j, moment += slots, partners += spacing) {
    const uintptr_t later = reinterpret_cast<uintptr_t>(moment) + ahead;  // It may lie past V's end.
    __builtin_prefetch(reinterpret_cast<void*>(later), 1, 2);
    for (int k = kLine; k < bytes; k += kLine) __builtin_prefetch(reinterpret_cast<void*>(later + k), 1, 2);
    add_products<kWidth>(moment, partners, slots, rates);
  }
}

// Takes the widest register that a coordinate's slots fill, and goes through each strip in the order of its addresses.
template <class Real, int kWidth = kRegisterWidth<Real>>
void accumulate_floats(const FloatAccumulation<Real> p, const Segment& segment, int64_t begin, int64_t end,
                       Real* rings) {
  if constexpr (kWidth > 1) {
    if (p.slots() < kWidth) return accumulate_floats<Real, kWidth / 2>(p, segment, begin, end, rings);
  }
  const int n = segment.size, length = n + p.slots() - 1;
  const bool side_by_side = p.inner > 1;  // Or else the blocks run along the last axis, and lie end to end.
  const int64_t most_rings = kRingBytes / sizeof(Real) / length, in_a_row = side_by_side ? p.inner : segment.per_run;
  for (int64_t first = begin; first < end;) {
    const int blocks = std::min({most_rings, in_a_row - first % in_a_row, end - first});
    const int64_t at = origin(p, segment, first);
    fill_rings(p, {at, side_by_side ? 1 : n, blocks, n}, length, rings);
    if (side_by_side) {
      for (int i = 0; i < n; ++i) add_to_stretch<kWidth>(p, at + i * p.inner, blocks, rings + i, length);
    } else {
      for (int c = 0; c < blocks; ++c) add_to_stretch<kWidth>(p, at + c * n, n, rings + c * length, 1);
    }
    first += blocks;
  }
}

}  // namespace
}  // namespace adablock

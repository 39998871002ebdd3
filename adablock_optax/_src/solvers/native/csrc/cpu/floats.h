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

#include "cpu/tile.h"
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

// Blocks of n that lie side by side: coordinate i of block c is at `origin + i * inner + c`.
struct Strip {
  int64_t origin;
  int blocks, n;
};

template <class Real>
ADABLOCK_INLINE void fill_rings(const FloatAccumulation<Real>& p, const Strip& strip, int length, Real* rings) {
  for (int place = 0, i = 0; place < length; ++place) {
    const Real* const row = p.gradient + strip.origin + i * p.inner;
    for (int c = 0; c < strip.blocks; ++c) rings[c * length + place] = row[c];
    if (++i == strip.n) i = 0;
  }
}

// Goes through V a row at a time, which is the order of its addresses.
template <int kWidth, class Real>
ADABLOCK_INLINE void add_rings(const FloatAccumulation<Real>& p, const Strip& strip, int length, const Real* rings) {
  const Rates<Real> rates = *p.rates;
  const int slots = p.slots();
  for (int i = 0; i < strip.n; ++i) {
    Real* const row = p.moment + (strip.origin + i * p.inner) * slots;
    for (int c = 0; c < strip.blocks; ++c) add_products<kWidth>(row + c * slots, rings + c * length + i, slots, rates);
  }
}

// Takes the widest register that a coordinate's slots fill.
template <class Real, int kWidth = kRegisterWidth<Real>>
void accumulate_floats(const FloatAccumulation<Real> p, const Segment& segment, int64_t begin, int64_t end,
                       Real* rings) {
  if constexpr (kWidth > 1) {
    if (p.slots() < kWidth) return accumulate_floats<Real, kWidth / 2>(p, segment, begin, end, rings);
  }
  const int length = segment.size + p.slots() - 1;
  const int64_t most_blocks = kRingBytes / sizeof(Real) / length;
  for (int64_t first = begin; first < end;) {
    const int blocks = std::min({most_blocks, p.inner - first % p.inner, end - first});
    const Strip strip{origin(p, segment, first), blocks, segment.size};
    fill_rings(p, strip, length, rings);
    add_rings<kWidth>(p, strip, length, rings);
    first += blocks;
  }
}

}  // namespace
}  // namespace adablock

// Adds a gradient to V in floats, a strip of blocks at a time.
//
// Slot k of coordinate i gains weight g[i] g[(i + k) mod n]. So each block's gradient is first copied to a ring, from
// which one register takes a coordinate's partners. Where V needs a repair, the trust is in a second ring.
#pragma once

#include <algorithm>

#include "cpu/rings.h"
#include "cpu/workspace.h"
// After the operations on registers.
#include "algorithm/products.h"

namespace adablock {
namespace {  // This file is compiled once for each instruction set.

// The memory has three equal parts: the gradient's rings, the trust's rings, and the trust before it is copied there.
template <class Real>
constexpr int kThird = kRingBytes / sizeof(Real) / 3;

template <class Value, class Real>
ADABLOCK_INLINE Value load_from(const Real* address) {
  Value value;
  std::memcpy(&value, address, sizeof(Value));
  return value;
}

template <class Value, class Real>
ADABLOCK_INLINE void store_to(Real* address, const Value& value) {
  std::memcpy(address, &value, sizeof(Value));
}

// Coordinates that are adjacent in memory.
template <class Real>
struct Stretch {
  Real* moment;
  const Real* partners;  // The first coordinate's, in its ring. The next one's are `spacing` further.
  int count, slots, spacing;
  int64_t ahead;  // So many bytes on lies what is to be prefetched.
};

// Some of one coordinate's new slots, from k on.
template <class Value, bool kRepaired, bool kHasVariance, class Real>
ADABLOCK_INLINE Value new_slots(const Real* moment, const Real* partners, int k, const Rates<Real>& rates) {
  Value old = load_from<Value>(moment + k);
  if constexpr (kRepaired) {
    const Real* const trust = partners + kThird<Real>;
    const Value kept = trusted(old, trust[0] - Value{}, load_from<Value>(trust + k));
    old = Value{kHasVariance} == 0 ? kept : old;
  }
  return added(old, rates.weight * partners[0], load_from<Value>(partners + k), rates);
}

// Takes each coordinate's slots `kWidth` at a time, and at last `kLastWidth`. As a rule those two cover them.
template <class Real, int kWidth, int kLastWidth, bool kRepaired, bool kMayBeLong = false>
void update_stretch(const Stretch<Real> stretch, const Rates<Real> rates) {
  using Part = typename VectorOf<Real, kWidth * sizeof(Real)>::Type;
  using Last = std::conditional_t<kLastWidth == 1, Real, Part>;
  constexpr size_t kLine = 64;
  auto [moment, partners, count, slots, spacing, ahead] = stretch;
  for (int j = 0; j < count; ++j, moment += slots, partners += spacing) {
    const uintptr_t later = reinterpret_cast<uintptr_t>(moment) + ahead;  // It may lie past V's end.
    __builtin_prefetch(reinterpret_cast<void*>(later), 1, 2);
    for (size_t k = kLine; kMayBeLong && k < slots * sizeof(Real); k += kLine) {
      __builtin_prefetch(reinterpret_cast<void*>(later + k), 1, 2);
    }
    // The last part may overlap the one before, so it is worked out before any is stored.
    const Real variance = *moment;
    const Last last = new_slots<Last, kRepaired, false>(moment, partners, slots - kLastWidth, rates);
    const Part first = new_slots<Part, kRepaired, true>(moment, partners, 0, rates);
    for (int k = kWidth; kMayBeLong && k < slots - kLastWidth; k += kWidth) {
      store_to(moment + k, new_slots<Part, kRepaired, false>(moment, partners, k, rates));
    }
    store_to(moment + slots - kLastWidth, last);
    store_to(moment, marked_as_sound<Real>(first));
    if (kRepaired && variance < 0) *moment = marked_as_sound<Real>(measured(variance, *partners, rates));
  }
}

// The one for the widest register that a coordinate's slots fill. Blocks of 8, 16, 32 and so on leave one slot over.
template <class Real, bool kRepaired, int kWidth = kRegisterWidth<Real>>
auto stretch_update_for(int slots) -> void (*)(Stretch<Real>, Rates<Real>) {
  if constexpr (kWidth > 1) {
    if (slots < kWidth) return stretch_update_for<Real, kRepaired, kWidth / 2>(slots);
  }
  if constexpr (kWidth == kRegisterWidth<Real>) {
    if (slots > 2 * kWidth && slots % kWidth == 1) return update_stretch<Real, kWidth, 1, kRepaired, true>;
    if (slots > 2 * kWidth) return update_stretch<Real, kWidth, kWidth, kRepaired, true>;
  }
  if (slots == kWidth + 1) return update_stretch<Real, kWidth, 1, kRepaired>;
  return update_stretch<Real, kWidth, kWidth, kRepaired>;
}

// Whether any of a strip's variances looks rounded or is negative.
template <class Real>
bool any_is_mistrusted(const Real* moment, int slots, const Strip& strip) {
  using Word = typename Format<Real>::Word;
  const int rows = strip.step == 1 ? strip.n : 1, in_a_row = strip.n * strip.blocks / rows;
  Word signs = 0;
  for (int i = 0; i < rows; ++i) {
    const Real* const row = moment + i * strip.row * slots;
#pragma GCC unroll 8
    for (int j = 0; j < in_a_row; ++j) {
      const Word bits = load_from<Word>(row + j * slots);
      if ((bits & ~Format<Real>::kLeading) == 0) return true;
      signs |= bits;
    }
  }
  return signs < 0;
}

// Writes the trust in a strip's coordinates, with the blocks side by side, and up to a register's width beyond.
template <class Real>
void find_trust(const Real* moment, int slots, const Strip& strip, Real if_rounded, Rates<Real> rates, Real* trust) {
  for (int i = 0; i < strip.n; ++i) {
    const Real* const row = moment + i * strip.row * slots;
#pragma GCC unroll 4
    for (int c = 0; c < strip.blocks; ++c) trust[i * strip.blocks + c] = row[c * strip.step * slots];
  }
  for (int k = 0; k < strip.n * strip.blocks; k += kRegisterWidth<Real>) {
    store_to(trust + k, trust_in(load_from<Register<Real>>(trust + k), if_rounded, rates));
  }
}

// Updates the strip whose first coordinate is `at`, in the order of its addresses. It prefetches the one at `next`.
template <class Real>
void update_strip(const FloatAccumulation<Real>& p, const Rates<Real>& rates, const Strip& strip, int64_t at,
                  int64_t next, Real* rings) {
  const int slots = p.slots(), length = ring_length<Real>(strip.n, slots);
  Real* const moment = p.moment + at * slots;
  fill_rings(p.gradient + at, strip, length, rings);
  const bool repaired = rates.carry == 0 || any_is_mistrusted(moment, slots, strip);
  if (repaired) {
    Real* const trust = rings + 2 * kThird<Real>;
    find_trust(moment, slots, strip, trust_if_rounded<Real>(p.size), rates, trust);
    fill_rings(trust, {strip.blocks, 1, strip.blocks, strip.n}, length, rings + kThird<Real>);
  }

  const auto update = repaired ? stretch_update_for<Real, true>(slots) : stretch_update_for<Real, false>(slots);
  const int64_t ahead = (next - at) * slots * static_cast<int>(sizeof(Real));
  if (strip.step == 1) {
    for (int i = 0; i < strip.n; ++i) {
      update({moment + i * strip.row * slots, rings + i, strip.blocks, slots, length, ahead}, rates);
    }
  } else {
    for (int c = 0; c < strip.blocks; ++c) {
      update({moment + c * strip.step * slots, rings + c * length, strip.n, slots, 1, ahead}, rates);
    }
  }
}

template <class Real>
void accumulate_floats(const FloatAccumulation<Real>& p, const Segment& segment, int64_t begin, int64_t end,
                       Real* rings) {
  const bool side_by_side = p.inner > 1;  // Or else the blocks run along the last axis, and lie end to end.
  const int64_t in_a_row = side_by_side ? p.inner : segment.per_run.value(), in_a_member = segment.count / p.members;
  int64_t most_rings = kThird<Real> / ring_length<Real>(segment.size, p.slots());
  if (most_rings > kRegisterWidth<Real>) most_rings -= most_rings % kRegisterWidth<Real>;
  for (int64_t first = begin, at = origin(p, segment, first); first < end;) {
    const int blocks = std::min({most_rings, in_a_row - first % in_a_row, end - first});
    const Strip strip{p.inner, side_by_side ? 1 : segment.size, blocks, segment.size};
    const int64_t next = origin(p, segment, first + blocks);
    update_strip(p, p.rates[first / in_a_member], strip, at, next, rings);
    first += blocks, at = next;
  }
}

}  // namespace
}  // namespace adablock

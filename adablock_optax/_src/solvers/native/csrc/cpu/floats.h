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

// Takes a coordinate's slots `kWidth` at a time, and at last `kLastWidth`.
template <class Real, int kWidth, int kLastWidth>
class FloatUpdate {
  using Part = typename VectorOf<Real, kWidth * sizeof(Real)>::Type;
  using Last = std::conditional_t<kLastWidth == 1, Real, Part>;
  // The memory has three equal parts: the gradient's rings, the trust's rings, and the trust before it is copied there.
  static constexpr int kThird = kRingBytes / sizeof(Real) / 3;

 public:
  FloatUpdate(const FloatAccumulation<Real>& p, const Rates<Real>& rates, const Segment& segment, Real* memory)
      : p_(p),
        rates_(rates),
        segment_(segment),
        slots_(p.slots()),
        length_(ring_length<Real>(segment.size, slots_)),
        rings_(memory) {}

  ADABLOCK_INLINE void run(int64_t begin, int64_t end) const {
    const bool side_by_side = p_.inner > 1;  // Or else the blocks run along the last axis, and lie end to end.
    const int64_t in_a_row = side_by_side ? p_.inner : segment_.per_run;
    int64_t most_rings = kThird / length_;
    if (most_rings > kRegisterWidth<Real>) most_rings -= most_rings % kRegisterWidth<Real>;
    for (int64_t first = begin, at = origin(p_, segment_, first); first < end;) {
      const int blocks = std::min({most_rings, in_a_row - first % in_a_row, end - first});
      const Strip strip{p_.inner, side_by_side ? 1 : segment_.size, blocks, segment_.size};
      const int64_t next = origin(p_, segment_, first += blocks);
      fill_rings(p_.gradient + at, strip, length_, rings_);
      if (rates_.carry == 0 || any_is_mistrusted(at, strip)) {
        fill_rings_of_trust(at, strip);
        update<true>(at, strip, next - at);
      } else {
        update<false>(at, strip, next - at);
      }
      at = next;
    }
  }

 private:
  // Whether any variance looks rounded or is negative.
  ADABLOCK_INLINE bool any_is_mistrusted(int64_t at, const Strip& strip) const {
    using Word = typename Format<Real>::Word;
    Word signs = 0;
    for (int i = 0; i < strip.n; ++i) {
      const Real* const row = p_.moment + (at + i * strip.row) * slots_;
#pragma GCC unroll 8
      for (int c = 0; c < strip.blocks; ++c) {
        Word bits;
        std::memcpy(&bits, row + c * strip.step * slots_, sizeof(Word));
        if ((bits & ~Format<Real>::kLeading) == 0) return true;
        signs |= bits;
      }
    }
    return signs < 0;
  }

  ADABLOCK_INLINE void fill_rings_of_trust(int64_t at, const Strip& strip) const {
    Real* const trust = rings_ + 2 * kThird;
    for (int i = 0; i < strip.n; ++i) {
      const Real* const row = p_.moment + (at + i * strip.row) * slots_;
#pragma GCC unroll 4
      for (int c = 0; c < strip.blocks; ++c) trust[i * strip.blocks + c] = row[c * strip.step * slots_];
    }
    const Real if_rounded = trust_if_rounded<Real>(p_.size);
    for (int k = 0; k < strip.n * strip.blocks; k += kWidth) {
      store(trust_in(load<Part>(trust + k), if_rounded, rates_), trust + k);
    }
    fill_rings(trust, {strip.blocks, 1, strip.blocks, strip.n}, length_, rings_ + kThird);
  }

  // Goes through the strip in the order of its addresses, and prefetches the next, which is `ahead` coordinates on.
  template <bool kRepaired>
  ADABLOCK_INLINE void update(int64_t at, const Strip& strip, int64_t ahead) const {
    // A stretch is one coordinate of every block if those adjoin in memory, and otherwise one block.
    const bool across = strip.step == 1;
    const int stretches = across ? strip.n : strip.blocks, count = across ? strip.blocks : strip.n;
    for (int k = 0; k < stretches; ++k) {
      const int64_t start = at + k * (across ? strip.row : strip.step);
      update_stretch<kRepaired>(start, count, rings_ + k * (across ? 1 : length_), across ? length_ : 1, ahead);
    }
  }

  // Updates `count` coordinates that are adjacent in memory, from `at` on. Their partners lie `spacing` apart.
  template <bool kRepaired>
  ADABLOCK_INLINE void update_stretch(int64_t at, int count, const Real* partners, int spacing, int64_t ahead) const {
    Real* moment = p_.moment + at * slots_;
    for (int j = 0; j < count; ++j, moment += slots_, partners += spacing) {
      prefetch_slots(reinterpret_cast<uintptr_t>(moment) + ahead * slots_ * sizeof(Real));
      const Real variance = *moment;
      // The last part may overlap the one before, so it is worked out before any is stored.
      const Last last = updated<Last, kRepaired, false>(moment, partners, slots_ - kLastWidth);
      const Part first = marked_as_sound<Real>(updated<Part, kRepaired, true>(moment, partners, 0));
      for (int k = kWidth; k < slots_ - kLastWidth; k += kWidth) {
        store(updated<Part, kRepaired, false>(moment, partners, k), moment + k);
      }
      store(last, moment + slots_ - kLastWidth);
      store(first, moment);
      if (kRepaired && variance < 0) *moment = marked_as_sound<Real>(measured(variance, *partners, rates_));
    }
  }

  // Some of one coordinate's new slots, from k on.
  template <class Value, bool kRepaired, bool kHasVariance>
  ADABLOCK_INLINE Value updated(const Real* moment, const Real* partners, int k) const {
    Value old = load<Value>(moment + k);
    if constexpr (kRepaired) {
      const Value kept = trusted(old, partners[kThird] - Value{}, load<Value>(partners + kThird + k));
      old = Value{kHasVariance} == 0 ? kept : old;
    }
    return added(old, rates_.weight * partners[0], load<Value>(partners + k), rates_);
  }

  // The address may lie past V's end.
  ADABLOCK_INLINE void prefetch_slots(uintptr_t address) const {
    constexpr size_t kLine = 64;
    for (size_t k = 0; k < slots_ * sizeof(Real); k += kLine) {
      __builtin_prefetch(reinterpret_cast<void*>(address + k), 1, 2);
    }
  }

  template <class Value>
  static ADABLOCK_INLINE Value load(const Real* from) {
    Value value;
    std::memcpy(&value, from, sizeof(Value));
    return value;
  }

  template <class Value>
  static ADABLOCK_INLINE void store(const Value& value, Real* to) {
    std::memcpy(to, &value, sizeof(Value));
  }

  const FloatAccumulation<Real> p_;
  const Rates<Real> rates_;
  const Segment segment_;
  const int slots_, length_;  // The second is a ring's.
  Real* const rings_;
};

template <class Real, int kWidth, int kLastWidth>
void update_floats(const FloatAccumulation<Real>& p, const Segment& segment, int64_t begin, int64_t end, Real* memory) {
  const int64_t in_a_member = segment.count / p.members;
  for (int64_t member = begin / in_a_member; member * in_a_member < end; ++member) {
    const FloatUpdate<Real, kWidth, kLastWidth> update(p, p.rates[member], segment, memory);
    update.run(std::max(begin, member * in_a_member), std::min(end, (member + 1) * in_a_member));
  }
}

// Takes the widest register that a coordinate's slots fill. Blocks of 8, 16, 32 and so on leave one slot over.
template <class Real, int kWidth = kRegisterWidth<Real>>
void accumulate_floats(const FloatAccumulation<Real> p, const Segment& segment, int64_t begin, int64_t end,
                       Real* memory) {
  if constexpr (kWidth > 2) {
    if (p.slots() < kWidth) return accumulate_floats<Real, kWidth / 2>(p, segment, begin, end, memory);
  }
  if (p.slots() % kWidth == 1) return update_floats<Real, kWidth, 1>(p, segment, begin, end, memory);
  update_floats<Real, kWidth, kWidth>(p, segment, begin, end, memory);
}

}  // namespace
}  // namespace adablock

// The update of V in floats, entry by entry. storage/products.py and storage/trust.py explain the rules.
//
// A `Value` is a Real, or a register of them. The caller first declares `masked(value, bits)` for it, which clears
// all but those bits. The functions are static, since each instruction set passes registers in its own way.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "algorithm/newcomers.h"

namespace adablock {

template <class Real>
struct Format {
  using Word = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  static constexpr int kFraction = std::numeric_limits<Real>::digits - 1;
  static constexpr Real kEpsilon = std::numeric_limits<Real>::epsilon(), kLargest = std::numeric_limits<Real>::max();
  static constexpr Word kExponent = std::numeric_limits<Word>::max() >> kFraction << kFraction;
  // The sign, the exponent and the 7 bits of the fraction that bfloat16 has.
  static constexpr Word kLeading = -(Word{1} << (kFraction - 7));
};

// Whether rounding to bfloat16 could have given this value. That includes 0.
template <class Real, class Value>
static ADABLOCK_INLINE auto looks_rounded(const Value& value) {
  return masked(value, Format<Real>::kLeading) == value;
}

// The trust in a coordinate whose variance was rounded, in blocks of `size`.
template <class Real>
static ADABLOCK_INLINE Real trust_if_rounded(int size) {
  return 1 - Real(::sqrtf(size)) / 256;
}

// The share of its old correlations that a coordinate keeps.
template <class Real, class Value>
static ADABLOCK_INLINE Value trust_in(const Value& variance, Real if_rounded, const Rates<Real>& rates) {
  const Value trust = looks_rounded<Real>(variance) ? Value{} + if_rounded : Value{} + 1;
  return variance <= 0 ? Value{} : rates.carry * trust;
}

// What is kept of an entry off the diagonal, from the trust in its two coordinates.
template <class Value>
static ADABLOCK_INLINE Value trusted(const Value& entry, const Value& own, const Value& other) {
  return own * other == 0 ? Value{} : entry * (own < other ? other : own);
}

// The entry after one more product. `own` is the weight times its own coordinate's gradient.
template <class Real, class Value>
static ADABLOCK_INLINE Value added(const Value& entry, Real own, const Value& partner, const Rates<Real>& rates) {
  // The compiler fuses the first product with the sum. Were the decayed entry rounded by itself, a steady gradient's
  // product would be rounded the same way at every step, and V would drift some twenty times as far.
  if (rates.dither == 0) return rates.decay * entry + own * partner;
  const Value power_of_two = masked(entry, Format<Real>::kExponent);
  const Value largest = Value{} + Format<Real>::kLargest, finite = power_of_two < largest ? power_of_two : largest;
  return rates.decay * entry + (own * partner + (rates.dither * Format<Real>::kEpsilon) * finite);
}

// The value, with one bit added if it would otherwise look rounded. Every new variance passes through this.
template <class Real, class Value>
static ADABLOCK_INLINE Value marked_as_sound(const Value& value) {
  return looks_rounded<Real>(value) ? value * (1 + Format<Real>::kEpsilon) : value;
}

}  // namespace adablock

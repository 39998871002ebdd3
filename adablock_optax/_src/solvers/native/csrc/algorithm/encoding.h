// V in 8 or 16 bits, one row of its factor F at a time. encoding.py explains the format.
//
// Here a code is a whole number in a lane. The lane type also has `nearest`, which
// rounds, and a type of random bits that can be multiplied and has `as_signed`.
#pragma once

#include "algorithm/newcomers.h"

namespace adablock {

// Takes a row's random bits from one entry to the next.
inline constexpr uint32_t kMultiplier = 0x93D765DD;
// In a row of length 1, a magnitude or a square under this counts as 0.
inline constexpr double kTinyInRow = 1e-30;

// Row i of F from its i codes, scaled so that its largest magnitude is 1. Returns its
// squared length. `row` may be `codes`, or start before it in the same array.
template <class Real, class Lane>
ADABLOCK_INLINE Lane decode_row(const Lane* codes, int i, Real levels, Lane* row) {
  Lane largest = 1, square = 0;  // The largest magnitude from entry k on.
  for (int k = 0; k < i; ++k) {
    const Lane code = codes[k], rest = levels - abs(code), per_larger = 1 / max(abs(code), rest);
    const Lane entry = largest * (code * per_larger);
    row[k] = entry;
    square = square + entry * entry;
    largest = largest * (rest * per_larger);
  }
  row[i] = largest;
  return square + largest * largest;
}

// The i codes of row i, each rounded up or down at random. A NaN gives 0. `codes` may be `row`.
template <class Real, class Lane, class Seed>
ADABLOCK_INLINE void encode_row(const Lane* row, int i, Real levels, Seed seed, Lane* codes) {
  Lane largest = row[i];  // The largest magnitude right of entry k.
  for (int k = i - 1; k >= 0; --k) {
    const Lane entry = row[k], total = abs(entry) + largest;
    const Lane share = select(Lane(Real(kTinyInRow)) < total, entry / total, Lane(0));
    seed = seed * kMultiplier;
    const Lane noisy = levels * share + Real(0x1p-32) * as_signed(seed);
    codes[k] = nearest(min(max(noisy, Lane(1 - levels)), Lane(levels - 1)));
    largest = max(largest, abs(entry));
  }
}

// Adds a gradient to a block, whose rows must be given in order.
//
// The gradient is one more column beside F. Row k finds the rotation of that
// column with column k that clears the gradient's entry, and later rows apply it.
template <class Real, class Lane>
struct Accumulator {
  Rates<Real> rates;
  Real levels;
  Lane *cosines, *sines, *row;  // Room for one entry a coordinate, each.

  // Replaces row i's codes, and returns its new variance. `codes` may be `row`.
  template <class Seed>
  ADABLOCK_INLINE Lane add(int i, Lane* codes, const Lane& old_variance, const Lane& sample, const Seed& seed) const {
    const auto is_new = old_variance < 0;  // Its row is then all zeros.
    const Lane gradient = select(is_new, Lane(0), sample), kept = select(is_new, Lane(0), rates.decay * old_variance);
    const Lane variance = kept + rates.weight * gradient * gradient;
    const Lane per_root = select(variance == 0, Lane(0), 1 / sqrt(variance));
    if (rates.carry == 0) {
      for (int k = 0; k < i; ++k) codes[k] = 0;
    }
    const Lane scale = sqrt(kept / decode_row(codes, i, levels, row)) * per_root;
    Lane extra = sqrt(Lane(rates.weight)) * gradient * per_root;
    for (int k = 0; k < i; ++k) {
      const Lane entry = scale * row[k];
      row[k] = cosines[k] * entry + sines[k] * extra;
      extra = cosines[k] * extra - sines[k] * entry;
    }

    const Lane pivot = scale * row[i], square = pivot * pivot + extra * extra;
    const auto turns = Lane(Real(kTinyInRow)) < square;
    const Lane per_length = 1 / sqrt(square);
    cosines[i] = select(turns, pivot * per_length, Lane(1));
    sines[i] = select(turns, extra * per_length, Lane(0));
    row[i] = cosines[i] * pivot + sines[i] * extra;
    encode_row(row, i, levels, seed, codes);
    return select(is_new, measured(old_variance, sample, rates), variance);
  }
};

}  // namespace adablock

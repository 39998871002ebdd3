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

// Reads a row of F from the left, scaled so that its largest magnitude is 1.
template <class Real, class Lane>
struct Decoder {
  Lane largest = 1;  // The largest magnitude still to come. After the last code, it is the diagonal entry.
  Lane square = 0;   // Of the entries so far.

  ADABLOCK_INLINE Lane next(const Lane& code, Real levels) {
    const Lane rest = levels - abs(code), per_larger = 1 / max(abs(code), rest);
    const Lane entry = largest * (code * per_larger);
    square = square + entry * entry;
    largest = largest * (rest * per_larger);
    return entry;
  }

  ADABLOCK_INLINE Lane squared_length() const { return square + largest * largest; }
};

// Gives a row's codes from the right, each rounded up or down at random. A NaN gives 0.
template <class Real, class Lane, class Seed>
struct Encoder {
  Lane largest;  // The largest magnitude so far. It starts as the diagonal entry.
  Seed seed;

  ADABLOCK_INLINE Lane next(const Lane& entry, Real levels) {
    const Lane total = abs(entry) + largest;
    const Lane share = select(Lane(Real(kTinyInRow)) < total, entry / total, Lane(0));
    seed = seed * kMultiplier;
    largest = max(largest, abs(entry));
    const Lane noisy = levels * share + Real(0x1p-32) * as_signed(seed);
    return nearest(min(max(noisy, Lane(1 - levels)), Lane(levels - 1)));
  }
};

// Row i of F from its i codes. Returns its squared length. `row` may be `codes`, or start before it in the same array.
template <class Real, class Lane>
ADABLOCK_INLINE Lane decode_row(const Lane* codes, int i, Real levels, Lane* row) {
  Decoder<Real, Lane> decoder;
  for (int k = 0; k < i; ++k) row[k] = decoder.next(codes[k], levels);
  row[i] = decoder.largest;
  return decoder.squared_length();
}

// Adds a gradient to one row of F.
//
// The gradient is one more column beside F. Row k finds the rotation of that
// column with column k that clears the gradient's entry, and later rows apply it.
template <class Real, class Lane>
class RowUpdate {
 public:
  Lane variance;  // The new one.

  ADABLOCK_INLINE RowUpdate(const Lane& old_variance, const Lane& sample, const Lane& squared_length,
                            const Rates<Real>& rates) {
    const auto is_new = old_variance < 0;  // Its row is then all zeros.
    const Lane gradient = select(is_new, Lane(0), sample), kept = select(is_new, Lane(0), rates.decay * old_variance);
    const Lane sum = kept + rates.weight * gradient * gradient, per_root = select(sum == 0, Lane(0), 1 / sqrt(sum));
    scale_ = sqrt(kept / squared_length) * per_root;
    extra_ = sqrt(Lane(rates.weight)) * gradient * per_root;
    variance = select(is_new, measured(old_variance, sample, rates), sum);
  }

  // The next entry from the left, after its column's rotation.
  ADABLOCK_INLINE Lane turned(const Lane& decoded, const Lane& cosine, const Lane& sine) {
    const Lane entry = scale_ * decoded, result = cosine * entry + sine * extra_;
    extra_ = cosine * extra_ - sine * entry;
    return result;
  }

  // The new diagonal entry, once all the others are turned. Sets this row's own rotation.
  ADABLOCK_INLINE Lane diagonal(const Lane& decoded, Lane& cosine, Lane& sine) const {
    const Lane pivot = scale_ * decoded, square = pivot * pivot + extra_ * extra_;
    const auto turns = Lane(Real(kTinyInRow)) < square;
    const Lane per_length = 1 / sqrt(square);
    cosine = select(turns, pivot * per_length, Lane(1));
    sine = select(turns, extra_ * per_length, Lane(0));
    return cosine * pivot + sine * extra_;
  }

 private:
  Lane scale_, extra_;
};

// Adds a gradient to a block, whose rows must be given in order.
template <class Real, class Lane>
struct Accumulator {
  Rates<Real> rates;
  Real levels;
  Lane *cosines, *sines, *row;  // Room for one entry a coordinate, each.

  // Replaces row i's codes, and returns its new variance.
  template <class Seed>
  ADABLOCK_INLINE Lane add(int i, Lane* codes, const Lane& old_variance, const Lane& sample, const Seed& seed) const {
    if (rates.carry == 0) {
      for (int k = 0; k < i; ++k) codes[k] = 0;
    }
    RowUpdate<Real, Lane> update(old_variance, sample, decode_row(codes, i, levels, row), rates);
    for (int k = 0; k < i; ++k) row[k] = update.turned(row[k], cosines[k], sines[k]);
    Encoder<Real, Lane, Seed> encoder{update.diagonal(row[i], cosines[i], sines[i]), seed};
    for (int k = i - 1; k >= 0; --k) codes[k] = encoder.next(row[k], levels);
    return update.variance;
  }
};

}  // namespace adablock

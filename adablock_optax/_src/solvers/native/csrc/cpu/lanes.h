// The CPU's lane type: a few SIMD registers side by side, so that each one's
// latency hides behind the others.
#pragma once

#include <limits>

#include "cpu/registers.h"

namespace adablock {
namespace {  // This file is compiled once for each instruction set.

template <class Real, int kParts>
struct Mask {
  Bits<Real> part[kParts];

  friend ADABLOCK_INLINE bool any(const Mask& mask) {
    Bits<Real> bits = mask.part[0];
    for (int r = 1; r < kParts; ++r) bits |= mask.part[r];
    uint64_t words[kRegisterBytes / 8], found = 0;
    std::memcpy(words, &bits, sizeof(words));
    for (const uint64_t word : words) found |= word;
    return found != 0;
  }
};

template <class RealType, int kRegisters>
struct Lanes {
  using Real = RealType;
  using Part = Register<Real>;
  using Test = Mask<Real, kRegisters>;
  using In = const Lanes&;
  static constexpr int kParts = kRegisters, kWidth = kParts * kRegisterWidth<Real>;

  Part part[kParts];

  Lanes() = default;
  ADABLOCK_INLINE Lanes(Real x) {
    *this = each([=](int) { return x - Part{}; });
  }
  // Copied by register: a plain copy of the array goes through memory, in halves.
  ADABLOCK_INLINE Lanes(In x) { *this = x; }
  ADABLOCK_INLINE Lanes& operator=(In x) {
#pragma GCC unroll 8
    for (int r = 0; r < kParts; ++r) part[r] = x.part[r];
    return *this;
  }

  ADABLOCK_INLINE Real* values() { return reinterpret_cast<Real*>(part); }

  template <class Result = Lanes, class Function>
  static ADABLOCK_INLINE Result each(Function function) {
    Result result;
#pragma GCC unroll 8
    for (int r = 0; r < kParts; ++r) result.part[r] = function(r);
    return result;
  }

  static ADABLOCK_INLINE Bits<Real> sign_bit() { return Bits<Real>(-Part{}); }
  static ADABLOCK_INLINE Part blend(Bits<Real> mask, Part a, Part b) {
    return Part((mask & Bits<Real>(a)) | (~mask & Bits<Real>(b)));
  }

  friend ADABLOCK_INLINE Lanes operator-(In a) {
    return each([&](int r) { return -a.part[r]; });
  }
  friend ADABLOCK_INLINE Lanes operator+(In a, In b) {
    return each([&](int r) { return a.part[r] + b.part[r]; });
  }
  friend ADABLOCK_INLINE Lanes operator-(In a, In b) {
    return each([&](int r) { return a.part[r] - b.part[r]; });
  }
  friend ADABLOCK_INLINE Lanes operator*(In a, In b) {
    return each([&](int r) { return a.part[r] * b.part[r]; });
  }
  friend ADABLOCK_INLINE Lanes operator/(In a, In b) {
    return each([&](int r) { return a.part[r] / b.part[r]; });
  }
  friend ADABLOCK_INLINE Test operator<(In a, In b) {
    return each<Test>([&](int r) { return a.part[r] < b.part[r]; });
  }
  friend ADABLOCK_INLINE Test operator==(In a, In b) {
    return each<Test>([&](int r) { return a.part[r] == b.part[r]; });
  }
  friend ADABLOCK_INLINE Lanes select(const Test& test, In a, In b) {
    return each([&](int r) { return blend(test.part[r], a.part[r], b.part[r]); });
  }
  // Both return `a` when it is NaN.
  friend ADABLOCK_INLINE Lanes min(In a, In b) { return select(b < a, b, a); }
  friend ADABLOCK_INLINE Lanes max(In a, In b) { return select(a < b, b, a); }
  friend ADABLOCK_INLINE Lanes sqrt(In a) {
    return each([&](int r) { return register_sqrt<Real>(a.part[r]); });
  }
  friend ADABLOCK_INLINE Lanes abs(In a) {
    return each([&](int r) { return blend(sign_bit(), Part{}, a.part[r]); });
  }
  friend ADABLOCK_INLINE Lanes copysign(In a, In b) {
    return each([&](int r) { return blend(sign_bit(), b.part[r], a.part[r]); });
  }
  // Of a value far under 1 / epsilon. In the sum, no bits are left for a fraction.
  friend ADABLOCK_INLINE Lanes nearest(In a) {
    constexpr Real kShift = 1.5 / std::numeric_limits<Real>::epsilon();
    return a + kShift - kShift;
  }
};

// 32 bits for each of a lane type's values.
template <class Lane>
struct Words {
  using Part = Alongside<uint32_t, typename Lane::Real>;
  using Signed = Alongside<int32_t, typename Lane::Real>;

  Part part[Lane::kParts];

  ADABLOCK_INLINE uint32_t* values() { return reinterpret_cast<uint32_t*>(part); }

  friend ADABLOCK_INLINE Words operator*(const Words& a, uint32_t b) {
    return Lane::template each<Words>([&](int r) { return a.part[r] * b; });
  }
  friend ADABLOCK_INLINE Lane as_signed(const Words& a) {
    return Lane::each([&](int r) { return __builtin_convertvector(Signed(a.part[r]), typename Lane::Part); });
  }
};

}  // namespace
}  // namespace adablock

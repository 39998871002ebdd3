// One SIMD register, as one of GCC's and Clang's vector types. All that differs
// between instruction sets is in this file.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "problem.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace adablock {
namespace {  // This file is compiled once for each instruction set.

// The tests ask for 64 bytes without AVX-512, to run that width on any processor.
#if defined(ADABLOCK_REGISTER_BYTES)
constexpr int kRegisterBytes = ADABLOCK_REGISTER_BYTES;
#elif defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

template <class Element, int kBytes>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(kBytes)));
};

template <class Real>
using Register = typename VectorOf<Real, kRegisterBytes>::Type;

// What comparing two registers gives: integers of the same width, each all ones or all zeros.
template <class Real>
using Bits = decltype(Register<Real>{} < Register<Real>{});

template <class Real>
constexpr int kRegisterWidth = kRegisterBytes / sizeof(Real);

// As many elements as a register has Reals.
template <class Element, class Real>
using Alongside = typename VectorOf<Element, kRegisterWidth<Real> * sizeof(Element)>::Type;

// A register is made of pieces of 16 bytes. Shuffles within a piece are the cheap ones.
constexpr int kPieces = kRegisterBytes / 16;

template <class Real>
constexpr int kPieceWidth = 16 / sizeof(Real);

template <class Real>
ADABLOCK_INLINE Register<Real> register_sqrt(Register<Real> x) {
  [[maybe_unused]] constexpr bool single = std::is_same_v<Real, float>;
#if defined(ADABLOCK_REGISTER_BYTES) || !(defined(__SSE2__) || defined(__aarch64__))
  for (int i = 0; i < kRegisterWidth<Real>; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
#elif defined(__AVX512F__)
  if constexpr (single)
    return _mm512_maskz_sqrt_ps(0xffff, x);
  else
    return _mm512_maskz_sqrt_pd(0xff, x);
#elif defined(__AVX2__)
  if constexpr (single)
    return _mm256_sqrt_ps(x);
  else
    return _mm256_sqrt_pd(x);
#elif defined(__SSE2__)
  if constexpr (single)
    return _mm_sqrt_ps(x);
  else
    return _mm_sqrt_pd(x);
#else
  if constexpr (single)
    return vsqrtq_f32(x);
  else
    return vsqrtq_f64(x);
#endif
}

// The value, or each of a vector's, with all bits cleared but those of the mask.
template <class Value, class Word>
ADABLOCK_INLINE Value masked(Value value, Word mask) {
  typename VectorOf<Word, sizeof(Value)>::Type bits;
  std::memcpy(&bits, &value, sizeof(Value));
  bits &= mask;
  std::memcpy(&value, &bits, sizeof(Value));
  return value;
}

// A register whose piece k is read from `address(k)`.
template <class Real, class Address>
ADABLOCK_INLINE Register<Real> load_pieces(Address address) {
#if defined(__AVX2__) && !defined(ADABLOCK_REGISTER_BYTES)
  const auto piece = [&](int k) { return _mm_loadu_ps(reinterpret_cast<const float*>(address(k))); };
#if defined(__AVX512F__)
  const __m512 half = _mm512_insertf32x4(_mm512_castps128_ps512(piece(0)), piece(1), 1);
  return Register<Real>(_mm512_insertf32x4(_mm512_insertf32x4(half, piece(2), 2), piece(3), 3));
#else
  return Register<Real>(_mm256_insertf128_ps(_mm256_castps128_ps256(piece(0)), piece(1), 1));
#endif
#else
  Register<Real> result;
  for (int k = 0; k < kPieces; ++k) std::memcpy(reinterpret_cast<char*>(&result) + 16 * k, address(k), 16);
  return result;
#endif
}

// Within each piece, interleaves the first or the second halves of a and b. With
// four floats in a piece, half 0 is (a0, b0, a1, b1) and half 1 is (a2, b2, a3, b3).
template <class Real, int kHalf, int... kLanes>
ADABLOCK_INLINE Register<Real> interleave(Register<Real> a, Register<Real> b, std::integer_sequence<int, kLanes...>) {
  constexpr int n = kPieceWidth<Real>;
  constexpr auto source = [](int i) { return i / n * n + kHalf * n / 2 + i % n / 2 + i % 2 * kRegisterWidth<Real>; };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits<Real>{source(kLanes)...});
#endif
}

// Transposes the square that each piece of these registers forms.
template <class Real>
ADABLOCK_INLINE void transpose_pieces(Register<Real> (&rows)[kPieceWidth<Real>]) {
  constexpr auto lanes = std::make_integer_sequence<int, kRegisterWidth<Real>>{};
  const auto low = [&](auto a, auto b) { return interleave<Real, 0>(a, b, lanes); };
  const auto high = [&](auto a, auto b) { return interleave<Real, 1>(a, b, lanes); };
  if constexpr (kPieceWidth<Real> == 2) {
    const auto a = rows[0], b = rows[1];
    rows[0] = low(a, b), rows[1] = high(a, b);
  } else {
    const auto ac_low = low(rows[0], rows[2]), ac_high = high(rows[0], rows[2]);
    const auto bd_low = low(rows[1], rows[3]), bd_high = high(rows[1], rows[3]);
    rows[0] = low(ac_low, bd_low), rows[1] = high(ac_low, bd_low);
    rows[2] = low(ac_high, bd_high), rows[3] = high(ac_high, bd_high);
  }
}

}  // namespace
}  // namespace adablock

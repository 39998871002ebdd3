// One call of the solver: its buffers, and where each block lies in them.
#pragma once

#include <cstdint>

// Everything marked so is inlined into its kernel. That keeps arrays in a GPU
// thread's registers, and leaves no AVX copy of a function for the linker to
// hand to the baseline kernel. The second macro unrolls a loop of up to 4 turns.
#ifdef __CUDACC__
#define ADABLOCK_INLINE __host__ __device__ __forceinline__
#define ADABLOCK_UNROLL_FEW _Pragma("unroll")
#else
#define ADABLOCK_INLINE inline __attribute__((always_inline))
#define ADABLOCK_UNROLL_FEW _Pragma("GCC unroll 4")
#endif

namespace adablock {

inline constexpr int kMaxSize = 128;

// The result is clip((sqrt(scale V) + eps I)^-1, lower, upper) m.
template <class Real>
struct Scalars {
  Real scale, eps, lower, upper;
  Real reach;  // As in algorithm/guard.h.
  Real kept;   // V's correlations are multiplied by this.
};

enum class Method { kResolvents, kSpectrum };

// Arrays are [outer, run, inner]. Blocks are `size` consecutive coordinates along `run`.
struct Geometry {
  int64_t outer, run, inner;
  int size;
};

// The codes of algorithm/encoding.h: signed integers of 1 or 2 `bytes`, in an array with a last axis of `slots`.
struct Codes {
  void* data;
  int bytes, slots;

  ADABLOCK_INLINE int levels() const { return bytes == 1 ? 128 : 32768; }
};

// A solve. `moment` has a last axis of `slots`. Beside codes, it holds only V's diagonal.
template <class Real>
struct Problem : Geometry {
  const Real* moment;
  const Real* direction;
  const Real* peaks;  // Null, like new_peaks, unless AMSGrad is on.
  const Scalars<Real>* scalars;
  Real* result;
  Real* new_peaks;
  int slots;
  Method method;
  Codes codes;  // Its data is null if V is in floats.
};

// V becomes decay V + weight g g^T.
template <class Real>
struct Rates {
  Real decay, weight;
  Real carry;      // 1, or 0 to drop V's old correlations.
  Real dither;     // For V in floats, as in algorithm/products.h.
  Real measuring;  // As in algorithm/newcomers.h.
};

// That update, of a V in floats, in place. `moment` has a last axis of `slots()`.
template <class Real>
struct FloatAccumulation : Geometry {
  Real* moment;
  const Real* gradient;
  const Rates<Real>* rates;
  int64_t members = 1;  // Under vmap, `outer` holds so many leaves, each with its own rates.

  ADABLOCK_INLINE int slots() const { return size / 2 + 1; }
};

// The same, of a V in codes.
template <class Real>
struct CodeAccumulation : Geometry {
  Real* variance;
  Codes codes;
  const Real* gradient;
  const uint32_t* seeds;
  const Rates<Real>* rates;
};

// A number to divide by many times, with a product and a shift. A GPU has no instruction that divides integers.
class Divisor {
 public:
  // The inverse is rounded up, and has enough bits that no quotient of a number under 2^63 is wrong.
  ADABLOCK_INLINE explicit Divisor(int64_t value) : value_(value) {
    while (uint64_t{1} << shift_ < static_cast<uint64_t>(value)) ++shift_;
    if (value) inverse_ = static_cast<uint64_t>(((Wide{1} << (63 + shift_)) + value - 1) / value);
  }

  ADABLOCK_INLINE int64_t value() const { return value_; }
  ADABLOCK_INLINE int64_t into(uint64_t number) const {
    return static_cast<uint64_t>(Wide{2 * number} * inverse_ >> 64) >> shift_;
  }

 private:
  using Wide = unsigned __int128;
  int64_t value_;
  uint64_t inverse_ = 0;
  int shift_ = 0;
};

// The blocks of one size: the whole ones, or the shorter last one of each run.
struct Segment {
  int size;
  int64_t start, count;
  Divisor per_run, inner;
};

ADABLOCK_INLINE Segment whole_blocks(const Geometry& p) {
  const int64_t per_run = p.run / p.size;
  return {p.size, 0, p.outer * per_run * p.inner, Divisor(per_run), Divisor(p.inner)};
}

ADABLOCK_INLINE Segment short_blocks(const Geometry& p) {
  const int size = static_cast<int>(p.run % p.size);
  return {size, p.run - size, size == 0 ? 0 : p.outer * p.inner, Divisor(1), Divisor(p.inner)};
}

// The index of a block's first coordinate. Coordinate i is `i * inner` further.
ADABLOCK_INLINE int64_t origin(const Geometry& p, const Segment& s, int64_t block) {
  const int64_t strip = s.inner.into(block), run = s.per_run.into(strip);
  const int64_t row = run * p.run + s.start + (strip - run * s.per_run.value()) * s.size;
  return (row - strip) * p.inner + block;
}

// Where row n starts in a lower triangle that lies row after row.
ADABLOCK_INLINE constexpr int triangle(int n) { return n * (n + 1) / 2; }

// Slot k of coordinate i holds V[i, (i + k) mod n]. So many of its slots, over all i, cover V once.
ADABLOCK_INLINE constexpr int slots_needed(int n, int i) { return 2 * i < n ? n / 2 + 1 : (n + 1) / 2; }

// Where that slot belongs in the lower triangle.
ADABLOCK_INLINE constexpr int place_of_slot(int n, int i, int k) {
  return i + k < n ? triangle(i + k) + i : triangle(i) + i + k - n;
}

}  // namespace adablock

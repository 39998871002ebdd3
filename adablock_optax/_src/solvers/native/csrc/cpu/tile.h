// Moves a tile of blocks between the stored layout and SIMD lanes.
#pragma once

#include "cpu/lanes.h"

namespace adablock {
namespace {  // This file is compiled once for each instruction set.

template <class Lane>
class Tile {
  using Real = typename Lane::Real;

 public:
  // The blocks from `first` on. Lanes past `end` repeat the last block.
  ADABLOCK_INLINE Tile(const Geometry& p, const Segment& segment, int64_t first, int64_t end) : p_(p) {
    int64_t at = origin(p, segment, first), column = first % p.inner;
    side_by_side_ = column + Lane::kWidth <= p.inner && first + Lane::kWidth <= end;
    for (int lane = 0; lane < Lane::kWidth; ++lane) {
      origins_[lane] = at;
      if (first + lane + 1 >= end) continue;
      if (++column < p.inner) {
        ++at;
      } else {
        column = 0;
        at = origin(p, segment, first + lane + 1);
      }
    }
  }

  // Where a lane's block starts, and whether each lane's starts right after the one before.
  ADABLOCK_INLINE int64_t origin_of(int lane) const { return origins_[lane]; }
  ADABLOCK_INLINE bool side_by_side() const { return side_by_side_; }

  // `Value` is Real, or uint32_t for seeds.
  template <class Value, class Pack>
  ADABLOCK_INLINE void load(const Value* from, int n, Pack* to) const {
    for (int i = 0; i < n; ++i, from += p_.inner) {
      if (side_by_side_) {
#pragma GCC unroll 4
        for (int k = 0; k < Lane::kParts; ++k) {
          typename Pack::Part part;
          std::memcpy(&part, from + origins_[0] + k * kRegisterWidth<Real>, sizeof(part));
          to[i].part[k] = part;
        }
      } else {
        for (int lane = 0; lane < Lane::kWidth; ++lane) to[i].values()[lane] = from[origins_[lane]];
      }
    }
  }

  ADABLOCK_INLINE void store(Lane* from, int n, Real* to) const {
    for (int i = 0; i < n; ++i, to += p_.inner) {
      if (side_by_side_) {
        std::memcpy(to + origins_[0], from[i].values(), sizeof(Lane));
      } else {
        for (int lane = 0; lane < Lane::kWidth; ++lane) to[origins_[lane]] = from[i].values()[lane];
      }
    }
  }

  // Unpacks V into its lower triangle.
  ADABLOCK_INLINE void load_moment(const Problem<Real>& p, int n, Lane* to) const {
    constexpr int kStep = kPieceWidth<Real>;
    int64_t offsets[Lane::kWidth];
    for (int lane = 0; lane < Lane::kWidth; ++lane) offsets[lane] = origins_[lane] * p.slots;
    for (int i = 0; i < n; ++i) {
      const Real* const row = p.moment + i * p.inner * p.slots;
      const int slots = slots_needed(n, i);
      if (slots >= kStep) {  // The last step may overlap the one before.
        for (int k = 0; k < slots; k += kStep) {
          load_slots(row, offsets, n, i, k + kStep <= slots ? k : slots - kStep, to);
        }
        continue;
      }
      for (int k = 0; k < slots; ++k) {
        Real* const entry = to[place_of_slot(n, i, k)].values();
        for (int lane = 0; lane < Lane::kWidth; ++lane) entry[lane] = row[offsets[lane] + k];
      }
    }
  }

 private:
  // A piece's worth of coordinate i's slots, from `first` on. In memory a block's
  // slots are adjacent, and in a register one slot of adjacent blocks is: a transpose.
  static ADABLOCK_INLINE void load_slots(const Real* row, const int64_t* offsets, int n, int i, int first, Lane* to) {
    constexpr int kStep = kPieceWidth<Real>;
#pragma GCC unroll 4
    for (int k = 0; k < Lane::kParts; ++k) {
      const int64_t* const own = offsets + k * kRegisterWidth<Real>;
      typename Lane::Part square[kStep];
#pragma GCC unroll 4
      for (int j = 0; j < kStep; ++j) {
        square[j] = load_pieces<Real>([&](int piece) { return row + first + own[piece * kStep + j]; });
      }
      transpose_pieces<Real>(square);
#pragma GCC unroll 4
      for (int j = 0; j < kStep; ++j) to[place_of_slot(n, i, first + j)].part[k] = square[j];
    }
  }

  const Geometry p_;
  int64_t origins_[Lane::kWidth];
  bool side_by_side_;
};

// Where the i-th share of a tile that starts at `at` lies, or -1 past the leaf's end. A share is coordinate i
// of the tile's blocks when they lie side by side, and else a piece of the one stretch that they cover.
ADABLOCK_INLINE int64_t share_of_tile(const Geometry& p, int64_t at, int width, int i) {
  at += i * (p.inner < width ? width : p.inner);
  return at + width > p.outer * p.run * p.inner ? -1 : at;
}

// Prefetches `width` coordinates from `at` on, of an array that has so many `bytes` a coordinate.
template <int kForWriting = 0>
ADABLOCK_INLINE void prefetch(const void* array, int bytes, int64_t at, int width) {
  constexpr int kLine = 64;
  const char* const first = static_cast<const char*>(array) + at * bytes;
  for (int k = 0; k < width * bytes; k += kLine) __builtin_prefetch(first + k, kForWriting, 2);
}

template <class Real>
ADABLOCK_INLINE void prefetch(const Problem<Real>& p, int64_t at, int width, int i) {
  if ((at = share_of_tile(p, at, width, i)) < 0) return;
  prefetch(p.moment, sizeof(Real) * p.slots, at, width);
  prefetch(p.direction, sizeof(Real), at, width);
  prefetch<1>(p.result, sizeof(Real), at, width);
  if (p.codes.data) prefetch(p.codes.data, p.codes.bytes * p.codes.slots, at, width);
}

template <class Real>
ADABLOCK_INLINE void prefetch(const CodeAccumulation<Real>& p, int64_t at, int width, int i) {
  if ((at = share_of_tile(p, at, width, i)) < 0) return;
  prefetch<1>(p.variance, sizeof(Real), at, width);
  prefetch<1>(p.codes.data, p.codes.bytes * p.codes.slots, at, width);
  prefetch(p.gradient, sizeof(Real), at, width);
  prefetch(p.seeds, sizeof(uint32_t), at, width);
}

}  // namespace
}  // namespace adablock

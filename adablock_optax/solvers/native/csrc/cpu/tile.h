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
  ADABLOCK_INLINE Tile(const Problem<Real>& p, const Segment& segment, int64_t first, int64_t end) : p_(p) {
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

  ADABLOCK_INLINE void load(const Real* from, int n, Lane* to) const {
    for (int i = 0; i < n; ++i, from += p_.inner) {
      if (side_by_side_) {
        to[i] = Lane::each([&](int k) {
          typename Lane::Part part;
          std::memcpy(&part, from + origins_[0] + k * kRegisterWidth<Real>, sizeof(part));
          return part;
        });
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
  ADABLOCK_INLINE void load_moment(int n, Lane* to) const {
    constexpr int kStep = kPieceWidth<Real>;
    int64_t offsets[Lane::kWidth];
    for (int lane = 0; lane < Lane::kWidth; ++lane) offsets[lane] = origins_[lane] * p_.slots;
    for (int i = 0; i < n; ++i) {
      const Real* const row = p_.moment + i * p_.inner * p_.slots;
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

  const Problem<Real>& p_;
  int64_t origins_[Lane::kWidth];
  bool side_by_side_;
};

// The i-th share of a tile that starts at `at`: coordinate i of its blocks when
// they lie side by side, and else a piece of the one stretch that they cover.
template <class Real>
ADABLOCK_INLINE void prefetch(const Problem<Real>& p, int64_t at, int width, int i) {
  constexpr int kLine = 64 / sizeof(Real);
  at += i * (p.inner < width ? width : p.inner);
  if (at + width > p.outer * p.run * p.inner) return;
  for (int k = 0; k < width * p.slots; k += kLine) __builtin_prefetch(p.moment + at * p.slots + k, 0, 2);
  for (int k = 0; k < width; k += kLine) {
    __builtin_prefetch(p.direction + at + k, 0, 2);
    __builtin_prefetch(p.result + at + k, 1, 2);
  }
}

}  // namespace
}  // namespace adablock

// Copies blocks to rings, which go on past a block's end with its start again. A block of 4, with 3 slots, has the ring
//
//   g0 g1 g2 g3 g0 g1
//
// The partners of coordinate i's slots are then the 3 entries from i on, side by side as the slots are.
#pragma once

#include "cpu/registers.h"

namespace adablock {
namespace {  // This file is compiled once for each instruction set.

// Some blocks of n that are evenly spaced. Coordinate i of block c is at `i * row + c * step`.
struct Strip {
  int64_t row;
  int step, blocks, n;
};

// The room that a ring takes: whole pieces of registers.
template <class Real>
ADABLOCK_INLINE int ring_length(int n, int slots) {
  return (n + slots - 2) / kPieceWidth<Real> * kPieceWidth<Real> + kPieceWidth<Real>;
}

// Fills the rings of a register's worth of blocks that lie side by side. That is a transpose.
template <class Real>
ADABLOCK_INLINE void fill_by_transposing(const Real* from, const Strip& strip, int length, Real* rings) {
  constexpr int kStep = kPieceWidth<Real>;
  for (int place = 0, i = 0; place < length; place += kStep) {
    Register<Real> square[kStep];
#pragma GCC unroll 4
    for (int j = 0; j < kStep; ++j) {
      Register<Real> row;
      std::memcpy(&row, from + i * strip.row, sizeof(row));
      square[j] = row;
      if (++i == strip.n) i = 0;
    }
    transpose_pieces<Real>(square);
#pragma GCC unroll 4
    for (int j = 0; j < kStep; ++j) {
#pragma GCC unroll 4
      for (int piece = 0; piece < kPieces; ++piece) {
        std::memcpy(rings + (piece * kStep + j) * length + place, reinterpret_cast<char*>(square + j) + 16 * piece, 16);
      }
    }
  }
}

// Ring c starts at `c * length`.
template <class Real>
void fill_rings(const Real* from, const Strip& strip, int length, Real* rings) {
  int first = 0;
  for (; strip.step == 1 && first + kRegisterWidth<Real> <= strip.blocks; first += kRegisterWidth<Real>) {
    fill_by_transposing(from + first, strip, length, rings + first * length);
  }
  for (; strip.row == 1 && strip.n % kPieceWidth<Real> == 0 && first < strip.blocks; ++first) {  // They lie end to end.
    for (int place = 0, i = 0; place < length; place += kPieceWidth<Real>) {
      std::memcpy(rings + first * length + place, from + first * strip.step + i, 16);
      if ((i += kPieceWidth<Real>) == strip.n) i = 0;
    }
  }
  if (first == strip.blocks) return;
  for (int place = 0, i = 0; place < length; ++place) {
    const Real* const row = from + i * strip.row;
#pragma GCC unroll 4
    for (int c = first; c < strip.blocks; ++c) rings[c * length + place] = row[c * strip.step];
    if (++i == strip.n) i = 0;
  }
}

}  // namespace
}  // namespace adablock

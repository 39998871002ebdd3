// Moves a tile's codes between the stored layout and SIMD lanes, and turns them into V.
#pragma once

#include "algorithm/encoding.h"
#include "cpu/tile.h"

namespace adablock {
namespace {  // This file is compiled once for each instruction set.

// Codes move in chunks of up to 8 bytes a lane, which all belong to one coordinate.
// With blocks of 16 in 8 bits, chunk c is coordinate c's 8 slots: the block's codes 8c to 8c + 7.
template <class Code, class Lane>
class CodeMover {
  using Real = typename Lane::Real;
  using Word = Alongside<uint32_t, Real>;
  using Signed = Alongside<int32_t, Real>;
  using Chunk = Alongside<uint64_t, Real>;
  static constexpr int kBits = 8 * sizeof(Code), kInWord = 32 / kBits, kInChunk = 2 * kInWord;

 public:
  ADABLOCK_INLINE CodeMover(const Tile<Lane>& tile, const Geometry& p, const Codes& codes, int n)
      : tile_(tile), codes_(static_cast<Code*>(codes.data)), slots_(codes.slots), inner_(p.inner), n_(n) {}

  ADABLOCK_INLINE void load(Lane* to) const {
    for_each_chunk([&](Code * stored, int width, int first, int used) __attribute__((always_inline)) {
      if (used <= 0) return;
      Chunk chunks[Lane::kParts];
      if (width < kInChunk) std::memset(chunks, 0, sizeof(chunks));
      copy(chunks, stored, width, [](void* own, const void* other, int bytes) { std::memcpy(own, other, bytes); });
#pragma GCC unroll 4
      for (int r = 0; r < Lane::kParts; ++r) {
        const Word words[] = {__builtin_convertvector(chunks[r], Word), __builtin_convertvector(chunks[r] >> 32, Word)};
#pragma GCC unroll 8
        for (int j = 0; j < kInChunk; ++j) {
          const Signed code = Signed(words[j / kInWord] << (32 - kBits - j % kInWord * kBits)) >> (32 - kBits);
          if (j < used) to[first + j].part[r] = __builtin_convertvector(code, typename Lane::Part);
        }
      }
    });
  }

  ADABLOCK_INLINE void store(const Lane* from) const {
    for_each_chunk([&](Code * stored, int width, int first, int used) __attribute__((always_inline)) {
      Chunk chunks[Lane::kParts];
#pragma GCC unroll 4
      for (int r = 0; r < Lane::kParts; ++r) {
        Word words[2] = {};
#pragma GCC unroll 8
        for (int j = 0; j < kInChunk; ++j) {
          if (j >= used) continue;
          const Word code = Word(__builtin_convertvector(from[first + j].part[r], Signed));
          words[j / kInWord] |= (code & ((1u << kBits) - 1)) << (j % kInWord * kBits);
        }
        chunks[r] = __builtin_convertvector(words[0], Chunk) | __builtin_convertvector(words[1], Chunk) << 32;
      }
      copy(chunks, stored, width, [](const void* own, void* other, int bytes) { std::memcpy(other, own, bytes); });
    });
  }

 private:
  // Calls `function(stored, width, first, used)`. Of its `width` slots, `used` hold codes from number `first` on.
  template <class Function>
  ADABLOCK_INLINE void for_each_chunk(Function function) const {
    for (int i = 0; i < n_; ++i) {
      for (int slot = 0; slot < slots_; slot += kInChunk) {
        const int width = slots_ - slot < kInChunk ? slots_ - slot : kInChunk;
        const int first = i * slots_ + slot, left = triangle(n_ - 1) - first;
        function(codes_ + i * inner_ * slots_ + slot, width, first, left < width ? left : width);
      }
    }
  }

  // Calls `move(in chunks, in the array, bytes)` with constant lengths, which compile to single instructions.
  template <class Move>
  ADABLOCK_INLINE void copy(Chunk* chunks, Code* stored, int width, Move move) const {
    char* const own = reinterpret_cast<char*>(chunks);
    const int64_t slots = slots_;  // A member would be read again after every write through a pointer to char.
    const bool in_one_stretch = slots_ == kInChunk && tile_.side_by_side();
    if (in_one_stretch) return move(own, stored + tile_.origin_of(0) * slots_, 8 * Lane::kWidth);
    int done = 0;
#pragma GCC unroll 4
    for (int piece = kInChunk; piece > 0; piece /= 2) {
      if (!(width & piece)) continue;
      const int at = done * sizeof(Code), bytes = piece * sizeof(Code);
      if (tile_.side_by_side()) {
        Code* in_array = stored + tile_.origin_of(0) * slots_ + done;
#pragma GCC unroll 8
        for (int lane = 0; lane < Lane::kWidth; ++lane, in_array += slots) {
          move(own + 8 * lane + at, in_array, bytes);
        }
      } else {
        for (int lane = 0; lane < Lane::kWidth; ++lane) {
          move(own + 8 * lane + at, stored + tile_.origin_of(lane) * slots + done, bytes);
        }
      }
      done += piece;
    }
  }

  const Tile<Lane>& tile_;
  Code* const codes_;
  const int slots_;
  const int64_t inner_;
  const int n_;
};

// The blocks' triangle(n - 1) codes, in their order.
template <class Lane>
void load_codes(const Tile<Lane>& tile, const Geometry& p, const Codes& codes, int n, Lane* to) {
  if (codes.bytes == 1) return CodeMover<int8_t, Lane>(tile, p, codes, n).load(to);
  CodeMover<int16_t, Lane>(tile, p, codes, n).load(to);
}

template <class Lane>
void store_codes(const Tile<Lane>& tile, const Geometry& p, const Codes& codes, int n, const Lane* from) {
  if (codes.bytes == 1) return CodeMover<int8_t, Lane>(tile, p, codes, n).store(from);
  CodeMover<int16_t, Lane>(tile, p, codes, n).store(from);
}

// Replaces rows `top` to `top + kRows - 1` of a factor by their products with the rows above and among them,
// scaled. `top` is even. Columns go in pairs from the right, so that each entry read is used twice.
template <int kRows, class Lane>
ADABLOCK_INLINE void multiply_rows(Lane* matrix, int top, const Lane* scales) {
  Lane* const rows[] = {matrix + triangle(top), matrix + triangle(top + kRows - 1)};
  if constexpr (kRows == 2) {
    Lane sum = 0;
    for (int k = 0; k <= top; ++k) sum = sum + rows[0][k] * rows[1][k];
    rows[1][top] = sum * scales[top] * scales[top + 1];
  }
  for (int j = top - 2; j >= 0; j -= 2) {
    const Lane *const left = matrix + triangle(j), *const right = matrix + triangle(j + 1);
    Lane with_left[kRows], with_right[kRows];
    ADABLOCK_UNROLL_FEW
    for (int r = 0; r < kRows; ++r) with_left[r] = 0, with_right[r] = rows[r][j + 1] * right[j + 1];
    for (int k = 0; k <= j; ++k) {
      const Lane in_left = left[k], in_right = right[k];
      ADABLOCK_UNROLL_FEW
      for (int r = 0; r < kRows; ++r) {
        const Lane entry = rows[r][k];
        with_left[r] = with_left[r] + entry * in_left;
        with_right[r] = with_right[r] + entry * in_right;
      }
    }
    ADABLOCK_UNROLL_FEW
    for (int r = 0; r < kRows; ++r) {
      rows[r][j] = with_left[r] * scales[j] * scales[top + r];
      rows[r][j + 1] = with_right[r] * scales[j + 1] * scales[top + r];
    }
  }
}

// Fills the workspace's lower triangle with the V that the codes give.
template <class Work, class Real, class Lane>
void load_coded_moment(const Tile<Lane>& tile, const Problem<Real>& p, const Work& work) {
  const int n = work.size;
  Lane *const matrix = work.row(0), *const scales = work.scratch(0);
  Lane* const codes = matrix + n;  // At the triangle's end, where no row is overwritten before it is read.
  load_codes(tile, p, p.codes, n, codes);
  tile.load(p.moment, n, work.variance());
  for (int i = 0; i < n; ++i) {
    const Lane square = decode_row(codes + triangle(i - 1), i, Real(p.codes.levels()), work.row(i));
    scales[i] = sqrt(p.scalars->kept * work.variance()[i] / square);
  }
  if (n % 2) multiply_rows<1>(matrix, n - 1, scales);
  for (int top = n / 2 * 2 - 2; top >= 0; top -= 2) multiply_rows<2>(matrix, top, scales);
  for (int i = 0; i < n; ++i) work.row(i)[i] = work.variance()[i];
}

}  // namespace
}  // namespace adablock

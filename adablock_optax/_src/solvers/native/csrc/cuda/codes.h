// V in codes, on a GPU: reading it for a solve, and the kernel that adds a gradient to it.
#pragma once

#include "cuda/householder.h"
#include "cuda/tile.h"
// After the operations on a float lane.
#include "algorithm/encoding.h"

namespace adablock {

// Codes move in words of 4 bytes if each coordinate has whole words and no more than it needs, and otherwise in bytes.
struct MovedCodes : Codes {
  bool in_words;
  Divisor width;  // The words or bytes that a coordinate has.

  MovedCodes(const Codes& codes, int size)
      : Codes(codes),
        in_words((slots * bytes | reinterpret_cast<uintptr_t>(data)) % 4 == 0 && slots == size / 2),
        width(slots * bytes / (in_words ? 4 : 1)) {}
};

// A tile's V, in shared memory. Each block's codes lie row after row.
template <class Team>
struct CodedMoment {
  static constexpr int G = Team::kMembers, R = Team::kRows;
  using Layout = MovedCodes;

  uint32_t words[Team::kBlocks][Team::kSize * Team::kSize / 4 + 1];
  typename Team::template Vectors<> variances;

  // Calls `move(in shared memory, in global memory)` on each word or byte. Any slots that do not fit are unused.
  template <class Move>
  ADABLOCK_DEVICE void for_each_unit(const Tile<Team>& tile, const MovedCodes& codes, Move move) {
    const unsigned width = codes.width.value();
    const auto word = [&](int block, int i, int k, uint32_t& far) { move(words[block][i * width + k], far); };
    const auto byte = [&](int block, int i, int k, uint8_t& far) {
      if (i * width + k < sizeof(words[0])) move(reinterpret_cast<uint8_t*>(words[block])[i * width + k], far);
    };
    if (codes.in_words) return tile.for_each_entry(static_cast<uint32_t*>(codes.data), width, codes.width, word);
    tile.template for_each_entry<false>(static_cast<uint8_t*>(codes.data), width, codes.width, byte);
  }

  ADABLOCK_DEVICE void fetch(const Tile<Team>& tile, const float* diagonal, const MovedCodes& codes) {
    for_each_unit(tile, codes, [](auto& near, const auto& far) { request(near, far); });
    tile.fetch(diagonal, variances);
  }

  ADABLOCK_DEVICE float variance(int i) const { return variances[Team::block()][i]; }

  // The codes of row i, in this team's block.
  template <class Code>
  ADABLOCK_DEVICE Code* row(int i) {
    return reinterpret_cast<Code*>(words[Team::block()]) + i * (i - 1u) / 2;
  }

  // V = F F^T, as a sum over F's columns. F's rows are scaled at the end, once their lengths are known.
  ADABLOCK_DEVICE void unpack(Triangle<Team>& a, const float (&variance)[R], const Codes& codes) {
    Decoder<float, float> decoders[R];
    float column[R], scales[R];
    a.for_each([](float& entry, int, int, int) { entry = 0; });
    each_constant(std::make_integer_sequence<int, R>{}, [&](auto square) {
      constexpr int q = decltype(square)::kValue;
#pragma unroll 1
      for (int k = q * G; k < (q + 1) * G; ++k) {
        each<R - q>([&](int below) {
          const int r = q + below, i = Team::coordinate(r);
          const float code = codes.bytes == 1 ? row<int8_t>(i)[k] : row<int16_t>(i)[k];
          column[r] = below > 0 || i > k ? decoders[r].next(code, codes.levels()) : i == k ? decoders[r].largest : 0;
        });
        a.template for_each_with<q>(column, [&](float& x, int r, int, int, float other) { x += column[r] * other; });
      }
    });
    each<R>([&](int r) { scales[r] = sqrt(variance[r] / a.at[r][r][0]); });
    a.scale(scales);
  }
};

template <class Team>
__global__ void __launch_bounds__(kWarp)
    accumulate_codes(const CodeAccumulation<float> p, const Segment segment, const MovedCodes moved) {
  constexpr int G = Team::kMembers;
  __shared__ CodedMoment<Team> moment;
  __shared__ typename Team::template Vectors<> gradients, cosines, sines;
  __shared__ typename Team::template Vectors<uint32_t> seeds;
  __shared__ float rows[kWarp][Team::kSize + 1];
  const Tile<Team> tile(p, segment, int64_t{blockIdx.x} * Team::kBlocks);
  moment.fetch(tile, p.variance, moved);
  tile.fetch(p.gradient, gradients);
  tile.fetch(p.seeds, seeds);
  const Rates<float> rates = *p.rates;
  const int block = Team::block();
  float *const row = rows[Team::lane()], *const cosine = cosines[block], *const sine = sines[block];
  tile.wait();

  // Each member takes one of G rows. For its last few columns it waits for the rotations of the members before it.
  const auto add_to_rows = [&](auto code_type, int r) {
    if (r * G >= tile.size) return;
    const int i = Team::coordinate(r);
    const float levels = 1 << (8 * sizeof(code_type) - 1);
    auto* const codes = moment.template row<decltype(code_type)>(i);
    Decoder<float, float> decoder;
    for (int k = 0; k < i; ++k) row[k] = decoder.next(rates.carry * codes[k], levels);
    RowUpdate<float, float> update(moment.variance(i), gradients[block][i], decoder.squared_length(), rates);
    Encoder<float, float, uint32_t> encoder{0, seeds[block][i]};
    for (int k = 0; k < r * G; ++k) row[k] = update.turned(row[k], cosine[k], sine[k]);
#pragma unroll 1
    for (int k = r * G; k < (r + 1) * G; ++k) {
      if (k == i) encoder.largest = update.diagonal(decoder.largest, cosine[k], sine[k]);
      Team::meet();
      if (k < i) row[k] = update.turned(row[k], cosine[k], sine[k]);
    }
    if (!tile.has(i)) return;
    for (int k = i - 1; k >= 0; --k) codes[k] = static_cast<int>(encoder.next(row[k], levels));
    moment.variances[block][i] = update.variance;
  };
  // Only the commonest codes are unrolled, since each such build takes seconds to compile.
  if (moved.bytes == 1) each<Team::kRows, G == 1>([&](int r) { add_to_rows(int8_t{}, r); });
  if (moved.bytes == 2) each<Team::kRows, false>([&](int r) { add_to_rows(int16_t{}, r); });
  __syncwarp();
  moment.for_each_unit(tile, moved, [](const auto& near, auto& far) { far = near; });
  tile.store(p.variance, moment.variances);
}

}  // namespace adablock

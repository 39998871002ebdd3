// V in floats, on a GPU: reading it for a solve, and the kernel that adds a gradient to it.
#pragma once

#include "cuda/householder.h"
#include "cuda/tile.h"
// After the operations on a float lane.
#include "algorithm/products.h"

namespace adablock {

// A tile's V, in shared memory.
template <class Team>
struct FloatMoment {
  static constexpr int kSize = Team::kSize, kSlots = kSize / 2 + 1, G = Team::kMembers;
  using Layout = int;  // The slots that a coordinate has in global memory.

  float slots[Team::kBlocks][(kSize + 1) * kSlots];

  // Lays V out as that of blocks of the team's size. Smaller ones are padded with zeros, and wrap around elsewhere.
  ADABLOCK_DEVICE void fetch(const Tile<Team>& tile, const float* moment, Layout stride) {
    const int n = tile.size;
    if (n == kSize) {
      return tile.for_each_entry(moment, stride, Fixed<kSlots>{}, [&](int block, int i, int k, const float& entry) {
        request(slots[block][i * kSlots + k], entry);
      });
    }
#pragma unroll 4
    for (int at = Team::member(); at < kSize * kSlots; at += G) slots[Team::block()][at] = 0;
    __syncwarp();
    tile.template for_each_entry<false>(moment, stride, Fixed<kSlots>{},
                                        [&](int block, int i, int k, const float& entry) {
                                          if (k < slots_needed(n, i))
                                            request(slots[block][place(i, i + k < n ? i + k : i + k - n)], entry);
                                        });
  }

  ADABLOCK_DEVICE float variance(int i) const { return slots[Team::block()][i * kSlots]; }

  ADABLOCK_DEVICE void unpack(Triangle<Team>& a, const float (&)[Team::kRows], Layout) const {
    const int t = Team::member();
    a.for_each([&](float& entry, int r, int q, int j) {
      entry = slots[Team::block()][q * G * kSlots + place((r - q) * G + t, t ^ j)];
    });
  }

  // Where V[i, j] is.
  static ADABLOCK_DEVICE int place(int i, int j) {
    const int low = i < j ? i : j, gap = i < j ? j - i : i - j;
    return gap <= kSize / 2 ? low * kSlots + gap : (low + gap) * kSlots + kSize - gap;
  }
};

// i mod n, with no division. One turn is enough, except in a short block.
ADABLOCK_DEVICE int wrapped(int i, int n) {
#pragma unroll 1
  while (i >= n) i -= n;
  return i;
}

// Drops or lowers the correlations of coordinates that are not trusted, if the warp has any. `moment` is the team's.
template <class Team, int kSlots>
ADABLOCK_DEVICE void repair(const Tile<Team>& tile, float (*moment)[kSlots], float if_rounded,
                            const Rates<float>& rates) {
  const auto trust = [&](int i) { return trust_in(moment[i][0], if_rounded, rates); };
  bool is_needed = false;
  each<Team::kRows>([&](int r) { is_needed |= tile.has(Team::coordinate(r)) & (trust(Team::coordinate(r)) != 1); });
  if (!__any_sync(kWholeWarp, is_needed)) return;
#pragma unroll 1
  for (int i = Team::member(); tile.has(i); i += Team::kMembers) {
#pragma unroll 1
    for (int k = 1; k < kSlots; ++k) moment[i][k] = trusted(moment[i][k], trust(i), trust(wrapped(i + k, tile.size)));
  }
  Team::meet();
}

// `per_member` is the number of blocks that share their rates.
template <class Team>
__global__ void __launch_bounds__(kWarp)
    accumulate_floats(const FloatAccumulation<float> p, const Segment segment, const Divisor per_member) {
  constexpr int kSlots = FloatMoment<Team>::kSlots;
  __shared__ float moments[Team::kBlocks][Team::kSize + 1][kSlots];
  __shared__ float rings[Team::kBlocks][(Team::kSize + kSlots) | 1];
  const int64_t first = int64_t{blockIdx.x} * Team::kBlocks;
  const Tile<Team> tile(p, segment, first);
  const int slots = p.slots();
  tile.for_each_entry(p.moment, slots, Fixed<kSlots>{},
                      [&](int block, int i, int k, const float& entry) { request(moments[block][i][k], entry); });
  tile.fetch(p.gradient, rings);
  const Rates<float> rates = p.rates[tile.has(0) ? per_member.into(first + Team::block()) : 0];
  tile.wait();

  // The gradient goes on past its end, so that slot k of coordinate i finds its partner at i + k.
  float(*const moment)[kSlots] = moments[Team::block()];
  float* const ring = rings[Team::block()];
#pragma unroll 1
  for (int i = Team::member(); i < kSlots - 1; i += Team::kMembers) ring[tile.size + i] = ring[wrapped(i, tile.size)];
  Team::meet();
  repair(tile, moment, trust_if_rounded<float>(p.size), rates);

  const auto add = [&](int r) {
    const int i = Team::coordinate(r);
    const float old = moment[i][0], weighted = rates.weight * ring[i];
    each<kSlots>([&](int k) { moment[i][k] = added(moment[i][k], weighted, ring[i + k], rates); });
    moment[i][0] = marked_as_sound<float>(old < 0 ? measured(old, ring[i], rates) : moment[i][0]);
  };
  if (rates.dither == 0) each<Team::kRows>(add);  // Only a sum has a dither, and an average should not pay for it.
  if (rates.dither != 0) each<Team::kRows, false>(add);
  __syncwarp();
  tile.for_each_entry(p.moment, slots, Fixed<kSlots>{},
                      [&](int block, int i, int k, float& entry) { entry = moments[block][i][k]; });
}

}  // namespace adablock

// The kernel that adds a gradient to V in floats, on a GPU.
//
// A group of threads takes a stretch of consecutive coordinates, whose slots are one piece of memory whichever
// axis the blocks run along. Each thread forms one coordinate's products, in shared memory. The group then adds
// them to that piece in the order of its addresses. So V is read and written once, and every access coalesces.
#pragma once

#include "cuda/team.h"

namespace adablock {

// The coordinates that a group takes, and its threads.
inline constexpr int kStretch = 128;

// Sets products[k] to weight g[i] g[(i + k) mod n], for the coordinate `at`, which is number i in a block of n.
template <int kMostSlots>
ADABLOCK_DEVICE void form_products(const FloatAccumulation<float>& p, int64_t at, float* products) {
  const int64_t position = at / p.inner % p.run;
  const int i = static_cast<int>(position % p.size);
  const int64_t rest_of_run = p.run - (position - i);
  const int n = rest_of_run < p.size ? static_cast<int>(rest_of_run) : p.size;
  const float* const block = p.gradient + (at - i * p.inner);
  const float own = p.rates->weight * p.gradient[at];
  int partner = i;
#pragma unroll
  for (int k = 0; k < kMostSlots; ++k) {
    if (k < p.slots()) products[k] = own * block[partner * p.inner];
    if (++partner == n) partner = 0;
  }
}

template <int kMostSlots>
__global__ void __launch_bounds__(kStretch) accumulate_floats_kernel(const FloatAccumulation<float> p) {
  __shared__ float products[kStretch * kMostSlots];
  const int thread = threadIdx.x;
  const int64_t first = int64_t{blockIdx.x} * kStretch, left = p.outer * p.run * p.inner - first;
  const int coordinates = left < kStretch ? static_cast<int>(left) : kStretch, entries = coordinates * p.slots();
  float* const moment = p.moment + first * p.slots();

  // V is asked for first, so that it is on its way while the products are formed.
  float old[kMostSlots];
#pragma unroll
  for (int turn = 0; turn < kMostSlots; ++turn) {
    const int entry = turn * kStretch + thread;
    old[turn] = entry < entries ? moment[entry] : 0;
  }
  if (thread < coordinates) form_products<kMostSlots>(p, first + thread, products + thread * p.slots());
  __syncthreads();

  const float decay = p.rates->decay;
#pragma unroll
  for (int turn = 0; turn < kMostSlots; ++turn) {
    const int entry = turn * kStretch + thread;
    if (entry < entries) moment[entry] = decay * old[turn] + products[entry];
  }
}

}  // namespace adablock

// Launches the kernels. Nothing here allocates or waits, so a CUDA graph can record them.
#pragma once

#include <algorithm>

#include "cuda/floats.h"
#include "cuda/kernel.h"

namespace adablock {

template <class Team>
int64_t count_tiles(int64_t blocks) {
  return (blocks + Team::kBlocks - 1) / Team::kBlocks;
}

inline cudaLaunchConfig_t grid_of(int64_t groups, int threads, cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(groups));
  config.blockDim = dim3(threads);
  config.stream = stream;
  return config;
}

// The floats of scratch for QL sweeps on so many blocks: a tape for each, up to a budget.
inline int64_t scratch_floats(int size, int64_t blocks) {
  constexpr int64_t kBudget = (int64_t{256} << 20) / sizeof(float);  // Enough to fill the largest cards.
  return with_team(size, [&](auto team) {
    using Team = decltype(team);
    return tape_floats<Team>(size) * std::min(count_tiles<Team>(blocks), kBudget / tape_floats<Team>(size));
  });
}

// Short blocks take the same kernel as the whole ones, so a leaf depends on one kernel only.
inline cudaError_t launch(const Problem<float>& p, float* scratch, int64_t scratch_size, cudaStream_t stream) {
  return with_team(p.size, [&](auto team) {
    using Team = decltype(team);
    const int64_t most_groups = p.method == Method::kSpectrum ? scratch_size / tape_floats<Team>(p.size) : INT32_MAX;
    for (const Segment& segment : {whole_blocks(p), short_blocks(p)}) {
      if (segment.count == 0) continue;
      const auto config = grid_of(std::min(count_tiles<Team>(segment.count), most_groups), Team::kThreads, stream);
      const cudaError_t status =
          cudaLaunchKernelEx(&config, solve_kernel<Team>, p, segment, quadrature<float>(), scratch);
      if (status != cudaSuccess) return status;
    }
    return cudaSuccess;
  });
}

inline cudaError_t launch(const FloatAccumulation<float>& p, cudaStream_t stream) {
  const int64_t coordinates = p.outer * p.run * p.inner;
  if (coordinates == 0) return cudaSuccess;
  const auto config = grid_of((coordinates + kStretch - 1) / kStretch, kStretch, stream);
  return with_team(p.size, [&](auto team) {
    return cudaLaunchKernelEx(&config, accumulate_floats_kernel<decltype(team)::kSize / 2 + 1>, p);
  });
}

inline cudaError_t launch(const CodeAccumulation<float>& p, cudaStream_t stream) {
  return with_team(p.size, [&](auto team) {
    for (const Segment& segment : {whole_blocks(p), short_blocks(p)}) {
      if (segment.count == 0) continue;
      const int64_t groups = (segment.count + kAccumulatingThreads - 1) / kAccumulatingThreads;
      const auto config = grid_of(groups, kAccumulatingThreads, stream);
      const cudaError_t status =
          cudaLaunchKernelEx(&config, accumulate_codes_kernel<decltype(team)::kSize>, p, segment);
      if (status != cudaSuccess) return status;
    }
    return cudaSuccess;
  });
}

}  // namespace adablock

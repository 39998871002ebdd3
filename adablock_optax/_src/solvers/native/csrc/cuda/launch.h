// Launches the kernels. Nothing here allocates or waits, so a CUDA graph can record them.
#pragma once

#include <algorithm>

#include "cuda/floats.h"
#include "cuda/kernel.h"

namespace adablock {

inline int64_t groups_for(int64_t blocks, int in_a_group) { return (blocks + in_a_group - 1) / in_a_group; }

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
    return tape_floats<Team>(size) * std::min(groups_for(blocks, Team::kBlocks), kBudget / tape_floats<Team>(size));
  });
}

// Short blocks take the same kernel as the whole ones, so a leaf depends on one kernel only.
template <class Launch>
cudaError_t launch_on_segments(const Geometry& p, Launch launch_on) {
  for (const Segment& segment : {whole_blocks(p), short_blocks(p)}) {
    const cudaError_t status = segment.count ? launch_on(segment) : cudaSuccess;
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

inline cudaError_t launch(const Problem<float>& p, float* scratch, int64_t scratch_size, cudaStream_t stream) {
  return with_team(p.size, [&](auto team) {
    using Team = decltype(team);
    const int64_t most_groups = p.method == Method::kSpectrum ? scratch_size / tape_floats<Team>(p.size) : INT32_MAX;
    return launch_on_segments(p, [&](const Segment& segment) {
      const int64_t groups = std::min(groups_for(segment.count, Team::kBlocks), most_groups);
      const auto config = grid_of(groups, Team::kThreads, stream);
      return cudaLaunchKernelEx(&config, solve_kernel<Team>, p, segment, quadrature<float>(), scratch);
    });
  });
}

inline cudaError_t launch(const FloatAccumulation<float>& p, cudaStream_t stream) {
  return with_team(p.size, [&](auto team) {
    return launch_on_segments(p, [&](const Segment& segment) {
      const int64_t groups = p.members * groups_for(segment.count / p.members, kStretch / segment.size);
      const auto config = grid_of(groups, kStretch, stream);
      return cudaLaunchKernelEx(&config, accumulate_floats_kernel<decltype(team)::kSize / 2 + 1>, p, segment);
    });
  });
}

inline cudaError_t launch(const CodeAccumulation<float>& p, cudaStream_t stream) {
  return with_team(p.size, [&](auto team) {
    return launch_on_segments(p, [&](const Segment& segment) {
      const auto config = grid_of(groups_for(segment.count, kAccumulatingThreads), kAccumulatingThreads, stream);
      return cudaLaunchKernelEx(&config, accumulate_codes_kernel<decltype(team)::kSize>, p, segment);
    });
  });
}

}  // namespace adablock

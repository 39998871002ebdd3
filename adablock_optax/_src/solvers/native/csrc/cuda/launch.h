// Launches the kernels. Nothing here allocates or waits, so a CUDA graph can record them.
#pragma once

#include <algorithm>

#include "cuda/codes.h"
#include "cuda/floats.h"
#include "cuda/solve.h"

namespace adablock {

// The floats of scratch for QL sweeps on so many blocks, up to a budget.
inline int64_t scratch_floats(int size, int64_t blocks) {
  constexpr int64_t kBudget = (int64_t{256} << 20) / sizeof(float);  // Enough to fill the largest cards.
  const int64_t for_a_block = Records::floats_for_a_block(size);
  return for_a_block * std::min(blocks, kBudget / for_a_block / kWarp * kWarp);
}

// Launches kernels in turn, until one fails.
struct Queue {
  cudaStream_t stream;
  cudaError_t status = cudaSuccess;

  template <class Kernel, class... Arguments>
  void run(Kernel kernel, int64_t blocks, int for_a_warp, const Arguments&... arguments) {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(static_cast<unsigned>((blocks + for_a_warp - 1) / for_a_warp));
    config.blockDim = dim3(kWarp);
    config.stream = stream;
    if (status == cudaSuccess) status = cudaLaunchKernelEx(&config, kernel, arguments...);
  }
};

// Calls `start(team, segment, queue)`. Short blocks take the same team as whole ones, so a leaf needs one size only.
template <class Start>
cudaError_t on_segments(const Geometry& p, cudaStream_t stream, Start start) {
  Queue queue{stream};
  for (const Segment& segment : {whole_blocks(p), short_blocks(p)}) {
    if (segment.count) with_team(p.size, [&](auto team) { start(team, segment, queue); });
  }
  return queue.status;
}

inline cudaError_t launch(const Problem<float>& p, float* scratch, int64_t scratch_size, cudaStream_t stream) {
  return on_segments(p, stream, [&](auto team, const Segment& whole, Queue& queue) {
    using Team = decltype(team);
    const auto solve = [&](const Segment& segment, const Records& records, Pass pass) {
      const auto run = [&](auto kernel, auto layout) {
        queue.run(kernel, segment.count - records.first, Team::kBlocks, p, segment, layout, records, pass,
                  quadrature<float>());
      };
      if (p.codes.data) return run(solve_blocks<Team, CodedMoment<Team>>, MovedCodes(p.codes, p.size));
      run(solve_blocks<Team, FloatMoment<Team>>, p.slots);
    };
    if (p.method == Method::kResolvents) return solve(whole, {}, Pass::kResolvents);

    // Sweeps take as many blocks at a time as the scratch holds.
    const int held = static_cast<int>(scratch_size / Records::floats_for_a_block(p.size));
    for (Records records{scratch, 0, held, p.size}; records.first < whole.count; records.first += held) {
      Segment part = whole;
      part.count = std::min(whole.count, records.first + held);
      solve(part, records, Pass::kBeforeSweeps);
      queue.run(sweep_blocks, part.count - records.first, swept_by_a_warp(part.size), p, part, records);
      solve(part, records, Pass::kAfterSweeps);
    }
  });
}

inline cudaError_t launch(const FloatAccumulation<float>& p, cudaStream_t stream) {
  return on_segments(p, stream, [&](auto team, const Segment& segment, Queue& queue) {
    queue.run(accumulate_floats<decltype(team)>, segment.count, team.kBlocks, p, segment,
              Divisor(segment.count / p.members));
  });
}

inline cudaError_t launch(const CodeAccumulation<float>& p, cudaStream_t stream) {
  return on_segments(p, stream, [&](auto team, const Segment& segment, Queue& queue) {
    queue.run(accumulate_codes<decltype(team)>, segment.count, team.kBlocks, p, segment, MovedCodes(p.codes, p.size));
  });
}

}  // namespace adablock

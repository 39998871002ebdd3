// V in codes, on a GPU: reading it for a solve, and the kernel that adds a gradient to it.
#pragma once

#include "cuda/team.h"
// After the operations on a float lane.
#include "algorithm/encoding.h"

namespace adablock {

// Walks through one block's codes in their order.
class CodeCursor {
 public:
  // At code number `first` of the block that starts at `origin`.
  ADABLOCK_DEVICE CodeCursor(const Geometry& p, const Codes& codes, int64_t origin, int first)
      : codes_(codes), stride_(p.inner * codes.slots), slot_(first % codes.slots) {
    coordinate_ = origin * codes.slots + first / codes.slots * stride_;
  }

  ADABLOCK_DEVICE float read() {
    const int64_t at = step();
    if (codes_.bytes == 1) return static_cast<const int8_t*>(codes_.data)[at];
    return static_cast<const int16_t*>(codes_.data)[at];
  }

  ADABLOCK_DEVICE void write(float code) {
    const int64_t at = step();
    if (codes_.bytes == 1) {
      static_cast<int8_t*>(codes_.data)[at] = static_cast<int8_t>(code);
    } else {
      static_cast<int16_t*>(codes_.data)[at] = static_cast<int16_t>(code);
    }
  }

 private:
  ADABLOCK_DEVICE int64_t step() {
    const int64_t at = coordinate_ + slot_;
    if (++slot_ == codes_.slots) slot_ = 0, coordinate_ += stride_;
    return at;
  }

  const Codes codes_;
  const int64_t stride_;
  int64_t coordinate_;
  int slot_;
};

// A team fills the lower triangle `matrix`, in shared memory, with its block's V. Each member does its own rows.
template <class Team>
ADABLOCK_DEVICE void load_coded_moment(const Problem<float>& p, int64_t origin, int n, float* matrix) {
#pragma unroll 1
  for (int i = Team::member(); i < n; i += Team::kMembers) {
    float* const row = matrix + triangle(i);
    CodeCursor cursor(p, p.codes, origin, triangle(i - 1));
    for (int k = 0; k < i; ++k) row[k] = cursor.read();
    const float square = decode_row(row, i, static_cast<float>(p.codes.levels()), row);
    const float scale = sqrt(p.scalars->kept * p.moment[origin + i * p.inner] / square);
    for (int k = 0; k <= i; ++k) row[k] *= scale;
  }
  // Column j of V replaces the factor's, which only row j and the columns right of it need.
#pragma unroll 1
  for (int j = n - 1; j >= 0; --j) {
    __syncwarp();
    const float* const upper = matrix + triangle(j);
#pragma unroll 1
    for (int i = Team::member(); i < n; i += Team::kMembers) {
      if (i <= j) continue;
      float *const row = matrix + triangle(i), sum = 0;
      for (int k = 0; k <= j; ++k) sum += row[k] * upper[k];
      row[j] = sum;
    }
  }
  __syncwarp();
#pragma unroll 1
  for (int i = Team::member(); i < n; i += Team::kMembers) matrix[triangle(i) + i] = p.moment[origin + i * p.inner];
}

inline constexpr int kAccumulatingThreads = 128;

// One thread takes one block, a row at a time, and so needs room for only three rows.
template <int kSize>
__global__ void __launch_bounds__(kAccumulatingThreads)
    accumulate_codes_kernel(const CodeAccumulation<float> p, const Segment segment) {
  const int64_t block = int64_t{blockIdx.x} * kAccumulatingThreads + threadIdx.x;
  if (block >= segment.count) return;
  float cosines[kSize], sines[kSize], row[kSize];
  const Accumulator<float, float> accumulator{*p.rates, static_cast<float>(p.codes.levels()), cosines, sines, row};
  int64_t at = origin(p, segment, block);
  CodeCursor reader(p, p.codes, at, 0), writer = reader;
#pragma unroll 1
  for (int i = 0; i < segment.size; ++i, at += p.inner) {
    for (int k = 0; k < i; ++k) row[k] = reader.read();
    p.variance[at] = accumulator.add(i, row, p.variance[at], p.gradient[at], p.seeds[at]);
    for (int k = 0; k < i; ++k) writer.write(row[k]);
  }
}

}  // namespace adablock

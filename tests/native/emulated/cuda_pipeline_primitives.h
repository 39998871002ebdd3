// CUDA's copies to shared memory that go on in the background. Here a copy spoils its target at once, and fills it only
// when its thread waits, so a kernel that reads too soon gets a wrong result.
#pragma once

#include <cuda_runtime.h>

#include <vector>

namespace emulation {

struct Copies {
  struct Copy {
    void* to;
    const void* from;
  };
  std::vector<Copy> asked;
  size_t committed = 0;
};

inline Copies copies[kWarp];

}  // namespace emulation

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  if (bytes != 4 || (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 4) std::abort();
  *static_cast<uint32_t*>(to) = 0xffffffff;
  emulation::copies[threadIdx.x].asked.push_back({to, from});
}

inline void __pipeline_commit() {
  emulation::Copies& own = emulation::copies[threadIdx.x];
  own.committed = own.asked.size();
}

inline void __pipeline_wait_prior(size_t may_be_pending) {
  emulation::Copies& own = emulation::copies[threadIdx.x];
  if (may_be_pending || own.committed != own.asked.size()) std::abort();
  for (const auto& copy : own.asked) *static_cast<uint32_t*>(copy.to) = *static_cast<const uint32_t*>(copy.from);
  own.asked.clear(), own.committed = 0;
}

// As much of CUDA as the solver uses, for the host. With this folder on the
// include path, a C++ compiler builds the CUDA sources just as they are.
//
// A group is one warp, and each of its threads is a fiber. A fiber runs until a barrier, a shuffle or a vote, and then
// the next one does. Threads that disagree about which of those they are at abort. Under ThreadSanitizer only
// barriers order memory, and shuffles and votes do not, as on a GPU.
//
// EMULATED_CUDA_FAULT=launch fails every launch, =shuffle breaks the shuffles, and =vote makes every vote say no.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define IF_TSAN(...) __VA_ARGS__
#else
#define IF_TSAN(...)
#endif

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define UNWATCHED __attribute__((no_sanitize("thread"), noinline))

struct dim3 {
  unsigned x;
  constexpr dim3(unsigned x = 1) : x(x) {}
};
using cudaStream_t = struct EmulatedStream*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorNoKernelImageForDevice };

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument"
                                                : "no kernel image is available for execution on the device";
}

namespace emulation {

constexpr unsigned kWarp = 32, kStackBytes = 1 << 18;

// What a thread has stopped for. A shuffle is named by its step, which is positive.
enum Stop { kBarrier = -1, kVote = -2, kEnd = -3 };

struct Fiber {
  ucontext_t context;
  void* sanitizer;
  unsigned stops;
  int reason;
  float offered[2];  // Two, since one thread may be a stop ahead of another.
};

inline Fiber fibers[kWarp], host;
inline unsigned thread, group;
inline const std::function<void()>* kernel;
inline bool broken_shuffles, broken_votes;
inline std::mutex one_launch_at_a_time;

UNWATCHED inline dim3 read(const unsigned& index) { return index; }

UNWATCHED inline void switch_to(Fiber& from, Fiber& to) {
  IF_TSAN(__tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync));
  swapcontext(&from.context, &to.context);
}

// Returns once all threads have stopped here. What they offered is then at the index that it returns.
UNWATCHED inline unsigned stop(int reason, float value = 0, unsigned mask = 0xffffffff) {
  Fiber& self = fibers[thread];
  if (mask != 0xffffffff || (thread > 0 && fibers[0].reason != reason)) {
    std::fprintf(stderr, "Thread %u waits for one that never comes.\n", thread), std::abort();
  }
  const unsigned turn = self.stops++ % 2;
  self.reason = reason, self.offered[turn] = value;
  // Stops alternate between two addresses, or a thread that ran ahead would pass on what it did after the barrier.
  IF_TSAN(if (reason == kBarrier) __tsan_release(&host.offered[turn]));
  thread = (thread + 1) % kWarp;
  switch_to(self, reason == kEnd && thread == 0 ? host : fibers[thread]);
  IF_TSAN(if (reason == kBarrier) __tsan_acquire(&host.offered[turn]));
  return turn;
}

UNWATCHED inline void run_fiber() {
  IF_TSAN(__tsan_acquire(&group));
  (*kernel)();
  IF_TSAN(__tsan_release(&host));
  stop(kEnd);
}

UNWATCHED inline void run_group(char* stacks) {
  IF_TSAN(host.sanitizer = __tsan_get_current_fiber(); __tsan_release(&group));
  for (unsigned i = 0; i < kWarp; ++i) {
    Fiber& fiber = fibers[i];
    fiber.stops = 0;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {stacks + i * kStackBytes, 0, kStackBytes};
    makecontext(&fiber.context, run_fiber, 0);
    fiber.context.uc_stack = {};  // Or AddressSanitizer would forget the stack's guards at every switch.
    IF_TSAN(if (!fiber.sanitizer) fiber.sanitizer = __tsan_create_fiber(0));
  }
  switch_to(host, fibers[0]);
  IF_TSAN(__tsan_acquire(&host));
}

inline bool has_fault(const char* name) {
  const char* const fault = std::getenv("EMULATED_CUDA_FAULT");
  return fault && std::strcmp(fault, name) == 0;
}

inline cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& function) {
  if (has_fault("launch")) return cudaErrorNoKernelImageForDevice;
  if (config.gridDim.x == 0 || config.blockDim.x != kWarp) return cudaErrorInvalidConfiguration;
  const std::lock_guard lock(one_launch_at_a_time);
  static const std::unique_ptr<char[]> stacks(new char[kWarp * kStackBytes]);
  kernel = &function, broken_shuffles = has_fault("shuffle"), broken_votes = has_fault("vote");
  for (group = 0; group < config.gridDim.x; ++group) run_group(stacks.get());
  return cudaSuccess;
}

}  // namespace emulation

#define threadIdx emulation::read(emulation::thread)
#define blockIdx emulation::read(emulation::group)

inline void __syncwarp() { emulation::stop(emulation::kBarrier); }

UNWATCHED inline float __shfl_xor_sync(unsigned mask, float value, int step) {
  using namespace emulation;
  const unsigned turn = stop(step, value, mask);
  return broken_shuffles ? value : fibers[thread ^ step].offered[turn];
}

UNWATCHED inline bool __any_sync(unsigned mask, bool test) {
  using namespace emulation;
  const unsigned turn = stop(kVote, test, mask);
  for (const Fiber& fiber : fibers) test |= fiber.offered[turn] != 0;
  return test && !broken_votes;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return emulation::launch(*config, [=] { kernel(arguments...); });
}

// Inside XLA the emulation stands on the CPU platform, which has no stream to give.
#ifdef XLA_FFI_API_FFI_H_
template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = cudaStream_t;
  static std::optional<Type> Decode(const XLA_FFI_Api*, XLA_FFI_ExecutionContext*, DiagnosticEngine&) { return Type{}; }
};
#endif

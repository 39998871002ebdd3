// As much of CUDA as the solver uses, for the host. With this folder on the
// include path, a C++ compiler builds the CUDA sources just as they are.
//
// Each of a group's threads is a fiber, which runs until it must wait for others.
// Threads that disagree about a barrier or a shuffle abort. Under ThreadSanitizer
// only barriers order memory, and shuffles do not, as on a GPU.
//
// EMULATED_CUDA_FAULT=launch fails every launch, and =shuffle breaks the shuffles.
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

inline dim3 gridDim;

namespace emulation {

constexpr unsigned kWarp = 32, kMostThreads = 128, kStackBytes = 1 << 18;

struct Barrier {
  unsigned arrived, round;
};

struct Fiber {
  ucontext_t context;
  void* sanitizer;
  const Barrier* barrier;  // It can go on once this is past `round`.
  unsigned round, shuffles;
  bool done;
  float offered[2];  // Two, since one thread may be a shuffle ahead of another.
};

inline Fiber fibers[kMostThreads], scheduler;
inline Barrier of_group, of_warp[kMostThreads / kWarp];
inline unsigned thread, threads, group;
inline const std::function<void()>* kernel;
inline bool broken_shuffles;
inline std::mutex one_launch_at_a_time;

UNWATCHED inline dim3 read(const unsigned& index) { return index; }

UNWATCHED inline void switch_to(Fiber& from, Fiber& to) {
  IF_TSAN(__tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync));
  swapcontext(&from.context, &to.context);
}

UNWATCHED inline void wait(Barrier& barrier, unsigned count, bool orders_memory) {
  Fiber& self = fibers[thread];
  // Rounds alternate between two addresses, or a thread that ran ahead would pass on what it did after the barrier.
  IF_TSAN(void* const address = reinterpret_cast<char*>(&barrier) + barrier.round % 2);
  IF_TSAN(if (orders_memory) __tsan_release(address));
  self.barrier = &barrier, self.round = barrier.round;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round;
  switch_to(self, scheduler);
  IF_TSAN(if (orders_memory) __tsan_acquire(address));
}

UNWATCHED inline float shuffle(unsigned mask, float value, unsigned source) {
  if (mask != 0xffffffff || source / kWarp != thread / kWarp) std::abort();
  const unsigned turn = fibers[thread].shuffles++ % 2;
  fibers[thread].offered[turn] = value;
  wait(of_warp[thread / kWarp], kWarp, false);
  return broken_shuffles ? value : fibers[source].offered[turn];
}

UNWATCHED inline void run_fiber() {
  IF_TSAN(__tsan_acquire(&group));
  (*kernel)();
  IF_TSAN(__tsan_release(&threads));
  fibers[thread].done = true;
  switch_to(fibers[thread], scheduler);
}

UNWATCHED inline void run_group(char* stacks) {
  IF_TSAN(scheduler.sanitizer = __tsan_get_current_fiber(); __tsan_release(&group));
  for (unsigned i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i] = {};
    getcontext(&fiber.context);
    fiber.context.uc_stack = {stacks + i * kStackBytes, 0, kStackBytes};
    makecontext(&fiber.context, run_fiber, 0);
    fiber.context.uc_stack = {};  // Or AddressSanitizer would forget the stack's guards at every switch.
    IF_TSAN(fiber.sanitizer = __tsan_create_fiber(0));
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (thread = 0; thread < threads; ++thread) {
      Fiber& fiber = fibers[thread];
      if (fiber.done || (fiber.barrier && fiber.barrier->round == fiber.round)) continue;
      switch_to(scheduler, fiber);
      moved = true;
    }
  }
  for (unsigned i = 0; i < threads; ++i) {
    if (!fibers[i].done) std::fprintf(stderr, "Thread %u waits for one that never comes.\n", i), std::abort();
    IF_TSAN(__tsan_destroy_fiber(fibers[i].sanitizer));
  }
  IF_TSAN(__tsan_acquire(&threads));
}

inline bool has_fault(const char* name) {
  const char* const fault = std::getenv("EMULATED_CUDA_FAULT");
  return fault && std::strcmp(fault, name) == 0;
}

inline cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& function) {
  if (has_fault("launch")) return cudaErrorNoKernelImageForDevice;
  const unsigned count = config.blockDim.x;
  if (config.gridDim.x == 0 || count % kWarp || count > kMostThreads) return cudaErrorInvalidConfiguration;
  const std::lock_guard lock(one_launch_at_a_time);
  static const std::unique_ptr<char[]> stacks(new char[kMostThreads * kStackBytes]);
  kernel = &function, threads = count, gridDim = config.gridDim, broken_shuffles = has_fault("shuffle");
  for (group = 0; group < gridDim.x; ++group) run_group(stacks.get());
  return cudaSuccess;
}

}  // namespace emulation

#define threadIdx emulation::read(emulation::thread)
#define blockIdx emulation::read(emulation::group)

inline void __syncthreads() { emulation::wait(emulation::of_group, emulation::read(emulation::threads).x, true); }
inline void __syncwarp() {
  emulation::wait(emulation::of_warp[threadIdx.x / emulation::kWarp], emulation::kWarp, true);
}

inline float __shfl_sync(unsigned mask, float value, int member, int width) {
  return emulation::shuffle(mask, value, threadIdx.x / width * width + member % width);
}

inline float __shfl_xor_sync(unsigned mask, float value, int step, int width) {
  return __shfl_sync(mask, value, threadIdx.x % width ^ step, width);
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

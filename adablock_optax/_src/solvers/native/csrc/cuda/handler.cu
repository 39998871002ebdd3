// The CUDA entry point. The tests run it on the host, with CUDA emulated. It has never run on a GPU.
#include "boundary.h"
#include "cuda/launch.h"

namespace adablock {
namespace {

ffi::Error outcome(cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("adablock native solver: ") + cudaGetErrorString(status));
}

// Only a solve uses the scratch.
ffi::Error start(const Problem<float>& problem, ffi::Buffer<ffi::F32>& scratch, cudaStream_t stream) {
  const int64_t scratch_size = scratch.element_count();
  if (problem.method == Method::kSpectrum && scratch_size < scratch_floats(problem.size, 1)) {
    return ffi::Error::InvalidArgument("adablock native solver: the scratch is too small");
  }
  return outcome(launch(problem, scratch.typed_data(), scratch_size, stream));
}

template <class Accumulation>
ffi::Error start(const Accumulation& accumulation, ffi::Buffer<ffi::F32>&, cudaStream_t stream) {
  return outcome(launch(accumulation, stream));
}

// The first result is scratch memory, since a handler that allocates cannot be part of a CUDA graph.
ffi::Error run_on_cuda(cudaStream_t stream, ffi::ResultBuffer<ffi::F32> scratch, ffi::RemainingArgs args,
                       ffi::RemainingRets rets, ffi::Dictionary attributes) {
  return with_task<ffi::F32>(Call{args, rets, attributes}, [&](const auto& task) {
    return task.has_value() ? start(*task, *scratch, stream) : task.error();
  });
}

auto bind_cuda() {
  return bind_call(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Ret<ffi::Buffer<ffi::F32>>());
}

}  // namespace
}  // namespace adablock

#pragma GCC visibility push(default)
// The build names the symbol after the sources, so that a stale library is noticed.
XLA_FFI_DEFINE_HANDLER_SYMBOL(ADABLOCK_HANDLER, adablock::run_on_cuda, adablock::bind_cuda(),
                              {xla::ffi::Traits::kCmdBufferCompatible});

// Python asks this for the length of the first result.
extern "C" int64_t adablock_scratch_floats(int size, int64_t blocks) { return adablock::scratch_floats(size, blocks); }
#pragma GCC visibility pop

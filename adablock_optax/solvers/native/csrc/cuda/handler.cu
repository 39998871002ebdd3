// The CUDA entry point. The tests run it on the host, with CUDA emulated. It has never run on a GPU.
#include "boundary.h"
#include "cuda/launch.h"

namespace adablock {
namespace {

// The first result is scratch memory, since a handler that allocates cannot be part of a CUDA graph.
ffi::Error solve_on_cuda(cudaStream_t stream, ffi::ResultBuffer<ffi::F32> scratch, ffi::RemainingArgs args,
                         ffi::RemainingRets rets, int64_t axis, int64_t size, bool spectrum) {
  const auto problem = read_problem<ffi::F32>(args, rets, axis, size, spectrum);
  if (!problem.has_value()) return problem.error();
  const int64_t scratch_size = scratch->element_count();
  if (spectrum && scratch_size < scratch_floats(problem->size, 1)) {
    return ffi::Error::InvalidArgument("adablock native solver: the scratch is too small");
  }
  const cudaError_t status = launch(*problem, scratch->typed_data(), scratch_size, stream);
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("adablock native solver: ") + cudaGetErrorString(status));
}

auto bind_cuda() {
  return bind_solve(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Ret<ffi::Buffer<ffi::F32>>());
}

}  // namespace
}  // namespace adablock

#pragma GCC visibility push(default)
// The build names the symbol after the sources, so that a stale library is noticed.
XLA_FFI_DEFINE_HANDLER_SYMBOL(ADABLOCK_HANDLER, adablock::solve_on_cuda, adablock::bind_cuda(),
                              {xla::ffi::Traits::kCmdBufferCompatible});

// Python asks this for the length of the first result.
extern "C" int64_t adablock_scratch_floats(int size, int64_t blocks) { return adablock::scratch_floats(size, blocks); }
#pragma GCC visibility pop

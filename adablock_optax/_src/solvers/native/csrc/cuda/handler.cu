// The CUDA entry points. The tests run them on the host, with CUDA emulated. They have never run on a GPU.
#include "boundary.h"
#include "cuda/launch.h"

namespace adablock {
namespace {

ffi::Error outcome(cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("adablock native solver: ") + cudaGetErrorString(status));
}

// The first result is scratch memory, since a handler that allocates cannot be part of a CUDA graph.
ffi::Error solve_on_cuda(cudaStream_t stream, ffi::ResultBuffer<ffi::F32> scratch, ffi::RemainingArgs args,
                         ffi::RemainingRets rets, int64_t axis, int64_t size, bool spectrum, double shrinkage) {
  const auto problem = read_problem<ffi::F32>(args, rets, axis, size, spectrum, shrinkage);
  if (!problem.has_value()) return problem.error();
  const int64_t scratch_size = scratch->element_count();
  if (spectrum && scratch_size < scratch_floats(problem->size, 1)) {
    return ffi::Error::InvalidArgument("adablock native solver: the scratch is too small");
  }
  return outcome(launch(*problem, scratch->typed_data(), scratch_size, stream));
}

ffi::Error accumulate_on_cuda(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets, int64_t axis,
                              int64_t size) {
  const auto accumulation = read_accumulation<ffi::F32>(args, rets, axis, size);
  return accumulation.has_value() ? outcome(launch(*accumulation, stream)) : accumulation.error();
}

auto with_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }
auto bind_cuda() { return bind_solve(with_stream().Ret<ffi::Buffer<ffi::F32>>()); }

}  // namespace
}  // namespace adablock

#pragma GCC visibility push(default)
// The build names the symbols after the sources, so that a stale library is noticed.
XLA_FFI_DEFINE_HANDLER_SYMBOL(ADABLOCK_HANDLER, adablock::solve_on_cuda, adablock::bind_cuda(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(ADABLOCK_ACCUMULATOR, adablock::accumulate_on_cuda,
                              adablock::bind_blocks(adablock::with_stream()), {xla::ffi::Traits::kCmdBufferCompatible});

// Python asks this for the length of the first result.
extern "C" int64_t adablock_scratch_floats(int size, int64_t blocks) { return adablock::scratch_floats(size, blocks); }
#pragma GCC visibility pop

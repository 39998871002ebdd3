// The CPU entry point: it shares the blocks among XLA's threads.
#include <atomic>
#include <memory>
#include <new>

#include "boundary.h"
#include "cpu/kernel.h"

namespace adablock {
namespace {

// Each thread keeps its memory, since fresh pages cost more than a small solve.
TileRow* thread_memory(int rows) {
  thread_local std::unique_ptr<TileRow[]> memory;
  thread_local int capacity = 0;
  if (capacity < rows) {
    memory.reset(new (std::nothrow) TileRow[rows]);
    capacity = memory ? rows : 0;
  }
  return memory.get();
}

// The fewest weights in a batch: about 0.05 ms of work, which is far more than a hand-over.
template <class Task>
constexpr int64_t kLeastWeights = 4096;
template <class Real>
constexpr int64_t kLeastWeights<FloatAccumulation<Real>> = 8192;

// The task as the CPU does it.
template <class Task>
Task adapted(Task task) {
  return task;
}

// In float64 the resolvents take so many terms that the smallest blocks are quicker by QL sweeps.
Problem<double> adapted(Problem<double> problem) {
  if (problem.size <= 5) problem.method = Method::kSpectrum;
  return problem;
}

// Threads take batches until none is left, and whichever finishes the last one
// completes the call. None waits for another: the caller is itself one of the
// pool's threads, so waiting could deadlock. `Task` is one of those in problem.h.
template <class Task>
class Job {
 public:
  explicit Job(const Task& problem, int64_t threads)
      : problem_(problem),
        whole_(whole_blocks(problem)),
        short_(short_blocks(problem)),
        batch_(blocks_per_batch(whole_, threads)),
        done_(std::max<int64_t>(1, batches())) {}

  int64_t batches() const { return batches_in(whole_) + batches_in(short_); }
  ffi::Future future() { return ffi::Future(done_); }

  void work() {
    if (batches() == 0) done_.CountDown();
    for (int64_t i; (i = next_.fetch_add(1)) < batches();) {
      const bool whole = i < batches_in(whole_);
      done_.CountDown(whole ? solve(whole_, i) : solve(short_, i - batches_in(whole_)));
    }
  }

 private:
  // A batch's first tile has not been prefetched, so batches are as long as an even finish allows.
  static int64_t blocks_per_batch(const Segment& segment, int64_t threads) {
    constexpr int64_t kBatchesPerThread = 32;
    const int64_t blocks = std::max(kLeastWeights<Task> / segment.size, segment.count / (kBatchesPerThread * threads));
    return kMaxTile * std::max<int64_t>(1, blocks / kMaxTile);
  }

  int64_t batches_in(const Segment& segment) const { return (segment.count + batch_ - 1) / batch_; }

  ffi::Error solve(const Segment& segment, int64_t index) const {
    TileRow* memory = thread_memory(memory_rows(problem_));
    if (!memory) return ffi::Error(ffi::ErrorCode::kResourceExhausted, "adablock native solver: out of memory");
    best_kernel<Task>()(problem_, segment, index * batch_, std::min(segment.count, (index + 1) * batch_), memory);
    return ffi::Error::Success();
  }

  const Task problem_;
  const Segment whole_, short_;
  const int64_t batch_;
  std::atomic<int64_t> next_{0};
  ffi::CountDownPromise done_;
};

template <class Task>
ffi::Future start(const ffi::ErrorOr<Task>& problem, ffi::ThreadPool& pool) {
  if (!problem.has_value()) {
    ffi::Promise refusal;
    ffi::Future future(refusal);
    refusal.SetError(problem.error());
    return future;
  }
  const int64_t threads = std::max<int64_t>(1, pool.num_threads());
  const auto job = std::make_shared<Job<Task>>(adapted(*problem), threads);
  ffi::Future future = job->future();
  for (int64_t i = 1; i < std::min(threads, job->batches()); ++i) pool.Schedule([job] { job->work(); });
  job->work();
  return future;
}

bool is_float64(ffi::RemainingArgs args) {
  const auto first = args.get<ffi::AnyBuffer>(0);
  return first.has_value() && first->element_type() == ffi::F64;
}

ffi::Future run_on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                       ffi::Dictionary attributes) {
  const Call call{args, rets, attributes};
  const auto on_pool = [&](const auto& task) { return start(task, pool); };
  return is_float64(args) ? with_task<ffi::F64>(call, on_pool) : with_task<ffi::F32>(call, on_pool);
}

}  // namespace
}  // namespace adablock

// The build names the symbol after the sources, so that a stale library is noticed.
#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(ADABLOCK_HANDLER, adablock::run_on_cpu,
                              adablock::bind_call(xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>()));
#pragma GCC visibility pop

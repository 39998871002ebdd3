// Runs the solver's kernels outside XLA, so that sanitizers and emulators can watch them.
//
// Usage: driver KERNEL DTYPE < problems > results. A problem is seven int64s (outer,
// run, inner, size, slots, spectrum, amsgrad), Scalars, and then its arrays.
// Built with EMULATE_CUDA it runs the CUDA kernel, and otherwise the named CPU kernel.
#include <cstdio>
#include <string>
#include <vector>

#ifdef EMULATE_CUDA
#include "cuda/launch.h"
#else
#include "cpu/kernel.h"
#endif

using namespace adablock;

template <class T>
std::vector<T> read_array(int64_t count) {
  std::vector<T> values(count);
  if (count && std::fread(values.data(), sizeof(T), count, stdin) != values.size()) values.clear();
  return values;
}

#ifdef EMULATE_CUDA
bool solve(const std::string&, const Problem<float>& p) {
  std::vector<float> scratch(2 * scratch_floats(p.size, 1));  // For two groups only, so that they take several tiles.
  return launch(p, scratch.data(), scratch.size(), nullptr) == cudaSuccess;
}
#else
template <class Real>
bool solve(const std::string& name, const Problem<Real>& p) {
  Kernel<Real>* kernel = best_kernel<Real>();
  if (name == "baseline") kernel = solve_baseline;
#ifdef __x86_64__
  if (name == "avx2") kernel = solve_avx2;
  if (name == "avx512") kernel = solve_avx512;
#endif
  std::vector<TileRow> memory(memory_rows(p));
  for (const Segment& segment : {whole_blocks(p), short_blocks(p)}) {
    if (segment.count) kernel(p, segment, 0, segment.count, memory.data());
  }
  return true;
}
#endif

template <class Real>
int solve_all(const std::string& kernel) {
  for (std::vector<int64_t> head; !(head = read_array<int64_t>(7)).empty();) {
    const int64_t count = head[0] * head[1] * head[2];
    const auto scalars = read_array<Scalars<Real>>(1);
    const auto moment = read_array<Real>(count * head[4]), direction = read_array<Real>(count);
    const auto peaks = read_array<Real>(count * head[6]);
    std::vector<Real> result(count), new_peaks(peaks.size());
    const Problem<Real> p{moment.data(), direction.data(), head[6] ? peaks.data() : nullptr, scalars.data(),
                          result.data(), head[6] ? new_peaks.data() : nullptr, head[0], head[1], head[2],
                          int(head[3]), int(head[4]), head[5] ? Method::kSpectrum : Method::kResolvents};
    if (!solve(kernel, p)) return 1;
    std::fwrite(result.data(), sizeof(Real), count, stdout);
    if (head[6]) std::fwrite(new_peaks.data(), sizeof(Real), count, stdout);
  }
  return 0;
}

int main(int, char** argv) {
#ifndef EMULATE_CUDA
  if (std::string(argv[2]) == "float64") return solve_all<double>(argv[1]);
#endif
  return solve_all<float>(argv[1]);
}

// Runs the solver's kernels outside XLA, so that sanitizers and emulators can watch them.
//
// Usage: driver KERNEL DTYPE < problems > results. A problem is eight int64s (outer, run, inner, size, slots,
// spectrum, amsgrad, bytes a code), Scalars, and then its arrays. One with codes first has a gradient added to them.
// One with 0 slots is only an update of V in floats: Rates, V and the gradient.
// Built with EMULATE_CUDA it runs the CUDA kernels, and otherwise the named CPU kernel.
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
  std::vector<float> scratch(scratch_floats(p.size, p.size <= 16 ? 50 : 3));  // Too little to take most leaves at once.
  return launch(p, scratch.data(), scratch.size(), nullptr) == cudaSuccess;
}

template <class Accumulation>
bool solve(const std::string&, const Accumulation& p) {
  return launch(p, nullptr) == cudaSuccess;
}
#else
template <class Task>
bool solve(const std::string& name, const Task& p) {
  Kernel<Task>* kernel = best_kernel<Task>();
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

template <class T>
void write_array(const std::vector<T>& values) {
  if (!values.empty()) std::fwrite(values.data(), sizeof(T), values.size(), stdout);
}

template <class Real>
bool add_to_floats(const std::string& kernel, const Geometry& geometry, int64_t count) {
  const auto rates = read_array<Rates<Real>>(1);
  auto moment = read_array<Real>(count * (geometry.size / 2 + 1));
  const auto gradient = read_array<Real>(count);
  const bool done = solve(kernel, FloatAccumulation<Real>{geometry, moment.data(), gradient.data(), rates.data()});
  write_array(moment);
  return done;
}

template <class Real>
int solve_all(const std::string& kernel) {
  for (std::vector<int64_t> head; !(head = read_array<int64_t>(8)).empty();) {
    const Geometry geometry{head[0], head[1], head[2], int(head[3])};
    const int64_t count = head[0] * head[1] * head[2];
    const int slots = head[4], bytes = head[7];
    if (slots == 0) {
      if (!add_to_floats<Real>(kernel, geometry, count)) return 1;
      continue;
    }
    const auto scalars = read_array<Scalars<Real>>(1);
    auto moment = read_array<Real>(count * (bytes ? 1 : slots));
    const auto direction = read_array<Real>(count), peaks = read_array<Real>(count * head[6]);
    std::vector<char> stored;
    Codes codes{};
    if (bytes) {
      const auto rates = read_array<Rates<Real>>(1);
      const auto gradient = read_array<Real>(count);
      const auto seeds = read_array<uint32_t>(count);
      stored = read_array<char>(count * slots * bytes);
      codes = {stored.data(), bytes, slots};
      const CodeAccumulation<Real> p{geometry, moment.data(), codes, gradient.data(), seeds.data(), rates.data()};
      if (!solve(kernel, p)) return 1;
    }
    std::vector<Real> result(count), new_peaks(peaks.size());
    const Problem<Real> p{geometry,
                          moment.data(),
                          direction.data(),
                          head[6] ? peaks.data() : nullptr,
                          scalars.data(),
                          result.data(),
                          head[6] ? new_peaks.data() : nullptr,
                          bytes ? 1 : slots,
                          head[5] ? Method::kSpectrum : Method::kResolvents,
                          codes};
    if (!solve(kernel, p)) return 1;
    write_array(result), write_array(new_peaks), write_array(stored);
  }
  return 0;
}

int main(int, char** argv) {
#ifndef EMULATE_CUDA
  if (std::string(argv[2]) == "float64") return solve_all<double>(argv[1]);
#endif
  return solve_all<float>(argv[1]);
}

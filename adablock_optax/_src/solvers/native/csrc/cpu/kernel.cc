// Solves tiles of blocks, one block in each SIMD lane. The build names the entry points in ADABLOCK_KERNEL.
#include "cpu/kernel.h"

#include "algorithm/lift.h"
#include "algorithm/resolvents.h"
#include "cpu/codes.h"
#include "cpu/floats.h"
#include "cpu/householder.h"
#include "cpu/tile.h"

namespace adablock {
namespace {

// Lifts V and m, unless no lane needs it. A factor of 1 changes no bit, so lanes stay independent.
template <class Work, class Lane, class Real>
ADABLOCK_INLINE void lift(const Work& work, const Lane& trace, const Scalars<Real>& scalars) {
  const int n = work.size;
  const Lifting<Real, Lane> lifting(trace, scalars);
  Lane needed = 0;
  for (int i = 0; i < n; ++i) {
    work.lifts()[i] = 1;
    needed = select(lifting.applies_to(work.variance()[i]), Lane(1), needed);
  }
  if (!any(needed == 1)) return;
  for (int i = 0; i < n; ++i) {
    Lane* const row = work.row(i);
    const Lane factor = work.lifts()[i] = lifting.factor(work.variance()[i]);
    for (int j = 0; j < i; ++j) row[j] = row[j] * factor * work.lifts()[j];
    row[i] = lifting.lifted(row[i], factor);
    work.vector()[i] = work.vector()[i] * factor;
  }
}

// Lifts the block and scales m. Returns the units for the rest.
template <Method method, class Work, class Real>
ADABLOCK_INLINE auto normalize(const Work& work, const Scalars<Real>& scalars) {
  using Lane = typename Work::Lane;
  const int n = work.size;
  Lane trace = 0;
  for (int i = 0; i < n; ++i) {
    work.variance()[i] = work.row(i)[i];
    trace = trace + work.variance()[i];
  }
  lift(work, trace, scalars);
  const Units<Lane> units = choose_units(trace, scalars, method);
  const Lane per_root = 1 / units.root;
  for (int i = 0; i < n; ++i) {
    work.vector()[i] = unless_unseen(work.vector()[i] * per_root, work.variance()[i], scalars);
  }
  return units;
}

template <class Work, class Real, class Lane>
ADABLOCK_INLINE void solve_by_resolvents(const Work& work, const Quadrature<Real>& rule, const Lane& eps) {
  static_assert(Quadrature<Real>::kTerms % kTermsAtOnce == 0);
  const int n = work.size;
  const Terms<Real, Lane> terms(work.reduced(), rule, eps);
  Lane* const sum = work.scratch(0);
  for (int i = 0; i < n; ++i) sum[i] = 0;
  for (int first = 0; first < rule.kTerms; first += kTermsAtOnce) {
    Term<Lane> some[kTermsAtOnce];
    for (int j = 0; j < kTermsAtOnce; ++j) some[j] = terms[first + j];
    add_terms(work.reduced(), some, work.scratch(1), sum);
  }
  for (int i = 0; i < n; ++i) work.vector()[i] = sum[i];
}

// V in codes has this done as it is decoded.
template <class Work, class Real>
ADABLOCK_INLINE void lower_correlations(const Work& work, Real kept) {
  if (kept == 1) return;
  for (int i = 1; i < work.size; ++i) {
    for (int j = 0; j < i; ++j) work.row(i)[j] = work.row(i)[j] * kept;
  }
}

// As a rule every step of a tile is within reach, and Adam's need not be worked out.
template <class Work, class Lane, class Real>
void guard(const Work& work, const Tile<Lane>& tile, const Problem<Real>& p) {
  const int n = work.size;
  const Scalars<Real>& scalars = *p.scalars;
  Lane *const step = work.vector(), *const adams = work.scratch(0), *const old_peaks = work.scratch(1);
  Squares<Lane> squares{0, 0, 0};
  for (int i = 0; i < n; ++i) squares.step = squares.step + step[i] * step[i];
  if (!any(select(squares.step < scalars.reach * scalars.reach, Lane(0), Lane(1)) == 1)) return;

  tile.load(p.direction, n, adams);
  for (int i = 0; i < n; ++i) {
    const Lane least = adams[i] * scalars.lower;
    adams[i] = adams_step(adams[i], work.variance()[i], scalars);
    squares.adams = squares.adams + adams[i] * adams[i];
    squares.least = squares.least + least * least;
  }
  const Lane cut = squares.cut(scalars);
  for (int i = 0; i < n; ++i) step[i] = select(squares.is_solved(), step[i] * cut, adams[i]);
  if (!p.peaks) return;
  tile.load(p.peaks, n, old_peaks);
  for (int i = 0; i < n; ++i) work.peaks()[i] = select(squares.is_solved(), work.peaks()[i], old_peaks[i]);
}

template <Method method, class Lane, class Real>
void solve_tiles(const Problem<Real> p, const Segment& segment, int64_t begin, int64_t end, TileRow* memory) {
  static_assert(kMaxTile % Lane::kWidth == 0 && sizeof(Lane) <= sizeof(TileRow));
  const int n = segment.size;
  const Workspace<Lane> work{n, reinterpret_cast<Lane*>(memory)};
  const Scalars<Real> scalars = *p.scalars;
  const Quadrature<Real>& rule = quadrature<Real>();
  for (int64_t first = begin; first < end; first += Lane::kWidth) {
    const Tile<Lane> tile(p, segment, first, end);
    if (p.codes.data) {
      load_coded_moment(tile, p, work);
    } else {
      tile.load_moment(p, n, work.row(0));
      lower_correlations(work, scalars.kept);
    }
    tile.load(p.direction, n, work.vector());
    if (p.peaks) tile.load(p.peaks, n, work.peaks());

    const Units<Lane> units = normalize<method>(work, scalars);
    const int64_t next = origin(p, segment, first + Lane::kWidth);
    // GCC deletes a call that only prefetches, unless it is inlined first.
    tridiagonalize(
        work, units.of_matrix, [&](int i) __attribute__((always_inline)) { prefetch(p, next, Lane::kWidth, i); });
    if constexpr (method == Method::kResolvents) {
      solve_by_resolvents(work, rule, scalars.eps / units.root);
    } else {
      int sweeps[kMaxSize];
      const Tape<Lane*> tape{work.memory + workspace_lanes(n), sweeps, 0};
      for (int i = 0; i < n; ++i) work.lifts()[i] = unless_unseen(work.lifts()[i], work.variance()[i], scalars);
      solve_by_spectrum(work.reduced(), tape, scalars, units.root, work.lifts(), p.peaks ? work.peaks() : nullptr);
    }
    reflect_back(work);

    for (int i = 0; i < n; ++i) work.vector()[i] = unless_unseen(work.vector()[i], work.variance()[i], scalars);
    guard(work, tile, p);
    tile.store(work.vector(), n, p.result);
    if (p.peaks) tile.store(work.peaks(), n, p.new_peaks);
  }
}

// Narrow lanes keep V in the first-level cache. But a QL sweep is one long chain
// of dependent steps, and takes twice as many registers to hide its latency.
template <class Real>
void solve_segment(const Problem<Real>& p, const Segment& segment, int64_t begin, int64_t end, TileRow* memory) {
  if (p.method == Method::kResolvents) {
    solve_tiles<Method::kResolvents, Lanes<Real, 2>>(p, segment, begin, end, memory);
  } else {
    solve_tiles<Method::kSpectrum, Lanes<Real, 4>>(p, segment, begin, end, memory);
  }
}

template <class Real>
void accumulate_codes(const CodeAccumulation<Real> p, const Segment& segment, int64_t begin, int64_t end,
                      TileRow* memory) {
  using Lane = Lanes<Real, 2>;
  const int n = segment.size;
  Lane *const codes = reinterpret_cast<Lane*>(memory), *const arrays = codes + triangle(n - 1);
  Lane *const variance = arrays, *const gradient = arrays + n;
  Words<Lane>* const seeds = reinterpret_cast<Words<Lane>*>(arrays + 2 * n);
  Lane *const cosines = arrays + 3 * n, *const sines = arrays + 4 * n, *const row = arrays + 5 * n;
  const Accumulator<Real, Lane> accumulator{*p.rates, Real(p.codes.levels()), cosines, sines, row};
  for (int64_t first = begin; first < end; first += Lane::kWidth) {
    const Tile<Lane> tile(p, segment, first, end);
    load_codes(tile, p, p.codes, n, codes);
    tile.load(p.variance, n, variance);
    tile.load(p.gradient, n, gradient);
    tile.load(p.seeds, n, seeds);
    const int64_t next = origin(p, segment, first + Lane::kWidth);
    for (int i = 0; i < n; ++i) {
      prefetch(p, next, Lane::kWidth, i);
      variance[i] = accumulator.add(i, codes + triangle(i - 1), variance[i], gradient[i], seeds[i]);
    }
    tile.store(variance, n, p.variance);
    store_codes(tile, p, p.codes, n, codes);
  }
}

}  // namespace

void ADABLOCK_KERNEL(const Problem<float>& p, const Segment& segment, int64_t begin, int64_t end, TileRow* memory) {
  solve_segment(p, segment, begin, end, memory);
}

void ADABLOCK_KERNEL(const Problem<double>& p, const Segment& segment, int64_t begin, int64_t end, TileRow* memory) {
  solve_segment(p, segment, begin, end, memory);
}

void ADABLOCK_KERNEL(const FloatAccumulation<float>& p, const Segment& segment, int64_t begin, int64_t end,
                     TileRow* memory) {
  accumulate_floats(p, segment, begin, end, reinterpret_cast<float*>(memory));
}

void ADABLOCK_KERNEL(const FloatAccumulation<double>& p, const Segment& segment, int64_t begin, int64_t end,
                     TileRow* memory) {
  accumulate_floats(p, segment, begin, end, reinterpret_cast<double*>(memory));
}

void ADABLOCK_KERNEL(const CodeAccumulation<float>& p, const Segment& segment, int64_t begin, int64_t end,
                     TileRow* memory) {
  accumulate_codes(p, segment, begin, end, memory);
}

void ADABLOCK_KERNEL(const CodeAccumulation<double>& p, const Segment& segment, int64_t begin, int64_t end,
                     TileRow* memory) {
  accumulate_codes(p, segment, begin, end, memory);
}

}  // namespace adablock

// Checks the buffers that XLA hands over, and describes them as a Problem or an Accumulation.
#pragma once

#include <algorithm>
#include <string>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

namespace adablock {

namespace ffi = xla::ffi;

// Any number of operands and results, after whatever the platform has already put in `binding`, and where blocks lie.
//
// An accumulation's operands are rates, variance, codes, gradient and seeds. Its
// results are the new variance and codes, in the buffers of the old.
template <class Binding>
auto bind_blocks(Binding&& binding) {
  return std::move(binding).RemainingArgs().RemainingRets().template Attr<int64_t>("axis").template Attr<int64_t>(
      "size");
}

// A solve's operands are scalars, moment, direction, for AMSGrad the peaks, and any
// codes. Its results are one like the direction, and for AMSGrad the new peaks.
template <class Binding>
auto bind_solve(Binding binding) {
  return bind_blocks(std::move(binding)).template Attr<bool>("spectrum").template Attr<double>("shrinkage");
}

using Shape = ffi::Span<const int64_t>;

inline auto refuse(const std::string& reason) {
  return ffi::Unexpected(ffi::Error::InvalidArgument("adablock native solver: " + reason));
}

inline bool same(Shape a, Shape b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }

inline Shape less_last_axis(Shape shape) { return Shape(shape.begin(), shape.size() ? shape.size() - 1 : 0); }

inline ffi::ErrorOr<Geometry> read_geometry(Shape shape, int64_t axis, int64_t size) {
  const int64_t rank = shape.size();
  if (axis < 0 || axis >= rank) return refuse("axis " + std::to_string(axis) + " is out of range");
  if (size < 1 || size > kMaxSize) return refuse("size must be from 1 to " + std::to_string(kMaxSize));
  Geometry geometry{1, shape[axis], 1, static_cast<int>(size)};
  for (int64_t i = 0; i < axis; ++i) geometry.outer *= shape[i];
  for (int64_t i = axis + 1; i < rank; ++i) geometry.inner *= shape[i];
  return geometry;
}

inline ffi::ErrorOr<Codes> read_codes(const ffi::ErrorOr<ffi::AnyBuffer>& buffer, Shape shape, int64_t size) {
  if (!buffer.has_value() || (buffer->element_type() != ffi::S8 && buffer->element_type() != ffi::S16)) {
    return refuse("codes must be int8 or int16");
  }
  const Shape own = buffer->dimensions();
  if (!same(less_last_axis(own), shape) || own.back() < size / 2 || own.back() > INT16_MAX) {
    return refuse("codes must have the leaf's shape, and then enough slots");
  }
  return Codes{buffer->untyped_data(), buffer->element_type() == ffi::S8 ? 1 : 2, static_cast<int>(own.back())};
}

template <ffi::DataType dtype, class Real = ffi::NativeType<dtype>>
ffi::ErrorOr<Problem<Real>> read_problem(ffi::RemainingArgs args, ffi::RemainingRets rets, int64_t axis, int64_t size,
                                         bool spectrum, double shrinkage) {
  using Buffer = ffi::Buffer<dtype>;
  const bool coded = args.size() == rets.size() + 3;
  if (rets.size() < 1 || rets.size() > (spectrum ? 2 : 1) || args.size() != rets.size() + 2 + coded) {
    return refuse("expected scalars, a moment, a direction, peaks only with spectrum, and a result for the last two");
  }
  const auto scalars = args.get<Buffer>(0), moment = args.get<Buffer>(1);
  if (!scalars.has_value() || !moment.has_value()) return refuse("scalars and moment must share a supported dtype");
  if (scalars->size_bytes() != sizeof(Scalars<Real>)) return refuse("scalars must hold scale, eps, lower and upper");

  const Shape shape = less_last_axis(moment->dimensions());
  const auto geometry = read_geometry(shape, axis, size);
  if (!geometry.has_value()) return ffi::Unexpected(geometry.error());
  const int64_t slots = moment->dimensions().back();
  if (coded ? slots != 1 : slots < size / 2 + 1 || slots > INT16_MAX) {
    return refuse("moment has the wrong number of slots");
  }
  const auto codes = coded ? read_codes(args.get<ffi::AnyBuffer>(args.size() - 1), shape, size) : Codes{};
  if (!codes.has_value()) return ffi::Unexpected(codes.error());

  Real *in[2] = {}, *out[2] = {};
  for (size_t i = 0; i < rets.size(); ++i) {
    auto arg = args.get<Buffer>(i + 2);
    auto ret = rets.get<Buffer>(i);
    if (!arg.has_value() || !ret.has_value() || !same(arg->dimensions(), shape) || !same((*ret)->dimensions(), shape)) {
      return refuse("direction, peaks and results must have moment's dtype, and moment's shape less its last axis");
    }
    in[i] = arg->typed_data();
    out[i] = (*ret)->typed_data();
  }
  return Problem<Real>{*geometry,
                       moment->typed_data(),
                       in[0],
                       in[1],
                       reinterpret_cast<const Scalars<Real>*>(scalars->typed_data()),
                       out[0],
                       out[1],
                       static_cast<int>(slots),
                       spectrum ? Method::kSpectrum : Method::kResolvents,
                       *codes,
                       static_cast<Real>(shrinkage)};
}

template <ffi::DataType dtype, class Real = ffi::NativeType<dtype>>
ffi::ErrorOr<Accumulation<Real>> read_accumulation(ffi::RemainingArgs args, ffi::RemainingRets rets, int64_t axis,
                                                   int64_t size) {
  using Buffer = ffi::Buffer<dtype>;
  if (args.size() != 5 || rets.size() != 2) return refuse("expected rates, a variance, codes, a gradient and seeds");
  const auto rates = args.get<Buffer>(0), variance = args.get<Buffer>(1), gradient = args.get<Buffer>(3);
  const auto seeds = args.get<ffi::Buffer<ffi::U32>>(4);
  if (!rates.has_value() || !variance.has_value() || !gradient.has_value() || !seeds.has_value()) {
    return refuse("rates, variance and gradient must share a supported dtype, and seeds must be uint32");
  }
  const Shape shape = variance->dimensions();
  if (rates->size_bytes() != sizeof(Rates<Real>)) return refuse("rates must hold decay and weight");
  if (!same(gradient->dimensions(), shape) || !same(seeds->dimensions(), shape)) {
    return refuse("gradient and seeds must have the variance's shape");
  }
  const auto geometry = read_geometry(shape, axis, size);
  if (!geometry.has_value()) return ffi::Unexpected(geometry.error());
  const auto codes = read_codes(args.get<ffi::AnyBuffer>(2), shape, size);
  if (!codes.has_value()) return ffi::Unexpected(codes.error());

  auto new_variance = rets.get<ffi::AnyBuffer>(0), new_codes = rets.get<ffi::AnyBuffer>(1);
  if (!new_variance.has_value() || (*new_variance)->untyped_data() != variance->untyped_data() ||
      !new_codes.has_value() || (*new_codes)->untyped_data() != codes->data) {
    return refuse("the results must be aliases of the variance and the codes");
  }
  return Accumulation<Real>{*geometry,
                            variance->typed_data(),
                            *codes,
                            gradient->typed_data(),
                            seeds->typed_data(),
                            reinterpret_cast<const Rates<Real>*>(rates->typed_data())};
}

}  // namespace adablock

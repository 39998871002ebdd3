// Checks the buffers that XLA hands over, and describes them as one of the tasks of problem.h.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

namespace adablock {

namespace ffi = xla::ffi;

// One entry point serves every task, so that `jax.export` has one name to allow. It takes any operands,
// results and attributes, after whatever the platform has already put in `binding`.
template <class Binding>
auto bind_call(Binding&& binding) {
  return std::move(binding).RemainingArgs().RemainingRets().Attrs();
}

// Every call says where its blocks lie, in the attributes `axis` and `size`.
struct Call {
  ffi::RemainingArgs args;
  ffi::RemainingRets rets;
  ffi::Dictionary attributes;
};

using Shape = ffi::Span<const int64_t>;

inline auto refuse(const std::string& reason) {
  return ffi::Unexpected(ffi::Error::InvalidArgument("adablock native solver: " + reason));
}

inline bool same(Shape a, Shape b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }

inline Shape less_last_axis(Shape shape) { return Shape(shape.begin(), shape.size() ? shape.size() - 1 : 0); }

inline ffi::ErrorOr<Geometry> read_geometry(const Call& call, Shape shape, int64_t leading_axes = 0) {
  const auto given_axis = call.attributes.get<int64_t>("axis"), given_size = call.attributes.get<int64_t>("size");
  if (!given_axis.has_value() || !given_size.has_value()) return refuse("axis and size must be given, in int64");
  const int64_t axis = leading_axes + *given_axis, size = *given_size, rank = shape.size();
  if (axis < leading_axes || axis >= rank) return refuse("axis " + std::to_string(axis) + " is out of range");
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

// A solve's operands are scalars, moment, direction, for AMSGrad the peaks, and any
// codes. Its results are one like the direction, and for AMSGrad the new peaks.
template <ffi::DataType dtype, class Real = ffi::NativeType<dtype>>
ffi::ErrorOr<Problem<Real>> read_problem(const Call& call) {
  using Buffer = ffi::Buffer<dtype>;
  const auto& [args, rets, attributes] = call;
  const auto spectrum = attributes.get<bool>("spectrum");
  if (!spectrum.has_value()) return refuse("spectrum must be a bool");
  const bool coded = args.size() == rets.size() + 3;
  if (rets.size() < 1 || rets.size() > (*spectrum ? 2 : 1) || args.size() != rets.size() + 2 + coded) {
    return refuse("expected scalars, a moment, a direction, peaks only with spectrum, and a result for the last two");
  }
  const auto scalars = args.get<Buffer>(0), moment = args.get<Buffer>(1);
  if (!scalars.has_value() || !moment.has_value()) return refuse("scalars and moment must share a supported dtype");
  if (scalars->size_bytes() != sizeof(Scalars<Real>))
    return refuse("scalars must hold scale, eps, lower, upper, reach and kept");

  const Shape shape = less_last_axis(moment->dimensions());
  const auto geometry = read_geometry(call, shape);
  if (!geometry.has_value()) return ffi::Unexpected(geometry.error());
  const int64_t size = geometry->size, slots = moment->dimensions().back();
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
                       *spectrum ? Method::kSpectrum : Method::kResolvents,
                       *codes};
}

// Whether the result at `index` is the buffer at `data`, and so is written in place.
inline bool is_alias(const Call& call, size_t index, const void* data) {
  auto result = call.rets.get<ffi::AnyBuffer>(index);
  return result.has_value() && (*result)->untyped_data() == data;
}

// The operands are rates, moment and gradient. The result is the new moment, in the buffer of the old.
// Under vmap they all have the same leading axes, which `axis` does not count.
template <ffi::DataType dtype, class Real = ffi::NativeType<dtype>>
ffi::ErrorOr<FloatAccumulation<Real>> read_float_accumulation(const Call& call) {
  using Buffer = ffi::Buffer<dtype>;
  const auto& args = call.args;
  if (args.size() != 3) return refuse("expected rates, a moment and a gradient");
  const auto rates = args.get<Buffer>(0), moment = args.get<Buffer>(1), gradient = args.get<Buffer>(2);
  if (!rates.has_value() || !moment.has_value() || !gradient.has_value()) {
    return refuse("rates, moment and gradient must share a supported dtype");
  }
  const Shape shape = less_last_axis(moment->dimensions()), leading = less_last_axis(rates->dimensions());
  const int64_t members = std::accumulate(leading.begin(), leading.end(), int64_t{1}, std::multiplies<>());
  if (rates->size_bytes() != members * sizeof(Rates<Real>) || leading.size() > shape.size() ||
      !same(leading, Shape(shape.begin(), leading.size()))) {
    return refuse("rates must hold decay, weight, carry, dither and measuring");
  }
  if (!same(gradient->dimensions(), shape)) return refuse("gradient must have moment's shape less its last axis");
  const auto geometry = read_geometry(call, shape, leading.size());
  if (!geometry.has_value()) return ffi::Unexpected(geometry.error());
  const FloatAccumulation<Real> task{*geometry, moment->typed_data(), gradient->typed_data(),
                                     reinterpret_cast<const Rates<Real>*>(rates->typed_data()), members};
  if (moment->dimensions().back() != task.slots()) return refuse("moment has the wrong number of slots");
  if (!is_alias(call, 0, task.moment)) return refuse("the result must be an alias of the moment");
  return task;
}

// The operands are rates, variance, codes, gradient and seeds. The results are
// the new variance and codes, in the buffers of the old.
template <ffi::DataType dtype, class Real = ffi::NativeType<dtype>>
ffi::ErrorOr<CodeAccumulation<Real>> read_code_accumulation(const Call& call) {
  using Buffer = ffi::Buffer<dtype>;
  const auto& args = call.args;
  if (args.size() != 5 || call.rets.size() != 2)
    return refuse("expected rates, a variance, codes, a gradient and seeds");
  const auto rates = args.get<Buffer>(0), variance = args.get<Buffer>(1), gradient = args.get<Buffer>(3);
  const auto seeds = args.get<ffi::Buffer<ffi::U32>>(4);
  if (!rates.has_value() || !variance.has_value() || !gradient.has_value() || !seeds.has_value()) {
    return refuse("rates, variance and gradient must share a supported dtype, and seeds must be uint32");
  }
  const Shape shape = variance->dimensions();
  if (rates->size_bytes() != sizeof(Rates<Real>))
    return refuse("rates must hold decay, weight, carry, dither and measuring");
  if (!same(gradient->dimensions(), shape) || !same(seeds->dimensions(), shape)) {
    return refuse("gradient and seeds must have the variance's shape");
  }
  const auto geometry = read_geometry(call, shape);
  if (!geometry.has_value()) return ffi::Unexpected(geometry.error());
  const auto codes = read_codes(args.get<ffi::AnyBuffer>(2), shape, geometry->size);
  if (!codes.has_value()) return ffi::Unexpected(codes.error());
  if (!is_alias(call, 0, variance->untyped_data()) || !is_alias(call, 1, codes->data)) {
    return refuse("the results must be aliases of the variance and the codes");
  }
  return CodeAccumulation<Real>{*geometry,
                                variance->typed_data(),
                                *codes,
                                gradient->typed_data(),
                                seeds->typed_data(),
                                reinterpret_cast<const Rates<Real>*>(rates->typed_data())};
}

// Calls `start` with the call's task, or with what is wrong with it. A call that names
// a method is a solve. Any other adds a gradient to V, which is one array or two.
template <ffi::DataType dtype, class Start>
auto with_task(const Call& call, Start start) {
  if (call.attributes.contains("spectrum")) return start(read_problem<dtype>(call));
  if (call.rets.size() == 1) return start(read_float_accumulation<dtype>(call));
  return start(read_code_accumulation<dtype>(call));
}

}  // namespace adablock

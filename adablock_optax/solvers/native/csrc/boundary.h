// Checks the buffers that XLA hands over, and describes them as a Problem.
#pragma once

#include <algorithm>
#include <string>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

namespace adablock {

namespace ffi = xla::ffi;

// Operands: scalars, moment, direction and, for AMSGrad, peaks.
// Results: one like the direction, and for AMSGrad the new peaks.
// They follow whatever the platform has already put in `binding`.
template <class Binding>
auto bind_solve(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<int64_t>("axis")
      .template Attr<int64_t>("size")
      .template Attr<bool>("spectrum");
}

template <ffi::DataType dtype, class Real = ffi::NativeType<dtype>>
ffi::ErrorOr<Problem<Real>> read_problem(ffi::RemainingArgs args, ffi::RemainingRets rets, int64_t axis, int64_t size,
                                         bool spectrum) {
  using Buffer = ffi::Buffer<dtype>;
  const auto refuse = [](const std::string& reason) {
    return ffi::Unexpected(ffi::Error::InvalidArgument("adablock native solver: " + reason));
  };
  if (rets.size() < 1 || rets.size() > (spectrum ? 2 : 1) || args.size() != rets.size() + 2) {
    return refuse("expected scalars, a moment, a direction, peaks only with spectrum, and a result for the last two");
  }
  const auto scalars = args.get<Buffer>(0), moment = args.get<Buffer>(1);
  if (!scalars.has_value() || !moment.has_value()) return refuse("scalars and moment must share a supported dtype");

  const auto shape = moment->dimensions();
  const int64_t rank = static_cast<int64_t>(shape.size()) - 1;
  if (scalars->size_bytes() != sizeof(Scalars<Real>)) return refuse("scalars must hold scale, eps, lower and upper");
  if (axis < 0 || axis >= rank) return refuse("axis " + std::to_string(axis) + " is out of range");
  if (size < 1 || size > kMaxSize) return refuse("size must be from 1 to " + std::to_string(kMaxSize));
  if (shape[rank] < size / 2 + 1 || shape[rank] > INT16_MAX) return refuse("moment has the wrong number of slots");

  const auto fits = [&](const Buffer& buffer) {
    const auto own = buffer.dimensions();
    return std::equal(own.begin(), own.end(), shape.begin(), shape.end() - 1);
  };
  Real *in[2] = {}, *out[2] = {};
  for (size_t i = 0; i < rets.size(); ++i) {
    auto arg = args.get<Buffer>(i + 2);
    auto ret = rets.get<Buffer>(i);
    if (!arg.has_value() || !ret.has_value() || !fits(*arg) || !fits(**ret)) {
      return refuse("direction, peaks and results must have moment's dtype, and moment's shape less its last axis");
    }
    in[i] = arg->typed_data();
    out[i] = (*ret)->typed_data();
  }

  int64_t outer = 1, inner = 1;
  for (int64_t i = 0; i < axis; ++i) outer *= shape[i];
  for (int64_t i = axis + 1; i < rank; ++i) inner *= shape[i];
  return Problem<Real>{moment->typed_data(), in[0], in[1], reinterpret_cast<const Scalars<Real>*>(scalars->typed_data()),
                       out[0], out[1], outer, shape[axis], inner, static_cast<int>(size),
                       static_cast<int>(shape[rank]), spectrum ? Method::kSpectrum : Method::kResolvents};
}

}  // namespace adablock

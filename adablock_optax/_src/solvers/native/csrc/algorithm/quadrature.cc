#include "algorithm/quadrature.h"

#include <cmath>

namespace adablock {
namespace {

constexpr double kPi = 3.14159265358979323846;

// The complete elliptic integral K of parameter 1 - complement, by the arithmetic-geometric mean.
double quarter_period(double complement) {
  double mean = 1, geometric = std::sqrt(complement);
  for (int step = 0; step < 12; ++step) {
    const double next = (mean + geometric) / 2;
    geometric = std::sqrt(mean * geometric);
    mean = next;
  }
  return kPi / (2 * mean);
}

// sqrt(knee) sn(u) / cn(u), of parameter 1 - knee. As a ratio of theta products
// in the complementary nome, it stays accurate however small the knee is.
double change_of_variable(double u, double knee) {
  const double other_period = quarter_period(1 - knee);
  const double nome = std::exp(-kPi * quarter_period(knee) / other_period), v = kPi * u / (2 * other_period);
  const auto factor = [&](int power) {
    const double q = std::pow(nome, power);
    return (1 - q * std::exp(2 * v)) * (1 - q * std::exp(-2 * v));
  };
  double t = 2 * std::pow(knee * nome, 0.25) * std::sinh(v);
  for (int n = 1; n <= 3; ++n) t *= factor(2 * n) / factor(2 * n - 1);
  return t;
}

template <class Real>
Quadrature<Real> midpoint_rule() {
  Quadrature<Real> rule;
  const double knee = rule.kKnee, spacing = quarter_period(knee) / rule.kTerms;
  for (int j = 0; j < rule.kTerms; ++j) {
    const double t = change_of_variable((j + 0.5) * spacing, knee);
    const double slope = std::sqrt((1 + t * t) * (knee + t * t));
    rule.node[j] = static_cast<Real>(t * t);
    rule.weight[j] = static_cast<Real>(2 / kPi * spacing * slope);
  }
  return rule;
}

}  // namespace

template <class Real>
const Quadrature<Real>& quadrature() {
  static const Quadrature<Real> rule = midpoint_rule<Real>();
  return rule;
}

template const Quadrature<float>& quadrature();
template const Quadrature<double>& quadrature();

}  // namespace adablock

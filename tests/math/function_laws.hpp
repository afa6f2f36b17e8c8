// The accuracy of sin, cos, rsqrt, erf, pow and logsumexp. Include it after a `Rig`.
#pragma once

#include <algorithm>
#include <limits>

#include "whole.hpp"

namespace {

/// `roundings` is the error allowed, in units of the type's epsilon. Zeros must have the right sign.
template <class T>
void check_accuracy(const std::string& name, const T* found, const Whole& right, double roundings) {
  using Limits = std::numeric_limits<T>;
  CAPTURE(name);
  for (std::size_t i = 0; i < right.values.size(); ++i) {
    const double exact = right.values[i];
    const auto rounded = static_cast<T>(exact);
    const double allowed = roundings * Limits::epsilon() * std::fabs(exact) + Limits::denorm_min();
    const bool close = std::isinf(rounded) ? found[i] == rounded : std::fabs(found[i] - exact) <= allowed;
    if (std::isnan(rounded) ? !std::isnan(found[i]) : !close || std::signbit(found[i]) != std::signbit(rounded))
      FAIL_CHECK("at index ", i, ": ", found[i], " should be ", exact);
  }
}

template <class T>
void check_unary_functions(const Rig& rig) {
  // The last of these is the double that lies nearest to a multiple of pi / 2.
  const std::vector<double> special{0, -0.0,   sw::inf, -sw::inf, std::nan(""),         1e-40, 1, 4,
                                    6, 0x1p27, 1e6,     1.7e308,  0x1.6ac5b262ca1ffp849};
  const Whole a({1200}, [&](const Index& at) {
    const auto i = static_cast<double>(at[0]);
    if (at[0] < std::ssize(special)) return static_cast<T>(special[at[0]]);
    if (at[0] % 4 == 0) return static_cast<T>(std::sin(i) * std::exp2(i / (sizeof(T) == 4 ? 10 : 1.18)));
    if (at[0] % 4 == 1) return static_cast<T>(std::floor(std::exp2(i / 45)) * 1.5707963267948966);
    return static_cast<T>(std::sin(i) * (at[0] % 4 == 2 ? 6.5 : std::exp2(i / 30 - 20)));
  });
  const auto x = place<T, 1>(rig, a);
  const auto close = [&](const char* name, const auto& expression, double (*function)(double)) {
    const Whole right(a.shape, [&](const Index& at) { return function(a(at)); });
    check_accuracy(name, sw::to_host(sw::eval(expression)).data(), right, 2);
  };
  // In double, glibc's own cosine is 8 roundings off at the last special value.
  close("sin", sw::sin(x), [](double v) { return static_cast<double>(sinl(v)); });
  close("cos", sw::cos(x), [](double v) { return static_cast<double>(cosl(v)); });
  close("erf", sw::erf(x), [](double v) { return std::erf(v); });
  close("rsqrt", sw::rsqrt(x), [](double v) { return 1 / std::sqrt(v); });
}

template <class T>
void check_pow(const Rig& rig) {
  const std::vector<double> special{0, -0.0, 1, -1, sw::inf, -sw::inf,   std::nan(""), 0.5,  -0.5,
                                    2, -2,   3, -3, 1e-40,   0x1p23 + 1, 0x1p52 + 1,   -1e30};
  const std::int64_t count = std::ssize(special);
  const Index shape{count + 30, count};
  const double range = std::numeric_limits<T>::max_exponent;
  // Past the special pairs, the results cover the type's whole range, from bases near 1 and far from it.
  const Whole bases(shape, [&](const Index& at) {
    const auto i = static_cast<double>(at[0] * count + at[1]);
    return static_cast<T>(at[0] < count ? special[at[0]] : std::exp2(std::sin(i) * std::exp2(at[1] - 10)));
  });
  const Whole exponents(shape, [&](const Index& at) {
    const auto i = static_cast<double>(at[0] * count + at[1]);
    return static_cast<T>(at[0] < count ? special[at[1]] : std::cos(3 * i) * 1.1 * range / std::log2(bases(at)));
  });
  const auto found = sw::to_host(sw::eval(sw::pow(place<T, 2>(rig, bases), place<T, 2>(rig, exponents))));
  check_accuracy("pow", found.data(), {shape, [&](const Index& at) { return std::pow(bases(at), exponents(at)); }}, 2);
}

}  // namespace

TEST_CASE("sin, cos, erf, rsqrt and pow are accurate over their whole range") {
  Rig::run(1, 1, [](Rig& rig) {
    check_unary_functions<float>(rig);
    check_unary_functions<double>(rig);
    check_pow<float>(rig);
    check_pow<double>(rig);
  });
}

TEST_CASE("logsumexp neither overflows nor loses infinities, under any layout") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Whole noise = Whole::random({3 + extent(9), extent(90)}, seed);
    const Whole a(noise.shape, [&](const Index& at) {
      if (at[0] == 0 || (at[0] > 3 && noise(at) < 0)) return -sw::inf;
      if (at[0] < 3 && at[1] == 0) return at[0] == 1 ? sw::inf : std::nan("");
      return noise(at) + 1000;
    });
    const Whole right = a.along(1, [](const std::vector<double>& line) {
      double total = 0;
      for (const double value : line) total += std::exp(value - 1000);
      return std::log(total) + 1000;
    });
    expect(rig, sw::logsumexp<1>(rig.mesh, place<float, 2, Rows, Columns>(rig, a)), right, 2);
    expect(rig, sw::logsumexp<1>(place<float, 2, Rows>(rig, a)), right, 2);
  });
}

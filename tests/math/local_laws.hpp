// Laws of the pointwise operations, the views and the reductions. Include it after a `Rig`.
#pragma once

#include <algorithm>

#include "whole.hpp"

namespace {

struct Hypotenuse {
  template <class Real>
  SHARDWISE_HD Real operator()(Real a, Real b) const {
    return a * a + b * b;
  }
};

template <class T>
void check_arithmetic(Rig& rig, std::uint64_t seed, const Index& shape) {
  const Whole a = Whole::random(shape, seed);
  const Whole b = Whole::random({shape[1]}, seed + 1);
  const Whole c = Whole::random({shape[0], 1}, seed + 2);
  auto x = place<T, 2, Rows, Columns>(rig, a);
  const auto row = place<T, 1>(rig, b);
  const auto column = place<float, 2, Rows>(rig, c);
  x *= row;
  expect(rig, sw::eval(x - column / 2 + 1), {shape, [&](const Index& at) { return a(at) * b(at) - c(at) / 2 + 1; }});
}

double variance_of(const std::vector<double>& values) {
  double squares = 0;
  const double mean = total_of(values) / static_cast<double>(values.size());
  for (const double value : values) squares += (value - mean) * (value - mean);
  return squares / static_cast<double>(values.size() - 1);
}

}  // namespace

TEST_CASE("pointwise expressions broadcast, slice what is replicated, and convert") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Index shape{extent(20), extent(300)};
    check_arithmetic<float>(rig, seed, shape);
    check_arithmetic<sw::bf16>(rig, seed, shape);
    check_arithmetic<double>(rig, seed, shape);
    const Whole a = Whole::random(shape, seed);
    const Whole b = Whole::random({shape[1], shape[0]}, seed + 1);
    const auto x = place<sw::f16, 2, sw::Shard<0, tp>>(rig, a);
    auto y = place<float, 2, sw::Shard<1, tp>, sw::Shard<1, dp>>(rig, b);
    sw::assign(sw::transpose(y), sw::map(Hypotenuse{}, sw::relu(x), sw::transpose(y)));
    expect(rig, y, {b.shape, [&](const Index& at) { return Hypotenuse{}(std::max(a({at[1], at[0]}), 0.0), b(at)); }});
    const auto pending = place<float, 2, sw::Partial<dp>>(rig, a);
    expect(rig, sw::eval(-pending * x + pending / 4),
           {shape, [&](const Index& at) { return a(at) / 4 - a(at) * a(at); }});
  });
}

TEST_CASE("the functions are accurate over their whole range") {
  Rig::run(1, 1, [](Rig& rig) {
    const auto check = [&]<class T>(T /*type*/) {
      const double special[] = {0, sw::inf, -sw::inf, std::nan(""), 1e-40, 88.7, 89, -103, -200, 709, 711, -744};
      const Whole a({1500}, [&](const Index& at) {
        const auto i = static_cast<double>(at[0]);
        return static_cast<T>(at[0] < 12 ? special[at[0]] : std::sin(i) * std::exp2(i / 60 - 20));
      });
      const auto x = place<T, 1>(rig, a);
      const auto close = [&](auto&& expression, double (*function)(double), double roundings) {
        const auto found = sw::to_host(sw::eval(expression));
        for (std::size_t i = 0; i < a.values.size(); ++i) {
          const auto right = static_cast<T>(function(a.values[i]));
          const T got = found.data()[i];
          const double allowed =
              roundings * std::numeric_limits<T>::epsilon() * std::fabs(right) + std::numeric_limits<T>::min();
          if (got != right && !(std::fabs(got - right) <= allowed) && !(std::isnan(got) && std::isnan(right)))
            FAIL_CHECK("at ", a.values[i], ": ", got, " should be ", right);
        }
      };
      close(sw::exp(x), [](double v) { return std::exp(v); }, 2);
      close(sw::log(x), [](double v) { return std::log(v); }, 4);
      close(sw::tanh(x), [](double v) { return std::tanh(v); }, 4);
      close(sw::sqrt(sw::abs(x)), [](double v) { return std::sqrt(std::fabs(v)); }, 1);
      close(
          sw::silu(x), [](double v) { return v * (v < 0 ? std::exp(v) / (1 + std::exp(v)) : 1 / (1 + std::exp(-v))); },
          4);
      close(sw::minimum(x, 1), [](double v) { return std::isnan(v) ? v : std::min(v, 1.0); }, 0);
      close(
          sw::gelu(sw::tanh(x)),
          [](double v) {
            return v = std::tanh(v), v / 2 * (1 + std::tanh(0.7978845608028654 * (v + 0.044715 * v * v * v)));
          },
          8);
    };
    check(0.0F);
    check(0.0);
  });
}

TEST_CASE("views carry placements along") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const std::int64_t width = extent(5);
    const Whole a = Whole::random({12, 4, width}, seed);
    const auto x = place<float, 3, Rows>(rig, a);
    expect(rig, sw::flatten(x), {{48 * width}, [&](const Index& at) { return a.values[at[0]]; }});
    const auto heads = sw::transpose<0, 2>(sw::unflatten<1>(sw::slice<1>(x, 0, 4), 2));
    static_assert(
        std::same_as<typename decltype(heads)::layout, sw::LayoutOn<decltype(rig.mesh), 4, sw::Shard<2, dp>>>);
    expect(rig, sw::slice<1>(heads, 1, 2),
           {{2, 1, 12, width}, [&](const Index& at) { return a({at[2], 2 + at[0], at[3]}); }});
  });
}

TEST_CASE("reductions of a whole tensor give one number on all ranks") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    Whole a = Whole::random({extent(60), 1 + extent(200)}, seed);
    const auto x = place<sw::bf16, 2, Rows>(rig, a);
    const auto y = place<float, 2, Rows, Columns>(rig, a);
    const auto pending = place<float, 2, sw::Partial<dp, sw::Avg>>(rig, a);
    const double squares = std::inner_product(a.values.begin(), a.values.end(), a.values.begin(), 0.0);
    CHECK(sw::sum(rig.mesh, x) == total_of(a.values));
    CHECK(sw::mean<double>(rig.mesh, pending) ==
          doctest::Approx(total_of(a.values) / static_cast<double>(a.values.size())).epsilon(1e-14));
    CHECK(sw::max(rig.mesh, y) == std::ranges::max(a.values));
    CHECK(sw::min(rig.mesh, sw::transpose(x)) == std::ranges::min(a.values));
    CHECK(sw::dot<double>(rig.mesh, x, y) == squares);
    CHECK(sw::norm(rig.mesh, pending) == static_cast<float>(std::sqrt(squares)));
    CHECK(sw::variance<double>(rig.mesh, y) == doctest::Approx(variance_of(a.values)).epsilon(1e-12));
    CHECK(sw::count_zeros(rig.mesh, x) == std::ranges::count(a.values, 0));
    a.values[seed * 7919 % a.values.size()] = std::nan("");
    const auto spoilt = place<float, 2, Rows, Columns>(rig, a);
    CHECK(std::isnan(sw::max(rig.mesh, spoilt)));
    CHECK(sw::count_non_finite(rig.mesh, spoilt) == 1);
  });
}

TEST_CASE("reductions along a dimension are Partial where it is sharded") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Whole a = Whole::random({extent(20), extent(40), 1 + extent(90)}, seed);
    const auto x = place<float, 3, Rows, Columns>(rig, a);
    using Line = const std::vector<double>&;
    static_assert(std::same_as<typename decltype(sw::sum<0>(x))::layout,
                               sw::LayoutOn<decltype(rig.mesh), 2, sw::Partial<dp>, sw::Shard<0, tp>>>);
    expect(rig, sw::sum<0>(x), a.along(0, total_of));
    expect(rig, sw::mean<1>(x), a.along(1, [](Line line) { return total_of(line) / static_cast<double>(line.size()); }),
           8);
    expect(rig, sw::max<1>(x), a.along(1, [](Line line) { return std::ranges::max(line); }));
    expect(rig, sw::min<2>(x), a.along(2, [](Line line) { return std::ranges::min(line); }));
    expect(rig, sw::count_zeros<0>(x), a.along(0, [](Line line) { return std::ranges::count(line, 0); }));
    expect(rig, sw::variance<2>(x), a.along(2, variance_of), 2);
    expect(rig, sw::norm<2>(x, 3),
           a.along(2,
                   [](Line line) {
                     return std::cbrt(std::accumulate(line.begin(), line.end(), 0.0,
                                                      [](double sum, double v) { return sum + std::fabs(v * v * v); }));
                   }),
           2);
    auto everything = sw::sum<0>(sw::sum<1>(sw::dot<2>(x, 2)));
    CHECK(sw::item(sw::all_reduce(rig.mesh, everything)) == 2 * total_of(a.values));
  });
}

TEST_CASE("columns reduce alike whether rows are wide, broadcast or strided") {
  Rig::run(1, 1, [](Rig& rig) {
    for (const std::int64_t width : {17, 100, 8300}) {
      const Whole a = Whole::random({7, width}, width);
      const Whole row_weights = Whole::random({7, 1}, 1);
      const Whole weighted({7, width}, [&](const Index& at) { return a(at) * row_weights({at[0], 0}); });
      const auto x = place<float, 2>(rig, a);
      expect(rig, sw::sum<0>(x), a.along(0, total_of));
      expect(rig, sw::min<0>(x), a.along(0, [](const std::vector<double>& line) { return std::ranges::min(line); }));
      expect(rig, sw::variance<0>(x), a.along(0, variance_of), 2);
      expect(rig, sw::dot<0>(x, place<sw::bf16, 2>(rig, row_weights)), weighted.along(0, total_of));
      const Whole inner({7, width - 1}, [&](const Index& at) { return a({at[0], at[1] + 1}); });
      expect(rig, sw::sum<0>(sw::slice<1>(x, 1, width)), inner.along(0, total_of));
    }
  });
}

TEST_CASE("random fills do not depend on the layout") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Whole blank = Whole::random({150 + extent(9), 70 + extent(90)}, 0);
    auto plain = place<float, 2>(rig, blank);
    auto split = place<float, 2, sw::Shard<0, tp>, sw::Shard<1, dp>>(rig, blank);
    for (const bool normal : {false, true}) {
      normal ? sw::fill_normal(plain, seed, 1, 2) : sw::fill_uniform(plain, seed, -2, 4);
      normal ? sw::fill_normal(split, seed, 1, 2) : sw::fill_uniform(split, seed, -2, 4);
      CHECK(sw::max(rig.mesh, sw::abs(plain - split)) == 0);
      CHECK(std::fabs(sw::mean(rig.mesh, split) - 1) < 0.08);
      CHECK(std::fabs(sw::variance(rig.mesh, split) - (normal ? 4 : 3)) < 0.25);
      CHECK((sw::max(rig.mesh, split) > 6.5) == normal);
    }
    sw::fill_normal(plain, seed + 1, 1, 2);
    CHECK(std::fabs(sw::mean(rig.mesh, (plain - 1) * (split - 1))) < 0.2);
  });
}

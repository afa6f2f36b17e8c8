// Laws of integer and bool tensors, and of the calls that give indices. Include it after a `Rig`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <map>

#include "whole.hpp"

namespace {

/// Every pair of the values, as two tensors whose elements go together.
template <class T>
struct AllPairs {
  std::vector<T> first;
  std::vector<T> second;

  AllPairs(std::initializer_list<T> values) {
    for (const T a : values) {
      first.insert(first.end(), values.size(), a);
      second.insert(second.end(), values);
    }
  }

  [[nodiscard]] auto on_device(const Rig& rig, const std::vector<T>& values) const {
    auto tensor = sw::zeros<T>(rig.mesh, sw::shape(values.size()));
    std::ranges::copy(values, tensor.data());
    return rig.to_device(std::move(tensor));
  }

  template <class X, class Function>
  void check(const X& x, Function right) const {
    const auto found = sw::to_host(x);
    for (std::size_t i = 0; i < first.size(); ++i) {
      if (found.data()[i] != right(first[i], second[i]))
        FAIL_CHECK("at ", first[i], " and ", second[i], ": ", found.data()[i], " is wrong");
    }
  }
};

/// One bit for each comparison. It takes numbers and tensors alike.
constexpr auto comparison_bits = [](const auto& a, const auto& b) {
  return (a < b) + (a <= b) * 2 + (a > b) * 4 + (a >= b) * 8 + (a == b) * 16 + (a != b) * 32;
};

template <class Integer>
Integer saturated(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value)) return 0;
  if (value >= -static_cast<double>(Limits::min())) return Limits::max();
  return value < static_cast<double>(Limits::min()) ? Limits::min() : static_cast<Integer>(value);
}

/// The indices of the `k` largest elements along `dim`, by a stable sort.
Whole top_indices(const Whole& whole, int dim, std::int64_t k) {
  Index shape = whole.shape;
  shape[dim] = k;
  std::map<Index, Index> orders;
  return {shape, [&](Index at) {
            const std::int64_t place = std::exchange(at[dim], 0);
            Index& order = orders[at];
            if (order.empty()) {
              std::vector<double> line;
              for (; at[dim] < whole.shape[dim]; ++at[dim]) {
                line.push_back(whole(at));
                order.push_back(at[dim]);
              }
              std::ranges::stable_sort(
                  order, [&](std::int64_t a, std::int64_t b) { return !std::isnan(line[b]) && !(line[a] <= line[b]); });
            }
            return static_cast<double>(order[place]);
          }};
}

template <class Result>
void expect_top(const Rig& rig, const Result& found, const Whole& whole, int dim, std::int64_t k) {
  const Whole indices = top_indices(whole, dim, k);
  expect(rig, found.indices, indices);
  expect(rig, found.values, {indices.shape, [&](Index at) {
                               at[dim] = static_cast<std::int64_t>(indices(at));
                               return whole(at);
                             }});
}

Whole first_largest(const Whole& whole, int dim) { return top_indices(whole, dim, 1).along(dim, total_of); }

}  // namespace

TEST_CASE("integers are exact over all of int64, and wrap") {
  Rig::run(1, 1, [](Rig& rig) {
    using Long = long long;
    constexpr Long odd = (Long{1} << 53) + 1;
    constexpr Long past_a_tie = (Long{1} << 60) + (Long{1} << 36) + 1;  // rounding it to a double makes a float's tie
    const AllPairs<Long> pairs{0, 1, -7, odd, odd - 1, past_a_tie, -past_a_tie, INT32_MIN, INT64_MAX, INT64_MIN};
    const auto a = pairs.on_device(rig, pairs.first);
    const auto b = pairs.on_device(rig, pairs.second);
    pairs.check(sw::eval(comparison_bits(a, b)), comparison_bits);
    const auto mixed = sw::eval(sw::maximum(a, b) * odd - sw::abs(sw::minimum(a, b)) + -sw::square(b));
    static_assert(std::same_as<typename decltype(mixed)::element_type, Long>);
    pairs.check(mixed, [](Long x, Long y) {
      const auto low = static_cast<std::uint64_t>(std::min(x, y));
      return static_cast<Long>(static_cast<std::uint64_t>(std::max(x, y)) * odd - (std::min(x, y) < 0 ? -low : low) -
                               static_cast<std::uint64_t>(y) * y);
    });
    pairs.check(sw::cast<float>(a), [](Long x, Long /*y*/) { return static_cast<float>(x); });
    pairs.check(sw::cast<double>(a), [](Long x, Long /*y*/) { return static_cast<double>(x); });
    pairs.check(sw::cast<std::int32_t>(a), [](Long x, Long /*y*/) { return static_cast<std::int32_t>(x); });
    CHECK(sw::item(sw::slice<0>(b, 3, 4)) == odd);
    check_error([&] { std::ignore = a < UINT64_MAX; }, {"too large for an int64"});
  });
}

TEST_CASE("floats compare as in IEEE 754, and saturate when they become integers") {
  Rig::run(1, 1, [](Rig& rig) {
    constexpr float infinity = std::numeric_limits<float>::infinity();
    const AllPairs<float> pairs{0, -0.0F, 1e-44F, 0.1F, -2.9F, 0x1p31F, -3e9F, 0x1p63F, infinity, -infinity, NAN};
    const auto a = pairs.on_device(rig, pairs.first);
    const auto b = pairs.on_device(rig, pairs.second);
    pairs.check(sw::eval(comparison_bits(a, b)), comparison_bits);
    pairs.check(sw::cast<std::int32_t>(b), [](float /*x*/, float y) { return saturated<std::int32_t>(y); });
    pairs.check(sw::cast<std::int64_t>(sw::cast<double>(b)),
                [](float /*x*/, float y) { return saturated<std::int64_t>(y); });
    pairs.check(sw::cast<bool>(b), [](float /*x*/, float y) { return y != 0; });
    // A sum is taken in double, where 0.1 is another number and the product does not round.
    CHECK(sw::sum(rig.mesh, (b == 0.1) != (b * 1e-30 * 1e-30 == 0)) == 6 * 11);
  });
}

TEST_CASE("masks select, count and move under any layout") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Index shape{extent(20), extent(150)};
    const Whole causal(shape, [](const Index& at) { return at[0] >= at[1]; });
    const Whole counts(shape, [&](const Index& at) { return (at[0] * 7 + at[1] + static_cast<int>(seed)) % 5 - 2; });
    const Whole noise = Whole::random(shape, seed);
    const Whole a(shape, [&](const Index& at) { return causal(at) != 0 ? noise(at) : std::nan(""); });
    const auto x = place<sw::bf16, 2, Rows, Columns>(rig, a);
    // [mask]
    const auto rows = sw::iota<0>(x);  // 0, 1, 2, ... with the shards that x has on dimension 0
    const auto columns = sw::iota<1>(x);
    const auto scores = sw::eval(sw::where(sw::unsqueeze<1>(rows) >= columns, x, -sw::inf));  // a causal mask
    // [/mask]
    static_assert(
        std::same_as<typename decltype(columns)::layout, sw::LayoutOn<decltype(rig.mesh), 1, sw::Shard<0, tp>>>);
    static_assert(std::same_as<decltype(scores), decltype(x)>);
    expect(rig, scores, {shape, [&](const Index& at) { return causal(at) != 0 ? a(at) : -sw::inf; }});

    auto n = place<std::int32_t, 2, Rows>(rig, counts);
    n *= 3;
    auto mask = sw::zeros_like<bool>(x);
    CHECK(sw::sum(rig.mesh, mask) == 0);
    sw::assign(mask, (n != 3) & !((x != scores) | (n > 3.5)));
    const Whole kept(shape, [&](const Index& at) { return causal(at) != 0 && counts(at) < 1; });
    CHECK(sw::sum(rig.mesh, mask) == total_of(kept.values));
    expect(rig, sw::sum<0>(mask), kept.along(0, total_of));
    expect(rig, sw::eval(mask * 0.5 + (n - 1) + n),
           {shape, [&](const Index& at) { return kept(at) / 2 + 6 * counts(at) - 1; }});
    const Whole turned({shape[1], shape[0]}, [&](const Index& at) { return kept({at[1], at[0]}); });
    expect(rig, sw::redistribute<sw::Shard<0, dp>, sw::Replicate<tp>>(rig.mesh, sw::transpose(mask)), turned);
    expect(rig, sw::transpose(mask), turned);
  });
}

TEST_CASE("top_k and argmax are those of a stable sort under any layout") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    Whole a = Whole::random({extent(9), extent(70), extent(3)}, seed);
    // Minus infinity and the least integer must still beat the padding of a short shard.
    for (double& value : a.values)
      value = value == 4 ? std::nan("") : (value < -1 ? -sw::inf : (value == 1 ? -0.0 : value));
    const Whole b(a.shape, [&](const Index& at) { return a(at) > 0 ? a(at) * 4 : -0x1p63; });
    const auto x = place<sw::bf16, 3, Rows, Columns>(rig, a);
    const auto n = place<std::int64_t, 3, sw::Shard<1, tp>, sw::Shard<1, dp>>(rig, b);
    for (const std::int64_t k : {std::int64_t{0}, std::min(extent(8), a.shape[1]), a.shape[1]}) {
      expect_top(rig, sw::top_k<1>(rig.mesh, x, k), a, 1, k);
      expect_top(rig, sw::top_k<1>(rig.mesh, n, k), b, 1, k);
    }
    expect(rig, sw::argmax<0>(rig.mesh, x), first_largest(a, 0));
    expect(rig, sw::argmax<2>(x), first_largest(a, 2));
    const std::int64_t too_many = a.shape[1] + 1;
    check_error([&] { std::ignore = sw::top_k<1>(rig.mesh, x, too_many); }, {"k must be from 0 to the extent"});
    if (rig.mesh.size() > 1) check_error([&] { std::ignore = sw::top_k<1>(rig.mesh, x, rig.mesh.rank() % 2); }, {"k"});
    check_error([&] { std::ignore = sw::top_k<2>(x, -1); }, {"but is -1"});
    check_error([&] { std::ignore = sw::argmax<2>(sw::slice<2>(x, 0, 0)); }, {"has no elements"});
  });
}

TEST_CASE("top_k searches long rows, aligned or not") {
  Rig::run(1, 1, [](Rig& rig) {
    std::mt19937_64 bits(1);
    // The first row has few ties, the second many, and the third rises.
    const Whole a({3, 35001}, [&](const Index& at) {
      return static_cast<double>(at[0] == 2 ? at[1] : bits() % (at[0] == 0 ? 1000000 : 3000));
    });
    const auto x = place<float, 2>(rig, a);
    expect_top(rig, sw::top_k<1>(x, 20), a, 1, 20);
    const Whole largest = first_largest(a, 1);
    expect(rig, sw::argmax<1>(x), largest);
    expect(rig, sw::argmax<1>(x > 2998.5),
           first_largest({a.shape, [&](const Index& at) { return a(at) > 2998.5; }}, 1));
  });
}

TEST_CASE("cat joins tensors and expressions, and slices what is replicated") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Whole a = Whole::random({1 + extent(9), extent(80)}, seed);
    const std::int64_t width = a.shape[1];
    const auto x = place<float, 2, Rows>(rig, a);
    const auto whole = place<sw::bf16, 2>(rig, a);
    const auto joined = sw::cat<1>(-x, sw::slice<1>(x, 0, 0), sw::slice<1>(whole, 0, 1), x);
    static_assert(std::same_as<decltype(joined), decltype(x)>);
    expect(rig, joined, {{a.shape[0], 2 * width + 1}, [&](const Index& at) {
                           return at[1] < width ? -a(at) : a({at[0], std::max<std::int64_t>(0, at[1] - width - 1)});
                         }});
    std::vector parts(3, x.view());
    expect(rig, sw::cat<1>(parts), {{a.shape[0], 3 * width}, a});
    parts.clear();
    check_error([&] { std::ignore = sw::cat<1>(parts); }, {"the list is empty"});
    check_error([&] { std::ignore = sw::cat<1>(x, sw::slice<0>(whole, 0, 1)); }, {"should have the extents of"});
  });
}

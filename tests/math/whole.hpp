// The law of the tensor math: a result's blocks are those of the same operation on whole tensors in double.
// The tests run on the device that `Rig` names, which the including file defines.
#pragma once

#include <cmath>
#include <numeric>
#include <random>

#include "../support/ranks.hpp"

using Index = std::vector<std::int64_t>;

/// Calls `visit(index)` for each index of a shape, row-major.
inline void for_each_index(const Index& shape, sw::FunctionRef<void(const Index&)> visit) {
  Index at(shape.size());
  for (auto left = std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>()); left > 0;
       --left) {
    visit(at);
    for (std::size_t dim = at.size(); dim-- > 0;) {
      at[dim] = (at[dim] + 1) % shape[dim];
      if (at[dim] != 0) break;
    }
  }
}

struct Whole {
  Index shape;
  std::vector<double> values;

  Whole(Index extents, sw::FunctionRef<double(const Index&)> element) : shape(std::move(extents)) {
    for_each_index(shape, [&](const Index& at) { values.push_back(element(at)); });
  }

  /// Multiples of 1/4 up to 4 in size, which every element type holds exactly.
  static Whole random(Index extents, std::uint64_t seed) {
    std::mt19937_64 bits(seed);
    return {std::move(extents), [&](const Index& /*at*/) { return static_cast<double>(bits() % 33) / 4 - 4; }};
  }

  /// Broadcasts, as NumPy does.
  double operator()(const Index& at) const {
    std::int64_t offset = 0;
    for (std::size_t dim = 0; dim < shape.size(); ++dim)
      offset = offset * shape[dim] + at[at.size() - shape.size() + dim] % shape[dim];
    return values[offset];
  }

  /// `reduce(values along dim)` for each other index.
  [[nodiscard]] Whole along(int dim, const std::function<double(const std::vector<double>&)>& reduce) const {
    Index rest = shape;
    rest.erase(rest.begin() + dim);
    return {rest, [&](Index at) {
              at.insert(at.begin() + dim, 0);
              std::vector<double> line;
              for (; at[dim] < shape[dim]; ++at[dim]) line.push_back((*this)(at));
              return reduce(line);
            }};
  }
};

inline double total_of(const std::vector<double>& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

/// What this rank holds of each element: the value, or under `Partial` a term that differs from the other ranks'.
inline double local_term(const sw::detail::ViewData& view, double value, std::int64_t position) {
  if (view.partial == 0) return value;  // adding a balance of 0 would lose the sign of a zero
  const int terms = sw::detail::ranks_along(view.grid, view.partial);
  const int mine =
      static_cast<int>((sw::detail::index_along(view.grid, view.partial, view.grid.coord) + position) % terms);
  using sw::detail::Reduction;
  if (view.pending_op == Reduction::max) return value - mine;
  if (view.pending_op == Reduction::min) return value + mine;
  const double balance = mine == 0 ? 1 - terms : 1;
  return balance + (mine == 0 || view.pending_op == Reduction::avg ? value : 0);
}

/// Calls `visit(element, index in the whole)` for a host tensor's dense local block.
inline void for_each_local(const sw::detail::ViewData& view, sw::FunctionRef<void(std::byte*, const Index&)> visit) {
  auto* element = static_cast<std::byte*>(view.memory.data);
  for_each_index({view.local_shape().begin(), view.local_shape().end()}, [&](Index at) {
    for (std::size_t dim = 0; dim < at.size(); ++dim) at[dim] += view.offset[dim];
    visit(std::exchange(element, element + sw::size_of(view.memory.type)), at);
  });
}

template <class Function>
auto with_element(sw::DType type, Function function) {
  if (type == sw::DType::boolean) return function(false);
  if (type == sw::DType::i32) return function(std::int32_t{});
  if (type == sw::DType::i64) return function(std::int64_t{});
  if (type == sw::DType::f32) return function(0.0F);
  if (type == sw::DType::bf16) return function(sw::bf16{});
  return type == sw::DType::f16 ? function(sw::f16{}) : function(0.0);
}

inline void fill_from(const sw::detail::ViewData& view, const Whole& whole) {
  for_each_local(view, [&](std::byte* element, const Index& at) {
    with_element(view.memory.type, [&](auto number) {
      number = static_cast<decltype(number)>(
          local_term(view, whole(at), std::accumulate(at.begin(), at.end(), std::int64_t{0})));
      std::memcpy(element, &number, sizeof number);
    });
  });
}

/// `roundings` is the error allowed, in units of the type's precision times (1 + |expected|).
inline void compare_with(const sw::detail::ViewData& view, const Whole& expected, double roundings) {
  REQUIRE((Index(view.global_shape().begin(), view.global_shape().end()) == expected.shape));
  constexpr double precision[] = {0x1p-24, 0x1p-8, 0x1p-11, 0x1p-53};
  int wrong = 0;
  for_each_local(view, [&](const std::byte* element, const Index& at) {
    const double found = with_element(view.memory.type, [&](auto number) {
      std::memcpy(static_cast<void*>(&number), element, sizeof number);
      return static_cast<double>(number);
    });
    const double right = expected(at);
    const double unit = view.memory.type < sw::DType::i32 ? precision[static_cast<int>(view.memory.type)] : 0;
    const double allowed = roundings * unit * (1 + std::fabs(right));
    const bool close =
        found == right || std::fabs(found - right) <= allowed || (std::isnan(found) && std::isnan(right));
    if (!close && wrong++ == 0) FAIL_CHECK(view.description(), ": ", found, " should be ", right);
  });
}

template <class T, int Dims, class... P, class Rig>
auto place(const Rig& rig, const Whole& whole, const sw::ViewOptions& options = {}) {
  sw::Shape<Dims> shape{};
  std::copy(whole.shape.begin(), whole.shape.end(), shape.begin());
  auto tensor = sw::zeros<T, P...>(rig.mesh, shape, options);
  fill_from(data_of(tensor), whole);
  return rig.to_device(std::move(tensor));
}

template <class Rig, class X>
void expect(const Rig& rig, const X& x, const Whole& expected, double roundings = 0) {
  if constexpr (sw::Reduced<const X&>) {
    compare_with(data_of(sw::to_host(x)), expected, roundings);
  } else {
    expect(rig, sw::redistribute<sw::Replicate<dp>, sw::Replicate<tp>>(rig.mesh, x), expected, roundings);
  }
}

using Extent = std::function<std::int64_t(int)>;

/// Runs `body(rig, seed, extent)` on several meshes. `extent(most)` draws a length, the same on all ranks, and often a
/// tiny one.
template <class Rig>
void on_meshes(int rounds, sw::FunctionRef<void(Rig&, std::uint64_t, const Extent&)> body) {
  constexpr std::pair<int, int> sizes[] = {{1, 1}, {2, 1}, {1, 2}, {1, 3}, {4, 1}, {2, 2}};
  for (const auto& [dp_size, tp_size] : sizes) {
    Rig::run(dp_size, tp_size, [&, salt = 10 * dp_size + tp_size](Rig& rig) {
      for (int round = 0; round < rounds; ++round) {
        const std::uint64_t seed = 1000 * round + salt;
        CAPTURE(seed);
        std::mt19937_64 bits(seed);
        body(rig, seed, [&](int most) { return static_cast<std::int64_t>(1 + bits() % (bits() % 3 == 0 ? 3 : most)); });
      }
    });
  }
}

using Rows = sw::Shard<0, dp>;
using Columns = sw::Shard<1, tp>;

// Other views of the same memory, with their placements carried along. They neither copy nor communicate.
// As with `view`, what does not fit is reported by the call that uses the result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "operands.hpp"

namespace shardwise {

/// The tensor has a dimension `Dim`, counting from 0.
template <class X, int Dim>
concept HasDim = (Dim >= 0 && Dim < std::remove_cvref_t<X>::dims);

/// Each rank holds the whole of this dimension.
template <class X, int Dim>
concept WholeAlong = (detail::LayoutSpec::of<typename std::remove_cvref_t<X>::layout>().nest(Dim) == 0);

namespace detail {

template <bool InRange>
constexpr bool require_dim() {
  static_assert(InRange, "shardwise: this dimension is out of range; name one that the tensor has, counting from 0.");
  return InRange;
}

template <bool Whole>
constexpr bool require_whole() {
  static_assert(Whole,
                "shardwise: this operation needs the whole of a dimension that is sharded; gather it with "
                "sw::redistribute first.");
  return Whole;
}

template <class L, class Map>
struct Remapped {
  static constexpr LayoutSpec spec = LayoutSpec::of<L>(true).remapped(Map::map());
};

/// A view's shape, strides and start, to be edited.
struct Geometry {
  std::array<std::int64_t, max_dims + 1> shape{};
  std::array<std::int64_t, max_dims + 1> stride{};
  std::int64_t start = 0;
  const char* problem = nullptr;

  explicit Geometry(const ViewData& view) {
    for (int dim = 0; dim < view.local.dims; ++dim) {
      shape[dim] = view.shape[dim];
      stride[dim] = view.local.stride[dim];
    }
  }

  void insert(int at, std::int64_t extent, std::int64_t step) {
    for (int dim = max_dims; dim > at; --dim) {
      shape[dim] = shape[dim - 1];
      stride[dim] = stride[dim - 1];
    }
    shape[at] = extent;
    stride[at] = step;
  }

  void erase(int at) {
    for (int dim = at; dim < max_dims; ++dim) {
      shape[dim] = shape[dim + 1];
      stride[dim] = stride[dim + 1];
    }
  }
};

[[gnu::noinline]] inline ViewData derive(const ViewData& from, std::span<const PlacementInfo> placements, int dims,
                                         const Geometry& geometry) {
  ViewData view(from.grid, placements, {geometry.shape.data(), geometry.shape.data() + dims}, from.memory.type,
                ties_of(from, placements));
  view.name = from.name;
  if (!from.problem.empty()) view.refuse({"comes from ", label_of(from), ", which ", from.problem});
  if (geometry.problem != nullptr) view.refuse({"cannot be made from ", label_of(from), ": ", geometry.problem});
  const std::int64_t offset = view.count > 0 ? geometry.start * size_of(from.memory.type) : 0;
  view.adopt(from, static_cast<std::byte*>(from.memory.data) + offset, geometry.stride.data());
  return view;
}

/// Whether sharding `outer` rows of `inner` elements by rows cuts in the same places as sharding the elements.
inline bool cuts_alike(const ViewData& view, int dim, std::int64_t outer, std::int64_t inner) {
  for (const PlacementInfo& placement : view.placements) {
    if (placement.kind != PlacementKind::shard || placement.dim != dim || inner <= 1) continue;
    const int parts = view.grid.extent[placement.axis];
    if (outer % parts != 0) return false;
    outer /= parts;
  }
  return true;
}

/// `edit(Geometry&, const ViewData&)` describes the new view, and `Map` says where the dimensions went.
template <int Dims, class Map, class X, class Edit>
auto make_view(X&& x, Edit edit) {
  using Bare = std::remove_cvref_t<X>;
  require_borrowed<std::is_lvalue_reference_v<X> || !is_owning<Bare>>();
  using L = LayoutFrom<typename Bare::layout::axes, Remapped<typename Bare::layout, Map>>;
  require_layout<typename L::axes, Dims>();
  Geometry geometry(data_of(x));
  edit(geometry, data_of(x));
  return Factory::make<View<std::remove_pointer_t<decltype(x.data())>, Dims, typename Bare::device, L>>(
      derive(data_of(x), L::placements, Dims, geometry));
}

// These maps are types, because nvcc cannot pass on a `DimMap` as a template argument.

template <int A, int B>
struct Swapping {
  static constexpr DimMap map() {
    DimMap map = shifted(0);
    std::swap(map[A], map[B]);
    return map;
  }
};

/// Dimensions from `First` on move by `Shift`.
template <int First, int Shift>
struct Shifting {
  static constexpr DimMap map() {
    DimMap map = shifted(0);
    for (int dim = First; dim < max_dims; ++dim) map[dim] += Shift;
    return map;
  }
};

template <class X>
inline constexpr int dims_of = std::remove_cvref_t<X>::dims;

}  // namespace detail

/// Returns a view of `x` with the dimensions `A` and `B` swapped.
template <int A, int B, AnyTensor X>
[[nodiscard]] auto transpose(X&& x) {
  if constexpr (detail::require_dim<HasDim<X, A> && HasDim<X, B>>()) {
    return detail::make_view<detail::dims_of<X>, detail::Swapping<A, B>>(
        std::forward<X>(x), [](detail::Geometry& to, const auto& /*from*/) {
          std::swap(to.shape[A], to.shape[B]);
          std::swap(to.stride[A], to.stride[B]);
        });
  }
}

/// The same for the last two dimensions.
template <AnyTensor X>
[[nodiscard]] auto transpose(X&& x) {
  return transpose<detail::dims_of<X> - 2, detail::dims_of<X> - 1>(std::forward<X>(x));
}

/// Returns a view of `x` with a new dimension of extent 1 before `Dim`.
template <int Dim, AnyTensor X>
[[nodiscard]] auto unsqueeze(X&& x) {
  if constexpr (detail::require_dim<Dim >= 0 && Dim <= detail::dims_of<X>>()) {
    return detail::make_view<detail::dims_of<X> + 1, detail::Shifting<Dim, 1>>(
        std::forward<X>(x), [](detail::Geometry& to, const auto& /*from*/) { to.insert(Dim, 1, 1); });
  }
}

/// Returns a view of the indices [begin, end) of dimension `Dim`, which must not be sharded.
template <int Dim, AnyTensor X>
[[nodiscard]] auto slice(X&& x, std::int64_t begin, std::int64_t end) {
  if constexpr (detail::require_dim<HasDim<X, Dim>>() && detail::require_whole<WholeAlong<X, Dim>>()) {
    return detail::make_view<detail::dims_of<X>, detail::Shifting<0, 0>>(
        std::forward<X>(x), [=](detail::Geometry& to, const auto& /*from*/) {
          if (begin < 0 || begin > end || end > to.shape[Dim])
            return static_cast<void>(to.problem = "the slice is out of range");
          to.shape[Dim] = end - begin;
          to.start = begin * to.stride[Dim];
        });
  }
}

/// Returns a view of `x` with the dimensions `First` to `Last` merged into one. It accepts a shard only on the first of
/// them, and only if that divides evenly.
template <int First, int Last, AnyTensor X>
[[nodiscard]] auto flatten(X&& x) {
  if constexpr (!detail::require_dim<HasDim<X, First> && HasDim<X, Last> && First <= Last>()) {
    return;
  } else if constexpr (First == Last) {
    return transpose<First, First>(std::forward<X>(x));
  } else if constexpr (detail::require_whole<WholeAlong<X, Last>>()) {
    const auto join_last_two = [](detail::Geometry& to, const detail::ViewData& from) {
      const std::int64_t inner = to.shape[Last];
      if (inner > 1 && from.local.extent[Last - 1] > 1 && to.stride[Last - 1] != inner * to.stride[Last]) {
        to.problem = "its strides do not allow that; make a dense copy with sw::eval";
      }
      if (!detail::cuts_alike(from, Last - 1, to.shape[Last - 1], inner))
        to.problem = "the first dimension is sharded unevenly";
      to.shape[Last - 1] *= inner;
      if (inner != 1) to.stride[Last - 1] = to.stride[Last];
      to.erase(Last);
    };
    return flatten<First, Last - 1>(
        detail::make_view<detail::dims_of<X> - 1, detail::Shifting<Last, -1>>(std::forward<X>(x), join_last_two));
  }
}

/// The same for all dimensions.
template <AnyTensor X>
[[nodiscard]] auto flatten(X&& x) {
  return flatten<0, detail::dims_of<X> - 1>(std::forward<X>(x));
}

/// Returns a view of `x` in which dimension `Dim`, of extent n, becomes two, of extents `outer` and n / outer. Its
/// shards pass to the first of the two, which they must divide evenly.
template <int Dim, AnyTensor X>
[[nodiscard]] auto unflatten(X&& x, std::int64_t outer) {
  if constexpr (detail::require_dim<HasDim<X, Dim>>()) {
    const auto split = [outer](detail::Geometry& to, const detail::ViewData& from) {
      const bool divides = outer > 0 && to.shape[Dim] % outer == 0;
      const std::int64_t inner = divides ? to.shape[Dim] / outer : 0;
      if (!divides || !detail::cuts_alike(from, Dim, outer, inner))
        to.problem = "the parts do not divide the dimension and its shards evenly";
      to.shape[Dim] = inner;
      to.insert(Dim, divides ? outer : 0, inner * to.stride[Dim]);
    };
    return detail::make_view<detail::dims_of<X> + 1, detail::Shifting<Dim + 1, 1>>(std::forward<X>(x), split);
  }
}

}  // namespace shardwise

// Other views of the same memory, with their placements carried along. They neither copy nor communicate.
// As with `view`, what does not fit is reported by the call that uses the result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "operands.hpp"

namespace shardwise {

/// The tensor type `X` has a dimension `Dim`, counting from 0.
template <class X, int Dim>
concept HasDim = (Dim >= 0 && Dim < std::remove_cvref_t<X>::dims);

/// No axis shards dimension `Dim` of the tensor type `X`, so each rank holds the whole of it.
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
  static constexpr LayoutSpec spec = [] {
    LayoutSpec result = LayoutSpec::of<L>(true).remapped(Map::map());
    if constexpr (requires { Map::inner_axes; }) {
      for (PlacementInfo& item : result.items)
        item.dim += item.kind == PlacementKind::shard ? static_cast<int>((Map::inner_axes >> item.axis) & 1) : 0;
    }
    return result;
  }();
};

/// A view's shape, strides, start and given extents, to be edited.
struct Geometry {
  std::array<std::int64_t, max_dims + 1> shape{};
  std::array<std::int64_t, max_dims + 1> stride{};
  std::int64_t start = 0;
  const char* problem = nullptr;
  Divisions divisions;

  explicit Geometry(const ViewData& view) : divisions(view.divisions) {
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
                ties_of(from, placements), geometry.problem == nullptr ? geometry.divisions : Divisions{});
  view.name = from.name;
  if (!from.problem.empty()) view.refuse({"comes from ", label_of(from), ", which ", from.problem});
  if (geometry.problem != nullptr) view.refuse({"cannot be made from ", label_of(from), ": it ", geometry.problem});
  const std::int64_t offset = view.count > 0 ? geometry.start * size_of(from.memory.type) : 0;
  view.adopt(from, static_cast<std::byte*>(from.memory.data) + offset, geometry.stride.data());
  return view;
}

/// Whether sharding `outer` rows of `inner` elements by rows cuts in the same places as sharding the elements.
inline bool cuts_alike(const ViewData& view, int dim, std::int64_t outer, std::int64_t inner) {
  if (view.given_division(dim) != nullptr) return false;
  for (const PlacementInfo& placement : view.placements) {
    if (placement.kind != PlacementKind::shard || placement.dim != dim || inner <= 1) continue;
    const int parts = view.grid.extent[placement.axis];
    if (outer % parts != 0) return false;
    outer /= parts;
  }
  return true;
}

/// Works out how the ranks divide the dimension that `flatten` makes of `dim` and the next one. A rank's extent in it
/// is the product of its extents in those two. If the second is sharded, it also records both for `unflatten`.
SHARDWISE_COLD inline void join_divisions(Geometry& to, const ViewData& from, int dim) {
  if (from.is_interleaved(dim) || from.is_interleaved(dim + 1))
    return static_cast<void>(to.problem = has_interleaved_rows);
  const Division outer = from.division_of(dim);
  const Division inner = from.division_of(dim + 1);
  Division joined{outer.axes, {0}};
  joined.axes.insert(joined.axes.end(), inner.axes.begin(), inner.axes.end());
  for (std::size_t i = 0; i + 1 < outer.bounds.size(); ++i) {
    for (std::size_t j = 0; j + 1 < inner.bounds.size(); ++j)
      joined.bounds.push_back(joined.bounds.back() + outer.extent_of(i) * inner.extent_of(j));
  }
  if (!inner.axes.empty()) {
    joined.interleaving = {outer.axes.size(), outer.bounds, inner.bounds};
    to.divisions = to.divisions.with(Division::even(from.grid, inner.axes, 0), from.grid);  // drops the inner one
  }
  to.divisions = to.divisions.with(std::move(joined), from.grid);
}

/// Gives the two dimensions that `dim` becomes their extents. `inner_axes` are to shard the second.
SHARDWISE_COLD inline void split_division(Geometry& to, const ViewData& from, int dim, std::int64_t outer,
                                          std::int64_t inner, AxisMask inner_axes) {
  Division whole = from.division_of(dim);
  if (inner_axes == 0) {
    if (whole.is_interleaved()) to.problem = has_interleaved_rows;
    for (std::int64_t& bound : whole.bounds) {
      if (inner == 0 || bound % inner != 0) return static_cast<void>(to.problem = "is sharded in the middle of a part");
      bound /= inner;
    }
    to.divisions = to.divisions.with(std::move(whole), from.grid);
    return;
  }
  const auto middle = whole.axes.begin() + static_cast<std::ptrdiff_t>(whole.interleaving.outer_axes);
  const Division parts[] = {{{whole.axes.begin(), middle}, whole.interleaving.outer},
                            {{middle, whole.axes.end()}, whole.interleaving.inner}};
  AxisMask flattened = 0;
  for (const int axis : parts[1].axes) flattened |= 1U << axis;
  if (!whole.is_interleaved() || flattened != inner_axes || parts[0].bounds.back() != outer)
    return static_cast<void>(to.problem = "was not flattened from dimensions with these extents and axes");
  for (const Division& part : parts) {
    if (!part.axes.empty()) to.divisions = to.divisions.with(part, from.grid);
  }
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

/// Dimensions from `First` on move by `Shift`. The shards along `InnerAxes` go to the next dimension.
template <int First, int Shift, AxisMask InnerAxes = 0>
struct Shifting {
  static constexpr AxisMask inner_axes = InnerAxes;

  static constexpr DimMap map() {
    DimMap map = shifted(0);
    for (int dim = First; dim < max_dims; ++dim) map[dim] += Shift;
    return map;
  }
};

template <class X>
inline constexpr int dims_of = std::remove_cvref_t<X>::dims;

}  // namespace detail

/// Returns a view of `x` with the dimensions `A` and `B` swapped, along with their shards. It neither copies nor
/// communicates.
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

/// Returns a view of `x` with its last two dimensions swapped, along with their shards. It neither copies nor
/// communicates.
template <AnyTensor X>
[[nodiscard]] auto transpose(X&& x) {
  return transpose<detail::dims_of<X> - 2, detail::dims_of<X> - 1>(std::forward<X>(x));
}

/// Returns a view of `x` with a new dimension of extent 1 before `Dim`. It neither copies nor communicates.
template <int Dim, AnyTensor X>
[[nodiscard]] auto unsqueeze(X&& x) {
  if constexpr (detail::require_dim<Dim >= 0 && Dim <= detail::dims_of<X>>()) {
    return detail::make_view<detail::dims_of<X> + 1, detail::Shifting<Dim, 1>>(
        std::forward<X>(x), [](detail::Geometry& to, const auto& /*from*/) { to.insert(Dim, 1, 1); });
  }
}

/// Returns a view of `x` that has the indices from `begin` up to, but not including, `end` along dimension `Dim`, which
/// must not be sharded. It neither copies nor communicates. If those indices are out of range, the view is invalid, and
/// the call that uses it throws `Error`.
template <int Dim, AnyTensor X>
[[nodiscard]] auto slice(X&& x, std::int64_t begin, std::int64_t end) {
  if constexpr (detail::require_dim<HasDim<X, Dim>>() && detail::require_whole<WholeAlong<X, Dim>>()) {
    return detail::make_view<detail::dims_of<X>, detail::Shifting<0, 0>>(
        std::forward<X>(x), [=](detail::Geometry& to, const auto& /*from*/) {
          if (begin < 0 || begin > end || end > to.shape[Dim])
            return static_cast<void>(to.problem = "does not reach that far, so the slice is out of range");
          to.shape[Dim] = end - begin;
          to.start = begin * to.stride[Dim];
        });
  }
}

/// Returns a view of `x` with the dimensions `First` to `Last` merged into one, which all their shards pass to. If any
/// but the first is sharded, as in a batch of sharded sequences, the ranks' rows interleave. A call that needs their
/// order, such as a gather, then throws until `unflatten` has restored the dimensions. `flatten` neither copies nor
/// communicates. If a rank's strides do not allow the merge, its view is invalid. A call that uses the view then throws
/// `Error` on all ranks if it takes the mesh, and otherwise only on that rank.
template <int First, int Last, AnyTensor X>
[[nodiscard]] auto flatten(X&& x) {
  if constexpr (!detail::require_dim<HasDim<X, First> && HasDim<X, Last> && First <= Last>()) {
    return;
  } else if constexpr (First == Last) {
    return transpose<First, First>(std::forward<X>(x));
  } else {
    const auto join_last_two = [](detail::Geometry& to, const detail::ViewData& from) {
      const std::int64_t inner = from.local.extent[Last];
      if (from.problem.empty() &&
          (!WholeAlong<X, Last> || !detail::cuts_alike(from, Last - 1, to.shape[Last - 1], inner)))
        detail::join_divisions(to, from, Last - 1);
      if (inner > 1 && from.local.extent[Last - 1] > 1 && to.stride[Last - 1] != inner * to.stride[Last])
        to.problem = "has strides that do not allow that; make a dense copy with sw::eval";
      to.shape[Last - 1] *= to.shape[Last];
      if (inner != 1) to.stride[Last - 1] = to.stride[Last];
      to.erase(Last);
    };
    return flatten<First, Last - 1>(
        detail::make_view<detail::dims_of<X> - 1, detail::Shifting<Last, -1>>(std::forward<X>(x), join_last_two));
  }
}

/// Returns a view of `x` with all its dimensions merged into one, as `flatten<First, Last>` does for some. It neither
/// copies nor communicates. If this rank's strides do not allow the merge, the view is invalid, and the call that uses
/// it throws `Error`.
template <AnyTensor X>
[[nodiscard]] auto flatten(X&& x) {
  return flatten<0, detail::dims_of<X> - 1>(std::forward<X>(x));
}

/// Returns a view of `x` in which dimension `Dim`, of extent n, becomes two, of extents `outer` and n / outer. Its
/// shards pass to the first of the two. To undo a `flatten` whose second dimension was sharded, name the axes that
/// sharded it as `InnerAxes`. It neither copies nor communicates. If `outer` does not divide n, or if a shard ends
/// inside one of the `outer` parts, the view is invalid, and the call that uses it throws `Error`.
template <int Dim, class... InnerAxes, AnyTensor X>
[[nodiscard]] auto unflatten(X&& x, std::int64_t outer) {
  using L = typename std::remove_cvref_t<X>::layout;
  if constexpr (detail::require_dim<HasDim<X, Dim>>() && detail::require_axes_of<typename L::axes, InnerAxes...>()) {
    constexpr detail::AxisMask inner_axes = (0U | ... | (1U << L::axes::template index_of<InnerAxes>));
    static_assert((inner_axes & ~detail::LayoutSpec::of<L>().axes_sharding(Dim)) == 0,
                  "shardwise: this axis does not shard the dimension that is unflattened; leave it out.");
    const auto split = [outer](detail::Geometry& to, const detail::ViewData& from) {
      const bool divides = outer > 0 && to.shape[Dim] % outer == 0;
      const std::int64_t inner = divides ? to.shape[Dim] / outer : 0;
      if (!divides) to.problem = "has an extent that the parts do not divide";
      if (divides && from.problem.empty() && (inner_axes != 0 || !detail::cuts_alike(from, Dim, outer, inner)))
        detail::split_division(to, from, Dim, outer, inner, inner_axes);
      std::int64_t inner_here = inner;
      if (inner_axes != 0 && to.problem == nullptr && from.problem.empty())
        inner_here = from.given_division(Dim)->inner_extent_at(from.grid);
      to.shape[Dim] = inner;
      to.insert(Dim, divides ? outer : 0, inner_here * to.stride[Dim]);
    };
    return detail::make_view<detail::dims_of<X> + 1, detail::Shifting<Dim + 1, 1, inner_axes>>(std::forward<X>(x),
                                                                                               split);
  }
}

}  // namespace shardwise

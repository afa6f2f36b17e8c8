// A tensor's placements on a mesh as one type: the rules that they obey, and their canonical order.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <tuple>
#include <utility>

#include "axes.hpp"
#include "placement.hpp"

namespace shardwise {

inline constexpr int max_dims = 8;

/// Placements in canonical order. Name one through `LayoutOn`, which sorts them.
template <class MeshAxes, class... P>
struct Layout {
  using axes = MeshAxes;
  static constexpr std::array<detail::PlacementInfo, sizeof...(P)> placements{
      detail::PlacementTraits<P>::template info<MeshAxes>...};

  static constexpr int count_of(detail::PlacementKind kind) {
    return count_if([kind](const detail::PlacementInfo& placement) { return placement.kind == kind; });
  }

  template <class Predicate>
  static constexpr int count_if(Predicate predicate) {
    int count = 0;
    for (const auto& placement : placements) count += predicate(placement) ? 1 : 0;
    return count;
  }
};

template <class MeshAxes, class... P>
std::string to_string(Layout<MeshAxes, P...> layout) {
  return detail::describe(layout.placements);
}

template <class Stream, class MeshAxes, class... P>
Stream& operator<<(Stream& stream, Layout<MeshAxes, P...> layout) {
  stream << to_string(layout);
  return stream;
}

namespace detail {

template <class L>
constexpr bool has_kind(PlacementKind kind) {
  return L::count_of(kind) > 0;
}

template <class L>
constexpr int count_on_stages(PlacementKind kind) {
  return L::count_if([kind](const PlacementInfo& p) { return p.kind == kind && p.axis == L::axes::stage_axis; });
}

template <class L, class Predicate>
constexpr bool any_pair(Predicate predicate) {
  for (std::size_t i = 0; i != L::placements.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      if (predicate(L::placements[i], L::placements[j])) return true;
    }
  }
  return false;
}

constexpr bool same_axis(const PlacementInfo& a, const PlacementInfo& b) { return a.axis == b.axis; }

constexpr bool different_ops(const PlacementInfo& a, const PlacementInfo& b) {
  return a.kind == PlacementKind::partial && b.kind == PlacementKind::partial && a.op != b.op;
}

template <int Dims>
constexpr bool outside_dims(const PlacementInfo& placement) {
  return placement.kind == PlacementKind::shard && (placement.dim < 0 || placement.dim >= Dims);
}

}  // namespace detail

template <class L>
concept EachAxisOnce = (!detail::any_pair<L>(detail::same_axis));

template <class L, int Dims>
concept DimsInRange = (L::count_if(detail::outside_dims<Dims>) == 0);

template <class L>
concept OnePartialOp = (!detail::any_pair<L>(detail::different_ops));

template <class L>
concept NoReplicateOnStages = (detail::count_on_stages<L>(detail::PlacementKind::replicate) == 0);

template <class L>
concept NoSplitOnStages = (detail::count_on_stages<L>(detail::PlacementKind::shard) == 0 &&
                           detail::count_on_stages<L>(detail::PlacementKind::partial) == 0);

template <class L>
concept TiedOnlyOnStages =
    (detail::count_on_stages<L>(detail::PlacementKind::tied) == L::count_of(detail::PlacementKind::tied));

namespace detail {

template <class MeshAxes, int Dims, class... P>
constexpr bool require_layout() {
  static_assert(Dims >= 0 && Dims <= max_dims, "shardwise: a tensor has 8 dimensions at most; merge some.");
  static_assert((Placement<P> && ...),
                "shardwise: this is not a placement; use Shard, Replicate, Partial, Ragged or Tied.");
  if constexpr ((Placement<P> && ...)) {
    if constexpr (require_axes_of<MeshAxes, typename PlacementTraits<P>::axis...>()) {
      using L = Layout<MeshAxes, P...>;
      static_assert(EachAxisOnce<L>, "shardwise: an axis is used twice in this layout; give each axis one placement.");
      static_assert(DimsInRange<L, Dims>,
                    "shardwise: a Shard's dimension is out of range; pass a shape that has it, counting from 0.");
      static_assert(OnePartialOp<L>, "shardwise: a tensor has one Partial operation; use the same one on each axis.");
      static_assert(NoReplicateOnStages<L>,
                    "shardwise: Replicate is not allowed on a Stages axis; use Tied and list the stages.");
      static_assert(NoSplitOnStages<L>,
                    "shardwise: stages hold different tensors; leave the Stages axis unnamed, or use Tied.");
      static_assert(TiedOnlyOnStages<L>, "shardwise: Tied needs a Stages axis; on other axes use Replicate.");
      return true;
    }
  }
  return false;
}

template <std::size_t N>
struct Selection {
  std::array<std::size_t, N> index{};
  std::size_t count = 0;
};

/// Shards stably sorted by dimension, then the rest in mesh order, less those that an unnamed axis means anyway.
template <class L>
constexpr auto canonical_order() {
  Selection<L::placements.size()> order;
  for (int key = 0; key < max_dims + max_axes; ++key) {
    for (std::size_t i = 0; i != L::placements.size(); ++i) {
      const PlacementInfo& p = L::placements[i];
      const bool implied =
          p.kind == PlacementKind::replicate || (p.kind == PlacementKind::ragged && p.axis == L::axes::stage_axis);
      const int own_key = p.kind == PlacementKind::shard ? p.dim : max_dims + p.axis;
      if (!implied && own_key == key) order.index[order.count++] = i;
    }
  }
  return order;
}

template <class MeshAxes, class... P>
inline constexpr auto canonical_order_of = canonical_order<Layout<MeshAxes, P...>>();

template <class MeshAxes, class... P, std::size_t... I>
Layout<MeshAxes, std::tuple_element_t<canonical_order_of<MeshAxes, P...>.index[I], std::tuple<P...>>...> reordered(
    std::index_sequence<I...>);

template <class MeshAxes, int Dims, class... P>
constexpr auto canonical_layout() {
  if constexpr (require_layout<MeshAxes, Dims, P...>()) {
    using Indices = std::make_index_sequence<canonical_order_of<MeshAxes, P...>.count>;
    return decltype(reordered<MeshAxes, P...>(Indices{})){};
  } else {
    return Layout<MeshAxes>{};
  }
}

}  // namespace detail

/// The layout of a `Dims`-dimensional tensor on the mesh type `M`. Equal layouts are one type.
template <class M, int Dims, class... P>
using LayoutOn = decltype(detail::canonical_layout<typename M::axes, Dims, P...>());

}  // namespace shardwise

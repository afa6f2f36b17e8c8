// A tensor's placements on a mesh as one type: the rules that they obey, and their canonical order.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <tuple>
#include <utility>

#include "axes.hpp"
#include "placement.hpp"

namespace shardwise {

/// The most dimensions that a tensor can have.
inline constexpr int max_dims = 8;

/// The placements `P` of a tensor on a mesh with the axes `MeshAxes`, in canonical order. Name one through `LayoutOn`,
/// which sorts them.
template <class MeshAxes, class... P>
struct Layout {
  /// The mesh's `Axes`.
  using axes = MeshAxes;
  /// The placements as values, for the library's own checks.
  static constexpr std::array<detail::PlacementInfo, sizeof...(P)> placements{
      detail::PlacementTraits<P>::template info<MeshAxes>...};
};

/// Returns the placements as text, such as "{Shard<0, dp>, Ragged<ep>}".
template <class MeshAxes, class... P>
std::string to_string(Layout<MeshAxes, P...> layout) {
  return detail::describe(layout.placements);
}

/// Writes `to_string(layout)` to the stream `out`, and returns `out`.
template <class Output, class MeshAxes, class... P>
Output& operator<<(Output& out, Layout<MeshAxes, P...> layout) {
  out << to_string(layout);
  return out;
}

namespace detail {

template <class L>
constexpr bool has_kind(PlacementKind kind) {
  bool found = false;
  for (const PlacementInfo& placement : L::placements) found |= placement.kind == kind;
  return found;
}

/// A bit for each axis along which ranks hold different elements, or different terms.
template <class L>
inline constexpr unsigned split_axes_of = [] {
  unsigned axes = 0;
  for (const PlacementInfo& placement : L::placements)
    axes |= placement.kind != PlacementKind::tied ? 1U << placement.axis : 0;
  return axes;
}();

enum LayoutFault : std::uint8_t {
  axis_used_twice = 1 << 0,
  dim_out_of_range = 1 << 1,
  mixed_partial_ops = 1 << 2,
  replicate_on_stages = 1 << 3,
  split_on_stages = 1 << 4,
  tied_off_stages = 1 << 5,
};

/// The rules that placements break, for layouts known at compile time and at run time alike.
constexpr unsigned faults_of(std::span<const PlacementInfo> placements, int stage_axis, int dims) {
  using Kind = PlacementKind;
  unsigned faults = 0;
  for (const PlacementInfo& p : placements) {
    for (const PlacementInfo& earlier : placements.first(&p - placements.data())) {
      if (earlier.axis == p.axis) faults |= axis_used_twice;
      if (earlier.kind == Kind::partial && p.kind == Kind::partial && earlier.op != p.op) faults |= mixed_partial_ops;
    }
    if (p.kind == Kind::shard && (p.dim < 0 || p.dim >= dims)) faults |= dim_out_of_range;
    if (p.axis == stage_axis && p.kind == Kind::replicate) faults |= replicate_on_stages;
    if (p.axis == stage_axis && (p.kind == Kind::shard || p.kind == Kind::partial)) faults |= split_on_stages;
    if (p.axis != stage_axis && p.kind == Kind::tied) faults |= tied_off_stages;
  }
  return faults;
}

template <class L>
constexpr bool avoids(LayoutFault fault, int dims = max_dims) {
  return (faults_of(L::placements, L::axes::stage_axis, dims) & fault) == 0;
}

}  // namespace detail

/// The layout `L` has at most one placement for each axis.
template <class L>
concept EachAxisOnce = (detail::avoids<L>(detail::axis_used_twice));

/// Each `Shard` of the layout `L` names a dimension from 0 to `Dims` - 1.
template <class L, int Dims>
concept DimsInRange = (detail::avoids<L>(detail::dim_out_of_range, Dims));

/// All `Partial` placements of the layout `L` have the same reduction.
template <class L>
concept OnePartialOp = (detail::avoids<L>(detail::mixed_partial_ops));

/// The layout `L` has no `Replicate` on a `Stages` axis. `Tied` says that stages hold the same values.
template <class L>
concept NoReplicateOnStages = (detail::avoids<L>(detail::replicate_on_stages));

/// The layout `L` has no `Shard` and no `Partial` on a `Stages` axis.
template <class L>
concept NoSplitOnStages = (detail::avoids<L>(detail::split_on_stages));

/// The layout `L` has `Tied` on no axis but the `Stages` axis.
template <class L>
concept TiedOnlyOnStages = (detail::avoids<L>(detail::tied_off_stages));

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

struct Selection {
  std::array<std::size_t, std::size_t{2} * max_axes> index{};
  std::size_t count = 0;
};

/// Shards come first, stably sorted by dimension, and then the other placements in mesh order. A placement is dropped
/// if leaving its axis unnamed means the same.
constexpr Selection canonical_order(std::span<const PlacementInfo> placements, int stage_axis) {
  Selection order;
  for (int key = 0; key < max_dims + max_axes; ++key) {
    for (std::size_t i = 0; i < placements.size(); ++i) {
      const PlacementInfo& p = placements[i];
      const bool implied =
          p.kind == PlacementKind::replicate || (p.kind == PlacementKind::ragged && p.axis == stage_axis);
      const int own_key = p.kind == PlacementKind::shard ? p.dim : max_dims + p.axis;
      if (!implied && own_key == key) order.index[order.count++] = i;
    }
  }
  return order;
}

template <class MeshAxes, class... P>
inline constexpr Selection canonical_order_of =
    canonical_order(Layout<MeshAxes, P...>::placements, MeshAxes::stage_axis);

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

/// The layout of a `Dims`-dimensional tensor with the placements `P` on the mesh type `M`. Equal layouts are one type.
template <class M, int Dims, class... P>
using LayoutOn = decltype(detail::canonical_layout<typename M::axes, Dims, P...>());

}  // namespace shardwise

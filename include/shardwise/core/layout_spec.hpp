// Layouts as compile-time values, so that the rules that derive one layout from others are ordinary functions.
#pragma once

#include <array>
#include <cstddef>
#include <tuple>
#include <utility>

#include "layout.hpp"

namespace shardwise::detail {

/// Where each dimension of an operand goes in a result.
using DimMap = std::array<int, max_dims>;

/// Dimension d goes to d + shift.
constexpr DimMap shifted(int shift) {
  DimMap map{};
  for (int dim = 0; dim < max_dims; ++dim) map[dim] = dim + shift;
  return map;
}

struct LayoutSpec {
  std::array<PlacementInfo, std::size_t{2} * max_axes> items{};
  int count = 0;
  bool conflict = false;

  /// A new tensor is its stage's own, so ties pass on only to views of the same memory.
  template <class L>
  static constexpr LayoutSpec of(bool with_ties = false) {
    LayoutSpec spec;
    for (const PlacementInfo& placement : L::placements) {
      if (with_ties || placement.kind != PlacementKind::tied) spec.add(placement);
    }
    return spec;
  }

  [[nodiscard]] constexpr const PlacementInfo* begin() const { return items.data(); }
  [[nodiscard]] constexpr const PlacementInfo* end() const { return items.data() + count; }

  constexpr void add(const PlacementInfo& placement) { items[count++] = placement; }

  [[nodiscard]] constexpr PlacementInfo on(int axis) const {
    for (const PlacementInfo& item : *this) {
      if (item.axis == axis) return item;
    }
    return {.kind = PlacementKind::replicate, .axis = axis};
  }

  [[nodiscard]] constexpr unsigned axes_with(PlacementKind kind) const {
    unsigned mask = 0;
    for (const PlacementInfo& item : *this) mask |= item.kind == kind ? 1U << item.axis : 0;
    return mask;
  }

  [[nodiscard]] constexpr unsigned axes_sharding(int dim) const {
    unsigned mask = 0;
    for (const PlacementInfo& item : *this)
      mask |= item.kind == PlacementKind::shard && item.dim == dim ? 1U << item.axis : 0;
    return mask;
  }

  [[nodiscard]] constexpr unsigned partial_axes() const { return axes_with(PlacementKind::partial); }

  [[nodiscard]] constexpr Reduction pending_op() const {
    for (const PlacementInfo& item : *this) {
      if (item.kind == PlacementKind::partial) return item.op;
    }
    return Reduction::sum;
  }

  /// Sums and averages commute with linear maps; maxima and minima do not.
  [[nodiscard]] constexpr bool pends_linearly() const {
    return pending_op() == Reduction::sum || pending_op() == Reduction::avg;
  }

  [[nodiscard]] constexpr bool pends_like(const LayoutSpec& other) const {
    return partial_axes() == other.partial_axes() && pending_op() == other.pending_op();
  }

  /// The axes that shard a dimension, outermost first, up to but without `before`, as digits of one number.
  [[nodiscard]] constexpr std::uint64_t nest(int dim, int before = -1) const {
    std::uint64_t digits = 0;
    for (const PlacementInfo& item : *this) {
      if (item.axis == before) break;
      if (item.kind == PlacementKind::shard && item.dim == dim) digits = digits * 16 + item.axis + 1;
    }
    return digits;
  }

  [[nodiscard]] constexpr LayoutSpec remapped(const DimMap& map) const {
    LayoutSpec result = *this;
    for (PlacementInfo& item : result.items) item.dim = item.kind == PlacementKind::shard ? map[item.dim] : 0;
    return result;
  }

  /// Shards of the dimension become `Partial`, and later dimensions move down.
  [[nodiscard]] constexpr LayoutSpec reduced(int dim, Reduction op) const {
    LayoutSpec result = *this;
    for (PlacementInfo& item : result.items) {
      if (item.kind != PlacementKind::shard || item.dim < dim) continue;
      item = item.dim == dim ? PlacementInfo{PlacementKind::partial, 0, op, item.axis}
                             : PlacementInfo{item.kind, item.dim - 1, item.op, item.axis};
    }
    return result;
  }

  [[nodiscard]] constexpr LayoutSpec without(int axis) const {
    LayoutSpec result;
    for (const PlacementInfo& item : *this) {
      if (item.axis != axis) result.add(item);
    }
    return result;
  }

  [[nodiscard]] constexpr LayoutSpec without_shards_of(int dim) const {
    LayoutSpec result;
    for (const PlacementInfo& item : *this) {
      if (item.kind != PlacementKind::shard || item.dim != dim) result.add(item);
    }
    return result;
  }

  [[nodiscard]] constexpr bool has_placements_of(const LayoutSpec& other) const {
    const LayoutSpec merged = merged_with(other);
    return count == other.count && merged.count == count && !merged.conflict && pends_like(other);
  }

  /// The finer of two layouts, where each rank can slice both operands to it from what it holds.
  [[nodiscard]] constexpr LayoutSpec merged_with(const LayoutSpec& other) const {
    LayoutSpec result = *this;
    result.conflict |= other.conflict;
    for (const PlacementInfo& item : other) {
      const PlacementInfo mine = result.on(item.axis);
      if (mine.kind == PlacementKind::replicate) result.add(item);
      const PlacementInfo now = result.on(item.axis);
      const bool nests_alike =
          item.kind != PlacementKind::shard || result.nest(item.dim, item.axis) == other.nest(item.dim, item.axis);
      result.conflict |= now.kind != item.kind || now.dim != item.dim || !nests_alike;
    }
    return result;
  }
};

template <class MeshAxes, int Index>
struct AxisAt;
template <class... A, int Index>
struct AxisAt<Axes<A...>, Index> {
  using type = AxisTag<std::tuple_element_t<Index, std::tuple<A...>>>;
};

template <class MeshAxes, class Rule, std::size_t I>
constexpr auto placement_type() {
  constexpr PlacementInfo item = Rule::spec.items[I];
  using Axis = typename AxisAt<MeshAxes, item.axis>::type;
  if constexpr (item.kind == PlacementKind::shard) {
    return Shard<item.dim, Axis>{};
  } else if constexpr (item.kind == PlacementKind::partial) {
    return Partial<Axis, std::tuple_element_t<static_cast<int>(item.op), std::tuple<Sum, Avg, Max, Min>>>{};
  } else if constexpr (item.kind == PlacementKind::tied) {
    return Tied<Axis>{};
  } else if constexpr (item.kind == PlacementKind::replicate) {
    return Replicate<Axis>{};
  } else {
    return Ragged<Axis>{};
  }
}

template <class MeshAxes, class Rule, std::size_t... I>
auto layout_from(std::index_sequence<I...>)
    -> decltype(canonical_layout<MeshAxes, max_dims, decltype(placement_type<MeshAxes, Rule, I>())...>());

/// The layout type for `Rule::spec`.
template <class MeshAxes, class Rule>
using LayoutFrom = decltype(layout_from<MeshAxes, Rule>(std::make_index_sequence<Rule::spec.count>{}));

/// Plain tensors have no axes, and join any mesh.
template <class... All>
struct CommonAxes {
  using type = std::tuple_element_t<1 + first_true({(All::count > 0)...}), std::tuple<Axes<>, All...>>;
  static constexpr bool exists = ((All::count == 0 || std::is_same_v<All, type>) && ...);
};

}  // namespace shardwise::detail

// How a dimension is divided among ranks when its blocks have given extents, and not those of ceil(n / k).
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "bits.hpp"
#include "grid.hpp"
#include "placement.hpp"

namespace shardwise::detail {

/// Where each block of a dimension starts, and then where the last one ends.
using Bounds = std::vector<std::int64_t>;

/// The axes that shard a dimension, outermost first.
inline std::vector<int> axes_sharding(std::span<const PlacementInfo> placements, int dim) {
  std::vector<int> axes;
  for (const PlacementInfo& p : placements) {
    if (p.kind == PlacementKind::shard && p.dim == dim) axes.push_back(p.axis);
  }
  return axes;
}

/// The dimension that an axis shards, or -1.
inline int dim_sharded_by(std::span<const PlacementInfo> placements, int axis) {
  for (const PlacementInfo& p : placements) {
    if (p.kind == PlacementKind::shard && p.axis == axis) return p.dim;
  }
  return -1;
}

/// Cuts each block along further axes, into pieces of ceil(n / k).
inline Bounds cut_evenly(Bounds bounds, const Grid& grid, std::span<const int> axes) {
  for (const int axis : axes) {
    Bounds finer;
    for (std::size_t block = 0; block + 1 < bounds.size(); ++block) {
      const std::int64_t piece = ceil_div(bounds[block + 1] - bounds[block], grid.extent[axis]);
      for (int part = 0; part < grid.extent[axis]; ++part)
        finer.push_back(smaller(bounds[block] + piece * part, bounds[block + 1]));
    }
    finer.push_back(bounds.back());
    bounds = std::move(finer);
  }
  return bounds;
}

/// The two dimensions that `flatten` merged, if the inner one was sharded. A rank's rows are then not neighbours in the
/// whole tensor, so a division's bounds only count them.
struct Interleaving {
  std::size_t outer_axes = 0;  // how many of the division's axes sharded the outer dimension
  Bounds outer{};
  Bounds inner{};

  bool operator==(const Interleaving&) const = default;
};

struct Division {
  /// All the axes that shard the dimension, outermost first. Blocks are in row-major order along them.
  std::vector<int> axes;
  Bounds bounds;
  Interleaving interleaving{};
  /// If not 0, it identifies the routing that sent these rows to their experts.
  std::uint64_t routing = 0;

  static Division even(const Grid& grid, std::vector<int> axes, std::int64_t extent) {
    Bounds bounds = cut_evenly({0, extent}, grid, axes);
    return {std::move(axes), std::move(bounds)};
  }

  [[nodiscard]] bool is_interleaved() const { return !interleaving.inner.empty(); }

  [[nodiscard]] std::size_t block_at(const Grid& grid, const Coords& at) const {
    std::size_t block = 0;
    for (const int axis : axes) block = block * grid.extent[axis] + at[axis];
    return block;
  }

  [[nodiscard]] std::int64_t extent_of(std::size_t block) const { return bounds[block + 1] - bounds[block]; }

  /// This rank's extent of the inner one of two interleaved dimensions.
  [[nodiscard]] std::int64_t inner_extent_at(const Grid& grid) const {
    const std::size_t block = block_at(grid, grid.coord) % (interleaving.inner.size() - 1);
    return interleaving.inner[block + 1] - interleaving.inner[block];
  }

  [[nodiscard]] std::int64_t longest() const {
    std::int64_t most = 0;
    for (std::size_t block = 0; block + 1 < bounds.size(); ++block) most = larger(most, extent_of(block));
    return most;
  }

  /// The bounds under other axes. The outermost axes that both lists share keep their cuts, and the others cut evenly.
  [[nodiscard]] Bounds bounds_under(const Grid& grid, std::span<const int> others) const {
    std::size_t shared = 0;
    while (shared < axes.size() && shared < others.size() && axes[shared] == others[shared]) ++shared;
    std::size_t step = 1;
    for (const int axis : std::span(axes).subspan(shared)) step *= grid.extent[axis];
    Bounds kept;
    for (std::size_t block = 0; block < bounds.size(); block += step) kept.push_back(bounds[block]);
    return cut_evenly(std::move(kept), grid, others.subspan(shared));
  }

  /// Whether the same rank holds the same rows under both.
  [[nodiscard]] bool has_blocks_of(const Division& other) const {
    return axes == other.axes && bounds == other.bounds && interleaving == other.interleaving;
  }

  [[nodiscard]] std::uint64_t hash() const {
    std::uint64_t hash = hash_of(axes[0], interleaving.outer_axes);
    for (const Bounds* list : {&bounds, &interleaving.outer, &interleaving.inner}) {
      for (const std::int64_t bound : *list) hash = mix(hash, bound);
    }
    return hash;
  }
};

/// A tensor's divisions, which copies share. Each is found by its outermost axis, so it follows its dimension into any
/// result that keeps that axis's shard. A dimension that is cut evenly has none.
class Divisions {
 public:
  [[nodiscard]] bool empty() const { return !list_; }
  [[nodiscard]] const Division* begin() const { return list_ ? list_->data() : nullptr; }
  [[nodiscard]] const Division* end() const { return list_ ? list_->data() + list_->size() : nullptr; }

  /// These, with `division` in place of the one that has its outermost axis.
  [[nodiscard]] SHARDWISE_COLD Divisions with(Division division, const Grid& grid) const {
    std::vector<Division> list;
    for (const Division& other : *this) {
      if (other.axes[0] != division.axes[0]) list.push_back(other);
    }
    if (division.is_interleaved() || division.routing != 0 ||
        division.bounds != cut_evenly({0, division.bounds.back()}, grid, division.axes))
      list.push_back(std::move(division));
    Divisions result;
    if (!list.empty()) result.list_ = std::make_shared<const std::vector<Division>>(std::move(list));
    return result;
  }

 private:
  std::shared_ptr<const std::vector<Division>> list_;
};

}  // namespace shardwise::detail

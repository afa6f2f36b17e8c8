// Tells every rank how many rows the others have, which a shard with given extents needs.
#pragma once

#include <cstdint>
#include <vector>

#include "../agreement/collective_call.hpp"
#include "blocks.hpp"

namespace shardwise {

/// What `gather_extents` returns: how a dimension is divided between ranks.
struct BlockExtents {
  std::vector<std::int64_t> extents;  ///< The extent of each rank's block, for `ViewOptions::extents`.
  std::int64_t total = 0;             ///< Their sum, for the tensor's shape.
};

namespace detail {

[[gnu::noinline]] inline BlockExtents gather_extents_along(MeshState& state, const Grid& grid, std::vector<int> axes,
                                                           std::int64_t own) {
  return collectively(state, grid, "gather_extents", [&](CollectiveCall& call) {
    AxisMask mask = 0;
    std::int64_t order = 0;
    for (const int axis : axes) {
      mask |= 1U << axis;
      order = order * 10 + axis + 1;
    }
    call.agree({{"axes", order}}, [&] {
      if (own < 0 || own > max_elements / max_ranks) fail({"the extent ", own, " is negative or too large"});
      call.share("extents", hash_of(own), mask, grid);
    });
    const Division blocks{std::move(axes), {}};
    const Array<std::int64_t> of_ranks = call.channel().all_gather(own);
    BlockExtents result{std::vector<std::int64_t>(ranks_along(grid, mask))};
    for (int member = 0; member < of_ranks.size(); ++member)
      result.extents[blocks.block_at(grid, grid.coords_of(call.channel().mesh_rank(member)))] = of_ranks[member];
    for (const std::int64_t extent : result.extents) result.total += extent;
    return result;
  });
}

}  // namespace detail

/// Returns the extent that each rank along `Axis...` passed as `own`, outermost axis first. Collective over the ranks
/// of one stage. Throws `Error` on all of them if ranks that differ only along other axes pass different extents.
template <class... Axis, AnyMesh M>
[[nodiscard]] BlockExtents gather_extents(const M& mesh, std::int64_t own) {
  static_assert(sizeof...(Axis) > 0, "shardwise: name the axis that shards the rows, as in sw::gather_extents<dp>.");
  using L = LayoutOn<M, 1, Shard<0, Axis>...>;
  detail::require_spanned<(detail::split_axes_of<L> & M::outer_axes) == 0>();
  return detail::gather_extents_along(*state_of(mesh), grid_of(mesh), detail::axes_sharding(L::placements, 0), own);
}

}  // namespace shardwise

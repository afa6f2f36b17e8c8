// A mesh of the ranks along some axes, whose calls involve no other rank.
#pragma once

#include <memory>

#include "../agreement/collective_call.hpp"

namespace shardwise {
namespace detail {

SHARDWISE_COLD inline std::shared_ptr<MeshState> make_submesh(const std::shared_ptr<MeshState>& parent,
                                                              const Grid& grid, AxisMask outer_axes) {
  const bool spans_stages = grid.stage_axis >= 0 && ((outer_axes >> grid.stage_axis) & 1) == 0;
  const auto make = [&](CollectiveCall& call) {
    std::uint64_t extents = 0;
    for (const int extent : grid.extent) extents = mix(extents, extent);
    call.agree({{"axes left out", outer_axes}, {"hash of the extents", extents}}, [] {});
    StageSet stages;
    for (int stage = 0; stage < grid.stages; ++stage) {
      if (spans_stages || stage == grid.stage) stages.insert(stage);
    }
    const RankGroup group(grid, outer_axes, stages);

    const MeshState& root = parent->root();
    auto state = std::make_shared<MeshState>();
    state->whole_mesh = parent->whole_mesh ? parent->whole_mesh : parent;
    state->outer_axes = outer_axes;
    state->is_within_one_stage = grid.stages > 1 && !spans_stages;
    state->cores = parent->cores;
    state->scratch_limit = parent->scratch_limit;
    state->reductions = parent->reductions;
    if (root.host) state->host = root.host->subgroup(group);
    if (root.host && !state->host) state->host = root.host->restricted_to(group);
    if (root.cuda) state->cuda = std::static_pointer_cast<CudaChannel>(root.cuda->subgroup(group));
    if (root.cuda) state->host_over_cuda = state->cuda->make_staged();
    if (spans_stages) state->within_stage = state->for_host_bytes().restricted_to(state->ranks_in_stage(grid));
    return state;
  };
  return collectively(*parent, grid, "submesh", make, spans_stages ? Among::all_stages : Among::own_stage);
}

}  // namespace detail

/// Returns the mesh of the ranks that differ from this one only along the axes `A`. It takes the views of `mesh`, and
/// starts with its settings. Its calls involve no other rank, so a move along another axis does not compile, and a norm
/// or reduction refuses tensors that are split along one.
/// Collective over the ranks of one stage, or of all if `A` has the `Stages` axis. Make it once: the first call for a
/// group of ranks makes a communicator. Throws `Error` on all ranks if they name different axes.
template <class... A, class Span, class... B>
[[nodiscard]] auto submesh(const Mesh<Span, B...>& mesh) {
  using M = Mesh<Span, B...>;
  static_assert(sizeof...(A) > 0, "shardwise: a submesh needs its axes, as in sw::submesh<tp>(mesh).");
  if constexpr (detail::require_axes_of<typename M::axes, A...>()) {
    using Result = Mesh<Along<typename M::axes, A...>, B...>;
    static_assert((M::outer_axes & ~Result::outer_axes) == 0,
                  "shardwise: this submesh does not span that axis; take the new one from the whole mesh.");
    detail::require_cuda_subgroups<M>();
    return detail::Factory::make<Result>(grid_of(mesh),
                                         detail::make_submesh(state_of(mesh), grid_of(mesh), Result::outer_axes));
  }
}

/// The type of `submesh<A...>` of a mesh of type `M`.
template <class M, class... A>
using SubmeshOf = decltype(submesh<A...>(std::declval<const M&>()));

}  // namespace shardwise

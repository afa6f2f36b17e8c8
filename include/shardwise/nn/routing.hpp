// Which rows go to which experts' ranks, and where they lie there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "../math/indices.hpp"
#include "layer_call.hpp"

namespace shardwise {
namespace detail {

/// Rows that lie side by side and travel as one message.
struct RowMessage {
  int peer;
  std::int64_t first;
  std::int64_t count;
};

/// A choice is one of a token's experts. This rank numbers its choices token by token. A routed row is a copy of a
/// token's row for one choice, on the rank of that expert. They lie in the order of expert, sending rank and choice.
struct RoutingPlan {
  Grid grid;
  std::uint64_t id = 0;
  std::int64_t choices_per_token = 0;
  /// How the tokens, and the routed rows, are divided among all ranks.
  Division tokens;
  Division rows;
  /// For each expert, its rows on all ranks.
  IndexList counts;
  /// Where the rows of each of this rank's experts start, and where the last one's end.
  IndexList groups;

  /// The choices of other ranks' experts, in the order in which they lie in a buffer and are sent.
  IndexList leaving;
  /// The choices of this rank's experts, and their routed rows.
  IndexList staying;
  IndexList rows_of_staying;
  /// For each choice, its routed row if it stays, and otherwise -1 minus its place in the buffer.
  IndexList places;
  std::vector<RowMessage> in_buffer;
  std::vector<RowMessage> in_rows;
};

/// Makes a plan from this rank's choices and from how often each rank chose each expert.
class RoutingPlanner {
 public:
  RoutingPlanner(const ViewData& choices, int axis, std::int64_t experts)
      : grid_(choices.grid), axis_(axis), experts_(experts), owners_(cut_evenly({0, experts}, grid_, {&axis, 1})) {
    plan_.grid = grid_;
    plan_.choices_per_token = choices.shape[1];
    plan_.tokens = choices.division_of(0);
  }

  /// Collective, once the ranks have agreed.
  [[gnu::noinline]] RoutingPlan plan(Channel& channel, const CheckedIndices& chosen) && {
    IndexList mine(experts_ + 1);
    for (const std::int64_t expert : chosen.list) ++mine[expert];
    mine.back() = static_cast<std::int64_t>(chosen.hash);
    reports_.resize(mine.size() * channel.size());
    channel.all_gather(mine.data(), reports_.data(), mine.size() * sizeof(std::int64_t));
    count_rows(channel);
    place_choices(chosen.list, list_messages(channel));
    return std::move(plan_);
  }

 private:
  [[nodiscard]] const std::int64_t* report_of(int member) const { return reports_.data() + member * (experts_ + 1); }

  [[nodiscard]] int rank_along_axis(Coords at, int coord) const {
    at[axis_] = coord;
    return rank_with_coords(grid_, at);
  }

  void count_rows(const Channel& channel) {
    AxisMask token_axes = 0;
    for (const int axis : plan_.tokens.axes) token_axes |= 1U << axis;
    Bounds bounds(plan_.tokens.bounds.size());
    plan_.counts.resize(experts_);
    for (int member = 0; member < channel.size(); ++member) {
      Coords at = grid_.coords_of(channel.mesh_rank(member));
      // Ranks that differ only along other axes have the same tokens, so one of them counts.
      if (index_along(grid_, grid_.within_stage() & ~token_axes, at) !=
          index_along(grid_, grid_.within_stage() & ~token_axes, grid_.coord))
        continue;
      plan_.id = mix(plan_.id, report_of(member)[experts_]);
      for (at[axis_] = 0; at[axis_] < grid_.extent[axis_]; ++at[axis_]) {
        for (std::int64_t expert = owners_[at[axis_]]; expert < owners_[at[axis_] + 1]; ++expert) {
          bounds[plan_.tokens.block_at(grid_, at) + 1] += report_of(member)[expert];
          plan_.counts[expert] += report_of(member)[expert];
        }
      }
    }
    for (std::size_t block = 1; block < bounds.size(); ++block) bounds[block] += bounds[block - 1];
    plan_.id = hash_of(plan_.id, experts_, axis_, plan_.choices_per_token) | 1;
    plan_.rows = {.axes = plan_.tokens.axes, .bounds = std::move(bounds), .routing = plan_.id};
  }

  /// Returns the place of this rank's first choice of each expert.
  IndexList list_messages(const Channel& channel) {
    const int own = grid_.coord[axis_];
    const std::int64_t* mine = report_of(channel.rank());
    IndexList first_places(experts_);
    std::int64_t in_buffer = 0;
    std::int64_t in_rows = 0;
    plan_.groups.push_back(0);
    for (int owner = 0; owner < grid_.extent[axis_]; ++owner) {
      for (std::int64_t expert = owners_[owner]; expert < owners_[owner + 1]; ++expert) {
        if (owner != own) {
          first_places[expert] = -1 - in_buffer;
          if (mine[expert] > 0)
            plan_.in_buffer.push_back({rank_along_axis(grid_.coord, owner), in_buffer, mine[expert]});
          in_buffer += mine[expert];
          continue;
        }
        for (int sender = 0; sender < grid_.extent[axis_]; ++sender) {
          const int rank = rank_along_axis(grid_.coord, sender);
          const std::int64_t count = report_of(channel.member(rank))[expert];
          if (sender == own) first_places[expert] = in_rows;
          if (sender != own && count > 0) plan_.in_rows.push_back({rank, in_rows, count});
          in_rows += count;
        }
        plan_.groups.push_back(in_rows);
      }
    }
    plan_.leaving.resize(in_buffer);
    return first_places;
  }

  void place_choices(const IndexList& chosen, IndexList next_places) {
    plan_.places.reserve(chosen.size());
    for (const std::int64_t expert : chosen) {
      const auto choice = static_cast<std::int64_t>(plan_.places.size());
      const std::int64_t place = plan_.places.emplace_back(next_places[expert]);
      next_places[expert] += place < 0 ? -1 : 1;
      if (place < 0) {
        plan_.leaving[-1 - place] = choice;
      } else {
        plan_.staying.push_back(choice);
        plan_.rows_of_staying.push_back(place);
      }
    }
  }

  Grid grid_;
  int axis_;
  std::int64_t experts_;
  Bounds owners_;
  IndexList reports_;  // each rank's count for each expert, and then the hash of its choices
  RoutingPlan plan_;
};

/// Throws unless a tensor has a row for each of the routing's tokens, or with `routed`, each of its routed rows.
[[gnu::noinline]] inline void require_rows_of(const RoutingPlan& plan, const ViewData& tensor, bool routed) {
  require_present(tensor, plan.grid);
  const Division rows = tensor.division_of(0);
  if (routed && rows.routing == 0)
    fail({label_of(tensor), " did not come from dispatch_rows; make a buffer for routed rows with sw::empty_like"});
  if (routed && rows.routing != plan.id) fail({label_of(tensor), " was sent to its experts by another routing"});
  if (!routed && rows.routing == plan.id) fail({label_of(tensor), " has already been dispatched by this routing"});
  if (!rows.has_blocks_of(routed ? plan.rows : plan.tokens)) {
    fail({label_of(tensor), " should have a row for each ",
          routed ? "row that this routing dispatches" : "token of this routing", ", on the same ranks"});
  }
}

}  // namespace detail

/// This says which rank each token's rows go to. `route_to_experts` makes it. `Axis` shards the experts, and `L` is the
/// layout of the tokens. It holds no tensor, and none of its members communicates.
template <class Axis, class L>
class Routing {
 public:
  /// This is the layout of the tokens.
  using layout = L;

  /// Shares the other routing's plan, which is cheap. A move copies too, so that no routing is left without a plan.
  Routing(const Routing&) = default;
  /// Shares the other routing's plan in place of its own.
  Routing& operator=(const Routing&) = default;

  /// Returns how many rows each expert gets from all ranks together, as a load-balancing loss needs.
  [[nodiscard]] std::span<const std::int64_t> counts() const { return plan_->counts; }
  /// Returns where the rows of each of this rank's experts start in its block, and then where the last one's end.
  [[nodiscard]] std::span<const std::int64_t> local_starts() const { return plan_->groups; }

  /// Returns the plan, which is for the library's own calls.
  friend const detail::RoutingPlan& plan_of(const Routing& routing) { return *routing.plan_; }

 private:
  friend detail::Factory;

  explicit Routing(detail::RoutingPlan plan) : plan_(std::make_shared<const detail::RoutingPlan>(std::move(plan))) {}

  std::shared_ptr<const detail::RoutingPlan> plan_;
};

/// Returns the routing for `choices`, an integer matrix on either device that names the same number of experts for each
/// token. There are `experts` of them in all. They are sharded over `Axis` as a tensor's dimension would be, and that
/// axis must shard the tokens too. It is collective over the ranks of one stage, and throws `Error` on all of them for
/// an index out of range, or if ranks that hold the same tokens chose differently.
template <class Axis, AnyMesh M, IndexTensor X>
[[nodiscard]] auto route_to_experts(const M& mesh, const X& choices, std::int64_t experts) {
  static_assert(X::dims == 2,
                "shardwise: the choices are [tokens, experts for each]; use sw::unsqueeze or sw::flatten.");
  using L = detail::RowLayout<X>;
  constexpr detail::LayoutSpec spec = detail::LayoutSpec::of<typename X::layout>();
  constexpr int axis = M::axes::template index_of<Axis>;
  if constexpr (detail::require_axes_of<typename M::axes, Axis>() && detail::require_whole<WholeAlong<X, 1>>()) {
    static_assert(
        ((spec.axes_sharding(0) >> axis) & 1) != 0 && spec.axes_with(detail::PlacementKind::ragged) == 0,
        "shardwise: the experts' axis must shard the tokens; take this rank's with sw::local_block, or give a "
        "Shard its extents.");
    detail::require_spanned<(spec.axes_sharding(0) & M::outer_axes) == 0>();
    return detail::collectively(mesh, "route_to_experts", [&](detail::CollectiveCall& call) {
      detail::CheckedIndices chosen;
      detail::agree_on_operands(call, {{"experts", experts}, {"axis", axis}}, {&data_of(choices)}, [&] {
        if (experts < 1 || experts > max_ranks)
          detail::fail({"there must be 1 to ", max_ranks, " experts, but there are ", experts});
        detail::await_mesh_before_reading<X>(call);
        const auto dense = to_host(choices);
        chosen = {{dense.data(), dense.data() + dense.local_size()}, experts, {}, "choice", "list of experts"};
        call.share("choices of experts", chosen.hash, spec.axes_sharding(0), call.grid);
      });
      return detail::Factory::make<Routing<Axis, L>>(
          detail::RoutingPlanner(data_of(choices), axis, experts).plan(call.channel(), chosen));
    });
  }
}

}  // namespace shardwise

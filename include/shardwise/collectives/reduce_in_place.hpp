// All-reduce and reduce-scatter, which take a tensor's pending reduction in its own memory.
#pragma once

#include <span>
#include <type_traits>
#include <utility>

#include "move_rules.hpp"

namespace shardwise {

/// The tensor `X` is `Partial` along at least one axis.
template <class X>
concept HasPendingReduction = (detail::LayoutSpec::of<typename std::remove_cvref_t<X>::layout>().partial_axes() != 0);

namespace detail {

/// Whether a buffer that was reduced in place still adds up to the same tensor: a sum that is padded with zeros does,
/// and so do equal copies under any other operation.
inline bool stays_partial(const Route& route, Reduction op) {
  return op == Reduction::sum ? route.replicated == 0 : route.replicated == route.reduced;
}

/// Returns the tensors' views in their new layout, which live until the mesh's next call.
[[gnu::noinline]] inline std::span<const ViewData* const> reduce_views(MoveContext context, const char* operation,
                                                                       const Sampler& sampler, ViewSource tensors) {
  return collectively(
      context.state, context.grid, operation, [&](CollectiveCall& call) -> std::span<const ViewData* const> {
        MoveLists& lists = MoveLists::of(call.state);
        call.allows_outer_splits = true;
        call.agree({{"target layout", code_of(context.target)}}, [&] {
          lists.start_with(tensors);
          for (int i = 0; i < lists.sources.size(); ++i) call.add(*lists.sources[i], 0, i);
          call.check(true);
          for (int i = 0; call.sound() && i < lists.sources.size(); ++i) {
            const ViewData& from = *lists.sources[i];
            if (!is_elsewhere(from)) require_present(from, call.grid);
            lists.targets.push_back(lists.made.keep(local_view_under(from, context.target)));
            if (!is_elsewhere(from)) require_sound(*lists.targets[i]);
            if (!is_elsewhere(from) && !call.repeats(i)) lists.moves.push_back({&from, lists.targets[i]});
          }
        });
        context.all_dense = call.all_dense();
        with_mover(context, lists.moves, [&](Mover& mover) {
          move_along(context.route, mover, {lists.moves.begin(), lists.moves.end()});
          for (int i = 0; i < lists.sources.size(); ++i) {
            const ViewData& from = *lists.sources[i];
            mover.clear_around(from, *lists.targets[i]);
            if (ranks_along(call.grid, context.route.reduced) > 1 && !stays_partial(context.route, from.pending_op))
              ReducedBuffers::of(call.state).remember(from, sampler, moving_stream(context));
          }
        });
        return lists.targets;
      });
}

template <class X>
constexpr bool require_pending() {
  static_assert(HasPendingReduction<X>,
                "shardwise: this tensor has no Partial placement, so nothing would be summed; describe each rank's "
                "own values as sw::view<sw::Partial<axis>>(mesh, ...).");
  return HasPendingReduction<X>;
}

template <class... P, class M, class G>
auto reduce_in_place(const M& mesh, const char* operation, G&& tensors) {
  using X = TensorOf<G>;
  if constexpr (require_writable<typename ItemOf<G>::type>() && require_on_mesh<M, X>() && require_pending<X>() &&
                require_layout<typename M::axes, X::dims, P...>()) {
    using Result = ViewUnder<X, ReducedLayout<X, P...>>;
    const auto views =
        reduce_views(move_context<X, typename Result::layout>(mesh), operation,
                     Sampler::of<typename X::device, Number<dtype_of<typename X::element_type>>>(), views_of(tensors));
    return one_or_list<G, Result>(views.size(), [&](std::size_t i) { return Factory::make<Result>(*views[i]); });
  }
}

}  // namespace detail

/// Takes a tensor's pending reduction in place, and returns a view of the same memory without its `Partial`.
/// Given a list, it returns a vector of views, and small tensors share messages.
/// Collective over the ranks of one stage. Throws `Error` on all of them, before any data moves, if their operands do
/// not fit or differ between ranks.
template <AnyMesh M, TensorOrRange G>
auto all_reduce(const M& mesh, G&& tensors) {
  return detail::reduce_in_place<>(mesh, "all_reduce", std::forward<G>(tensors));
}

/// Takes a tensor's pending reduction in place, and returns a view of this rank's part under the shards `P`, which nest
/// inside the tensor's own. The rest of the memory is set to zero, so that a buffer of sums can accumulate again. It
/// takes lists, communicates and throws as `all_reduce` does.
template <class... P, AnyMesh M, TensorOrRange G>
auto reduce_scatter(const M& mesh, G&& tensors) {
  static_assert(
      OnlyShards<typename M::axes, P...>,
      "shardwise: reduce_scatter names only the shards that it makes; for other layouts call sw::redistribute.");
  return detail::reduce_in_place<P...>(mesh, "reduce_scatter", std::forward<G>(tensors));
}

}  // namespace shardwise

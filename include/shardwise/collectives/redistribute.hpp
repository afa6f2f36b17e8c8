// Changing a tensor's layout, into new or existing memory.
#pragma once

#include <type_traits>
#include <utility>
#include <vector>

#include "move_rules.hpp"

namespace shardwise {

/// The placements `P` name each axis along which the tensor `X` is sharded or `Partial`.
template <class X, class... P>
concept NamesSplitAxes =
    ((detail::LayoutSpec::of<typename X::layout>().axes_with(detail::PlacementKind::shard) |
      detail::LayoutSpec::of<typename X::layout>().partial_axes()) &
     ~(0U | ... | (1U << X::layout::axes::template index_of<typename detail::PlacementTraits<P>::axis>))) == 0;

namespace detail {

[[gnu::noinline]] inline void redistribute_views(MoveContext context, ViewSource targets, ViewSource sources) {
  collectively(context.state, context.grid, "redistribute", [&](CollectiveCall& call) {
    MoveLists& lists = MoveLists::of(call.state);
    call.agree({}, [&] {
      lists.start_with(sources);
      targets(lists.targets);
      check_moves(call, lists, context.route);
    });
    context.all_dense = call.all_dense();
    run_moves(context, {lists.moves.begin(), lists.moves.end()});
  });
}

[[gnu::noinline]] inline std::vector<NewTensor> redistribute_to_new(const MoveContext& context, ViewSource sources) {
  std::vector<NewTensor> results;
  const auto allocate = [&](Array<const ViewData*>& targets) {
    const Array<const ViewData*>& listed = MoveLists::of(context.state).sources;
    results.reserve(listed.size());
    for (const ViewData* from : listed) {
      require_sound(*from);
      NewTensor& result = results.emplace_back(NewTensor{frame_like(*from, context.target)});
      result.storage =
          allocate_for(result.data, context.kernels.device->allocate, from->memory.stream, from->memory.on_cuda);
      targets.push_back(&result.data);
    }
  };
  redistribute_views(context, allocate, sources);
  return results;
}

}  // namespace detail

/// Writes the value of `source` into `target`, which has the same shape and device, and any layout and element type.
/// Given two lists, it moves each pair, and small tensors share messages. A source that is exactly its own block of
/// the target is gathered in place. It allocates nothing after its first call.
/// Collective over the ranks of one stage. Throws `Error` on all of them, before any data moves, if their operands do
/// not fit, differ between ranks, or overlap in any other way.
template <AnyMesh M, TensorOrRange Target, TensorOrRange Source>
auto redistribute_into(const M& mesh, Target&& target, Source&& source) {
  if constexpr (detail::require_move<M, Target, Source&>()) {
    using To = detail::TensorOf<Target>;
    detail::redistribute_views(
        detail::move_context<detail::TensorOf<Source&>, typename To::layout, typename To::element_type>(mesh),
        detail::views_of(target), detail::views_of(source));
  }
}

/// Returns a new tensor with the value of `source` and the placements `P`, which must name each axis that the source is
/// split on. Given a list, it returns a vector of them. It communicates and throws as `redistribute_into` does.
template <class... P, AnyMesh M, TensorOrRange Source>
[[nodiscard]] auto redistribute(const M& mesh, Source&& source) {
  using X = detail::TensorOf<Source>;
  using Result = TensorOn<M, std::remove_const_t<typename X::element_type>, X::dims, typename X::device, P...>;
  using To = typename Result::layout;
  if constexpr (detail::require_on_mesh<M, X>() && detail::require_route<typename X::layout, To>()) {
    static_assert(NamesSplitAxes<X, P...>,
                  "shardwise: the source is split on an axis that is not named here; name it, with sw::Replicate to "
                  "gather or reduce it.");
    return detail::typed<Source, Result>(
        detail::redistribute_to_new(detail::move_context<X, To>(mesh), detail::views_of(source)));
  }
}

}  // namespace shardwise

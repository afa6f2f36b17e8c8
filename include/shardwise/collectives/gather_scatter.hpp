// Spreading tensors from one rank, and collecting them on one.
#pragma once

#include <optional>
#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#include "move_rules.hpp"

namespace shardwise {
namespace detail {

template <class X>
constexpr bool require_one_whole() {
  constexpr bool ragged = has_kind<typename X::layout>(PlacementKind::ragged);
  static_assert(!ragged, "shardwise: a Ragged tensor has no one whole; describe it with Shard.");
  return !ragged;
}

/// The root's rank in the whole mesh. A submesh has numbers of its own.
inline int checked_root(const CollectiveCall& call, int root) {
  const Channel& ranks = call.state.for_host_bytes();
  if (root < 0 || root >= ranks.size() || call.grid.stage_of(ranks.mesh_rank(root)) != call.grid.stage)
    fail({"the root must be a rank of this stage, but is ", root});
  return ranks.mesh_rank(root);
}

/// `list_wholes` appends the root's buffers.
[[gnu::noinline]] inline void scatter_views(MoveContext context, int root, ViewSource targets,
                                            FunctionRef<void(Array<Memory>&)> list_wholes) {
  collectively(context.state, context.grid, "scatter", [&](CollectiveCall& call) {
    const Grid& grid = call.grid;
    MoveLists& lists = MoveLists::of(call.state);
    call.agree({{"root", root}}, [&] {
      root = checked_root(call, root);
      lists.start_with([](Array<const ViewData*>& /*sources*/) {});
      targets(lists.targets);
      Array<Memory>& wholes = lists.buffers;
      wholes.clear();
      if (grid.rank == root) list_wholes(wholes);
      if (grid.rank == root && wholes.size() != lists.targets.size())
        fail({"there are ", lists.targets.size(), " targets for ", wholes.size(), " whole tensors"});
      for (const ViewData* to : lists.targets) {
        require_present(*to, grid);
        ViewData from = frame_like(*to, {});
        from.memory = {.stream = to->memory.stream, .type = to->memory.type, .on_cuda = to->memory.on_cuda};
        if (grid.rank == root) from.bind(wholes[lists.sources.size()], no_options);
        if (grid.rank != root) from.count = 0;
        lists.sources.push_back(lists.made.keep(from));
      }
      check_moves(call, lists, context.route);
    });
    with_mover(context, lists.moves, [&](Mover& mover) {
      mover.run(lists.moves, {.peers = grid.within_stage() & ~call.state.outer_axes, .from = {.root = root}});
      for (const auto [from, to] : lists.moves) {
        if (to->pending_op == Reduction::sum && index_along(grid, to->partial, grid.coord) != 0) mover.clear(*to);
      }
    });
  });
}

/// Returns the whole tensors' descriptions, and on the root their memory too.
[[gnu::noinline]] inline std::vector<NewTensor> gather_views(const MoveContext& context, int root, ViewSource sources) {
  return collectively(context.state, context.grid, "gather", [&](CollectiveCall& call) {
    MoveLists& lists = MoveLists::of(call.state);
    std::vector<NewTensor> wholes;
    call.agree({{"root", root}}, [&] {
      root = checked_root(call, root);
      lists.start_with(sources);
      wholes.reserve(lists.sources.size());
      for (const ViewData* from : lists.sources) {
        require_present(*from, call.grid);
        call.add(*from, 0, lists.item(lists.moves.size()));
        NewTensor& whole = wholes.emplace_back(NewTensor{frame_like(*from, {})});
        whole.data.memory.stream = from->memory.stream;
        if (call.grid.rank == root)
          whole.storage =
              allocate_for(whole.data, context.kernels.device->allocate, from->memory.stream, from->memory.on_cuda);
        lists.moves.push_back({from, &whole.data});
      }
      call.check();
    });
    run_moves(context, {lists.moves.begin(), lists.moves.end()}, root);
    for (NewTensor& whole : wholes) whole.data.grid = {.cores = call.grid.cores};  // it is this rank's alone
    return wholes;
  });
}

}  // namespace detail

/// Fills `target` from `whole`, a dense and row-major buffer that only the rank `root` must pass; the others' are not
/// read. Given a list of targets, it takes a list of buffers. Collective over the ranks of one stage. Throws `Error` on
/// all of them if a buffer does not fit, or if their roots or targets differ.
template <AnyMesh M, TensorOrRange Target, class Whole>
auto scatter_into(const M& mesh, int root, Target&& target, Whole&& whole) {
  using X = detail::TensorOf<Target>;
  const auto first_whole = [&]() -> decltype(auto) {
    if constexpr (AnyTensor<Target>) {
      return (whole);
    } else {
      return *std::ranges::begin(whole);
    }
  };
  using Buffer = decltype(first_whole());
  static_assert(dtype_of<typename X::element_type> == dtype_of<detail::ElementOf<Buffer>>,
                "shardwise: the whole tensor's element type differs from the target's; convert it first.");
  if constexpr (detail::require_writable<typename detail::ItemOf<Target>::type>() && detail::require_buffer<Buffer>() &&
                detail::require_on_mesh<M, X>() && detail::require_one_whole<X>() &&
                detail::require_together<X&, Buffer>() &&
                detail::require_within<M, Layout<typename M::axes>, typename X::layout>()) {
    const auto list_wholes = [&](detail::Array<detail::Memory>& buffers) {
      if constexpr (AnyTensor<Target>) {
        buffers.push_back(detail::memory_of(whole));
      } else {
        for (auto&& buffer : whole) buffers.push_back(detail::memory_of(buffer));
      }
    };
    detail::scatter_views(detail::move_context<X, typename X::layout>(mesh), root, detail::views_of(target),
                          list_wholes);
  }
}

/// Returns a `std::optional` that holds the whole tensor on the rank `root`, reduced if it is `Partial`, and nothing on
/// the others. Given a list, it holds a vector of them. Collective over the ranks of one stage. Throws `Error` on all
/// of them if their roots or sources differ.
template <AnyMesh M, TensorOrRange Source>
[[nodiscard]] auto gather(const M& mesh, int root, Source&& source) {
  using X = detail::TensorOf<Source>;
  if constexpr (detail::require_on_mesh<M, X>() && detail::require_one_whole<X>()) {
    // It is on no mesh, as it is this rank's alone.
    using Result = Tensor<std::remove_const_t<typename X::element_type>, X::dims, typename X::device, Layout<Axes<>>>;
    auto wholes =
        detail::gather_views(detail::move_context<X, Layout<typename M::axes>>(mesh), root, detail::views_of(source));
    return mesh.rank() == root ? std::optional(detail::typed<Source, Result>(std::move(wholes))) : std::nullopt;
  }
}

}  // namespace shardwise

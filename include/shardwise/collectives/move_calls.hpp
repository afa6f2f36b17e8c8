// What the calls that move tensors share, without their types: the checks on their operands, and the run that follows.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "../agreement/collective_call.hpp"
#include "../math/operands.hpp"
#include "route.hpp"

namespace shardwise::detail {

/// A call's mesh, kernels and route, and the layout that it leads to.
struct MoveContext {
  MeshState& state;
  const Grid& grid;
  MoveKernels kernels;
  Route route;
  std::span<const PlacementInfo> target;
  bool all_dense = false;  // as the ranks have agreed
};

/// Moves that can share messages.
struct MoveGroup {
  MoveKernels kernels;
  Route route;
  std::span<Move> moves{};
};

/// Appends one tensor, or each of a list.
using ViewSource = FunctionRef<void(Array<const ViewData*>&)>;

/// The lists of the call that is running.
struct MoveLists {
  Array<const ViewData*> sources;
  Array<const ViewData*> targets;
  Array<Memory> buffers;
  Array<Move> moves;
  Array<MoveGroup> groups;  // parts of `moves`
  Array<CudaStream> streams;
  Array<Footprint> footprints;
  Array<KeyedIndex> spare;
  TensorList made;  // holds the views that a call makes for itself

  static MoveLists& of(MeshState& state) { return state.root().scratch.get<MoveLists>(); }

  void start_with(ViewSource listed) {
    sources.clear();
    targets.clear();
    moves.clear();
    groups.clear();
    made.clear();
    listed(sources);
  }

  /// A tensor's place in its list, to name it by.
  [[nodiscard]] int item(int index) const { return sources.size() > 1 ? index : -1; }
};

/// A result before it is given its type.
struct NewTensor {
  ViewData data;
  Storage storage{};
};

inline void require_present(const ViewData& view, const Grid& grid) {
  require_sound(view);
  if (!(view.grid == grid)) fail({label_of(view), " is on a mesh with other extents than the one that was passed"});
}

/// The source's given extents, where their outermost axis shards the same dimension under `placements`.
SHARDWISE_COLD inline Divisions divisions_kept(const ViewData& source, std::span<const PlacementInfo> placements) {
  Divisions kept;
  bool all = true;
  for (const Division& division : source.divisions)
    all &= dim_sharded_by(placements, division.axes[0]) == source.dim_of(division);
  if (all) return source.divisions;
  for (const Division& division : source.divisions) {
    if (dim_sharded_by(placements, division.axes[0]) == source.dim_of(division))
      kept = kept.with(division, source.grid);
  }
  return kept;
}

inline ViewData frame_like(const ViewData& source, std::span<const PlacementInfo> placements) {
  ViewData frame(source.grid, placements, source.global_shape(), source.memory.type, ties_of(source, placements),
                 source.divisions.empty() ? Divisions{} : divisions_kept(source, placements));
  for (const Division& division : source.divisions) {
    if (division.is_interleaved() && !frame.is_interleaved(source.dim_of(division)))
      frame.refuse({has_interleaved_rows});
  }
  if (frame.ragged != 0) frame.slice = source.slice;
  return frame;
}

/// The part of the source's memory that this rank keeps under a layout that lies within the source's.
inline ViewData local_view_under(const ViewData& source, std::span<const PlacementInfo> placements) {
  ViewData view = frame_like(source, placements);
  view.name = source.name;
  if (!source.problem.empty()) view.refuse({source.problem});
  view.adopt(source, view.count > 0 ? align(source, shifted(0), view).data : source.memory.data, source.local.stride);
  return view;
}

/// One octal digit each for a placement's kind, dimension and axis; the last seven placements fit.
constexpr std::int64_t code_of(std::span<const PlacementInfo> placements) {
  std::uint64_t code = 0;
  for (const PlacementInfo& p : placements) code = ((code * 8 + static_cast<int>(p.kind)) * 8 + p.dim) * 8 + p.axis;
  return static_cast<std::int64_t>(code);
}

/// Whether the source is exactly its own block of the target, and the route leaves that block as it is.
inline bool is_in_place(const Move& move, const Route& route) {
  const Box own = move.from->block_at(move.from->grid.coord);
  const Peer self(move.from->grid);
  return (route.reduced | route.padded | route.first_only) == 0 && move.from->memory.type == move.to->memory.type &&
         block_between(move, {}, self, self).extent == own.extent &&
         BlockInMemory(*move.from, own) == BlockInMemory(*move.to, own);
}

/// Throws if a target shares memory with another, or with a source that is not in place.
inline void require_apart(MoveLists& lists, const Route& route) {
  constexpr const char* advice = "; sw::all_reduce and sw::reduce_scatter work in place";
  if (lists.moves.size() == 1) {
    const Move& move = lists.moves[0];
    if (overlap(*move.from, *move.to) && !is_in_place(move, route)) fail({"the target overlaps the source", advice});
    return;
  }
  lists.footprints.clear();
  lists.targets.clear();
  const auto add = [&](const ViewData* view) {
    if (view->count > 0) lists.footprints.push_back(footprint_of(*lists.targets.push_back(view)));
  };
  for (const Move& move : lists.moves) add(move.to);
  const int targets = lists.footprints.size();
  // Sources may share memory with each other, but a search reports each block only once. So after the first such
  // report, each source is compared with the targets alone.
  bool sources_overlap = false;
  const auto refuse = [&](int i, int j) {
    fail({"the target ", label_of(*lists.targets[smaller(i, j)]), " overlaps ", label_of(*lists.targets[larger(i, j)]),
          advice});
  };
  for (const Move& move : lists.moves) {
    if (!is_in_place(move, route)) add(move.from);
  }
  find_overlaps(lists.footprints, lists.spare, [&](int i, int j) {
    if (smaller(i, j) < targets) refuse(i, j);
    sources_overlap = true;
  });
  for (int i = 0; sources_overlap && i < targets; ++i) {
    for (int j = i + 1; j < lists.footprints.size(); ++j) {
      if (share_bytes(lists.footprints[i], lists.footprints[j], lists.spare)) refuse(i, j);
    }
  }
}

/// The axes that shard both tensors but cut them in other places. Their types do not show that blocks must cross these.
SHARDWISE_COLD inline AxisMask axes_cut_differently(const Move& move, AxisMask outer_axes) {
  const auto [from, to] = move;
  AxisMask axes = 0;
  for (int dim = 0; dim < from->local.dims; ++dim) {
    const Division before = from->division_of(dim);
    const Division after = to->division_of(dim);
    if ((before.is_interleaved() || after.is_interleaved()) && !before.has_blocks_of(after))
      fail({label_of(before.is_interleaved() ? *from : *to), " ", has_interleaved_rows});
    for (std::size_t i = 0; i < smaller(before.axes.size(), after.axes.size()) && before.axes[i] == after.axes[i];
         ++i) {
      const auto outermost = std::span(before.axes).first(i + 1);
      if (before.bounds_under(from->grid, outermost) != after.bounds_under(from->grid, outermost))
        axes |= 1U << before.axes[i];
    }
  }
  if ((axes & outer_axes) != 0)
    fail(
        {label_of(*from), " and its target differ along an axis that this submesh does not span; pass the whole mesh"});
  return axes;
}

/// Pairs the listed sources and targets into moves, and checks them on this rank. It adds to the route what their
/// given extents need.
[[gnu::noinline]] inline void check_moves(CollectiveCall& call, MoveLists& lists, Route& route) {
  if (lists.sources.size() != lists.targets.size())
    fail({"there are ", lists.targets.size(), " targets for ", lists.sources.size(), " sources"});
  for (int i = 0; i < lists.sources.size(); ++i) {
    call.add(*lists.sources[i], 0, lists.item(i));
    call.add_target(*lists.targets[i], 1, lists.item(i));
    lists.moves.push_back({lists.sources[i], lists.targets[i]});
  }
  call.allows_outer_splits = true;
  call.check();
  if (!call.sound()) return;
  for (const auto [from, to] : lists.moves) {
    require_present(*from, call.grid);
    require_present(*to, call.grid);
    if (from->shape != to->shape) fail({"the target ", label_of(*to), " should have the shape of ", label_of(*from)});
    if (!from->divisions.empty() || !to->divisions.empty())
      route.crossing |= axes_cut_differently({from, to}, call.state.outer_axes);
  }
  require_apart(lists, route);
}

/// The same for moves of differing routes and element types. `lists.groups` has an entry for each pair, and is left
/// with one for each run of `lists.moves` that can share messages.
[[gnu::noinline]] inline void check_mixed_moves(CollectiveCall& call, MoveLists& lists) {
  Route any;
  for (const MoveGroup& one : lists.groups) {
    any.reduced |= one.route.reduced;
    any.padded |= one.route.padded;
    any.first_only |= one.route.first_only;
  }
  check_moves(call, lists, any);
  for (int i = 0; any.crossing != 0 && i < lists.moves.size(); ++i)
    lists.groups[i].route.crossing |= axes_cut_differently(lists.moves[i], call.state.outer_axes);
  // These are all that the mover takes from the first move of a list.
  const auto alike = [&](int i, int j) {
    const Move &a = lists.moves[i], &b = lists.moves[j];
    const Route& route = lists.groups[i].route;
    return route == lists.groups[j].route && a.from->memory.type == b.from->memory.type &&
           a.to->memory.type == b.to->memory.type && a.from->pending_op == b.from->pending_op &&
           ((a.to->sharded ^ b.to->sharded) & (route.crossing | route.reduced)) == 0;
  };
  int count = 0;
  for (int first = 0, end = 0; first < lists.moves.size(); first = end) {
    for (int i = ++end; i < lists.moves.size(); ++i) {
      if (!alike(first, i)) continue;
      std::swap(lists.moves[i], lists.moves[end]);
      std::swap(lists.groups[i], lists.groups[end++]);
    }
    lists.groups[first].moves = {lists.moves.begin() + first, lists.moves.begin() + end};
    lists.groups[count++] = lists.groups[first];
  }
  lists.groups.resize(count);
}

inline void move_groups(Mover& mover, std::span<const MoveGroup> groups) {
  for (const MoveGroup& group : groups) {
    mover.use(group.kernels);
    move_along(group.route, mover, group.moves);
  }
}

/// The streams on which the trainer uses the tensors, each once.
inline void list_streams(std::span<const Move> moves, Array<CudaStream>& streams) {
  streams.clear();
  for (const Move& move : moves) {
    for (CudaStream used : {move.from->memory.stream, move.to->memory.stream}) {
      bool known = false;
      for (CudaStream stream : streams) known |= stream == used;
      if (!known) streams.push_back(used);
    }
  }
}

inline CudaStream moving_stream(const MoveContext& context) {
  return context.kernels.device->on_cuda && context.state.cuda ? context.state.cuda->stream() : nullptr;
}

/// Runs `transfer` in order with the tensors' streams. On CUDA it only enqueues.
[[gnu::noinline]] inline void with_mover(const MoveContext& context, std::span<const Move> moves,
                                         FunctionRef<void(Mover&)> transfer) {
  Array<CudaStream>& streams = MoveLists::of(context.state).streams;
  list_streams(moves, streams);
  for (const Move& move : moves) move.to->note_write();
  for (CudaStream used : streams) context.kernels.device->order(used, moving_stream(context));
  Mover mover = mover_for(context.state, context.kernels, context.all_dense);
  transfer(mover);
  for (CudaStream used : streams) context.kernels.device->order(moving_stream(context), used);
}

/// Moves what has been agreed on.
inline void run_moves(const MoveContext& context, std::span<Move> moves, int root = -1) {
  with_mover(context, moves, [&](Mover& mover) { move_along(context.route, mover, moves, root); });
}

/// Moves what `check_mixed_moves` has listed, once it has been agreed on.
inline void run_mixed_moves(CollectiveCall& call, MoveLists& lists) {
  if (lists.groups.empty()) return;
  const MoveContext context{call.state, call.grid, lists.groups[0].kernels, {}, {}, call.all_dense()};
  with_mover(context, lists.moves, [&](Mover& mover) { move_groups(mover, lists.groups); });
}

}  // namespace shardwise::detail

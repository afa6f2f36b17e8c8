// The calls that move tensors, as plain functions: each agrees, and then follows a route.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "../agreement/collective_call.hpp"
#include "route.hpp"

namespace shardwise::detail {

/// A call's mesh, kernels and route, and the layout that it leads to.
struct MoveContext {
  MeshState& state;
  const Grid& grid;
  MoveKernels kernels;
  Route route;
  std::span<const PlacementInfo> target;
  bool accumulates = false;  // the caller then adds the result to something, which all ranks must do
};

inline void require_present(const ViewData& view, const Grid& grid) {
  require_sound(view);
  if (!(view.grid == grid)) fail({label_of(view), " is on a mesh with other extents than the one that was passed"});
}

inline void require_root(const Grid& grid, int root) {
  if (root < 0 || root >= grid.size || grid.stage_of(root) != grid.stage)
    fail({"the root must be a rank of this stage, but is ", root});
}

/// Runs `transfer(Mover&)` in order with the tensors' streams. On CUDA it only enqueues.
template <class Transfer>
void with_mover(const MoveContext& journey, std::span<const Move> moves, Transfer transfer) {
  CudaStream stream = moving_stream(journey.state, journey.kernels);
  Array<CudaStream>& streams = journey.state.scratch.get<MoveBuffers>().streams;
  streams.clear();
  for (const Move& move : moves) {
    move.to->note_write();
    for (CudaStream used : {move.from->memory.stream, move.to->memory.stream}) {
      if (used != stream && (streams.empty() || streams[streams.size() - 1] != used))
        journey.kernels.order(streams.push_back(used), stream);
    }
  }
  Mover mover = mover_for(journey.state, journey.kernels);
  transfer(mover);
  for (CudaStream used : streams) journey.kernels.order(stream, used);
}

/// Moves what has been agreed on.
[[gnu::noinline]] inline void run_moves(const MoveContext& journey, std::span<Move> moves, int root = -1) {
  with_mover(journey, moves, [&](Mover& mover) { follow(journey.route, mover, moves, root); });
}

inline ViewData frame_like(const ViewData& source, std::span<const PlacementInfo> placements) {
  return {source.grid, placements, source.global_shape(), source.memory.type, ties_of(source, placements)};
}

/// The part of the source's memory that this rank keeps under a layout that lies within the source's.
inline ViewData retyped(const ViewData& source, std::span<const PlacementInfo> placements) {
  ViewData view = frame_like(source, placements);
  view.name = source.name;
  view.adopt(source, view.count > 0 ? align(source, shifted(0), view).data : source.memory.data, source.local.stride);
  return view;
}

/// `prepare` runs where a failure reaches all ranks.
template <class Prepare>
void redistribute_after(const MoveContext& journey, const ViewData& from, const ViewData& to, Prepare prepare) {
  collectively(journey.state, journey.grid, "redistribute", [&](CollectiveCall& call) {
    call.agree({{"accumulate", journey.accumulates}}, [&] {
      prepare();
      call.add(from, 0);
      call.add_target(to, 1);
      call.check();
      if (!call.sound()) return;
      require_present(from, call.grid);
      require_present(to, call.grid);
      if (from.shape != to.shape) fail({"the target ", label_of(to), " should have the shape of ", label_of(from)});
      if (overlap(from, to))
        fail({"the target overlaps the source; sw::all_reduce and sw::reduce_scatter work in place"});
    });
    Move move{&from, &to};
    run_moves(journey, {&move, 1});
  });
}

[[gnu::noinline]] inline void redistribute_data(const MoveContext& journey, const ViewData& from, const ViewData& to) {
  redistribute_after(journey, from, to, [] {});
}

[[gnu::noinline]] inline ViewData redistribute_anew(const MoveContext& journey, const ViewData& from,
                                                    Storage& storage) {
  ViewData to = frame_like(from, journey.target);
  redistribute_after(journey, from, to, [&] {
    require_sound(from);
    storage = allocate_for(to, journey.kernels.allocate, from.memory.stream, journey.kernels.on_cuda);
  });
  return to;
}

/// One octal digit each for a placement's kind, dimension and axis; the last seven placements fit.
constexpr std::int64_t code_of(std::span<const PlacementInfo> placements) {
  std::uint64_t code = 0;
  for (const PlacementInfo& p : placements) code = ((code * 8 + static_cast<int>(p.kind)) * 8 + p.dim) * 8 + p.axis;
  return static_cast<std::int64_t>(code);
}

/// Whether a buffer that was reduced in place still adds up to the same tensor: a sum that is padded with zeros does,
/// and so do equal copies under any other operation.
inline bool stays_partial(const Route& route, Reduction op) {
  return op == Reduction::sum ? route.replicated == 0 : route.replicated == route.reduced;
}

/// `list(Array<Move>&)` appends the tensors. Returns their retyped views, which live until the mesh's next call.
template <class List>
std::span<const Move> reduce_in_place(const MoveContext& journey, const char* operation, const Sampler& sampler,
                                      List list) {
  return collectively(journey.state, journey.grid, operation, [&](CollectiveCall& call) -> std::span<const Move> {
    MoveBuffers& scratch = call.state.scratch.get<MoveBuffers>();
    call.agree({{"target layout", code_of(journey.target)}}, [&] {
      scratch.made.clear();
      scratch.results.clear();
      scratch.moves.clear();
      list(scratch.results);
      for (int i = 0; i < scratch.results.size(); ++i) call.add(*scratch.results[i].from, 0, i);
      call.check(true);
      for (int i = 0; call.sound() && i < scratch.results.size(); ++i) {
        Move& result = scratch.results[i];
        const bool elsewhere = is_elsewhere(*result.from);
        if (!elsewhere) require_present(*result.from, call.grid);
        result.to = scratch.made.keep(retyped(*result.from, journey.target));
        if (!elsewhere && !call.repeats(i)) scratch.moves.push_back(result);
      }
    });
    with_mover(journey, scratch.moves, [&](Mover& mover) {
      follow(journey.route, mover, {scratch.moves.begin(), scratch.moves.end()});
      for (const Move& result : scratch.results) {
        mover.clear_around(*result.from, *result.to);
        if (ranks_along(call.grid, journey.route.reduced) > 1 && !stays_partial(journey.route, result.from->pending_op))
          ReducedBuffers::of(call.state).remember(*result.from, sampler, moving_stream(call.state, journey.kernels));
      }
    });
    return scratch.results;
  });
}

[[gnu::noinline]] inline void scatter_data(const MoveContext& journey, int root, const ViewData& to,
                                           const Memory& whole) {
  collectively(journey.state, journey.grid, "scatter", [&](CollectiveCall& call) {
    const Grid& grid = call.grid;
    ViewData from = frame_like(to, {});
    call.agree({{"root", root}}, [&] {
      require_root(grid, root);
      require_present(to, grid);
      from.memory = {.stream = to.memory.stream, .type = to.memory.type, .on_cuda = to.memory.on_cuda};
      if (grid.rank == root) from.bind(whole, no_options);
      if (grid.rank != root) from.count = 0;
      call.add_target(to, 0);
      call.add(from, 1);
      call.check();
      if (overlap(from, to)) fail({"the target overlaps the whole tensor"});
    });
    const Move move{&from, &to};
    with_mover(journey, {&move, 1}, [&](Mover& mover) {
      mover.run({&move, 1}, {.peers = grid.within_stage(), .from = {.root = root}});
      if (to.pending_op == Reduction::sum && index_along(grid, to.partial, grid.coord) != 0) mover.clear(to);
    });
  });
}

/// Returns the whole tensor's description, and on the root its memory too.
[[gnu::noinline]] inline ViewData gather_data(const MoveContext& journey, int root, const ViewData& from,
                                              Storage& storage) {
  return collectively(journey.state, journey.grid, "gather", [&](CollectiveCall& call) {
    ViewData to = frame_like(from, {});
    to.memory.stream = from.memory.stream;
    call.agree({{"root", root}}, [&] {
      require_root(call.grid, root);
      require_present(from, call.grid);
      call.add(from, 0);
      call.check();
      if (call.grid.rank == root)
        storage = allocate_for(to, journey.kernels.allocate, from.memory.stream, journey.kernels.on_cuda);
    });
    Move move{&from, &to};
    run_moves(journey, {&move, 1}, root);
    to.grid = {.cores = call.grid.cores};  // it is this rank's alone
    return to;
  });
}

}  // namespace shardwise::detail

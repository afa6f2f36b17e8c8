// What the operations keep in a mesh between calls.
#pragma once

#include <memory>
#include <type_traits>

#include "../collectives/mover.hpp"
#include "../norm/table.hpp"
#include "reduced_buffers.hpp"

namespace shardwise::detail {

struct MeshScratch final : MeshScratchBase {
  GradTable table;
  CheckedList operands;
  MoveScratch moving[2];  // on the host, and on CUDA
  Array<Move> moves;
  Array<Move> results;
  Array<CudaStream> streams;
  ReducedBuffers reduced;
  GradList made;  // holds the views that a call makes for itself

  static MeshScratch& of(MeshState& state) {
    if (!state.scratch) state.scratch = std::make_unique<MeshScratch>();
    return static_cast<MeshScratch&>(*state.scratch);
  }
};

inline CudaStream moving_stream(const MeshState& state, const MoveKernels& kernels) {
  return kernels.on_cuda && state.cuda ? state.cuda->stream() : nullptr;
}

/// A mover over the back end of the kernels' device.
inline Mover mover_for(MeshState& state, const MoveKernels& kernels, Sink sink = {}) {
  const bool on_cuda = kernels.on_cuda;
  return {on_cuda && state.cuda ? *state.cuda : state.for_host_bytes(),
          kernels,
          MeshScratch::of(state).moving[on_cuda ? 1 : 0],
          state.scratch_limit,
          {state.cores, moving_stream(state, kernels)},
          sink};
}

}  // namespace shardwise::detail

// A point that all ranks reach before any goes on.
#pragma once

#include "../agreement/collective_call.hpp"

namespace shardwise {

/// Returns once every rank of the mesh, on all stages, has called it, and has finished the work on the mesh's CUDA
/// stream. It does not wait for plans that progress by themselves. Throws `Error` on all ranks if one makes another
/// call.
template <AnyMesh M>
void barrier(const M& mesh) {
  const auto meet = [](detail::CollectiveCall& call) {
    call.state.await_cuda();
    call.agree({}, [] {});
  };
  detail::collectively(mesh, "barrier", meet, detail::Among::all_stages);
}

}  // namespace shardwise

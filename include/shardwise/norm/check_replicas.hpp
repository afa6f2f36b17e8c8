// The exact check that replicated tensors are equal on all ranks.
#pragma once

#include "run_call.hpp"

namespace shardwise {

/// Compares all copies of each replicated or tied tensor bit by bit, and returns if they are equal. Collective; it
/// sends the tensors between ranks. Throws `Error` on all ranks, naming the tensors and ranks that differ.
template <class MeshAxes, class... B, class... G>
auto check_replicas(const Mesh<MeshAxes, B...>& mesh, G&&... gradients) {
  using M = Mesh<MeshAxes, B...>;
  if constexpr (detail::any_is<G...>(detail::on_host)) detail::bulk_backend<M, Cpu>();
  if constexpr (detail::any_is<G...>(detail::on_cuda)) detail::bulk_backend<M, Cuda>();
  if constexpr (detail::require_gradients<detail::Use::read, G...>()) {
    detail::run_on(mesh, {.operation = "check_replicas"}, detail::compare_copies_exactly, gradients...);
  }
}

}  // namespace shardwise

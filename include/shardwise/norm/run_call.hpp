// From a call's typed arguments to the table and the channel that its untyped steps use.
#pragma once

#include <memory>
#include <type_traits>
#include <utility>

#include "../comm/solo.hpp"
#include "grad_set.hpp"
#include "partials.hpp"

namespace shardwise {

/// The ranks of the mesh type `M` can combine their norms without the host, as an asynchronous call needs. That takes a
/// CUDA back end, or `Solo`.
template <class M>
concept StaysOnDevice = Serves<M, Cuda> || std::is_same_v<typename M::host_backend, Solo>;

namespace detail {

template <class M>
constexpr void require_device_route() {
  static_assert(StaysOnDevice<M>,
                "shardwise: an asynchronous call exchanges its record on the GPU; add sw::Nccl in make_mesh.");
}

/// Whether the record travels by the host's back end. All ranks must choose alike from their own types. Those prove
/// that no rank has a CUDA gradient only if the mesh has no stages and no argument is a set or an `AnyView`.
template <class M, class... G>
inline constexpr bool record_takes_host =
    !Serves<M, Cuda> || (Serves<M, Cpu> && M::axes::stage_axis < 0 && !any_is<G...>(on_cuda | on_any_device));

/// A set that is the only argument has a table of its own, unless it is on another mesh. Other lists go into `spare`.
template <class... G>
GradTable& table_of(GradTable& spare, const Grid* grid, MeshState* mesh, G&... gradients) {
  if constexpr (sizeof...(G) == 1 && (is_grad_set<std::remove_const_t<G>> && ...)) {
    GradSetState& set = (state_of(gradients), ...);
    if (mesh == nullptr || set.mesh.get() == mesh) return set.current();
  }
  spare.build({grid, mesh}, [&](GradList& list) { GradListBuilder{list}.add_arguments(gradients...); });
  return spare;
}

/// Offloaded gradients may still be on their way to the host.
inline void await_offloads(MeshState& state, const GradTable& table) {
  if (!table.on_host.pieces.empty()) state.await_cuda();
}

/// For a call whose types do not say which devices its gradients are on.
inline Channel* channel_for_any_device(MeshState& mesh) {
  return mesh.host_over_cuda ? mesh.host_over_cuda.get() : mesh.host.get();
}

inline NormContext context_for_set(const NormCall& call, GradTable& table, MeshState& mesh) {
  return {.call = call, .table = table, .channel = channel_for_any_device(mesh), .mesh = &mesh};
}

/// Runs `body(NormContext)` as one operation of the mesh, on the table that `list()` returns.
template <class List, class Body>
auto run_on_table(MeshState& state, const NormCall& call, Channel* channel, List list, Body body) {
  return state.run(call.operation, [&] {
    GradTable& table = list();
    const ProfilerRange range(table.device.get(), call.operation);
    await_offloads(state, table);
    return body(NormContext{.call = call, .table = table, .channel = channel, .mesh = &state});
  });
}

/// Lists and checks the gradients, and then runs `body(NormContext)` as one operation of the mesh.
template <class M, class Body, class... G>
auto run_on(const M& mesh, const NormCall& call, Body body, G&... gradients) {
  require_reachable<M, G&...>();
  MeshState& state = *state_of(mesh);
  Channel* channel = record_takes_host<M, G&...> ? state.host.get() : state.host_over_cuda.get();
  const auto list = [&]() -> GradTable& {
    return table_of(state.scratch.get<GradTable>(), &grid_of(mesh), &state, gradients...);
  };
  return run_on_table(state, call, channel, list, body);
}

/// The table of a call that has no mesh to keep one. A thread keeps it for its next call, unless it has used a GPU. A
/// call from within another one, through a lazy range, gets its own.
class ThreadTable {
 public:
  ThreadTable() : table_(kept != nullptr ? std::exchange(kept, nullptr) : new GradTable) {}
  ThreadTable(const ThreadTable&) = delete;
  ThreadTable& operator=(const ThreadTable&) = delete;

  [[gnu::noinline]] ~ThreadTable() {
    thread_local const FreeAtExit free_at_exit;
    if (kept == nullptr && !table_->device) kept = table_.release();
  }

  GradTable& operator*() const { return *table_; }

 private:
  struct FreeAtExit {
    ~FreeAtExit() { delete std::exchange(kept, nullptr); }
  };

  // A plain pointer is still valid for a call from a destructor that runs later.
  static inline thread_local GradTable* kept = nullptr;
  std::unique_ptr<GradTable> table_;
};

template <class Body, class... G>
auto run_alone(const NormCall& call, Body body, G&... gradients) {
  const ThreadTable spare;
  GradTable& table = table_of(*spare, nullptr, nullptr, gradients...);
  const ProfilerRange range(table.device.get(), call.operation);
  return body(NormContext{.call = call, .table = table});
}

/// Where a norm or a clip leaves its types behind. `mesh` is a null pointer for this process alone.
template <class Real, Use U, class M, class... G>
auto run_norm(const M& mesh, const NormCall& call, G&&... gradients) {
  if constexpr (!require_gradients<U, G...>() || !require_result_type<Real>()) {
    return BasicClipResult<Real>{};
  } else if constexpr (AnyMesh<M>) {
    return result_of<Real>(run_on(mesh, call, take_norm, gradients...));
  } else {
    require_plain<G...>();
    return result_of<Real>(run_alone(call, take_norm, gradients...));
  }
}

}  // namespace detail

/// The type of the back end over which the ranks combine their sums, in a norm or clip of the gradients `G` on the mesh
/// type `M`.
template <class M, class... G>
using norm_backend_t =
    std::conditional_t<detail::record_takes_host<M, G...>, typename M::host_backend, typename M::cuda_backend>;

}  // namespace shardwise

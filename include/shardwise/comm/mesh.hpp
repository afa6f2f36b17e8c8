// A mesh: ranks arranged along typed axes, and the back ends that connect them.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

#include "../core/axes.hpp"
#include "../core/factory.hpp"
#include "../core/integer_list.hpp"
#include "backend.hpp"
#include "mesh_state.hpp"

namespace shardwise {
namespace detail {

/// The back end among `B` for a device, or void.
template <class Device, class... B>
using BackendFor =
    std::tuple_element_t<1 + first_true({std::is_same_v<typename B::device, Device>...}), std::tuple<void, B...>>;

}  // namespace detail

/// Says in a submesh's type that it spans the axes `A`, out of the `MeshAxes` of its whole mesh.
template <class MeshAxes, class... A>
struct Along {};

namespace detail {

template <class MeshAxes>
struct SpanTraits {
  using axes = MeshAxes;
  static constexpr AxisMask outer_axes = 0;
};

template <class MeshAxes, class... A>
struct SpanTraits<Along<MeshAxes, A...>> {
  using axes = MeshAxes;
  static constexpr AxisMask outer_axes =
      ((1U << MeshAxes::count) - 1) & ~(0U | ... | (1U << MeshAxes::template index_of<A>));
};

}  // namespace detail

/// Ranks that are arranged along named axes, and the back ends `B` that connect them. `make_mesh` returns one. `Span`
/// is `Axes<...>`, or for a submesh `Along<Axes<...>, ...>`. Copies, reshapes and submeshes share scratch memory, so a
/// call on one throws while another thread is in a call on any of them.
template <class Span, class... B>
class Mesh : public Topology<typename detail::SpanTraits<Span>::axes> {
 public:
  /// A bit for each axis that a submesh does not span.
  static constexpr unsigned outer_axes = detail::SpanTraits<Span>::outer_axes;
  /// The type of the back end for host memory, or void if the mesh has none.
  using host_backend = detail::BackendFor<Cpu, B...>;
  /// The type of the back end for device memory, or void if the mesh has none.
  using cuda_backend = detail::BackendFor<Cuda, B...>;

  // Moving only copies, so no mesh is ever left without its state.
  Mesh(const Mesh&) = default;
  Mesh& operator=(const Mesh&) = default;

  /// Returns this rank's number, from 0. A submesh numbers only its own ranks.
  [[nodiscard]] int rank() const { return state_->for_host_bytes().rank(); }
  /// Returns the number of ranks. A submesh counts only its own.
  [[nodiscard]] int size() const { return state_->for_host_bytes().size(); }
  using Topology<typename detail::SpanTraits<Span>::axes>::size;

  /// Sets how many OpenMP threads large host passes use. 0 restores the default: this rank's share of the host's cores,
  /// and no more than OpenMP's own limit. Operations that take no mesh follow the setting that their views were made
  /// under. Throws `Error` for a negative number.
  void set_threads(int threads) {
    state_->choose_threads(threads);
    this->choose_threads(threads);
  }

  /// Bounds the memory through which bulk data moves, 64 MB by default. It must be the same on all ranks.
  void set_scratch_limit(std::size_t bytes) { state_->scratch_limit = bytes; }

  /// Chooses whether the library or the back end adds up `Partial` tensors, in this mesh's moves and in plans that are
  /// made later. It must be the same on all ranks.
  void set_reductions(Reductions reductions) { state_->reductions = reductions; }

  /// Returns how many of the host's cores are this rank's.
  [[nodiscard]] int core_share() const { return state_->cores.share; }

  friend const std::shared_ptr<detail::MeshState>& state_of(const Mesh& mesh) { return mesh.state_; }

 private:
  friend detail::Factory;

  Mesh(const detail::Grid& grid, std::shared_ptr<detail::MeshState> state)
      : Topology<typename Mesh::axes>(grid), state_(std::move(state)) {}

  std::shared_ptr<detail::MeshState> state_;
};

namespace detail {

template <class T>
inline constexpr bool is_mesh = false;
template <class MeshAxes, class... B>
inline constexpr bool is_mesh<Mesh<MeshAxes, B...>> = true;

template <class M, class Device>
using MeshBackend = std::conditional_t<std::is_same_v<Device, Cpu>, typename M::host_backend, typename M::cuda_backend>;

}  // namespace detail

/// `M` is a `Mesh` or a submesh, or a reference to one.
template <class M>
concept AnyMesh = detail::is_mesh<std::remove_cvref_t<M>>;

/// The mesh type `M` has a back end for the memory of `Device`.
template <class M, class Device>
concept Serves = (!std::is_void_v<detail::MeshBackend<M, Device>>);

/// The types `B` are one host back end, one CUDA back end, or one of each.
template <class... B>
concept OneBackendPerDevice = (sizeof...(B) > 0 && ((HostBackend<B> || CudaBackend<B>) && ...) &&
                               (0 + ... + (HostBackend<B> ? 1 : 0)) <= 1 && (0 + ... + (CudaBackend<B> ? 1 : 0)) <= 1);

namespace detail {

template <class M, class Device>
constexpr auto bulk_backend() {
  static_assert(Serves<M, Device> || !std::is_same_v<Device, Cpu>,
                "shardwise: no back end of this mesh serves the CPU; add sw::Mpi, sw::Gloo or threads in make_mesh.");
  static_assert(Serves<M, Device> || !std::is_same_v<Device, Cuda>,
                "shardwise: no back end of this mesh serves CUDA; add sw::Nccl in make_mesh.");
  return std::type_identity<MeshBackend<M, Device>>{};
}

template <std::size_t AxisCount, std::size_t ExtentCount>
constexpr bool require_extents() {
  static_assert(AxisCount == ExtentCount, "shardwise: the extents do not match the axes; pass one for each axis.");
  return AxisCount == ExtentCount;
}

template <bool SplitOnlyWithin>
constexpr bool require_spanned() {
  static_assert(SplitOnlyWithin,
                "shardwise: this tensor is split along an axis that the submesh does not span; pass the whole mesh.");
  return SplitOnlyWithin;
}

/// Submeshes and plans need communicators of their own on CUDA.
template <class M>
constexpr void require_cuda_subgroups() {
  static_assert(!Serves<M, Cuda> || HasCudaSubgroups<typename M::cuda_backend>,
                "shardwise: this CUDA back end cannot make subgroups; use sw::Nccl.");
}

template <class B>
void attach(MeshState& state, B backend) {
  if constexpr (HostBackend<B>) {
    state.host = std::make_shared<ChannelOver<B>>(std::move(backend));
  } else {
    state.cuda = std::make_shared<CudaChannelOver<B>>(std::move(backend));
    state.host_over_cuda = state.cuda->make_staged();
  }
}

template <class... A>
auto stages_axis_of(Axes<A...> axes) -> std::tuple_element_t<1 + decltype(axes)::stage_axis, std::tuple<void, A...>>;

template <class M>
using StagesAxisOf = decltype(stages_axis_of(typename M::axes{}));

}  // namespace detail

/// The type of the back end that carries the tensors of `Device` on the mesh type `M`. It does not compile if the mesh
/// has none.
template <class M, class Device>
using bulk_backend_t = typename decltype(detail::bulk_backend<M, Device>())::type;

/// Returns a mesh with the axes `A`, which have `extents` ranks each. Ranks are arranged row-major: the last axis
/// varies fastest. `backends` are a host back end, a CUDA one, or both.
/// Collective. Throws `Error` on all ranks if the extents differ between them or do not multiply to their number.
template <class... A, std::size_t N, class... B>
auto make_mesh(const AnyInteger (&extents)[N], B... backends) {
  static_assert(OneBackendPerDevice<B...>,
                "shardwise: these are not a mesh's back ends; pass one for the host, one for CUDA, or one of each.");
  if constexpr (OneBackendPerDevice<B...> && detail::require_extents<sizeof...(A), N>()) {
    std::array<std::int64_t, N> sizes{};
    for (std::size_t axis = 0; axis < N; ++axis) sizes[axis] = extents[axis].value;
    auto state = std::make_shared<detail::MeshState>();
    (detail::attach(*state, std::move(backends)), ...);
    state->agree_on_mesh(sizes, Axes<A...>::stage_axis);
    const detail::Grid grid = state->arrange_ranks(sizes, Axes<A...>::stage_axis);
    return detail::Factory::make<Mesh<Axes<A...>, B...>>(grid, std::move(state));
  }
}

/// `NewAxes` has no `Stages` axis, or the same one as the mesh type `M`, as `reshape` requires.
template <class M, class NewAxes>
concept KeepsStages =
    (NewAxes::stage_axis < 0 || std::is_same_v<detail::StagesAxisOf<M>, detail::StagesAxisOf<Topology<NewAxes>>>);

/// Returns a mesh over the same ranks and back ends, with the axes `A` and these `extents`. A `Stages` axis is kept:
/// name it again with its extent, or leave it out and give axes that divide the ranks of one stage. It does not
/// communicate. Throws `Error` if the extents do not multiply to the number of ranks, or change the number of stages.
template <class... A, class Span, class... B, std::size_t N>
auto reshape(const Mesh<Span, B...>& mesh, const AnyInteger (&extents)[N]) {
  using MeshAxes = typename Mesh<Span, B...>::axes;
  static_assert(Mesh<Span, B...>::outer_axes == 0,
                "shardwise: a submesh cannot be reshaped; reshape its mesh, and take a submesh of that.");
  static_assert(KeepsStages<Topology<MeshAxes>, Axes<A...>>,
                "shardwise: reshape keeps the mesh's Stages axis; name that one, or none.");
  if constexpr (detail::require_extents<sizeof...(A), N>()) {
    constexpr bool implicit = MeshAxes::stage_axis >= 0 && Axes<A...>::stage_axis < 0;
    using NewAxes = std::conditional_t<implicit, Axes<detail::StagesAxisOf<Topology<MeshAxes>>, A...>, Axes<A...>>;
    const detail::Grid& old = grid_of(mesh);
    std::array<std::int64_t, NewAxes::count> sizes{old.stages};
    for (std::size_t axis = 0; axis < N; ++axis) sizes[axis + (implicit ? 1 : 0)] = extents[axis].value;
    auto grid = detail::make_grid(old.rank, old.size, sizes, NewAxes::stage_axis, old.stage_stride);
    grid.cores = old.cores;
    if (grid.stages != old.stages) {
      detail::fail({"reshape keeps the mesh's ", old.stages, " stages, but ", grid.stages, " were asked for"});
    }
    return detail::Factory::make<Mesh<NewAxes, B...>>(grid, state_of(mesh));
  }
}

}  // namespace shardwise

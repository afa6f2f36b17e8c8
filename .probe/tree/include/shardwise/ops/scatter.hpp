// Spreading a tensor from one rank, collecting it on one, and moving it between devices.
#pragma once

#include <optional>
#include <type_traits>
#include <utility>

#include "redistribute.hpp"

namespace shardwise {
namespace detail {

template <class X>
constexpr bool require_one_whole() {
  constexpr bool ragged = has_kind<typename X::layout>(PlacementKind::ragged);
  static_assert(!ragged, "shardwise: a Ragged tensor has no one whole; describe it with Shard.");
  return !ragged;
}

/// A dense copy on another device, in the same layout.
template <class Device, class X>
auto moved_to(const X& x, CudaStream stream) {
  using Result = Tensor<std::remove_const_t<typename X::element_type>, X::dims, Device, typename X::layout>;
  using Through = std::conditional_t<std::is_same_v<Device, Cuda>, Device, typename X::device>;
  if constexpr (require_kernels<Through>()) {
    ViewData frame = data_of(x);
    require_sound(frame);
    std::optional<decltype(eval(x))> dense;
    const void* source = frame.strided ? dense.emplace(eval(x)).data() : frame.memory.data;
    frame.make_dense();
    CudaStream from = frame.memory.stream;
    auto result = allocate<Result>(std::move(frame), stream);
    if constexpr (std::is_same_v<typename X::device, Device>) Local<Device>::order(from, stream);
    Local<Through>::copy_with_host(result.data(), source, result.local_size() * sizeof *result.data(),
                                   std::is_same_v<Device, Cuda> ? stream : from);
    return result;
  }
}

}  // namespace detail

/// Fills the target from the whole tensor, dense and row-major, which only the rank `root` passes; the others'
/// buffers are not read. Collective over the ranks of one stage.
template <class MeshAxes, class... B, AnyTensor Target, detail::PlainBuffer Whole>
auto scatter_into(const Mesh<MeshAxes, B...>& mesh, int root, Target&& target, Whole&& whole) {
  using X = std::remove_cvref_t<Target>;
  static_assert(dtype_of<typename X::element_type> == dtype_of<detail::ElementOf<Whole>>,
                "shardwise: the whole tensor's element type differs from the target's; convert it first.");
  if constexpr (detail::require_writable<Target>() && detail::require_on_mesh<Mesh<MeshAxes, B...>, X>() &&
                detail::require_one_whole<X>() && detail::require_together<Target&, Whole&>()) {
    detail::scatter_data(detail::journey_to<X, typename X::layout>(mesh), root, data_of(target),
                         detail::memory_of(whole));
  }
}

/// The whole tensor, reduced if it is `Partial`, on the rank `root`, and nothing on the others.
/// Collective over the ranks of one stage.
template <class MeshAxes, class... B, AnyTensor Source>
[[nodiscard]] auto gather(const Mesh<MeshAxes, B...>& mesh, int root, const Source& source) {
  if constexpr (detail::require_on_mesh<Mesh<MeshAxes, B...>, Source>() && detail::require_one_whole<Source>()) {
    // It is on no mesh, as it is this rank's alone.
    using Result = Tensor<std::remove_const_t<typename Source::element_type>, Source::dims, typename Source::device,
                          Layout<Axes<>>>;
    detail::Storage storage;
    detail::ViewData whole =
        detail::gather_data(detail::journey_to<Source, Layout<MeshAxes>>(mesh), root, data_of(source), storage);
    return mesh.rank() == root ? std::optional(Result(std::move(whole), std::move(storage))) : std::nullopt;
  }
}

/// A copy of this rank's block on the current GPU. It waits for the copy, and does not communicate.
template <AnyTensor X>
[[nodiscard]] auto to_cuda(const X& x, CudaStream stream) {
  return detail::moved_to<Cuda>(x, stream);
}

/// A copy of this rank's block on the host. It waits for the tensor's stream, and does not communicate.
template <AnyTensor X>
[[nodiscard]] auto to_host(const X& x) {
  return detail::moved_to<Cpu>(x, nullptr);
}

}  // namespace shardwise

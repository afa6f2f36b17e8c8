// Spreading a tensor from one rank, and collecting it on one.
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
    detail::scatter_data(detail::move_context<X, typename X::layout>(mesh), root, data_of(target),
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
        detail::gather_data(detail::move_context<Source, Layout<MeshAxes>>(mesh), root, data_of(source), storage);
    return mesh.rank() == root ? std::optional(Result(std::move(whole), std::move(storage))) : std::nullopt;
  }
}

}  // namespace shardwise

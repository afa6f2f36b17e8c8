// Views of mdspans over host memory, with nothing copied: the standard's, Kokkos's or libcu++'s.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

#include "../core/view.hpp"

namespace shardwise {

/// Describes `block` as this rank's block of a tensor with the shape `global`. Otherwise as `view`.
template <class... P, class MeshAxes, class Mdspan>
[[nodiscard]] auto from_mdspan(const Topology<MeshAxes>& mesh, const Mdspan& block, const Shape<Mdspan::rank()>& global,
                               ViewOptions options = {}) {
  static_assert(
      Mdspan::is_always_strided() && std::is_pointer_v<typename Mdspan::data_handle_type>,
      "shardwise: this mdspan is not strided over a plain pointer; use layout_right, layout_left or layout_stride.");
  Shape<Mdspan::rank()> extents{};
  options.strides.resize(extents.size());
  if constexpr (Mdspan::rank() > 0) {
    for (std::size_t dim = 0; dim < extents.size(); ++dim) {
      extents[dim] = static_cast<std::int64_t>(block.extent(dim));
      options.strides[dim] = static_cast<std::int64_t>(block.stride(dim));
    }
  }
  const auto result =
      view<P...>(mesh, std::span(block.data_handle(), block.mapping().required_span_size()), global, options);
  detail::ViewData data = data_of(result);
  if (extents != result.local_shape() && !data.absent) {
    data.problem.clear();
    data.refuse({"should have the local block ", data.local_shape(), ", but the mdspan is ",
                 std::span<const std::int64_t>(extents)});
  }
  return std::remove_const_t<decltype(result)>(std::move(data));
}

/// For layouts that need no global shape.
template <class... P, class MeshAxes, class Mdspan>
[[nodiscard]] auto from_mdspan(const Topology<MeshAxes>& mesh, const Mdspan& block) {
  detail::require_unsharded<MeshAxes, P...>();
  Shape<Mdspan::rank()> extents{};
  for (std::size_t dim = 0; dim != extents.size(); ++dim) extents[dim] = static_cast<std::int64_t>(block.extent(dim));
  return from_mdspan<P...>(mesh, block, extents);
}

}  // namespace shardwise

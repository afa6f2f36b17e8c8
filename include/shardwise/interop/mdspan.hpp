// Views of mdspans over host memory, with nothing copied: the standard's, Kokkos's or libcu++'s.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <utility>

#include "../core/view.hpp"

namespace shardwise {
namespace detail {

/// Whether an accessor is the one that its mdspan template takes by default.
template <class Mdspan>
inline constexpr bool has_default_accessor = false;
template <template <class, class, class, class> class Mdspan, class T, class Extents, class Layout, class Accessor>
  requires std::is_same_v<Accessor, typename decltype(Mdspan(std::declval<T*>(), 1))::accessor_type>
inline constexpr bool has_default_accessor<Mdspan<T, Extents, Layout, Accessor>> = true;

/// Kernels index the pointer, so an accessor must do the same. Some do, and only promise alignment.
template <class Mdspan>
bool indexes_its_pointer(const Mdspan& block) {
  if constexpr (!has_default_accessor<Mdspan>) {
    const auto count = static_cast<std::size_t>(block.mapping().required_span_size());
    for (std::size_t i = 0; i < count; ++i) {
      const auto& element = block.accessor().access(block.data_handle(), i);
      if (&element != block.data_handle() + i) return false;
    }
  }
  return true;
}

}  // namespace detail

/// Returns a view of `block` as this rank's block of a tensor with the shape `global` and the placements `P`. Like
/// `view`, it does not communicate, and leaves a block that does not fit to be reported by the call that uses it.
template <class... P, class MeshAxes, class Mdspan>
[[nodiscard]] auto from_mdspan(const Topology<MeshAxes>& mesh, const Mdspan& block, const Shape<Mdspan::rank()>& global,
                               ViewOptions options = {}) {
  static_assert(
      Mdspan::is_always_strided() && std::is_pointer_v<typename Mdspan::data_handle_type>,
      "shardwise: this mdspan is not strided over a plain pointer; use layout_right, layout_left or layout_stride.");
  static_assert(std::is_same_v<typename Mdspan::reference, typename Mdspan::element_type&>,
                "shardwise: this mdspan's accessor does not give plain references; use default_accessor.");
  Shape<Mdspan::rank()> extents{};
  options.strides.resize(extents.size());
  if constexpr (Mdspan::rank() > 0) {
    for (std::size_t dim = 0; dim < extents.size(); ++dim) {
      extents[dim] = static_cast<std::int64_t>(block.extent(dim));
      options.strides[dim] = static_cast<std::int64_t>(block.stride(dim));
    }
  }
  const std::span memory(block.data_handle(), block.mapping().required_span_size());
  // A strided layout need not put its first element at the pointer.
  const auto first = [&]<std::size_t... Dim>(std::index_sequence<Dim...> /*dims*/) -> std::size_t {
    return memory.empty() ? 0 : block.mapping()(static_cast<typename Mdspan::index_type>(Dim * 0)...);
  }(std::make_index_sequence<Mdspan::rank()>{});
  const auto result = view<P...>(mesh, memory.subspan(first), global, options);
  detail::ViewData data = data_of(result);
  if (extents != result.local_shape() && !data.absent) {
    data.problem.clear();
    data.refuse({"should have the local block ", data.local_shape(), ", but the mdspan is ",
                 std::span<const std::int64_t>(extents)});
  }
  if (!detail::indexes_its_pointer(block)) {
    data.refuse({"is an mdspan whose accessor finds its elements elsewhere; use default_accessor over their memory"});
  }
  return detail::Factory::make<std::remove_const_t<decltype(result)>>(std::move(data));
}

/// Returns a view of `block` as a tensor of the same shape with the placements `P`, none of which may be a `Shard`. It
/// does not communicate.
template <class... P, class MeshAxes, class Mdspan>
[[nodiscard]] auto from_mdspan(const Topology<MeshAxes>& mesh, const Mdspan& block) {
  detail::require_unsharded<MeshAxes, P...>();
  Shape<Mdspan::rank()> extents{};
  for (std::size_t dim = 0; dim != extents.size(); ++dim) extents[dim] = static_cast<std::int64_t>(block.extent(dim));
  return from_mdspan<P...>(mesh, block, extents);
}

}  // namespace shardwise

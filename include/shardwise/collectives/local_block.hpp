// This rank's part of a replicated tensor, as a view.
#pragma once

#include <type_traits>

#include "move_rules.hpp"

namespace shardwise {
namespace detail {

/// The placements of `L`, with `P` innermost.
template <class L, class... P>
struct WithShards {
  static constexpr LayoutSpec spec = [] {
    LayoutSpec result = LayoutSpec::of<L>(true);
    (result.add(PlacementTraits<P>::template info<typename L::axes>), ...);
    return result;
  }();
};

}  // namespace detail

/// Returns a view of the part of `whole` that this rank holds under the shards `P`, which nest inside the tensor's own.
/// `whole` must be replicated along their axes. It copies nothing and does not communicate. If `whole` does not fit its
/// buffer, the call that uses the view fails on all ranks.
template <class... P, AnyTensor X>
[[nodiscard]] auto local_block(X&& whole) {
  using Whole = std::remove_cvref_t<X>;
  using MeshAxes = typename Whole::layout::axes;
  if constexpr (detail::require_borrowed<std::is_lvalue_reference_v<X> || !detail::is_owning<Whole>>() &&
                detail::require_layout<MeshAxes, Whole::dims, P...>()) {
    static_assert(OnlyShards<MeshAxes, P...>, "shardwise: local_block names only shards, and at least one.");
    using L = detail::LayoutFrom<MeshAxes, detail::WithShards<typename Whole::layout, P...>>;
    return detail::Factory::make<
        View<std::remove_pointer_t<decltype(whole.data())>, Whole::dims, typename Whole::device, L>>(
        detail::local_view_under(data_of(whole), L::placements));
  }
}

}  // namespace shardwise

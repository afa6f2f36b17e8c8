// Changing a tensor's layout. Each call is collective over the ranks of one stage, and throws `Error` on all of
// them, before any bulk data moves, if their operands do not fit or differ in shape.
#pragma once

#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#include "../math/pointwise.hpp"
#include "move_calls.hpp"

namespace shardwise {

/// The placements name each axis that the source is split on.
template <class X, class... P>
concept NamesSplitAxes =
    ((detail::LayoutSpec::of<typename X::layout>().axes_with(detail::PlacementKind::shard) |
      detail::LayoutSpec::of<typename X::layout>().partial_axes()) &
     ~(0U | ... | (1U << X::layout::axes::template index_of<typename detail::PlacementTraits<P>::axis>))) == 0;

/// `Replicate` says nothing, so it may stand among them.
template <class MeshAxes, class... P>
concept OnlyShards =
    (detail::LayoutSpec::of<LayoutOn<Topology<MeshAxes>, max_dims, P...>>().axes_with(detail::PlacementKind::shard) !=
         0 &&
     ((detail::PlacementTraits<P>::template info<MeshAxes>.kind <= detail::PlacementKind::replicate) && ...));

template <class X>
concept HasPendingReduction = (detail::LayoutSpec::of<typename std::remove_cvref_t<X>::layout>().partial_axes() != 0);

/// `Ragged` axes stay as they are.
template <class From, class To>
concept KeepsRagged = (detail::LayoutSpec::of<From>().axes_with(detail::PlacementKind::ragged) ==
                       detail::LayoutSpec::of<To>().axes_with(detail::PlacementKind::ragged));

namespace detail {

template <class M, class X>
constexpr bool require_on_mesh() {
  constexpr bool same = std::is_same_v<typename X::layout::axes, typename M::axes>;
  static_assert(same, "shardwise: this tensor's view was made on another mesh; pass that one.");
  bulk_backend<M, typename X::device>();
  return same && Serves<M, typename X::device> && require_kernels<typename X::device>();
}

template <class From, class To>
constexpr bool require_route() {
  static_assert(KeepsRagged<From, To>,
                "shardwise: a Ragged axis cannot be redistributed; name it as Ragged on both sides.");
  return KeepsRagged<From, To>;
}

/// Takes a tensor of type `X` to the layout `To`.
template <class X, class To, class M>
MoveContext move_context(const M& mesh) {
  constexpr Route route = Route::between(LayoutSpec::of<typename X::layout>(), LayoutSpec::of<To>(), To::axes::count);
  using T = Number<dtype_of<typename X::element_type>>;
  return {*state_of(mesh), grid_of(mesh),
          MoveKernels::of<typename X::device, T, std::conditional_t<route.reduced != 0, T, void>>(), route,
          To::placements};
}

/// The placements of `L` without its Partial ones, and with `P` innermost.
template <class L, class... P>
struct WithoutPartials {
  static constexpr LayoutSpec spec = [] {
    LayoutSpec result;
    for (const PlacementInfo& item : LayoutSpec::of<L>(true)) {
      if (item.kind != PlacementKind::partial) result.add(item);
    }
    (result.add(PlacementTraits<P>::template info<typename L::axes>), ...);
    return result;
  }();
};

template <class X, class To>
using RetypedView = View<typename X::element_type, X::dims, typename X::device, To>;

template <class X, class... P>
using ReducedLayout = LayoutFrom<typename X::layout::axes, WithoutPartials<typename X::layout, P...>>;

template <class X>
constexpr bool require_pending() {
  static_assert(HasPendingReduction<X>,
                "shardwise: this tensor has no Partial placement, so nothing would be summed; describe each rank's "
                "own values as sw::view<sw::Partial<axis>>(mesh, ...).");
  return HasPendingReduction<X>;
}

template <class X, class To, class M, class Range>
std::span<const Move> reduce_list_in_place(const M& mesh, const char* operation, Range& tensors) {
  const Sampler sampler = Sampler::of<typename X::device, Number<dtype_of<typename X::element_type>>>();
  return reduce_in_place(move_context<X, To>(mesh), operation, sampler, [&](Array<Move>& list) {
    for (const X& tensor : tensors) list.push_back({&data_of(tensor), nullptr});
  });
}

template <class... P, class M, class G>
auto reduce_tensors(const M& mesh, const char* operation, G&& tensors) {
  if constexpr (AnyTensor<G>) {
    using X = std::remove_cvref_t<G>;
    if constexpr (require_writable<G>() && require_on_mesh<M, X>() && require_pending<X>() &&
                  require_layout<typename M::axes, X::dims, P...>()) {
      const std::span<const X> one(&tensors, 1);
      return RetypedView<X, ReducedLayout<X, P...>>(
          *reduce_list_in_place<X, ReducedLayout<X, P...>>(mesh, operation, one)[0].to);
    }
  } else {
    using X = std::ranges::range_value_t<G>;
    static_assert(std::is_lvalue_reference_v<std::ranges::range_reference_t<G>>,
                  "shardwise: this list makes its views on the fly; store them in a std::vector first.");
    if constexpr (require_writable<std::ranges::range_reference_t<G>>() &&
                  require_borrowed<std::ranges::borrowed_range<G> || !is_owning<X>>() && require_on_mesh<M, X>() &&
                  require_pending<X>()) {
      using To = ReducedLayout<X, P...>;
      const std::span<const Move> results = reduce_list_in_place<X, To>(mesh, operation, tensors);
      std::vector<RetypedView<X, To>> views;
      views.reserve(results.size());
      for (const Move& result : results) views.emplace_back(*result.to);
      return views;
    }
  }
}

/// Reduces into a dense target, and rounds the sums only to the target's type.
template <class M, class Target, class X>
void move_into(const M& mesh, const Target& target, const X& gradient, bool accumulates) {
  using Real = typename Target::element_type;
  using T = Number<dtype_of<typename X::element_type>>;
  constexpr Route route =
      Route::between(LayoutSpec::of<typename X::layout>(), LayoutSpec::of<typename Target::layout>(), M::axes::count);
  if constexpr (!std::is_same_v<T, Real> && (route.reduced == 0 || route.replicated != 0 || sizeof(T) > sizeof(Real))) {
    move_into(mesh, target, cast<Real>(gradient), accumulates);
  } else if constexpr (require_on_mesh<M, X>() && require_route<typename X::layout, typename Target::layout>()) {
    MoveContext journey = move_context<X, typename Target::layout>(mesh);
    journey.kernels = MoveKernels::of<typename X::device, T, Real>();
    journey.accumulates = accumulates;
    redistribute_data(journey, data_of(gradient), data_of(target));
  }
}

}  // namespace detail

/// Writes the source's value into a target of the same shape, type and device, in the target's layout.
/// A rank receives only what it lacks. It allocates nothing after its first call.
template <class MeshAxes, class... B, AnyTensor Target, AnyTensor Source>
auto redistribute_into(const Mesh<MeshAxes, B...>& mesh, Target&& target, const Source& source) {
  using To = std::remove_cvref_t<Target>;
  constexpr bool alike =
      To::dims == Source::dims && dtype_of<typename To::element_type> == dtype_of<typename Source::element_type>;
  static_assert(
      alike, "shardwise: the target and the source differ in element type or dimensions; convert with sw::cast first.");
  if constexpr (alike && detail::require_writable<Target>() && detail::require_together<Target&, const Source&>() &&
                detail::require_on_mesh<Mesh<MeshAxes, B...>, Source>() &&
                detail::require_route<typename Source::layout, typename To::layout>()) {
    detail::redistribute_data(detail::move_context<Source, typename To::layout>(mesh), data_of(source),
                              data_of(target));
  }
}

/// A new tensor with the source's value and the placements `P`, which must name each axis that the source is split on.
template <class... P, class MeshAxes, class... B, AnyTensor Source>
[[nodiscard]] auto redistribute(const Mesh<MeshAxes, B...>& mesh, const Source& source) {
  using M = Mesh<MeshAxes, B...>;
  using Result =
      TensorOn<M, std::remove_const_t<typename Source::element_type>, Source::dims, typename Source::device, P...>;
  using To = typename Result::layout;
  if constexpr (detail::require_on_mesh<M, Source>() && detail::require_route<typename Source::layout, To>()) {
    static_assert(NamesSplitAxes<Source, P...>,
                  "shardwise: the source is split on an axis that is not named here; name it, with sw::Replicate to "
                  "gather or reduce it.");
    detail::Storage storage;
    detail::ViewData to = detail::redistribute_anew(detail::move_context<Source, To>(mesh), data_of(source), storage);
    return Result(std::move(to), std::move(storage));
  }
}

/// Takes a tensor's pending reduction in place, and returns a view of the same memory without its `Partial`.
/// Given a list, it returns a vector of views, and small tensors share messages.
template <class MeshAxes, class... B, class G>
auto all_reduce(const Mesh<MeshAxes, B...>& mesh, G&& tensors) {
  return detail::reduce_tensors<>(mesh, "all_reduce", std::forward<G>(tensors));
}

/// The same, but each rank gets only its part under the shards `P`, which nest inside the tensor's own.
/// The view is of that part of the same memory. The rest is set to zero, so that a buffer of sums can accumulate again.
template <class... P, class MeshAxes, class... B, class G>
auto reduce_scatter(const Mesh<MeshAxes, B...>& mesh, G&& tensors) {
  static_assert(
      OnlyShards<MeshAxes, P...>,
      "shardwise: reduce_scatter names only the shards that it makes; for other layouts call sw::redistribute.");
  return detail::reduce_tensors<P...>(mesh, "reduce_scatter", std::forward<G>(tensors));
}

}  // namespace shardwise

// The rules that the types of a move's arguments must obey, and the step from those types to a plain call.
#pragma once

#include <ranges>
#include <type_traits>

#include "../math/pointwise.hpp"
#include "move_calls.hpp"

namespace shardwise {

/// A range of views or tensors of one type, such as a `std::vector` of them.
template <class R>
concept TensorRange = std::ranges::forward_range<R> && AnyTensor<std::ranges::range_value_t<R>>;

/// A view or a tensor, or a `TensorRange` of them.
template <class G>
concept TensorOrRange = AnyTensor<G> || TensorRange<G>;

/// The layouts `From` and `To` are `Ragged` along the same axes, as any move between them requires.
template <class From, class To>
concept KeepsRagged = (detail::LayoutSpec::of<From>().axes_with(detail::PlacementKind::ragged) ==
                       detail::LayoutSpec::of<To>().axes_with(detail::PlacementKind::ragged));

/// The layouts `From` and `To` agree along each axis that the submesh type `M` does not span.
template <class M, class From, class To>
concept MovesWithin = ((detail::axes_that_change<From, To>() & M::outer_axes) == 0);

namespace detail {

/// A reference to the tensor, or to one of the range's.
template <class G>
struct ItemOf {
  using type = G;
};

template <TensorRange R>
struct ItemOf<R> {
  static_assert(std::is_lvalue_reference_v<std::ranges::range_reference_t<R>>,
                "shardwise: this list makes its views on the fly; store them in a std::vector first.");
  // A temporary container's tensors are temporaries.
  using type = std::conditional_t<std::ranges::borrowed_range<R>, std::ranges::range_reference_t<R>,
                                  std::remove_reference_t<std::ranges::range_reference_t<R>>>;
};

template <class G>
using TensorOf = std::remove_cvref_t<typename ItemOf<G>::type>;

/// A callable for `ViewSource`.
template <class G>
auto views_of(G& tensors) {
  return [&tensors](Array<const ViewData*>& views) {
    if constexpr (AnyTensor<G>) {
      views.push_back(&data_of(tensors));
    } else {
      for (const auto& tensor : tensors) views.push_back(&data_of(tensor));
    }
  };
}

/// One `Result` if `G` is one tensor, and otherwise a vector of them. `make(i)` gives each.
template <class G, class Result, class Make>
auto one_or_list(std::size_t count, Make make) {
  if constexpr (AnyTensor<G>) {
    return make(0);
  } else {
    std::vector<Result> results;
    results.reserve(count);
    for (std::size_t i = 0; i < count; ++i) results.push_back(make(i));
    return results;
  }
}

template <class G, class Result>
auto typed(std::vector<NewTensor> made) {
  return one_or_list<G, Result>(made.size(), [&](std::size_t i) {
    return Factory::make<Result>(std::move(made[i].data), std::move(made[i].storage));
  });
}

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

template <class M, class From, class To>
constexpr bool require_within() {
  static_assert(MovesWithin<M, From, To>,
                "shardwise: this moves a tensor along an axis that the submesh does not span; pass the whole mesh.");
  return MovesWithin<M, From, To>;
}

/// For a call that writes the tensors `Sources` into `Targets`.
template <class M, class Targets, class Sources>
constexpr bool require_move() {
  using To = TensorOf<Targets>;
  using From = TensorOf<Sources>;
  constexpr bool alike = To::dims == From::dims && AnyTensor<Targets> == AnyTensor<Sources>;
  static_assert(alike, "shardwise: the target and the source differ in dimensions, or only one of them is a list.");
  if constexpr (alike && require_writable<typename ItemOf<Targets>::type>() && require_together<To&, const From&>() &&
                require_on_mesh<M, From>()) {
    return require_route<typename From::layout, typename To::layout>();
  }
  return false;
}

/// Takes a tensor of type `X` to the layout `To`, and to the element type `Element`.
template <class X, class To, class Element = typename X::element_type, class M>
MoveContext move_context(const M& mesh) {
  require_within<M, typename X::layout, To>();
  constexpr LayoutSpec from = LayoutSpec::of<typename X::layout>();
  constexpr Route route = Route::between(from, LayoutSpec::of<To>(), To::axes::count);
  using Source = Number<dtype_of<typename X::element_type>>;
  using Target = Number<dtype_of<Element>>;
  constexpr bool can_convert =
      std::is_same_v<Source, Target> || (shardwise::Element<Source> && shardwise::Element<Target>);
  static_assert(can_convert, "shardwise: a move converts only between floating-point types; call sw::cast first.");
  using Kind = MoveKernels::Sums;
  constexpr Kind sums =
      route.reduced == 0 ? Kind::none : (from.pends_linearly() ? Kind::ordered_or_native : Kind::ordered);
  return {*state_of(mesh), grid_of(mesh),
          MoveKernels::of<typename X::device, Source, std::conditional_t<can_convert, Target, Source>, sums>(), route,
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
using ViewUnder = View<typename X::element_type, X::dims, typename X::device, To>;

template <class X, class... P>
using ReducedLayout = LayoutFrom<typename X::layout::axes, WithoutPartials<typename X::layout, P...>>;

}  // namespace detail

/// The placements `P` have at least one `Shard`, and apart from shards only `Replicate`.
template <class MeshAxes, class... P>
concept OnlyShards =
    (detail::LayoutSpec::of<LayoutOn<Topology<MeshAxes>, max_dims, P...>>().axes_with(detail::PlacementKind::shard) !=
         0 &&
     ((detail::PlacementTraits<P>::template info<MeshAxes>.kind <= detail::PlacementKind::replicate) && ...));

}  // namespace shardwise

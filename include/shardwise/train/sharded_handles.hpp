// The types that a `ShardedParams` takes: its policies, its handles, and lists of those.
#pragma once

#include <cstddef>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "../collectives/move_rules.hpp"

namespace shardwise {

/// The policy of a `ShardedParams` whose shards, gradients and optimizer state live on `Device`, which also computes.
template <class Device>
struct Resident {
  /// The device that holds the shards.
  using storage_device = Device;
};

/// The policy of a `ShardedParams` whose shards, gradients and optimizer state live on the host. If the mesh has a CUDA
/// back end, they are pinned, and the GPU computes.
struct Offloaded {
  /// The device that holds the shards.
  using storage_device = Cpu;
};

/// Names one parameter of a `ShardedParams`. `T` is the type that it is computed in.
template <class T, class Stored, class Gathered>
struct Parameter {
  /// The tensor type that `ShardedParams::gather` returns for it.
  using gathered_type = Gathered;

  /// This rank's shard of the master weights, in f32 or f64.
  Stored value;
  /// This rank's shard of their gradient, in the same type.
  Stored grad;
  /// The shard that is gathered. For a 16-bit parameter it is a rounded copy of `value`, and otherwise `value` itself.
  View<T, Stored::dims, typename Stored::device, typename Stored::layout> working;
};

/// The tensor `X` is on the device where `Set`, a `ShardedParams`, keeps its shards.
template <class Set, class X>
concept StoredBy = std::is_same_v<typename detail::ExpressionOf<X>::device, typename Set::storage_device>;

/// The tensor `X` is `Partial` or sharded along `Axis`, so the ranks along it do not hold copies.
template <class X, class Axis>
concept SplitAlong = (detail::LayoutSpec::of<typename X::layout>().on(X::layout::axes::template index_of<Axis>).kind ==
                          detail::PlacementKind::partial ||
                      detail::LayoutSpec::of<typename X::layout>().on(X::layout::axes::template index_of<Axis>).kind ==
                          detail::PlacementKind::shard);

namespace detail {

template <class H>
inline constexpr bool is_parameter = false;
template <class T, class Stored, class Gathered>
inline constexpr bool is_parameter<Parameter<T, Stored, Gathered>> = true;

template <class L>
inline constexpr bool is_tuple = false;
template <class... Items>
inline constexpr bool is_tuple<std::tuple<Items...>> = true;

template <class L>
constexpr bool lists_parameters() {
  if constexpr (is_tuple<L>) {
    return []<class... Items>(std::type_identity<std::tuple<Items...>> /*list*/) {
      return (lists_parameters<std::remove_cvref_t<Items>>() && ...);
    }(std::type_identity<L>{});
  } else if constexpr (std::ranges::forward_range<const L>) {
    return is_parameter<std::ranges::range_value_t<const L>>;
  } else {
    return is_parameter<L>;
  }
}

/// Calls `visit(item)` for a handle or a tensor, or for each one in a range or a tuple.
template <class L, class Visit>
void for_each_listed(const L& list, const Visit& visit) {
  if constexpr (is_tuple<L>) {
    std::apply([&](const auto&... items) { (for_each_listed(items, visit), ...); }, list);
  } else if constexpr (is_parameter<L> || AnyTensor<L>) {
    visit(list);
  } else {
    static_assert(std::is_lvalue_reference_v<std::ranges::range_reference_t<const L>>,
                  "shardwise: this list makes its items on the fly; store them in a std::vector first.");
    for (const auto& item : list) visit(item);
  }
}

/// Calls `visit(handle, gradient)` for each pair. Returns false if two ranges differ in length.
template <class H, class G, class Visit>
bool for_each_pair(const H& handles, const G& gradients, const Visit& visit) {
  constexpr bool fits = [] {
    if constexpr (is_tuple<H> && is_tuple<G>) {
      return std::tuple_size_v<H> == std::tuple_size_v<G>;
    } else {
      return is_parameter<H> ? AnyTensor<G> : !is_tuple<H> && TensorRange<const G>;
    }
  }();
  static_assert(fits,
                "shardwise: the gradients are not listed as their parameters are; pass two tuples of one length, as "
                "std::tie makes them, or two ranges.");
  bool equal = true;
  if constexpr (fits && is_tuple<H>) {
    [&]<std::size_t... I>(std::index_sequence<I...> /*places*/) {
      ((equal &= for_each_pair(std::get<I>(handles), std::get<I>(gradients), visit)), ...);
    }(std::make_index_sequence<std::tuple_size_v<H>>{});
  } else if constexpr (fits && is_parameter<H>) {
    visit(handles, gradients);
  } else if constexpr (fits) {
    using Gradient = TensorOf<const G&>;
    equal = std::ranges::distance(handles) == std::ranges::distance(gradients);
    auto next = std::ranges::begin(gradients);
    if (equal)
      for_each_listed(handles, [&](const auto& handle) { visit(handle, static_cast<const Gradient&>(*next++)); });
  }
  return equal;
}

/// Gives their types to the tensors from `next` on: one for a handle, a vector for a range, and a tuple for a tuple.
template <class L>
auto typed_like(const L& list, NewTensor*& next) {
  if constexpr (is_tuple<L>) {
    // Braces evaluate their elements in order.
    return std::apply(
        [&](const auto&... items) {
          return std::tuple<decltype(typed_like(items, next))...>{typed_like(items, next)...};
        },
        list);
  } else if constexpr (is_parameter<L>) {
    NewTensor& made = *next++;
    return Factory::make<typename L::gathered_type>(std::move(made.data), std::move(made.storage));
  } else {
    std::vector<typename std::ranges::range_value_t<const L>::gathered_type> tensors;
    tensors.reserve(std::ranges::distance(list));
    for (const auto& handle : list) tensors.push_back(typed_like(handle, next));
    return tensors;
  }
}

}  // namespace detail

/// A handle of a `ShardedParams`, a range of handles of one type, or a `std::tuple` of either.
template <class L>
concept ParameterOrList = detail::lists_parameters<L>();

}  // namespace shardwise

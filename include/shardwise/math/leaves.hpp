// The operands that a pointwise expression holds.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "../core/view_data.hpp"

namespace shardwise::detail {
namespace exposed {

/// A named operand of an expression that may outlive its statement.
struct CopiedLeaf {
  ViewData view;
  friend const ViewData& data_of(const CopiedLeaf& leaf) { return leaf.view; }
};

}  // namespace exposed

template <std::size_t Index, class Leaf>
struct NumberedLeaf {
  Leaf leaf;
};

/// A `std::tuple` would do, but nvcc's time grows with the square of the type traits that tuples instantiate.
template <class Indices, class... Leaf>
struct LeafList;

template <std::size_t... I, class... Leaf>
struct LeafList<std::index_sequence<I...>, Leaf...> : NumberedLeaf<I, Leaf>... {};

/// Each is a pointer to a named operand's `ViewData`, a `CopiedLeaf`, or a temporary operand itself.
template <class... Leaf>
using LeavesOf = LeafList<std::index_sequence_for<Leaf...>, Leaf...>;

inline const ViewData* leaf_data(const ViewData* leaf) { return leaf; }

template <class Leaf>
const ViewData* leaf_data(const Leaf& leaf) {
  return &data_of(leaf);
}

template <std::size_t... I, class... Leaf>
std::array<const ViewData*, sizeof...(Leaf)> data_of_each(
    [[maybe_unused]] const LeafList<std::index_sequence<I...>, Leaf...>& list) {
  return {leaf_data(static_cast<const NumberedLeaf<I, Leaf>&>(list).leaf)...};
}

/// Returns leaves that point at those of `list`.
template <std::size_t... I, class... Leaf>
auto borrowed([[maybe_unused]] const LeafList<std::index_sequence<I...>, Leaf...>& list) {
  return LeavesOf<decltype(leaf_data(std::declval<const Leaf&>()))...>{
      {leaf_data(static_cast<const NumberedLeaf<I, Leaf>&>(list).leaf)}...};
}

inline exposed::CopiedLeaf lasting_leaf(const ViewData*& leaf) { return {*leaf}; }

template <class Leaf>
Leaf lasting_leaf(Leaf& leaf) {
  return std::move(leaf);
}

/// Takes the leaves out of `list`, and gives each that points at a named operand its own view of that operand.
template <std::size_t... I, class... Leaf>
auto lasting([[maybe_unused]] LeafList<std::index_sequence<I...>, Leaf...>& list) {
  return LeavesOf<decltype(lasting_leaf(std::declval<Leaf&>()))...>{
      {lasting_leaf(static_cast<NumberedLeaf<I, Leaf>&>(list).leaf)}...};
}

template <class List>
List&& concatenated(List&& list) {
  return std::forward<List>(list);
}

template <std::size_t... I, class... A, std::size_t... J, class... B>
auto concatenated([[maybe_unused]] LeafList<std::index_sequence<I...>, A...>&& first,
                  [[maybe_unused]] LeafList<std::index_sequence<J...>, B...>&& second) {
  return LeavesOf<A..., B...>{{std::move(static_cast<NumberedLeaf<I, A>&>(first).leaf)}...,
                              {std::move(static_cast<NumberedLeaf<J, B>&>(second).leaf)}...};
}

template <class First, class Second, class Third, class... Rest>
auto concatenated(First&& first, Second&& second, Third&& third, Rest&&... rest) {
  return concatenated(concatenated(std::forward<First>(first), std::forward<Second>(second)),
                      std::forward<Third>(third), std::forward<Rest>(rest)...);
}

}  // namespace shardwise::detail

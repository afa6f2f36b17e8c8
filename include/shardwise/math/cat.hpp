// Joins tensors end to end along a dimension that is not sharded. It does not communicate.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <type_traits>

#include "pointwise.hpp"
#include "views.hpp"

namespace shardwise {
namespace detail {

/// The shape of a joined tensor, gathered from its parts.
struct JoinedShape {
  int dim;
  ResultShape all{};
  std::int64_t extent = 0;
  bool has_parts = false;

  template <class X>
  void add(const X& x) {
    const auto expression = as_expression(x);
    const Binding bound{expression};
    const ResultShape own = shape_of(bound);
    all.shape[dim] = own.shape[dim];
    if (has_parts && own.shape != all.shape) {
      fail({"cat: ", label_of(own.leader()), " should have the extents of ", label_of(all.leader()),
            ", except in dimension ", dim});
    }
    bound.include_in(all);
    has_parts = true;
    if (own.shape[dim] > max_elements - extent) fail({"cat: the result would have more than 2^59 elements"});
    extent += own.shape[dim];
  }

  template <class E>
  static ResultShape shape_of(const Binding<E>& bound) {
    ResultShape own;
    bound.include_in(own);
    return own;
  }
};

/// `X` are the types of the parts, and `for_each_part(visit)` calls `visit` on each part in order.
template <int Dim, class... X, class ForEachPart>
auto join_parts(const ForEachPart& for_each_part) {
  constexpr int dims = Broadcast<ExpressionOf<const X&>...>::dims;
  constexpr bool same_dims = ((X::dims == dims) && ...);
  static_assert(same_dims, "shardwise: the parts of a cat differ in their number of dimensions; call sw::unsqueeze.");
  if constexpr (same_dims && require_together<const X&...>() && require_dim<(HasDim<X, Dim> && ...)>() &&
                require_whole<(WholeAlong<X, Dim> && ...)>() && require_aligned<LineUp<const X&...>>()) {
    using Device = FirstKnown<typename X::device...>;
    using L = LayoutFrom<typename CommonAxes<typename X::layout::axes...>::type, Broadcast<X...>>;
    using T = Promoted<common_kind<typename ExpressionOf<const X&>::formula_type...>,
                       std::remove_const_t<typename X::element_type>...>;
    if constexpr (require_linear<(LayoutSpec::of<L>().pends_like(LayoutSpec::of<typename X::layout>()) && ...)>() &&
                  require_kernels<Device>()) {
      JoinedShape joined{Dim};
      for_each_part([&](const auto& part) { joined.add(part); });
      if (!joined.has_parts) fail({"cat: the list is empty"});
      joined.all.shape[Dim] = joined.extent;
      auto result =
          allocate<Tensor<T, dims, Device, L>>(joined.all.frame<L>(dims, dtype_of<T>), joined.all.context().stream);
      std::int64_t end = 0;
      for_each_part([&](const auto& part) {
        const auto expression = as_expression(part);
        const std::int64_t begin = end;
        end += JoinedShape::shape_of(Binding{expression}).shape[Dim];
        write_expression<T, Device>(data_of(slice<Dim>(result, begin, end)), Binding{expression}, false);
      });
      return result;
    }
  }
}

}  // namespace detail

/// Returns a new tensor that holds its arguments one after another along `Dim`, which must not be sharded. They may be
/// expressions. Their placements and element types combine as in a sum, except that bools stay bools. It does not
/// communicate. Throws `Error` if their other extents differ.
template <int Dim, TensorLike First, TensorLike... More>
[[nodiscard]] auto cat(const First& first, const More&... more) {
  return detail::join_parts<Dim, First, More...>([&](const auto& visit) { (visit(first), ..., visit(more)); });
}

/// Returns a new tensor that holds `parts`, a list of views or tensors such as a `std::vector`, one after another along
/// `Dim`, which must not be sharded. It does not communicate. Throws `Error` if the list is empty, or if their other
/// extents differ.
template <int Dim, std::ranges::forward_range List>
  requires AnyTensor<std::ranges::range_value_t<List>>
[[nodiscard]] auto cat(const List& parts) {
  static_assert(std::is_lvalue_reference_v<std::ranges::range_reference_t<const List>>,
                "shardwise: this list makes its views on the fly; store them in a std::vector first.");
  return detail::join_parts<Dim, std::ranges::range_value_t<List>>([&](const auto& visit) {
    for (const auto& part : parts) visit(part);
  });
}

}  // namespace shardwise

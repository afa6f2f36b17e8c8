// The product of routed rows with their experts' matrices, and the gradient of those. Neither communicates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "../math/matmul.hpp"
#include "routing.hpp"

namespace shardwise {
namespace detail {

/// The placements of one matrix of a stack [experts, rows, columns].
template <class L>
struct WithoutExperts {
  static constexpr LayoutSpec spec = LayoutSpec::of<L>().without_shards_of(0).remapped(shifted(-1));
};

template <class W>
using ExpertMatrix = View<typename W::element_type, 2, typename W::device,
                          LayoutFrom<typename W::layout::axes, WithoutExperts<typename W::layout>>>;

template <class Axis, class L, class W, class... X>
constexpr bool require_experts() {
  constexpr bool fits =
      W::dims == 3 && LayoutSpec::of<typename W::layout>().axes_sharding(0) == 1U << L::axes::template index_of<Axis>;
  static_assert(fits,
                "shardwise: the experts' matrices are [experts, rows, columns], with the first dimension sharded over "
                "the routing's axis alone; view them so.");
  if constexpr (fits && require_matrices<X...>()) return require_aligned<(std::is_same_v<RowLayout<X>, L> && ...)>();
  return false;
}

/// Describes the first of this rank's matrices. Throws unless the stack has the routing's experts.
template <class W>
ViewData first_matrix(const RoutingPlan& plan, const W& stack) {
  const ViewData& data = data_of(stack);
  require_present(data, plan.grid);
  if (data.shape[0] != static_cast<std::int64_t>(plan.counts.size()) || data.given_division(0) != nullptr)
    fail({label_of(data), " should have the routing's ", plan.counts.size(), " experts, in even shards"});
  Geometry geometry(data);
  geometry.erase(0);
  return derive(data, ExpertMatrix<W>::layout::placements, 2, geometry);
}

/// Multiplies once for each of this rank's experts. Dimension `rows` of the space runs over the routed rows, and its
/// operand `of_stack` is the first matrix of `stack`.
template <class T, class Out, class Blas>
void multiply_groups(Blas& blas, const RoutingPlan& plan, const Space<3>& all, int rows, int of_stack,
                     const ViewData& stack, bool accumulate, const ExecContext& context) {
  Array<Gemm> postponed;
  for (std::size_t expert = 0; expert + 1 < plan.groups.size(); ++expert) {
    Space<3> space = all;
    space.extent[rows] = plan.groups[expert + 1] - plan.groups[expert];
    if (accumulate && space.extent[rows] == 0) continue;
    for (int i = 0; i < 3; ++i) {
      Operand& operand = space.operand[i];
      const std::int64_t offset = i == of_stack ? static_cast<std::int64_t>(expert) * stack.local.stride[0]
                                                : plan.groups[expert] * operand.stride[rows];
      if (operand.data != nullptr) operand.data = static_cast<std::byte*>(operand.data) + offset * operand.size;
    }
    Multiplication<Blas, T, Out>(blas, space, accumulate, context).run(&postponed);
  }
  Multiplication<Blas, T, Out>::run_together(blas, postponed, context.stream);
}

}  // namespace detail

/// Returns each routed row of `rows` [n, in] times its expert's matrix in `weights` [experts, in, out]. `blas` is a
/// `Cblas` or a `Cublas`. The routing's axis shards the experts, and the matrices' other placements are as for
/// `matmul`. Pass the result's gradient and `transpose(weights)` to get the gradient of the rows. It does not
/// communicate, and throws `Error` on this rank if the rows are not those of `routing`, or if the shapes do not fit.
template <class Blas, class Axis, class L, AnyTensor X, AnyTensor W>
[[nodiscard]] auto grouped_matmul(Blas&& blas, const Routing<Axis, L>& routing, const X& rows, const W& weights) {
  if constexpr (detail::require_experts<Axis, L, W, X>()) {
    using Matrix = detail::ExpertMatrix<W>;
    if constexpr (detail::require_product<std::remove_cvref_t<Blas>, X, Matrix>()) {
      using P = detail::Product<X, Matrix>;
      using Result = detail::ProductTensor<void, X, Matrix>;
      const detail::RoutingPlan& plan = plan_of(routing);
      const detail::ViewData& data = data_of(rows);
      detail::require_rows_of(plan, data, true);
      const detail::ViewData matrix = detail::first_matrix(plan, weights);
      const detail::ResultShape result_shape = detail::product_shape<P>(data, matrix);
      const detail::ExecContext context = result_shape.context();
      auto result =
          detail::allocate<Result>(result_shape.frame<typename Result::layout>(2, data.memory.type), context.stream);
      const auto space = detail::product_space<P>(result_shape, data_of(result), data, matrix);
      const detail::ViewData* operands[] = {&matrix};
      detail::in_stream_order<typename X::device>(operands, context.stream, [&] {
        using T = detail::NumberOf<X>;
        detail::multiply_groups<T, T>(blas, plan, space, P::m, 2, data_of(weights), false, context);
      });
      return result;
    }
  }
}

/// Writes the gradient of the weights of `grouped_matmul` to `d_weights`, given its `rows` and `d_out`, the gradient of
/// its result. With `options.accumulate` it adds that gradient instead. The gradient of an expert with no rows is zero.
/// `d_weights` is `Partial` along any axis but the routing's that shards the tokens, and may be float for 16-bit
/// operands. It does not communicate, and throws `Error` on this rank, before it writes anything, if the rows are not
/// those of `routing`, if the shapes do not fit, or if `d_weights` overlaps an operand.
template <class Blas, AnyTensor Target, class Axis, class L, AnyTensor X, AnyTensor D>
auto grouped_matmul_backward_into(Blas&& blas, Target&& d_weights, const Routing<Axis, L>& routing, const X& rows,
                                  const D& d_out, MatmulOptions options = {}) {
  using To = std::remove_cvref_t<Target>;
  if constexpr (detail::require_writable<Target>() && detail::require_experts<Axis, L, To, X, D>() &&
                detail::require_together<To&, const X&, const D&>()) {
    const auto columns = transpose(rows);
    using Columns = std::remove_const_t<decltype(columns)>;
    if constexpr (detail::require_product<std::remove_cvref_t<Blas>, Columns, D>()) {
      using P = detail::Product<Columns, D>;
      // An expert's rows are all on its own rank along the experts' axis, so no sum is pending along that.
      detail::require_product_target<P::spec.without(L::axes::template index_of<Axis>)
                                         .has_placements_of(detail::WithoutExperts<typename To::layout>::spec)>();
      detail::require_product_type<typename To::element_type, typename X::element_type>();
      const detail::RoutingPlan& plan = plan_of(routing);
      const detail::ViewData& to = data_of(d_weights);
      detail::require_rows_of(plan, data_of(rows), true);
      detail::require_rows_of(plan, data_of(d_out), true);
      const detail::ViewData matrix = detail::first_matrix(plan, d_weights);
      detail::ResultShape result_shape = detail::product_shape<P>(data_of(columns), data_of(d_out));
      detail::include_target(result_shape, matrix);
      detail::require_apart_from_operands(to, data_of(rows), data_of(d_out));
      const auto space = detail::product_space<P>(result_shape, matrix, data_of(columns), data_of(d_out));
      const detail::ViewData* operands[] = {&data_of(rows), &data_of(d_out)};
      to.note_write();
      detail::in_stream_order<typename X::device>(operands, to.memory.stream, [&] {
        detail::multiply_groups<detail::NumberOf<X>, detail::NumberOf<To>>(
            blas, plan, space, P::k, 0, to, options.accumulate, {to.grid.cores, to.memory.stream});
      });
    }
  }
}

}  // namespace shardwise

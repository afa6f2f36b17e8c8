// Embedding lookup in a table that may be sharded, and its gradient.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "../math/indexing.hpp"
#include "layer_call.hpp"

namespace shardwise {

/// These are the options of `embedding_backward`.
struct EmbeddingOptions {
  /// This row of the table gets no gradient. A negative one counts from the end, as in PyTorch.
  std::optional<std::int64_t> padding_idx{};
};

namespace detail {

/// The table's placements, and a pending sum along each axis that splits the tokens.
template <class TableLayout, class GradientLayout>
struct LookupGradient {
  static constexpr LayoutSpec table = LayoutSpec::of<TableLayout>();
  static constexpr LayoutSpec upstream = LayoutSpec::of<GradientLayout>();
  static constexpr LayoutSpec whole = table.merged_with(upstream.remapped({2, 1}));
  static constexpr bool fits = !whole.conflict && table.nest(1) == upstream.nest(1) && table.partial_axes() == 0 &&
                               upstream.pending_op() == Reduction::sum &&
                               upstream.axes_with(PlacementKind::ragged) == 0;
  static constexpr LayoutSpec spec = whole.reduced(2, Reduction::sum);
};

/// `described` gives the tokens' shape and blocks, and need have no memory.
template <class TokenLayout, class M, class X, class R>
auto look_up(const M& mesh, const X& table, const R& tokens, const ViewData& described) {
  using Rule = Selected<TokenLayout, typename X::layout, 2, 0>;
  if constexpr (require_matrices<X>() &&
                require_linear<Reduced<const X&> && LayoutSpec::of<TokenLayout>().partial_axes() == 0>() &&
                require_aligned<!Rule::whole.conflict>()) {
    using Device = typename X::device;
    using Result = Tensor<std::remove_const_t<typename X::element_type>, 2, Device, LayoutFrom<typename M::axes, Rule>>;
    require_indices_for<R, typename Result::layout, 0>();
    const ViewData& data = data_of(table);
    std::optional<Result> result;
    collectively(mesh, "embedding", [&](CollectiveCall& call) {
      const auto copy_rows = [&] {
        const ViewData& out = data_of(
            result.emplace(allocate<Result>(frame_of_selection<Result>(data, described, 0), data.memory.stream)));
        await_mesh_before_reading<R>(call);
        CheckedIndices checked(indices_for(tokens, out, 0), data.shape[0]);
        call.share("token indices", checked.hash, axes_splitting_rows(out), out.grid);
        copy_slices<Device, NumberOf<X>>(out, data, 0, std::move(checked));
      };
      const std::int64_t count = described.ragged != 0 ? 0 : described.shape[0];
      agree_on_operands(call, {{"count", count}, {"result layout", code_of(Result::layout::placements)}},
                        {&data, IndexTensor<R> ? &described : nullptr}, copy_rows);
    });
    return std::move(*result);  // NOLINT(bugprone-unchecked-optional-access)
  }
}

}  // namespace detail

/// Returns the rows of a [vocabulary, width] `table` for a tensor of `tokens`, as a [tokens, width] tensor whose rows
/// are placed as the tokens are. The tokens may be on either device. A sharded vocabulary gives a `Partial` result, so
/// no rows move between ranks. It is collective over the ranks of one stage, and throws `Error` on all of them for an
/// index out of range, or if ranks that share tokens pass different ones.
template <AnyMesh M, AnyTensor X, IndexTensor R>
[[nodiscard]] auto embedding(const M& mesh, const X& table, const R& tokens) {
  return detail::look_up<typename R::layout>(mesh, table, tokens, data_of(tokens));
}

/// Returns the rows of a [vocabulary, width] `table` for `count` tokens with the placements `P`, as a [count, width]
/// tensor. The range `tokens` holds this rank's part of them. A sharded vocabulary gives a `Partial` result, so no rows
/// move between ranks. It is collective over the ranks of one stage, and throws `Error` on all of them for an index out
/// of range, for a range of the wrong length, or if ranks that share tokens pass different ones.
template <class... P, AnyMesh M, AnyTensor X, TokenRange R>
[[nodiscard]] auto embedding(const M& mesh, const X& table, const R& tokens, std::int64_t count) {
  using L = LayoutOn<M, 1, P...>;
  return detail::look_up<L>(mesh, table, tokens,
                            {grid_of(mesh), L::placements, shape(count), DType::f32, detail::no_options});
}

/// Returns the gradient of `table`, in float (double for f64), given `d_rows`, the gradient of the rows that `tokens`
/// looked up. It is `Partial` along the axes that shard the tokens. `index_add` adds the same to an existing gradient.
/// It does not communicate. Throws `Error` for an index out of range.
template <AnyTensor X, Indices R, AnyTensor D>
[[nodiscard]] auto embedding_backward(const X& table, const R& tokens, const D& d_rows,
                                      const EmbeddingOptions& options = {}) {
  using Rule = detail::LookupGradient<typename X::layout, typename D::layout>;
  if constexpr (detail::require_matrices<X, D>() && detail::require_together<const X&, const D&>() &&
                detail::require_aligned<Rule::fits>() && detail::require_indices_for<R, typename D::layout, 0>()) {
    using Device = typename X::device;
    using Real = detail::RealOf<D>;
    using L =
        detail::LayoutFrom<typename detail::CommonAxes<typename X::layout::axes, typename D::layout::axes>::type, Rule>;
    const detail::ViewData& upstream = data_of(d_rows);
    const detail::ResultShape result_shape = detail::shape_of_addition(data_of(table), upstream, 0);
    const std::int64_t words = table.shape()[0];
    std::optional<std::int64_t> padding = options.padding_idx;
    if (padding && (*padding < -words || *padding >= words))
      detail::fail({"padding_idx is ", *padding, ", but the vocabulary has ", words, " rows"});
    if (padding && *padding < 0) *padding += words;
    detail::CheckedIndices checked(detail::indices_for(tokens, upstream, 0), words, padding);
    auto result =
        detail::allocate<Tensor<Real, 2, Device, L>>(result_shape.frame<L>(2, dtype_of<Real>), upstream.memory.stream);
    zero(result);
    detail::add_slices<Device, detail::NumberOf<D>, Real>(data_of(result), upstream, 0, std::move(checked));
    return result;
  }
}

}  // namespace shardwise

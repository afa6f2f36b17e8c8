// Embedding lookup in a table that may be sharded, and its gradient.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <type_traits>

#include "softmax.hpp"
#include "tokens.hpp"

namespace shardwise {
namespace detail {

/// A lookup is a product of one-hot rows with the table, and has a product's placements: over [token, column, word].
template <class TokenLayout, class TableLayout>
struct Lookup {
  static constexpr LayoutSpec whole =
      LayoutSpec::of<TokenLayout>().merged_with(LayoutSpec::of<TableLayout>().remapped({2, 1}));
  static constexpr LayoutSpec spec = whole.reduced(2, Reduction::sum);
};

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

/// How many columns one call of a kernel takes: a GPU thread takes one, and a host thread many.
template <class Device>
inline constexpr std::int64_t columns_at_once = std::is_same_v<Device, Cpu> ? 4096 : 1;

template <class T, std::int64_t Columns>
struct CopyRows {
  LocalMatrix<T> table;
  LocalMatrix<T> out;
  const std::int64_t* tokens;
  std::int64_t parts;

  SHARDWISE_HD void operator()(std::int64_t i) const {
    const std::int64_t token = i / parts;
    const std::int64_t first = i % parts * Columns;
    const std::int64_t count = smaller(Columns, out.extent[1] - first);
    const std::int64_t row = table.local(0, tokens[token]);
    T* to = out.at(token, first);
    if (Columns > 1 && row < 0) {
      std::memset(static_cast<void*>(to), 0, count * sizeof(T));
    } else if (Columns > 1 && table.stride[1] == 1) {
      std::memcpy(static_cast<void*>(to), table.at(row, first), count * sizeof(T));
    } else {
      for (std::int64_t j = 0; j < count; ++j) {
        scalar::store_as(to + j, row < 0 ? 0 : scalar::load_as<ComputeType<T>>(table.at(row, first + j)));
      }
    }
  }
};

template <class Device, class T>
void copy_rows(const ViewData& table, const std::int64_t* tokens, const ViewData& out) {
  constexpr std::int64_t columns = columns_at_once<Device>;
  const std::int64_t parts = ceil_div(out.local.extent[1], columns);
  const CopyRows<T, columns> copy{
      .table = LocalMatrix<T>(table), .out = LocalMatrix<T>(out), .tokens = tokens, .parts = parts};
  Local<Device>::for_each(out.local.extent[0] * parts, 8 * smaller(out.local.extent[1], columns), copy,
                          {table.grid.cores, table.memory.stream});
}

/// Each call owns some columns of some rows, and adds the tokens' gradients in order, so results never vary.
template <class T, class Real, std::int64_t Columns>
struct AddRows {
  static constexpr std::int64_t row_classes = Columns > 1 ? 16 : 256;
  LocalMatrix<Real> table;
  LocalMatrix<T> upstream;
  const std::int64_t* tokens;
  std::int64_t parts;

  SHARDWISE_HD void operator()(std::int64_t i) const {
    const std::int64_t first = i % parts * Columns;
    const std::int64_t count = smaller(Columns, table.extent[1] - first);
    for (std::int64_t token = 0; token < upstream.extent[0]; ++token) {
      const std::int64_t row = table.local(0, tokens[token]);
      if (row >= 0 && row % row_classes == i / parts) add(table.at(row, first), upstream.at(token, first), count);
    }
  }

 private:
  SHARDWISE_HD void add(Real* to, T* from, std::int64_t count) const {
    if constexpr (Columns > 1) {
#if !defined(__CUDA_ARCH__)
      const Operand total{to, 0, sizeof(Real), {1}};
      Space<3> space{1, {count}, {total, total, {from, 0, sizeof(T), {upstream.stride[1]}}}};
      Local<Cpu>::map<Real, Real>(applied(op::Add{}, Input<Real>{}, Input<T>{}), space, {{.chosen = 1}});
#endif
    } else {
      using V = scalar::VectorOf<Real>;
      scalar::store_as(to, V{*to} + scalar::load_as<V>(from));
    }
  }
};

}  // namespace detail

/// Returns the rows of a [vocabulary, width] `table` for `count` tokens, as a [count, width] tensor. `P` are the
/// placements of the tokens, and `tokens` holds this rank's. A sharded vocabulary gives a `Partial` result. Collective
/// over the ranks of one stage, though no bulk data moves. Throws `Error` on all for an index out of range.
template <class... P, AnyMesh M, AnyTensor X, TokenRange R>
[[nodiscard]] auto embedding(const M& mesh, const X& table, const R& tokens, std::int64_t count) {
  using Rule = detail::Lookup<LayoutOn<M, 1, P...>, typename X::layout>;
  if constexpr (detail::require_matrices<X>() &&
                detail::require_linear<Reduced<const X&> && Reduced<ViewOn<M, float, 1, Cpu, P...>>>() &&
                detail::require_aligned<!Rule::whole.conflict>()) {
    using Device = typename X::device;
    using Result =
        Tensor<std::remove_const_t<typename X::element_type>, 2, Device, detail::LayoutFrom<typename M::axes, Rule>>;
    const detail::ViewData& data = data_of(table);
    std::optional<Result> result;
    detail::collectively(mesh, "embedding", [&](detail::CollectiveCall& call) {
      const auto look_up = [&] {
        const detail::ViewData& out = data_of(result.emplace(detail::allocate<Result>(
            {data.grid, Result::layout::placements, shape(count, data.shape[1]), data.memory.type, detail::no_options},
            data.memory.stream)));
        const detail::Tokens<Device> checked(tokens, out.local.extent[0], data.shape[0], data.memory.stream);
        call.share("token indices", checked.hash(), detail::axes_splitting_rows(out), out.grid);
        detail::copy_rows<Device, detail::NumberOf<X>>(data, checked.data(), out);
      };
      detail::agree_on_operands(
          call, {{"count", count}, {"result layout", detail::code_of(Result::layout::placements)}}, {&data}, look_up);
    });
    return std::move(*result);  // NOLINT(bugprone-unchecked-optional-access)
  }
}

/// Returns the gradient of `table`, in float (double for f64), given `d_rows`, the gradient of the rows that `tokens`
/// looked up. It is `Partial` along the axes that shard the tokens. It does not communicate. Throws `Error` for an
/// index out of range.
template <AnyTensor X, TokenRange R, AnyTensor D>
[[nodiscard]] auto embedding_backward(const X& table, const R& tokens, const D& d_rows) {
  using Rule = detail::LookupGradient<typename X::layout, typename D::layout>;
  if constexpr (detail::require_matrices<X, D>() && detail::require_together<const X&, const D&>() &&
                detail::require_aligned<Rule::fits>()) {
    using Device = typename X::device;
    using Real = detail::RealOf<D>;
    using L =
        detail::LayoutFrom<typename detail::CommonAxes<typename X::layout::axes, typename D::layout::axes>::type, Rule>;
    using Add = detail::AddRows<detail::NumberOf<D>, Real, detail::columns_at_once<Device>>;
    const detail::ViewData& upstream = data_of(d_rows);
    detail::ResultShape result_shape;
    result_shape.include(upstream, {2, 1});
    result_shape.include(data_of(table), {0, 1});
    if (upstream.shape[1] != table.shape()[1])
      detail::fail({detail::label_of(upstream), " should be as wide as ", detail::label_of(data_of(table))});
    const detail::ExecContext context = result_shape.context();
    const detail::Tokens<Device> checked(tokens, upstream.local.extent[0], table.shape()[0], context.stream);
    auto result =
        detail::allocate<Tensor<Real, 2, Device, L>>(result_shape.frame<L>(2, dtype_of<Real>), context.stream);
    zero(result);
    const std::int64_t parts = detail::ceil_div(upstream.local.extent[1], detail::columns_at_once<Device>);
    const Add add{.table = detail::LocalMatrix<Real>(data_of(result)),
                  .upstream = detail::LocalMatrix<detail::NumberOf<D>>(upstream),
                  .tokens = checked.data(),
                  .parts = parts};
    detail::Local<Device>::for_each(parts * Add::row_classes, upstream.count / detail::larger<std::int64_t>(1, parts),
                                    add, context);
    return result;
  }
}

}  // namespace shardwise

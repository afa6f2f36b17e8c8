// The largest elements along a dimension that may be sharded, and their indices.
//
// NaN counts as the largest value, and of equal elements the one with the lower index comes first. So the results do
// not depend on the layout or on the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "../kernels/cpu/top_k.hpp"
#include "across_shards.hpp"
#include "along.hpp"

namespace shardwise {

/// What `top_k` returns. NaN counts as the largest value, and of equal elements the one with the lower index comes
/// first.
template <class Values, class Indices>
struct TopK {
  Values values;    ///< The elements, from the largest down.
  Indices indices;  ///< Their int64 indices along that dimension of the whole tensor.
};

namespace detail {

/// The layout `L` with the dimension `Dim` whole. `Map` says where the dimensions then go.
template <class L, int Dim, class Map>
struct WithWholeDim {
  static constexpr LayoutSpec spec = LayoutSpec::of<L>().without_shards_of(Dim).remapped(Map::map());
};

/// The dimension `Dim` moves behind the others, of which there are `Dims - 1`.
template <int Dim, int Dims>
struct MovingLast {
  static constexpr DimMap map() {
    DimMap map = shifted(0);
    for (int from = Dim; from < Dims; ++from) map[from] = from == Dim ? Dims - 1 : from - 1;
    return map;
  }
};

/// A block as rows along `dim`. If that is past its last dimension, each row has one element.
inline RowsInMemory rows_of(const ViewData& view, int dim) {
  const int size = size_of(view.memory.type);
  Strides starts;
  for (int other = 0; other < view.local.dims; ++other) {
    if (other == dim) continue;
    starts.extent[starts.dims] = view.local.extent[other];
    starts.stride[starts.dims++] = view.local.stride[other] * size;
  }
  return {static_cast<std::byte*>(view.memory.data), starts.merged(),
          dim < view.local.dims ? view.local.stride[dim] * size : size};
}

/// Pairs of int64 elements along the last dimension, as candidates.
inline RowsInMemory candidates_in(const ViewData& view) {
  RowsInMemory rows = rows_of(view, view.local.dims - 1);
  rows.step = sizeof(Candidate);
  return rows;
}

/// A search of this rank's block, with nowhere yet to write.
inline TopKJob search_of(const ViewData& view, int dim, std::int64_t k) {
  const RowsInMemory input = rows_of(view, dim);
  return {.input = input,
          .rows = input.starts.count(),
          .length = view.local.extent[dim],
          .k = k,
          .first_index = view.offset[dim]};
}

template <class X>
void run_search(const TopKJob& job, const X& x) {
  if (job.rows == 0 || job.k == 0) return;
  TopKKernel<typename X::device>::template run<NumberOf<X>>(job, {data_of(x).grid.cores, data_of(x).memory.stream});
}

/// A new tensor with the first `Dims` of the dimensions that `Map` makes of those of `x`. `Dim` is whole in it, and has
/// this extent.
template <class T, int Dim, class Map, int Dims, class X>
auto allocate_along(const X& x, std::int64_t extent) {
  using L = LayoutFrom<typename X::layout::axes, WithWholeDim<typename X::layout, Dim, Map>>;
  ResultShape result_shape;
  result_shape.include(data_of(x), Map::map());
  result_shape.shape[Map::map()[Dim]] = extent;
  return allocate<Tensor<T, Dims, typename X::device, L>>(result_shape.frame<L>(Dims, dtype_of<T>),
                                                          data_of(x).memory.stream);
}

/// Completes a search that has its outputs. Each rank finds k candidates in its own shard, and they gather those.
template <int Dim, class M, class X>
void search_shards(const M& mesh, const X& x, const TopKJob& job) {
  if constexpr (WholeAlong<X, Dim>) {
    run_search(job, x);
  } else {
    // A candidate travels as two int64 elements, which must be neighbours, so `Dim` goes last.
    using Map = MovingLast<Dim, X::dims>;
    constexpr LayoutSpec spec = LayoutSpec::of<typename X::layout>();
    constexpr unsigned axes = spec.reduced(Dim, Reduction::sum).partial_axes();
    const std::int64_t candidates = job.k * ranks_along(data_of(x).grid, axes);
    auto all = allocate_along<std::int64_t, Dim, Map, X::dims>(x, 2 * candidates);
    Local<typename X::device>::zero(all.data(), all.local_size() * sizeof(std::int64_t), data_of(all).memory.stream);
    using L = LayoutFrom<typename X::layout::axes, Remapped<LayoutFrom<typename X::layout::axes, Broadcast<X>>, Map>>;
    const auto own = Factory::make<ViewUnder<decltype(all), L>>(local_view_under(data_of(all), L::placements));

    TopKJob first = job;
    first.write_to(candidates_in(data_of(own)));
    run_search(first, x);
    move_agreed(mesh, all, own);
    TopKJob second = job;
    second.input = candidates_in(data_of(all));
    second.length = candidates;
    second.reads_candidates = true;
    run_search(second, x);
  }
}

inline void require_k(const ViewData& view, int dim, std::int64_t k) {
  require_sound(view);
  require_in_order(view, dim);
  if (k < 0 || k > view.shape[dim])
    fail({"top_k: k must be from 0 to the extent of dimension ", dim, " of ", label_of(view), ", but is ", k});
}

inline void require_some(const ViewData& view, int dim) {
  require_sound(view);
  require_in_order(view, dim);
  if (view.shape[dim] == 0) fail({"argmax: dimension ", dim, " of ", label_of(view), " has no elements"});
}

template <int Dim, class M, class X>
auto top_k_rows(const M& mesh, const X& x, std::int64_t k) {
  auto values = allocate_along<std::remove_const_t<typename X::element_type>, Dim, Shifting<0, 0>, X::dims>(x, k);
  auto indices = allocate_along<std::int64_t, Dim, Shifting<0, 0>, X::dims>(x, k);
  TopKJob job = search_of(data_of(x), Dim, k);
  job.values = rows_of(data_of(values), Dim);
  job.indices = rows_of(data_of(indices), Dim);
  if (k > 0) search_shards<Dim>(mesh, x, job);
  return TopK<decltype(values), decltype(indices)>{std::move(values), std::move(indices)};
}

template <int Dim, class M, class X>
auto argmax_rows(const M& mesh, const X& x) {
  auto indices = allocate_along<std::int64_t, Dim, MovingLast<Dim, X::dims>, X::dims - 1>(x, 1);
  TopKJob job = search_of(data_of(x), Dim, 1);
  job.indices = rows_of(data_of(indices), X::dims);
  search_shards<Dim>(mesh, x, job);
  return indices;
}

template <int Dim, class X>
constexpr bool require_whole_rows() {
  return require_rows<Dim, X>() && require_whole<WholeAlong<X, Dim>>() && require_kernels<typename X::device>();
}

}  // namespace detail

/// Returns the `k` largest elements along `Dim`, which must not be sharded, and their indices. Both have the shape of
/// `x` with `k` in place of that extent. It does not communicate. Throws `Error` on this rank if `x` is invalid, or
/// unless `k` is from 0 to the extent.
template <int Dim, TensorLike X>
[[nodiscard]] auto top_k(const X& x, std::int64_t k) {
  if constexpr (detail::require_whole_rows<Dim, X>()) {
    const auto& value = detail::evaluated(x);
    detail::require_k(data_of(value), Dim, k);
    return detail::top_k_rows<Dim>(nullptr, value, k);
  }
}

/// Returns the `k` largest elements along `Dim`, which may be sharded, and their indices, as a `TopK`. Each rank sends
/// `k` candidates for each row, and the results are replicated along the axes that shard `Dim`. Collective over the
/// ranks of one stage. Throws `Error` on all of them for bad input, or if their `k` differ.
template <int Dim, AnyMesh M, AnyTensor X>
[[nodiscard]] auto top_k(const M& mesh, const X& x, std::int64_t k) {
  if constexpr (detail::require_rows<Dim, X>() && detail::require_on_mesh<M, X>()) {
    return detail::collectively(mesh, "top_k", [&](detail::CollectiveCall& call) {
      detail::agree_on_operands(call, {{"dimension", Dim}, {"k", k}}, {&data_of(x)},
                                [&] { detail::require_k(data_of(x), Dim, k); });
      return detail::top_k_rows<Dim>(mesh, x, k);
    });
  }
}

/// Returns the int64 index of the largest element along `Dim`, which is dropped and must not be sharded. It does not
/// communicate. Throws `Error` on this rank if `x` is invalid, or if the extent of `Dim` is 0.
template <int Dim, TensorLike X>
[[nodiscard]] auto argmax(const X& x) {
  if constexpr (detail::require_whole_rows<Dim, X>()) {
    const auto& value = detail::evaluated(x);
    detail::require_some(data_of(value), Dim);
    return detail::argmax_rows<Dim>(nullptr, value);
  }
}

/// Returns the int64 index of the largest element along `Dim`, which is dropped and may be sharded. The result is
/// replicated along the axes that shard `Dim`. Collective over the ranks of one stage. Throws `Error` on all of them
/// for bad input.
template <int Dim, AnyMesh M, AnyTensor X>
[[nodiscard]] auto argmax(const M& mesh, const X& x) {
  if constexpr (detail::require_rows<Dim, X>() && detail::require_on_mesh<M, X>()) {
    return detail::collectively(mesh, "argmax", [&](detail::CollectiveCall& call) {
      detail::agree_on_operands(call, {{"dimension", Dim}}, {&data_of(x)},
                                [&] { detail::require_some(data_of(x), Dim); });
      return detail::argmax_rows<Dim>(mesh, x);
    });
  }
}

}  // namespace shardwise

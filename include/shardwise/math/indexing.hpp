// Picking slices of a tensor by their indices, and adding slices to one. Neither communicates.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "../core/sort.hpp"
#include "../kernels/cpu/rows.hpp"
#include "indices.hpp"
#include "views.hpp"

namespace shardwise {

/// These are the options of `index_add`.
struct IndexAddOptions {
  /// Slices with this index are not added. It may lie outside the target.
  std::optional<std::int64_t> ignore_index{};
};

namespace detail {

/// Leaves each dimension where it is, but for `dim`, which goes after the last of `dims`.
constexpr DimMap moved_last(int dim, int dims) {
  DimMap map = shifted(0);
  map[dim] = dims;
  return map;
}

/// A selection is a product with one-hot rows, and has a product's placements.
template <class IndexLayout, class L, int Dims, int Dim>
struct Selected {
  static constexpr LayoutSpec source = LayoutSpec::of<L>();
  static constexpr LayoutSpec whole =
      LayoutSpec::of<IndexLayout>().remapped(shifted(Dim)).merged_with(source.remapped(moved_last(Dim, Dims)));
  static constexpr LayoutSpec spec = whole.reduced(Dims, Reduction::sum);
  static constexpr bool linear = source.pending_op() == Reduction::sum || source.nest(Dim) == 0;
};

/// The target has the source's placements, with a pending sum along each axis that splits the slices. It may also be
/// sharded along the indexed dimension.
template <class Target, class Source, int Dim>
constexpr bool can_add_slices() {
  const LayoutSpec source = LayoutSpec::of<typename Source::layout>();
  const LayoutSpec sums = source.remapped(moved_last(Dim, Source::dims)).reduced(Source::dims, Reduction::sum);
  const LayoutSpec target = LayoutSpec::of<typename Target::layout>().without_shards_of(Dim);
  return Target::dims == Source::dims && target.has_placements_of(sums) && source.pends_linearly() &&
         (source.pending_op() == Reduction::sum || source.nest(Dim) == 0);
}

/// The strides of the dimensions [first, last) of a block as one, which throws if they cannot be.
inline std::int64_t joined_stride(const ViewData& view, int first, int last) {
  Strides part{.dims = last - first};
  for (int dim = first; dim < last; ++dim) {
    part.extent[dim - first] = view.local.extent[dim];
    part.stride[dim - first] = view.local.stride[dim];
  }
  part = part.merged();
  if (part.dims > 1 && view.count > 0)
    fail({label_of(view), " has strides that do not allow indexing it; make a dense copy with sw::eval"});
  return part.stride[0];
}

inline RowBlock rows_along(const ViewData& view, int dim) {
  return {view.memory.data, view.local.stride[dim], joined_stride(view, dim + 1, view.local.dims),
          joined_stride(view, 0, dim)};
}

[[gnu::noinline]] inline RowJob job_between(const ViewData& to, const ViewData& from, int dim) {
  RowJob job{.to = rows_along(to, dim), .from = rows_along(from, dim), .count = to.local.extent[dim], .width = 1};
  for (int other = 0; other < to.local.dims; ++other) {
    if (other != dim) (other < dim ? job.outer : job.width) *= to.local.extent[other];
  }
  return job;
}

/// The frame of the slices of `x` that `indices` pick along `dim`. `indices` need have no memory.
template <class Result>
ViewData frame_of_selection(const ViewData& x, const ViewData& indices, int dim) {
  ResultShape result_shape;
  result_shape.include(x, moved_last(dim, Result::dims));
  result_shape.include(indices, shifted(dim));
  return result_shape.frame<typename Result::layout>(Result::dims, x.memory.type);
}

template <class Device, class T>
void copy_slices(const ViewData& to, const ViewData& from, int dim, CheckedIndices indices) {
  RowJob job = job_between(to, from, dim);
  indices.make_local(from, dim);
  const ListOn<Device> sources(indices.list, from.memory.stream);
  job.sources = sources.data();
  RowKernels<Device>::template copy<T>(job, {to.grid.cores, from.memory.stream});
}

/// The slices that have each index, in their order, so that one thread can add them without a race.
struct SlicesByIndex {
  IndexList targets;
  IndexList starts;
  IndexList sources;

  [[gnu::noinline]] explicit SlicesByIndex(const IndexList& indices) {
    if (indices.size() > INT32_MAX) fail({"one rank adds at most ", INT32_MAX, " slices in a call"});
    Array<KeyedIndex> order;
    KeyedIndex* items = order.resize(2 * indices.size());
    std::size_t count = 0;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      if (indices[i] >= 0) items[count++] = {static_cast<std::uint64_t>(indices[i]), static_cast<int>(i)};
    }
    sort_by_key({items, count}, items + count);
    sources.resize(count);
    for (std::size_t i = 0; i < count; ++i) {
      sources[i] = items[i].index;
      if (i > 0 && items[i].key == items[i - 1].key) continue;
      targets.push_back(static_cast<std::int64_t>(items[i].key));
      starts.push_back(static_cast<std::int64_t>(i));
    }
    starts.push_back(static_cast<std::int64_t>(count));
  }
};

/// Throws unless the two differ in shape only along `dim`.
[[gnu::noinline]] inline ResultShape shape_of_addition(const ViewData& target, const ViewData& source, int dim) {
  require_sound(target);
  require_sound(source);
  for (int other = 0; other < target.local.dims; ++other) {
    if (other != dim && target.shape[other] != source.shape[other])
      fail({label_of(source), " should be as wide as ", label_of(target)});
  }
  ResultShape result_shape;
  result_shape.include(target, shifted(0));
  result_shape.include(source, moved_last(dim, target.local.dims));
  return result_shape;
}

template <class Device, class T, class Out>
void add_slices(const ViewData& to, const ViewData& from, int dim, CheckedIndices indices) {
  RowJob job = job_between(to, from, dim);
  indices.make_local(to, dim);
  const SlicesByIndex slices(indices.list);
  CudaStream stream = to.memory.stream;
  const ListOn<Device> lists[] = {{slices.targets, stream}, {slices.starts, stream}, {slices.sources, stream}};
  job.count = static_cast<std::int64_t>(slices.targets.size());
  job.targets = lists[0].data();
  job.starts = lists[1].data();
  job.sources = lists[2].data();
  job.accumulate = true;
  to.note_write();
  const ViewData* operands[] = {&from};
  in_stream_order<Device>(operands, stream,
                          [&] { RowKernels<Device>::template sum<T, Out>(job, {to.grid.cores, stream}); });
}

template <class X, int Dim>
constexpr bool require_indexable() {
  static_assert(X::dims < max_dims,
                "shardwise: indexing takes tensors of up to 7 dimensions; join some with sw::flatten.");
  return X::dims < max_dims && require_dim<HasDim<X, Dim>>() && require_kernels<typename X::device>();
}

/// A range's indices count as replicated.
template <class R>
struct LayoutOfIndices {
  using type = Layout<Axes<>>;
};
template <AnyTensor R>
struct LayoutOfIndices<R> {
  using type = typename R::layout;
};

}  // namespace detail

/// Returns the slices of `x` along `Dim` that `indices` name, in their order. The indices are a range that all ranks
/// pass alike, or a tensor on either device whose shards pass to that dimension of the result. If `x` is sharded along
/// `Dim`, the result is `Partial`. It does not communicate, but waits for indices that are on a GPU. Throws `Error` for
/// an index out of range.
template <int Dim, AnyTensor X, Indices R>
[[nodiscard]] auto index_select(const X& x, const R& indices) {
  if constexpr (detail::require_indexable<X, Dim>()) {
    using IndexLayout = typename detail::LayoutOfIndices<R>::type;
    using Rule = detail::Selected<IndexLayout, typename X::layout, X::dims, Dim>;
    using MeshAxes = typename detail::CommonAxes<typename X::layout::axes, typename IndexLayout::axes>::type;
    using T = std::remove_const_t<typename X::element_type>;
    if constexpr (detail::require_linear<Rule::linear>() && detail::require_aligned<!Rule::whole.conflict>() &&
                  detail::require_whole<Element<T> || WholeAlong<X, Dim>>()) {
      using Result = Tensor<T, X::dims, typename X::device, detail::LayoutFrom<MeshAxes, Rule>>;
      detail::require_indices_for<R, typename Result::layout, Dim>();
      const detail::ViewData& data = data_of(x);
      const auto frame = [&] {
        if constexpr (IndexTensor<R>) {
          return detail::frame_of_selection<Result>(data, data_of(indices), Dim);
        } else {
          const detail::ViewData list({}, {}, shape(std::ranges::size(indices)), DType::f32, detail::no_options);
          return detail::frame_of_selection<Result>(data, list, Dim);
        }
      };
      auto result = detail::allocate<Result>(frame(), data.memory.stream);
      detail::copy_slices<typename X::device, detail::NumberOf<X>>(
          data_of(result), data, Dim,
          {detail::indices_for(indices, data_of(result), Dim), data.shape[Dim], {}, "index", "dimension"});
      return result;
    }
  }
}

/// Adds slice i of `source` along `Dim` to slice `indices[i]` of `target`. Slices with one index are added in their
/// order, in float (double for f64), so the result never varies. A range holds the indices of this rank's slices. The
/// target has the source's placements, but is `Partial` along the axes that shard the source's `Dim`, and may be
/// sharded along its own. It does not communicate, but waits for indices that are on a GPU. Throws `Error` for an index
/// out of range, and has then written nothing. Ranks that hold the same slices must pass the same indices, which it
/// cannot check.
template <int Dim, AnyTensor Target, Indices R, AnyTensor Source>
auto index_add(Target&& target, const R& indices, const Source& source, const IndexAddOptions& options = {}) {
  using To = std::remove_cvref_t<Target>;
  if constexpr (detail::require_writable<Target>() && detail::require_indexable<Source, Dim>() &&
                detail::require_together<To&, const Source&>() &&
                detail::require_elements<Element<typename To::element_type> &&
                                         Element<typename Source::element_type>>()) {
    static_assert(detail::can_add_slices<To, Source, Dim>(),
                  "shardwise: index_add's target needs the source's placements, with Partial along each axis that "
                  "shards the slices; view it so.");
    detail::require_indices_for<R, typename Source::layout, Dim>();
    const detail::ViewData& to = data_of(target);
    const detail::ViewData& from = data_of(source);
    detail::shape_of_addition(to, from, Dim);
    if (detail::overlap(to, from)) detail::fail({"index_add: the target overlaps the source"});
    detail::add_slices<typename To::device, detail::NumberOf<Source>, detail::NumberOf<To>>(
        to, from, Dim,
        {detail::indices_for(indices, from, Dim), to.shape[Dim], options.ignore_index, "index", "dimension"});
  }
}

}  // namespace shardwise

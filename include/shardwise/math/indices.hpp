// Lists of indices: checked on the host, and then put where a device's kernels can read them.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <ranges>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "device_copy.hpp"

namespace shardwise {

/// This is a sized range in host memory that holds this rank's indices, of any integer type.
template <class R>
concept TokenRange = std::ranges::sized_range<R> && std::integral<std::ranges::range_value_t<R>>;

/// This is a view or a tensor of integers, on either device.
template <class X>
concept IndexTensor = AnyTensor<X> && IntegerElement<typename X::element_type>;

/// Indices are passed as a range of this rank's own, or as a tensor of integers, which has placements.
template <class R>
concept Indices = TokenRange<R> || IndexTensor<R>;

namespace detail {

using IndexList = std::vector<std::int64_t>;

/// Whether each rank holds the indices for its part of dimension `Dim` of a tensor with the layout `L`.
template <class R, class L, int Dim>
constexpr bool require_indices_for() {
  if constexpr (IndexTensor<R>) {
    static_assert(R::dims == 1, "shardwise: indices have one dimension; join theirs with sw::flatten.");
    constexpr LayoutSpec spec = LayoutSpec::of<L>();
    constexpr LayoutSpec merged = spec.merged_with(LayoutSpec::of<typename R::layout>().remapped(shifted(Dim)));
    return require_aligned<CommonAxes<typename L::axes, typename R::layout::axes>::exists && !merged.conflict &&
                           merged.count == spec.count>();
  }
  return true;
}

/// A tensor's elements in host memory. On a GPU it waits for them, since only the host can refuse an index.
template <class X>
decltype(auto) readable(const X& x) {
  if constexpr (std::is_same_v<typename X::device, Cpu>) {
    return (x);
  } else {
    return to_host(x);
  }
}

/// The indices for this rank's part of dimension `dim` of `rows`. Throws unless there is one for each.
template <class R>
IndexList indices_for(const R& indices, const ViewData& rows, int dim) {
  const std::int64_t count = rows.local.extent[dim];
  if constexpr (IndexTensor<R>) {
    const auto& on_host = readable(indices);
    const ViewData& data = data_of(on_host);
    require_sound(data);
    if (data.shape[0] != rows.shape[dim])
      fail({label_of(rows), " needs ", rows.shape[dim], " indices, but got ", label_of(data)});
    ResultShape result_shape;
    result_shape.include(rows, shifted(0));
    result_shape.include(data, shifted(dim));
    if (!data.is_interleaved(0)) require_in_order(rows, dim);
    IndexList list(count);
    for (std::int64_t i = 0; i < count; ++i)
      list[i] = on_host.data()[(rows.offset[dim] - data.offset[0] + i) * data.local.stride[0]];
    return list;
  } else {
    if (std::cmp_not_equal(std::ranges::size(indices), count))
      fail({"this rank should pass ", count, " token indices, but passed ", std::ranges::size(indices)});
    IndexList list;
    list.reserve(count);
    for (const auto index : indices)
      list.push_back(static_cast<std::int64_t>(index));  // NOLINT(bugprone-signed-char-misuse)
    return list;
  }
}

/// Indices that are all in range, with `none` in place of the ignored one.
struct CheckedIndices {
  static constexpr std::int64_t none = -1;

  IndexList list;
  std::uint64_t hash = 0;
  /// How many are not ignored.
  std::int64_t kept = 0;

  CheckedIndices() = default;

  /// Throws unless each is in [0, extent) or equal to `ignored`. The message calls one an `item` of a `whole`.
  [[gnu::noinline]] CheckedIndices(IndexList indices, std::int64_t extent, std::optional<std::int64_t> ignored = {},
                                   const char* item = "token", const char* whole = "vocabulary")
      : list(std::move(indices)) {
    for (std::size_t i = 0; i < list.size(); ++i) {
      if (list[i] != ignored && (list[i] < 0 || list[i] >= extent))
        fail({item, " ", i, " is ", list[i], ", but the ", whole, " has the indices 0 to ", extent - 1});
      if (list[i] == ignored) list[i] = none;
      hash += hash_of(i, list[i]);
      kept += list[i] == none ? 0 : 1;
    }
  }

  /// Counts them from the start of this rank's part of a dimension. Those that another rank holds become `none`.
  void make_local(const ViewData& indexed, int dim) {
    require_in_order(indexed, dim);
    for (std::int64_t& index : list) {
      index -= indexed.offset[dim];
      if (index < 0 || index >= indexed.local.extent[dim]) index = none;
    }
  }
};

/// A list where a device's kernels can read it. On the host it borrows the list.
template <class Device>
class ListOn {
 public:
  ListOn(const IndexList& list, CudaStream stream) : data_(list.data()) {
    if constexpr (!std::is_same_v<Device, Cpu>) {
      if (Local<Device>::is_capturing(stream))
        fail({"indices are checked on the host, so a CUDA graph cannot hold this call; make it outside the capture"});
      copy_ = Local<Device>::allocate(list.size() * sizeof(std::int64_t), stream);
      Local<Device>::enqueue_copy(copy_.get(), list.data(), list.size() * sizeof(std::int64_t), stream);
      data_ = static_cast<const std::int64_t*>(copy_.get());
    }
  }
  ListOn(IndexList&& list, CudaStream stream) = delete;

  [[nodiscard]] const std::int64_t* data() const { return data_; }

 private:
  const std::int64_t* data_;
  Storage copy_;
};

/// The axes along which ranks have rows of their own in a tensor, and so their own indices.
inline AxisMask axes_splitting_rows(const ViewData& tensor) {
  AxisMask axes = tensor.ragged;
  for (const PlacementInfo& placement : tensor.placements)
    axes |= placement.kind == PlacementKind::shard && placement.dim == 0 ? 1U << placement.axis : 0;
  return axes;
}

}  // namespace detail
}  // namespace shardwise

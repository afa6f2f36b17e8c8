// What lookups and experts ask of a device: copying and summing rows that lists of indices pick.
#pragma once

#include <cstdint>

#include "formula.hpp"

namespace shardwise::detail {

/// A block as [outer, row, column]. Strides are in elements.
struct RowBlock {
  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;
  std::int64_t outer_stride = 0;

  template <class T>
  [[nodiscard]] SHARDWISE_HD T* at(std::int64_t outer, std::int64_t row, std::int64_t column) const {
    return static_cast<T*>(data) + outer * outer_stride + row * row_stride + column * column_stride;
  }
};

/// Writes `count` different rows of `to`, for each outer index. The lists are in the device's memory.
struct RowJob {
  RowBlock to{};
  RowBlock from{};
  std::int64_t count = 0;
  std::int64_t width = 0;
  std::int64_t outer = 1;
  /// The rows that are written. If null, they are the first `count`.
  const std::int64_t* targets = nullptr;
  /// The rows that are read. A copy writes zeros for a negative one, and a sum reads row -1 - index of `other`.
  const std::int64_t* sources = nullptr;

  // Only sums have the rest.

  RowBlock other{};
  /// Where each written row's sources start, and where the last one's end. If null, each has `terms` of them.
  const std::int64_t* starts = nullptr;
  std::int64_t terms = 1;
  /// If not null, a factor for each source, in the type of the sums.
  const void* factors = nullptr;
  bool accumulate = false;

  template <class T>
  [[nodiscard]] SHARDWISE_HD T* target(std::int64_t at_outer, std::int64_t i, std::int64_t column) const {
    return to.at<T>(at_outer, targets != nullptr ? targets[i] : i, column);
  }

  [[nodiscard]] SHARDWISE_HD std::int64_t first_term(std::int64_t i) const {
    return starts != nullptr ? starts[i] : i * terms;
  }

  /// `other` has the column stride of `from`.
  template <class T>
  [[nodiscard]] SHARDWISE_HD const T* term(std::int64_t at_outer, std::int64_t j, std::int64_t column) const {
    const std::int64_t row = sources[j];
    return row >= 0 ? from.at<T>(at_outer, row, column) : other.at<T>(at_outer, -1 - row, column);
  }
};

/// A device's `copy<T>` and `sum<T, Out>` for a `RowJob`. A sum adds its terms in order, in float unless a type is
/// double, so its bits are the same on every device. kernels/cpu/rows.hpp and kernels/cuda/rows.cuh specialise it.
template <class Device>
struct RowKernels;

}  // namespace shardwise::detail

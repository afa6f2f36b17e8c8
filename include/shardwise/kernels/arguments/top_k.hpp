// What `top_k` and `argmax` ask of a device: the largest elements of each row of a strided block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "../../core/element.hpp"
#include "../../core/strides.hpp"

namespace shardwise::detail {

/// One of the largest elements of a part of a row, which a second search compares with those of the other parts.
struct Candidate {
  std::uint64_t value;  // the element is in its first bytes
  std::int64_t index;   // in the whole row, or -1 if the part had too few elements
};

/// The signed integer whose order is that of the elements of type `T`.
template <class T>
using SortKey = std::conditional_t<sizeof(T) == 8, std::int64_t, std::int32_t>;

template <class Key>
inline constexpr Key greatest_key = static_cast<Key>(~BitsOf<Key>{} >> 1);

/// The host searches a row in blocks of at most this many elements.
inline constexpr int most_block_keys = 4096;

/// Rows of elements. Strides are in bytes.
struct RowsInMemory {
  std::byte* data = nullptr;
  Strides starts{};  // of the rows
  std::int64_t step = 0;

  [[nodiscard]] SHARDWISE_HD std::byte* row(std::int64_t index) const { return data + starts.offset_of(index); }
};

struct TopKJob {
  RowsInMemory input;
  std::int64_t rows = 0;
  std::int64_t length = 0;
  std::int64_t k = 0;
  /// The index of each row's first element.
  std::int64_t first_index = 0;
  /// The input holds candidates, which bring their own indices. Equal ones must be in the order of those.
  bool reads_candidates = false;
  /// Each row gets k of these. Past the last element that it has, the index is -1 and the value is not written.
  RowsInMemory values{};  // not written if its data is null
  RowsInMemory indices{};

  /// The index to report for an element, which is negative if it must be passed over.
  [[nodiscard]] SHARDWISE_HD std::int64_t index_of(const std::byte* row, std::int64_t position) const {
    return reads_candidates ? reinterpret_cast<const Candidate*>(row + position * input.step)->index
                            : first_index + position;
  }

  /// Makes the job write candidates.
  void write_to(const RowsInMemory& candidates) {
    values = indices = candidates;
    indices.data += candidates.data != nullptr ? offsetof(Candidate, index) : 0;
  }
};

/// kernels/cpu/top_k.hpp and kernels/cuda/top_k.cuh specialise it.
template <class Device>
struct TopKKernel;

}  // namespace shardwise::detail

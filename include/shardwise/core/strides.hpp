// Where the elements of a strided block lie in memory.
#pragma once

#include <cstdint>

#include "bits.hpp"
#include "layout.hpp"

namespace shardwise::detail {

/// Extents and strides in elements, outermost first. Plain arrays, because device code reads them.
struct Strides {
  int dims = 0;
  std::int64_t extent[max_dims]{};
  std::int64_t stride[max_dims]{};

  /// The offset of the element with this row-major index.
  [[nodiscard]] SHARDWISE_HD std::int64_t offset_of(std::int64_t index) const {
    std::int64_t offset = 0;
    SHARDWISE_DEVICE_ROLLED
    for (int dim = dims - 1; dim > 0; --dim) {
      offset += index % extent[dim] * stride[dim];
      index /= extent[dim];
    }
    return offset + index * stride[0];
  }

  /// How many elements lie side by side before each gap.
  [[nodiscard]] SHARDWISE_HD std::int64_t run() const { return stride[dims - 1] == 1 ? extent[dims - 1] : 1; }

  [[nodiscard]] bool dense() const { return dims == 1 && stride[0] == 1; }

  /// The same elements in the order of their addresses, in as few dimensions as can describe them.
  /// Two blocks that start at one address then hold the same elements exactly if they compare equal.
  [[nodiscard, gnu::noinline]] Strides in_memory_order() const {
    Strides sorted;
    for (int dim = 0; dim < dims; ++dim) {
      if (extent[dim] == 1) continue;
      int at = sorted.dims++;
      for (; at > 0 && sorted.stride[at - 1] < stride[dim]; --at) {
        sorted.extent[at] = sorted.extent[at - 1];
        sorted.stride[at] = sorted.stride[at - 1];
      }
      sorted.extent[at] = extent[dim];
      sorted.stride[at] = stride[dim];
    }
    return sorted.merged();
  }

  /// The same elements in the same order, in as few dimensions as can describe them.
  [[nodiscard, gnu::noinline]] Strides merged() const {
    Strides result;
    for (int dim = 0; dim < dims; ++dim) {
      if (extent[dim] == 1) continue;
      const std::int64_t outer = result.dims > 0 ? result.stride[result.dims - 1] : 0;
      const bool continues =
          result.dims > 0 && extent[dim] > 0 && outer % extent[dim] == 0 && outer / extent[dim] == stride[dim];
      if (!continues) result.extent[result.dims++] = 1;
      result.extent[result.dims - 1] *= extent[dim];
      result.stride[result.dims - 1] = stride[dim];
    }
    return result.dims > 0 ? result : Strides{.dims = 1, .extent = {1}, .stride = {1}};
  }

  [[nodiscard]] SHARDWISE_HD std::int64_t count() const {
    std::int64_t product = 1;
    for (int dim = 0; dim < dims; ++dim) product *= extent[dim];
    return product;
  }

  /// For strides in memory order: the distance from the first element to one past the last.
  /// -1 if a dimension steps into the one inside it, as in a broadcast, or if the distance overflows.
  [[nodiscard, gnu::noinline]] std::int64_t reach() const {
    std::int64_t reach = 1;
    for (int dim = dims - 1; dim >= 0; --dim) {
      if (stride[dim] < reach || extent[dim] - 1 > (INT64_MAX - reach) / stride[dim]) return -1;
      reach += (extent[dim] - 1) * stride[dim];
    }
    return reach;
  }

  bool operator==(const Strides&) const = default;
};

/// `pack` copies from a strided block to a dense buffer, and `unpack` copies back.
enum class Direction : std::uint8_t { pack, unpack };

}  // namespace shardwise::detail

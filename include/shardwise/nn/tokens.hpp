// Token indices: checked on the host, and then put where a device's kernels can read them.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <ranges>
#include <type_traits>
#include <utility>

#include "../math/operands.hpp"

namespace shardwise {

/// This rank's indices, of any integer type, in host memory.
template <class R>
concept TokenRange = std::ranges::sized_range<R> && std::integral<std::ranges::range_value_t<R>>;

namespace detail {

template <class Device>
class Tokens {
 public:
  /// An ignored token.
  static constexpr std::int64_t none = -1;

  /// Throws unless there are `count` of them, each in [0, vocabulary) or equal to `ignored`.
  template <class R>
  Tokens(const R& tokens, std::int64_t count, std::int64_t vocabulary, CudaStream stream,
         std::optional<std::int64_t> ignored = {}) {
    if (std::cmp_not_equal(std::ranges::size(tokens), count)) {
      fail({"this rank should pass ", count, " token indices, but passed ", std::ranges::size(tokens)});
    }
    host_.reserve(count);
    for (const auto token : tokens) {
      const auto index = static_cast<std::int64_t>(token);  // NOLINT(bugprone-signed-char-misuse)
      if (index != ignored && (index < 0 || index >= vocabulary)) {
        fail({"token ", host_.size(), " is ", index, ", but the vocabulary has the indices 0 to ", vocabulary - 1});
      }
      hash_ += hash_of(host_.size(), index == ignored ? none : index);
      kept_ += index == ignored ? 0 : 1;
      host_.push_back(index == ignored ? none : index);
    }
    if constexpr (!std::is_same_v<Device, Cpu>) {
      if (Local<Device>::is_capturing(stream))
        fail({"token indices are on the host, so a CUDA graph cannot hold this call; make it outside the capture"});
      device_ = Local<Device>::allocate(count * sizeof(std::int64_t), stream);
      Local<Device>::enqueue_copy(device_.get(), host_.data(), count * sizeof(std::int64_t), stream);
    }
  }

  [[nodiscard]] const std::int64_t* data() const {
    return device_ ? static_cast<const std::int64_t*>(device_.get()) : host_.data();
  }

  [[nodiscard]] std::uint64_t hash() const { return hash_; }
  /// How many are not ignored.
  [[nodiscard]] std::int64_t kept() const { return kept_; }

 private:
  std::uint64_t hash_ = 0;
  std::int64_t kept_ = 0;
  Array<std::int64_t> host_;
  Storage device_;
};

/// The axes along which ranks have rows of their own in a matrix, and so their own tokens.
inline AxisMask axes_splitting_rows(const ViewData& matrix) {
  AxisMask axes = matrix.ragged;
  for (const PlacementInfo& placement : matrix.placements)
    axes |= placement.kind == PlacementKind::shard && placement.dim == 0 ? 1U << placement.axis : 0;
  return axes;
}

/// This rank's block of a matrix, for kernels that index it by the whole matrix's columns or rows.
template <class T>
struct LocalMatrix {
  T* data;
  std::int64_t offset[2];
  std::int64_t extent[2];
  std::int64_t stride[2];

  explicit LocalMatrix(const ViewData& view)
      : data(static_cast<T*>(view.memory.data)),
        offset{view.offset[0], view.offset[1]},
        extent{view.local.extent[0], view.local.extent[1]},
        stride{view.local.stride[0], view.local.stride[1]} {}

  /// The local index of a global one, or -1 if another rank holds it.
  [[nodiscard]] SHARDWISE_HD std::int64_t local(int dim, std::int64_t global) const {
    return global >= offset[dim] && global < offset[dim] + extent[dim] ? global - offset[dim] : -1;
  }

  [[nodiscard]] SHARDWISE_HD T* at(std::int64_t row, std::int64_t column) const {
    return data + row * stride[0] + column * stride[1];
  }
};

template <class... X>
constexpr bool require_matrices() {
  static_assert(((X::dims == 2) && ...), "shardwise: this takes matrices; join leading dimensions with sw::flatten.");
  return ((X::dims == 2) && ...);
}

}  // namespace detail
}  // namespace shardwise

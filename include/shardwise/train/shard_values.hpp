// What a `ShardedParams` asks about the elements of this rank's f32 or f64 shards. On a GPU it waits for the answer.
#pragma once

#include <algorithm>
#include <type_traits>

#include "../math/create.hpp"
#include "optimizer.hpp"

namespace shardwise::detail {

template <class Shard>
bool is_all_zeros(const Shard& shard) {
  const ViewData& data = data_of(shard);
  require_sound(data);
  if constexpr (std::is_same_v<typename Shard::device, Cuda>) {
    return is_zero(grad_norm<double>({.p = inf}, cuda_span(shard.data(), data.count, data.memory.stream)));
  } else {
    const auto has_no_bits = [](auto value) { return (bit_cast<BitsOf<decltype(value)>>(value) << 1) == 0; };
    return std::all_of(shard.data(), shard.data() + data.count, has_no_bits);
  }
}

/// Elements that are not finite count as different, and zeros of either sign as equal.
template <class Real>
bool differ_on_gpu(const ViewData& a, const ViewData& b) {
  const auto flat = [](const ViewData& shard) {
    return as_view(cuda_span(static_cast<Real*>(shard.memory.data), shard.count, shard.memory.stream));
  };
  auto difference = eval(flat(a) - flat(b));
  return !is_all_zeros(difference.view());
}

}  // namespace shardwise::detail

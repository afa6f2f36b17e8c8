// A cheap way to notice that a tensor has been rewritten, or is another one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../core/view_data.hpp"
#include "../kernels/cpu/runs.hpp"

namespace shardwise::detail {

/// Hashes the first element, the last, and two between them. `strides` is null if they are dense. `fetch(to, from,
/// bytes, stream)` copies to the host.
template <class Fetch>
std::uint64_t hash_of_some_elements(const Memory& memory, std::int64_t count, const Strides* strides, Fetch fetch) {
  const int size = size_of(memory.type);
  std::uint64_t hash = 0;
  for (int i = 0; count > 0 && i < 4; ++i) {
    std::uint64_t bits = 0;
    const std::int64_t index = (count - 1) * i / 3;
    const std::int64_t offset = strides != nullptr ? strides->offset_of(index) : index;
    fetch(&bits, static_cast<const std::byte*>(memory.data) + offset * size, size, memory.stream);
    hash = hash * golden_ratio + bits;
  }
  return hash;
}

/// The same for a tensor on the host.
inline std::uint64_t hash_of_some_elements(const Memory& memory, std::int64_t count, const Strides* strides) {
  return hash_of_some_elements(memory, count, strides, [](void* to, const void* from, int size, CudaStream /*stream*/) {
    copy_elements(static_cast<std::byte*>(to), 1, static_cast<const std::byte*>(from), 1, 1, size);
  });
}

inline std::uint64_t hash_of_some_elements(const ViewData& view) {
  return hash_of_some_elements(view.memory, view.count, view.strided ? &view.local : nullptr);
}

}  // namespace shardwise::detail

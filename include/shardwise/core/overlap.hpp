// Tells exactly whether strided blocks of memory share a byte.
#pragma once

#include <cstdint>
#include <span>

#include "array.hpp"
#include "sort.hpp"
#include "strides.hpp"

namespace shardwise::detail {

/// The bytes of a non-empty block.
struct Footprint {
  std::uintptr_t begin = 0;
  std::int64_t element_size = 1;
  std::int64_t count = 0;
  Strides strides;  // in memory order

  [[nodiscard]] std::uintptr_t end() const { return begin + strides.reach() * element_size; }
  [[nodiscard]] std::uint64_t run_bytes() const { return strides.run() * element_size; }
  [[nodiscard]] std::uintptr_t address_of(std::int64_t index) const {
    return begin + strides.offset_of(index) * element_size;
  }
};

/// A quick proof that blocks are disjoint: they keep to different columns of rows whose length divides all their
/// strides.
SHARDWISE_COLD inline bool in_separate_columns(std::span<const Footprint> blocks, Array<Keyed>& scratch) {
  std::uint64_t row = 0;
  for (const Footprint& block : blocks) {
    for (int dim = 0; dim < block.strides.dims; ++dim) {
      if (block.strides.stride[dim] == 1) continue;
      for (std::uint64_t other = block.strides.stride[dim] * block.element_size; other != 0;) {
        row = std::exchange(other, row % other);
      }
    }
  }
  if (row == 0) return false;
  const std::size_t count = blocks.size();
  Keyed* columns = scratch.resize(2 * count);
  for (std::size_t i = 0; i < count; ++i) columns[i] = {blocks[i].begin % row, static_cast<int>(i)};
  sort_by_key({columns, count}, columns + count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint64_t next = i + 1 < count ? columns[i + 1].key : columns[0].key + row;
    if (columns[i].key + blocks[columns[i].index].run_bytes() > next) return false;
  }
  return true;
}

SHARDWISE_COLD inline bool share_bytes(const Footprint& a, const Footprint& b, Array<Keyed>& scratch) {
  const Footprint pair[] = {a, b};
  if (a.end() <= b.begin || b.end() <= a.begin || in_separate_columns(pair, scratch)) return false;
  for (std::int64_t i = 0, j = 0; i < a.count && j < b.count;) {
    if (a.address_of(i) + a.run_bytes() <= b.address_of(j)) {
      i += a.strides.run();
    } else if (b.address_of(j) + b.run_bytes() <= a.address_of(i)) {
      j += b.strides.run();
    } else {
      return true;
    }
  }
  return false;
}

}  // namespace shardwise::detail

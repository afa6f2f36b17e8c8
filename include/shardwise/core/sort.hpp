// A stable sort by integer key in linear time, so that long lists of tensors cost no more each than short ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace shardwise::detail {

struct KeyedIndex {
  std::uint64_t key;
  int index;
};

/// Items with equal keys keep their order. `spare` is as long as `items`, and is overwritten.
[[gnu::noinline]] inline void sort_by_key(std::span<KeyedIndex> items, KeyedIndex* spare) {
  const std::size_t count = items.size();
  if (count <= 32) {
    for (std::size_t i = 1; i < count; ++i) {
      for (std::size_t j = i; j > 0 && items[j].key < items[j - 1].key; --j) std::swap(items[j], items[j - 1]);
    }
    return;
  }
  std::uint64_t varying = 0;
  for (const KeyedIndex& item : items) varying |= item.key ^ items[0].key;
  KeyedIndex* from = items.data();
  for (; varying != 0; std::swap(from, spare)) {
    const int shift = __builtin_ctzll(varying);
    varying &= ~(std::uint64_t{0xff} << shift);
    std::uint32_t next[257] = {};
    for (std::size_t i = 0; i < count; ++i) ++next[((from[i].key >> shift) & 0xff) + 1];
    for (int digit = 0; digit < 256; ++digit) next[digit + 1] += next[digit];
    for (std::size_t i = 0; i < count; ++i) spare[next[(from[i].key >> shift) & 0xff]++] = from[i];
  }
  for (std::size_t i = 0; from != items.data() && i < count; ++i) items[i] = from[i];
}

}  // namespace shardwise::detail

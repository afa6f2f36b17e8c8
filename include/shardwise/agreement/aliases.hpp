// Finds the entries of a list that name the same elements, or only some of them.
#pragma once

#include <cstdint>

#include "../core/overlap.hpp"
#include "tensor_list.hpp"

namespace shardwise::detail {

class Aliases {
 public:
  /// Entries that share only some of their elements go to `problems`.
  void find(const Array<Entry>& entries, Problems& problems) {
    if (sorted_and_disjoint(entries)) return;
    originals_.resize(entries.size());
    KeyedIndex* order = order_.resize(std::size_t{2} * entries.size());
    std::size_t count = 0;
    for (int i = 0; i < entries.size(); ++i) {
      originals_[i] = i;
      if (entries[i].count() > 0) order[count++] = {begin_of(entries[i]), i};
    }
    sort_by_key({order, count}, order + count);
    for (std::size_t first = 0, last = 0; first < count; first = last) {
      std::uintptr_t end = end_of(entries[order[first].index]);
      for (last = first + 1; last < count && order[last].key < end; ++last) {
        end = larger(end, end_of(entries[order[last].index]));
      }
      if (last - first > 1) find_repeats_and_overlaps(entries, {order + first, order + last}, problems);
    }
  }

  void clear() { originals_.clear(); }

  /// The first entry with the same elements as this one.
  [[nodiscard]] int original_of(int index) const { return originals_.empty() ? index : originals_[index]; }

 private:
  static std::uintptr_t begin_of(const Entry& entry) { return reinterpret_cast<std::uintptr_t>(entry.memory.data); }

  static std::uintptr_t end_of(const Entry& entry) {
    if (entry.view != nullptr && entry.view->strided) return entry.footprint().end();
    return begin_of(entry) + entry.count() * size_of(entry.memory.type);
  }

  static bool sorted_and_disjoint(const Array<Entry>& entries) {
    std::uintptr_t end = 0;
    for (const Entry& entry : entries) {
      if (entry.count() == 0) continue;
      if (begin_of(entry) < end) return false;
      end = end_of(entry);
    }
    return true;
  }

  /// Takes entries whose address ranges form a chain, sorted by their first address.
  SHARDWISE_COLD void find_repeats_and_overlaps(const Array<Entry>& entries, std::span<KeyedIndex> chain,
                                                Problems& problems) {
    blocks_.clear();
    for (const KeyedIndex item : chain) {
      const Footprint block = entries[item.index].footprint();
      const int last = blocks_.size() - 1;
      if (last >= 0 && block.begin == blocks_[last].begin && block.strides == blocks_[last].strides &&
          entries[item.index].memory.type == entries[chain[last].index].memory.type) {
        originals_[item.index] = chain[last].index;
      } else {
        chain[last + 1] = item;
        blocks_.push_back(block);
      }
    }
    if (blocks_.size() == 1) return;
    find_overlaps(blocks_, scratch_, [&](int i, int j) {
      problems.add({entries[chain[smaller(i, j)].index].label(), " and ", entries[chain[larger(i, j)].index].label(),
                    " overlap; tensors must share all of their elements or none"});
    });
  }

  Array<int> originals_;
  Array<KeyedIndex> order_;
  Array<KeyedIndex> scratch_;
  Array<Footprint> blocks_;
};

}  // namespace shardwise::detail

// Tells exactly whether strided blocks of memory share a byte.
#pragma once

#include <cstdint>
#include <span>

#include "array.hpp"
#include "function_ref.hpp"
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

/// Finds the blocks that share a byte with another. It divides them into groups that cannot meet, by address and by
/// column in turn, which separates the usual slices of a matrix in linear time. The rest are compared run by run.
class OverlapSearch {
 public:
  /// Gets the indices of two blocks that overlap. No block comes second twice.
  using Report = FunctionRef<void(int first, int second)>;

  OverlapSearch(std::span<const Footprint> blocks, Report report) : blocks_(blocks), report_(report) {}

  SHARDWISE_COLD void run(Array<KeyedIndex>& scratch) {
    const std::size_t count = blocks_.size();
    KeyedIndex* items = scratch.resize(2 * count);
    spare_ = items + count;
    for (std::size_t i = 0; i < count; ++i) items[i].index = static_cast<int>(i);
    divide({items, count}, 0);
  }

 private:
  static constexpr int most_divisions = 6;

  /// The longest row that divides all strides, so that each block keeps to the same columns in every row. 0 if none.
  [[nodiscard]] std::uint64_t common_row(std::span<const KeyedIndex> items) const {
    std::uint64_t row = 0;
    for (const KeyedIndex& item : items) {
      const Footprint& block = blocks_[item.index];
      for (int dim = 0; dim < block.strides.dims; ++dim) {
        if (block.strides.stride[dim] == 1) continue;
        for (std::uint64_t other = block.strides.stride[dim] * block.element_size; other != 0;) {
          row = std::exchange(other, row % other);
        }
      }
    }
    return row;
  }

  SHARDWISE_COLD void divide(std::span<KeyedIndex> items, int depth) {
    if (items.size() < 2) return;
    if (depth == most_divisions) return walk(items);
    const std::uint64_t row = depth % 2 == 0 ? 0 : common_row(items);
    const auto end_of = [&](const KeyedIndex& item) {
      return row != 0 ? item.key + blocks_[item.index].run_bytes() : blocks_[item.index].end();
    };
    std::uint64_t end = 0;
    for (KeyedIndex& item : items) {
      item.key = row != 0 ? blocks_[item.index].begin % row : blocks_[item.index].begin;
      end = larger<std::uint64_t>(end, end_of(item));
    }
    sort_by_key(items, spare_);
    if (row != 0 && end > row + items[0].key) {
      // A run passes the end of its row, so the first columns that it meets move behind the last.
      std::size_t moved = 0;
      for (end -= row; moved < items.size() && items[moved].key < end; items[moved++].key += row) {
        end = larger<std::uint64_t>(end, end_of(items[moved]));
      }
      if (moved == items.size()) return divide(items, depth + 1);
      sort_by_key(items, spare_);
    }
    for (std::size_t first = 0, last = 0; first < items.size(); first = last) {
      end = end_of(items[first]);
      for (last = first + 1; last < items.size() && items[last].key < end; ++last) {
        end = larger<std::uint64_t>(end, end_of(items[last]));
      }
      divide(items.subspan(first, last - first), depth + 1);
    }
  }

  /// Visits all runs in the order of their addresses, through a heap of each block's next one.
  SHARDWISE_COLD void walk(std::span<KeyedIndex> heap) {
    for (KeyedIndex& item : heap) item.key = blocks_[item.index].begin;
    sort_by_key(heap, spare_);
    for (const KeyedIndex& item : heap) spare_[item.index].key = 0;  // how many of its elements have been visited
    KeyedIndex previous{0, 0};                                       // the last run's end, and its block
    while (heap.size() > 1 || (heap.size() == 1 && heap[0].key < previous.key)) {
      const Footprint& block = blocks_[heap[0].index];
      const auto visited = static_cast<std::int64_t>(spare_[heap[0].index].key += block.strides.run());
      const bool overlaps = heap[0].key < previous.key;
      if (overlaps) report_(previous.index, heap[0].index);
      if (!overlaps) previous = {heap[0].key + block.run_bytes(), heap[0].index};
      if (overlaps || visited >= block.count) {
        heap[0] = heap.back();
        heap = heap.first(heap.size() - 1);
      } else {
        heap[0].key = block.address_of(visited);
      }
      for (std::size_t at = 0, child = 1; child < heap.size(); at = child, child = 2 * at + 1) {
        if (child + 1 < heap.size() && heap[child + 1].key < heap[child].key) ++child;
        if (heap[at].key <= heap[child].key) break;
        std::swap(heap[at], heap[child]);
      }
    }
  }

  std::span<const Footprint> blocks_;
  Report report_;
  KeyedIndex* spare_ = nullptr;
};

/// Calls `report(i, j)` for blocks that share a byte, at least once if any do.
inline void find_overlaps(std::span<const Footprint> blocks, Array<KeyedIndex>& scratch, OverlapSearch::Report report) {
  OverlapSearch(blocks, report).run(scratch);
}

SHARDWISE_COLD inline bool share_bytes(const Footprint& a, const Footprint& b, Array<KeyedIndex>& scratch) {
  if (a.end() <= b.begin || b.end() <= a.begin) return false;
  const Footprint pair[] = {a, b};
  bool shared = false;
  find_overlaps(pair, scratch, [&](int /*first*/, int /*second*/) { shared = true; });
  return shared;
}

}  // namespace shardwise::detail

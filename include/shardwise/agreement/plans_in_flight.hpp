// Refuses a call on memory that a plan is still moving.
#pragma once

#include <cstdint>

#include "../comm/mesh_state.hpp"
#include "tensor_list.hpp"

namespace shardwise::detail {

/// One plan's sources and targets, sorted by address.
class PlanMemory {
 public:
  /// Plans with the same value run one after the other, so they may share memory.
  const void* sequence = nullptr;

  void set(const Array<Entry>& entries) {
    Array<KeyedIndex> order;
    for (int i = 0; i < entries.size(); ++i) {
      if (entries[i].count() > 0) order.push_back({entries[i].footprint().begin, i});
    }
    order.reserve(std::size_t{2} * order.size());
    sort_by_key({order.begin(), order.end()}, order.end());
    std::uintptr_t end = 0;
    for (const KeyedIndex& item : order) {
      end = larger(end, entries[item.index].footprint().end());
      entries_.push_back(entries[item.index]);
      ends_.push_back(end);
    }
  }

  [[nodiscard]] const Array<Entry>& entries() const { return entries_; }

  /// Whether using `other` now would race with the plan. Both may read the same elements.
  [[nodiscard]] bool conflicts_with(const Entry& other, bool is_written) const {
    if (other.count() == 0) return false;
    const Footprint block = other.footprint();
    int first = 0;
    for (int last = ends_.size(); first < last;) {
      const int middle = (first + last) / 2;
      ends_[middle] <= block.begin ? first = middle + 1 : last = middle;
    }
    Array<KeyedIndex> spare;
    for (int i = first; i < entries_.size() && entries_[i].footprint().begin < block.end(); ++i) {
      if ((is_written || entries_[i].position.is_overwritten) && share_bytes(entries_[i].footprint(), block, spare))
        return true;
    }
    return false;
  }

 private:
  Array<Entry> entries_;
  Array<std::uintptr_t> ends_;  // the highest end among the entries so far
};

/// The plans of a mesh and its submeshes that have been started and not yet waited for.
class PlansInFlight {
 public:
  static PlansInFlight& of(MeshState& mesh) { return mesh.root().scratch.get<PlansInFlight>(); }

  void add(const PlanMemory& plan) { plans_.push_back(&plan); }

  void remove(const PlanMemory& plan) {
    int index = 0;
    while (plans_[index] != &plan) ++index;
    plans_[index] = plans_.back();
    plans_.resize(plans_.size() - 1);
  }

  /// Reports the entries that race with a plan outside `sequence`. If `all_written`, the call changes them all.
  void check(std::span<const Entry> entries, bool all_written, Problems& problems,
             const void* sequence = nullptr) const {
    for (const PlanMemory* plan : plans_) {
      for (std::size_t i = 0; plan->sequence != sequence && i < entries.size(); ++i) {
        if (plan->conflicts_with(entries[i], all_written || entries[i].position.is_overwritten))
          problems.add(
              {entries[i].label(),
               " is still being moved by a plan or a prefetch; first call its wait(), or gather or drop_prefetches"});
      }
    }
  }

  void check(const ViewData& view, bool is_written, Problems& problems) const {
    const Entry entry{view.memory, &view, {.is_gradient = false}};
    check({&entry, 1}, is_written, problems);
  }

 private:
  Array<const PlanMemory*> plans_;
};

}  // namespace shardwise::detail

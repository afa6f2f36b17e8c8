// The tensors of one call, as they were passed, without their types.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "../core/array.hpp"
#include "../core/overlap.hpp"
#include "../core/sort.hpp"
#include "../core/view_data.hpp"

namespace shardwise::detail {

/// Where a tensor stood in the call, to name it by.
struct Position {
  const char* name = nullptr;  // given to a GradSet
  int argument = 0;
  int item = -1;  // within a list
  bool is_gradient = true;
  bool is_overwritten = false;  // so what it holds does not matter

  bool operator==(const Position&) const = default;
};

struct Entry {
  Memory memory;
  const ViewData* view = nullptr;  // null for a plain buffer
  Position position;
  bool from_callable = false;        // by a callable, so it may be missing on some ranks
  bool was_empty_container = false;  // a container that was empty when its address was taken
  bool is_premeasured = false;       // a data-parallel step sums its squares as it forms its elements

  [[nodiscard]] std::int64_t count() const { return view != nullptr ? view->count : memory.size; }

  /// Whether all that the checks read of it is in the entry itself, and so can be compared with an earlier one.
  [[nodiscard]] bool is_self_contained() const {
    return view == nullptr && position.name == nullptr && !memory.on_cuda;
  }

  bool operator==(const Entry&) const = default;

  /// In row-major order.
  [[nodiscard]] Strides strides() const {
    if (view != nullptr && view->strided) return view->local;
    return {.dims = 1, .extent = {count()}, .stride = {1}};
  }

  [[nodiscard, gnu::noinline]] Footprint footprint() const {
    return {reinterpret_cast<std::uintptr_t>(memory.data), size_of(memory.type), count(), strides().in_memory_order()};
  }

  [[nodiscard]] SHARDWISE_COLD std::string label() const {
    const bool named = view != nullptr && !view->name.empty();
    std::string out = position.name != nullptr ? text({"\"", position.name, "\""})
                      : named ? text({"\"", view->name, "\""})
                              : text({position.is_gradient ? "gradient " : "tensor ", position.argument});
    if (position.item >= 0 && (position.name != nullptr || !named)) append(out, {"[", position.item, "]"});
    if (view != nullptr) return text({out, " (", view->description(), ")"});
    return text({out, " (plain ", name_of(memory.type), "[", memory.size, "])"});
  }
};

inline constexpr int max_tensors = 1 << 24;

class TensorList {
 public:
  Array<Entry> entries;

  /// Whether an entry's owner has gone since it was added.
  [[nodiscard]] bool any_expired() const {
    bool any = false;
    for (int i = 0; watches_owners_ && i < entries.size(); ++i)
      any |= entries[i].view != nullptr && entries[i].view->owner.expired();
    return any;
  }

  /// Whether it holds only plain host buffers, and the very ones that it held before `clear`.
  [[nodiscard]] bool is_unchanged() const { return matched_ == earlier_size_ && matched_ == entries.size(); }

  void clear() {
    earlier_size_ = entries.size();
    matched_ = 0;
    watches_owners_ = false;
    entries.clear();
    kept_in_use_ = 0;
  }

  /// Makes room for a list that is about to be added.
  void expect(std::size_t more) {
    if (more > static_cast<std::size_t>(max_tensors - entries.size())) refuse_length();
    if (entries.size() + more > static_cast<std::size_t>(earlier_size_)) earlier_size_ = -1;
    entries.reserve(entries.size() + more);
  }

  [[gnu::always_inline]] void add(const Entry& entry) {
    // The earlier entries are still in the array's memory.
    if (entries.size() < earlier_size_ && entry.is_self_contained() && entries.data()[entries.size()] == entry) {
      ++matched_;
      entries.resize(entries.size() + 1);
      return;
    }
    if (entries.size() == max_tensors) refuse_length();
    entries.push_back(entry);
    watches_owners_ |= entry.view != nullptr && entry.view->owner.watches();
  }

  void add_all_of(const TensorList& other, int first = 0) {
    expect(other.entries.size() - first);
    for (int i = first; i < other.entries.size(); ++i) entries.push_back(other.entries[i]);
    watches_owners_ |= other.watches_owners_;
  }

  /// A copy that lives until `clear`, for a view that would not. Later rounds reuse the memory.
  SHARDWISE_COLD const ViewData* keep(const ViewData& view) {
    if (kept_in_use_ == kept_.size()) {
      kept_.push_back(std::make_unique<ViewData>(view));
    } else {
      *kept_[kept_in_use_] = view;
    }
    return kept_[kept_in_use_++].get();
  }

 private:
  [[noreturn]] static void refuse_length() { fail({"one call takes at most ", max_tensors, " tensors"}); }

  std::vector<std::unique_ptr<ViewData>> kept_;
  std::size_t kept_in_use_ = 0;
  bool watches_owners_ = false;
  int earlier_size_ = -1;  // -1 if the entries from before `clear` may be lost
  int matched_ = 0;
};

}  // namespace shardwise::detail

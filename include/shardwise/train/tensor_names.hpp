// Finds each gradient of a call in one sorted list of names that all ranks share, whichever tensors they hold.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../norm/grad_table.hpp"
#include "state_value.hpp"

namespace shardwise::detail {

/// Ascending, with no repeats.
using SortedNames = std::vector<std::string>;

/// Returns -1 if the name is not there.
inline int index_of_name(const SortedNames& names, std::string_view name) {
  const auto found = std::lower_bound(names.begin(), names.end(), name);
  return found != names.end() && *found == name ? static_cast<int>(found - names.begin()) : -1;
}

/// Appends a name, and then a few numbers that belong to it.
template <class Numbers>
void append_named(std::string& bytes, std::string_view name, const Numbers& numbers) {
  const std::uint64_t length = name.size();
  bytes.append(bytes_of(&length, 1)).append(name).append(bytes_of(&numbers, 1));
}

/// Removes from `bytes` what `append_named` wrote. Returns false if they are too short for that.
template <class Numbers>
bool take_named(std::string_view& bytes, std::string_view& name, Numbers& numbers) {
  std::uint64_t length = 0;
  if (bytes.size() < sizeof length + sizeof numbers) return false;
  fill_from(bytes.substr(0, sizeof length), &length);
  if (length > bytes.size() - sizeof length - sizeof numbers) return false;
  name = bytes.substr(sizeof length, length);
  fill_from(bytes.substr(sizeof length + length, sizeof numbers), &numbers);
  bytes.remove_prefix(sizeof length + length + sizeof numbers);
  return true;
}

class TensorNames {
 public:
  /// For each entry of the table, its place among the names. It may be -1 for an entry that is empty on this rank.
  Array<int> places;

  /// Adds a problem for each entry that has no name of its own. A list that was added to a set as one shares its name.
  void check(const GradTable& table, Problems& problems) {
    order_.clear();
    for (int i = 0; i < table.states.size(); ++i) {
      const Entry& entry = table.list.entries[i];
      if (name_of(entry).empty()) {
        problems.add({entry.label(), " has no name, by which AdaGC keeps its state; use a GradSet, or set .name"});
      } else if (table.original_of(i) == i && entry.count() > 0) {
        order_.push_back({hash_of_text(name_of(entry)), i});
      }
    }
    order_.reserve(std::size_t{2} * order_.size());
    sort_by_key({order_.begin(), order_.end()}, order_.end());
    for (int i = 1; i < order_.size(); ++i) {
      const Entry& a = table.list.entries[order_[i - 1].index];
      const Entry& b = table.list.entries[order_[i].index];
      const bool is_one_list = a.position.name != nullptr && a.position.name == b.position.name;
      if (!is_one_list && name_of(a) == name_of(b))
        problems.add(
            {"\"", name_of(a), "\" names two different tensors, but AdaGC keeps its state by name; rename one"});
    }
  }

  /// Fills `places`. Returns false if the ranks must first call `exchange`.
  bool find(const GradTable& table, const SortedNames& names) {
    bool complete = hash_of_ties(table) == ties_hash_;
    places.resize(table.states.size());
    for (int i = 0; i < places.size(); ++i) {
      const int original = table.original_of(i);
      const auto tie = is_tied(table, original) ? ties_.find(tie_key(table, original)) : ties_.end();
      places[i] = index_of_name(names, tie != ties_.end() ? tie->second.name : name_of(table.list.entries[original]));
      complete &= places[i] >= 0 || table.list.entries[i].count() == 0;
    }
    return complete;
  }

  /// Collective. Returns the known names together with all ranks' new ones. Stages may have their own names for a tied
  /// tensor, and then all take the first stage's, as a checkpoint does.
  SHARDWISE_COLD SortedNames exchange(const GradTable& table, Channel* channel, SortedNames names) {
    std::string mine;
    for (int i = 0; i < table.states.size(); ++i) {
      const Entry& entry = table.list.entries[i];
      if (table.original_of(i) != i || entry.count() == 0) continue;
      if (is_tied(table, i)) {
        append_named(mine, name_of(entry), Holder{tie_key(table, i), entry.view->grid.stage});
      } else if (places[i] < 0) {
        append_named(mine, name_of(entry), Holder{});
      }
    }
    std::string all = channel != nullptr ? std::string() : mine;
    if (channel != nullptr)
      share_different_texts(*channel, mine, channel->size(), [&](const std::string& message) { all += message; });
    ties_.clear();
    std::string_view name;
    Holder holder;
    for (std::string_view rest = all; take_named(rest, name, holder);) {
      if (holder.stage < 0) {
        names.emplace_back(name);
      } else if (Tie& tie = ties_[holder.tie_key]; holder.stage < tie.stage) {
        tie = {holder.stage, std::string(name)};
      }
    }
    ties_hash_ = hash_of_ties(table);
    for (const auto& [key, tie] : ties_) names.push_back(tie.name);
    std::sort(names.begin(), names.end());
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

 private:
  struct Holder {
    std::uint64_t tie_key = 0;
    std::int64_t stage = -1;  // -1 for a tensor that is not tied
  };

  struct Tie {
    std::int64_t stage = INT64_MAX;
    std::string name;
  };

  static std::string_view name_of(const Entry& entry) {
    if (entry.position.name != nullptr) return entry.position.name;
    return entry.view != nullptr ? std::string_view(entry.view->name) : std::string_view();
  }

  static bool is_tied(const GradTable& table, int index) {
    const ViewData* view = table.list.entries[index].view;
    return view != nullptr && view->is_tied() && table.states[index].list_position.sharing >= 0;
  }

  /// It is the same on all stages, since they list their tied tensors in one order.
  static std::uint64_t tie_key(const GradTable& table, int index) {
    const ListPosition position = table.states[index].list_position;
    return hash_of(table.sharings.listing_of(position).ranks.id(), position.ordinal);
  }

  static std::uint64_t hash_of_ties(const GradTable& table) {
    std::uint64_t hash = 0;
    for (int i = 0; i < table.states.size(); ++i) {
      const Entry& entry = table.list.entries[i];
      if (is_tied(table, i)) hash = hash_of(hash, tie_key(table, i), hash_of_text(name_of(entry)), entry.count());
    }
    return hash;
  }

  Array<KeyedIndex> order_;
  std::map<std::uint64_t, Tie> ties_;
  std::uint64_t ties_hash_ = 0;  // of this rank's tied entries, when `ties_` was filled
};

}  // namespace shardwise::detail

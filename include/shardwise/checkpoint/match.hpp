// Pairs the items of a load with a checkpoint's tensors, and finds what is missing, extra or misshapen.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "catalogue.hpp"
#include "stored.hpp"

namespace shardwise::detail {

struct Match {
  Item* item;
  const StoredTensor* stored;
};

class Matcher {
 public:
  std::vector<Match> matches;  // in the order of the items
  /// Stored tensors that the state has as one, and which must therefore be equal. All ranks have the same list.
  std::vector<std::pair<std::string, std::string>> equal_pairs;
  LoadResult result;

  /// Collective. All ranks throw together.
  Matcher(Participants& ranks, const Grid& grid, ItemList& list, const StoredCheckpoint& checkpoint, const Path& path,
          const CheckpointLoadOptions& options)
      : checkpoint_(checkpoint), options_(options) {
    Problems& problems = ranks.problems;
    list.match_ties(ranks, grid);
    name_counters(list);
    const Catalogue catalogue(ranks, list.items, ItemList::Use::load);
    catalogue.check(problems);
    find_sources(catalogue);
    for (const auto& [name, tensor] : checkpoint.tensors) {
      if (catalogue.names.contains(std::string(name))) continue;
      result.extra.emplace_back(name);
      if (!options.ignore_extra)
        problems.add({tensor.path(), " has ", quoted_text(name),
                      ", which the state lacks; rename it, or pass {.ignore_extra = true}"});
    }
    // A long list of one kind must not hide the other, since together they show what to rename.
    Problems others;
    for (const std::string& name : result.missing) {
      if (!options.keep_missing)
        others.add({path.native(), " lacks ", quoted_text(name), "; rename it, or pass {.keep_missing = true}"});
    }
    for (Item& item : list.items) {
      const StoredTensor* stored = catalogue.names.contains(item.name) ? source_of(item.name, catalogue) : nullptr;
      // An old count with new state would spoil the bias correction.
      const auto is_missing = [&](const std::string& name) { return source_of(name, catalogue) == nullptr; };
      if (stored == nullptr || std::ranges::any_of(item.state, is_missing)) continue;
      check(item, *stored, others);
      item.stored_type = stored->type;
      matches.push_back({&item, stored});
    }
    problems = combined(problems, others);
    ranks.agree();
  }

 private:
  static Problems combined(const Problems& first, const Problems& second) {
    Problems both;
    both.add_all_of(first);
    both.add_all_of(second);
    return both;
  }

  /// A counter is loaded from under its parameters' names if the checkpoint has any of those, and else from its own.
  void name_counters(ItemList& list) const {
    const auto is_stored = [&](const std::string& name) { return checkpoint_.find(name) != nullptr; };
    list.expand_counters([&](const Item& /*item*/, const std::string& name) { return is_stored(name); });
    const auto has_own_count = [&](const Item& item) {
      return !item.older_name.empty() && (is_stored(item.name) || is_stored(item.same_as));
    };
    const auto has_older_count = [&](const Item& item) {
      return !item.older_name.empty() && is_stored(item.older_name) &&
             std::ranges::any_of(item.parameters, is_stored) && std::ranges::all_of(item.state, is_stored);
    };
    if (std::ranges::any_of(list.items, has_own_count) || std::ranges::none_of(list.items, has_older_count)) return;
    // This is state of version 1.
    std::erase_if(list.items, [&](const Item& item) {
      return item.counter() != nullptr && item.counter()->in_version_1 == Counter::InVersion1::missing &&
             !is_stored(item.name);
    });
    for (Item& item : list.items) {
      if (!has_older_count(item)) continue;
      item.name = item.older_name;
      item.same_as.clear();
    }
  }

  /// Picks one stored tensor for each that has several names.
  void find_sources(const Catalogue& catalogue) {
    for (const auto& [name, listed] : catalogue.names) {
      const std::string first = catalogue.first_name_of(name);
      if (first == name || checkpoint_.find(name) == nullptr) continue;
      const std::string& source =
          checkpoint_.find(first) != nullptr ? first : stand_ins_.try_emplace(first, name).first->second;
      if (source != name) equal_pairs.emplace_back(source, name);
    }
    for (const auto& [name, listed] : catalogue.names) {
      if (source_of(name, catalogue) == nullptr) result.missing.push_back(name);
    }
  }

  [[nodiscard]] const StoredTensor* source_of(const std::string& name, const Catalogue& catalogue) const {
    const std::string first = catalogue.first_name_of(name);
    const auto stand_in = stand_ins_.find(first);
    return checkpoint_.find(stand_in != stand_ins_.end() ? stand_in->second : first);
  }

  /// Whether merging neighbouring dimensions of `fine` gives `coarse`. They have as many elements.
  static bool merges_into(const Extents& fine, const Extents& coarse) {
    std::size_t used = 0;
    for (const std::int64_t extent : coarse) {
      std::int64_t product = 1;
      while (used < fine.size() && product != extent) product *= fine[used++];
      if (product != extent) return false;
    }
    return fine.size() > coarse.size();
  }

  static bool has_shape_of(const Item& item, const StoredTensor& stored) {
    if (item.value != nullptr)
      return stored.shape.size() <= 1 && stored.count() <= most_value_bytes / item.type->bytes();
    return item.shape == stored.shape ||
           (product_of(item.shape) == stored.count() &&
            (merges_into(item.shape, stored.shape) || merges_into(stored.shape, item.shape)));
  }

  void check(const Item& item, const StoredTensor& stored, Problems& problems) const {
    const auto refuse = [&](const char* advice) {
      problems.add({stored.path(), " has ", quoted_text(item.name), " as ", stored.type->name,
                    MessagePart(stored.shape), ", but the state has it as ", item.type->name, MessagePart(item.shape),
                    advice});
    };
    const bool can_cast = item.tensor != nullptr && item.counter() == nullptr && stored.type->dtype.has_value();
    if (!has_shape_of(item, stored)) return refuse("");
    if (item.type != stored.type && !(can_cast && options_.cast))
      refuse(can_cast ? "; pass {.cast = true} to convert it" : "");
  }

  const StoredCheckpoint& checkpoint_;
  const CheckpointLoadOptions& options_;
  std::map<std::string, std::string> stand_ins_;  // by a first name that is not stored, another name that is
};

}  // namespace shardwise::detail

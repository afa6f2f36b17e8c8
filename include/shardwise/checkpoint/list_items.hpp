// Turns the state dicts of a save or a load into items, and finds those that are one tensor under two names.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "../agreement/collective_call.hpp"
#include "item.hpp"
#include "options.hpp"
#include "participants.hpp"

namespace shardwise::detail {

/// The most bytes of one small value.
inline constexpr std::int64_t most_value_bytes = std::int64_t{16} << 20;

class ItemList {
 public:
  /// Dict by dict, sorted by their names in the dict.
  std::vector<Item> items;

  enum class Use : std::uint8_t { save, load };

  /// Lists the entries for a call's `prepare`, checks them, and brings them up to date.
  void add(CollectiveCall& call, const StateDicts& dicts, const Rename& rename, Use use) {
    const auto renamed = [&](const std::string& name) { return rename ? rename(name) : name; };
    std::size_t entries = 0;
    for (const StateDict* dict : dicts) entries += dict->size() + values_of(*dict).size();
    items.reserve(entries);
    std::size_t first_order = 0;
    for (const StateDict* dict : dicts) {
      for (const auto& [name, entry] : *dict) {
        const StateData& tensor = data_of(entry);
        Item item{.name = renamed(name), .tensor = &tensor};
        if ((item.name.empty() && rename) || is_elsewhere(tensor.view)) continue;
        if (tensor.counter) name_parameters(item, *dict, renamed);
        added_order_.emplace_back(first_order + tensor.order, items.size());
        items.push_back(std::move(item));
      }
      first_order += std::size_t{1} << 40;
      for (const auto& [name, value] : values_of(*dict)) {
        items.push_back({.name = renamed(name), .value = &value});
        if (items.back().name.empty() && rename) items.pop_back();
      }
    }
    std::ranges::sort(added_order_);
    check(call, use);
    if (!call.sound()) return;
    call.state.await_cuda();  // offloaded tensors may be on their way
    for (Item& item : items) item.tensor != nullptr ? describe_tensor(item) : describe_value(item, call.problems());
    find_repeats(use, call);
  }

  /// Collective. Stages may have their own names for a tied tensor. Equal names are matched first, and the others in
  /// the order in which they were added.
  void match_ties(Participants& ranks, const Grid& grid) {
    if (grid.stages == 1) return;
    std::string mine;
    for (const auto& [order, index] : added_order_) {
      const Item& item = items[index];
      if (item.tensor->tie == StageSet{} || item.is_repeat || is_part_of_ragged(item)) continue;
      pack_into(mine, item.tensor->tie);
      pack_into(mine, item.name);
    }
    // The ranks of a stage have agreed on their lists, so one of them speaks for it.
    const Array<int> stages = ranks.channel.all_gather(grid.stage);
    std::string message;
    if (std::ranges::find(stages, grid.stage) - stages.begin() == ranks.rank()) {
      pack_into(message, grid.stage);
      pack_into(message, mine);
    }
    message = ranks.concatenate(message);
    std::map<int, std::string> lists;
    for (std::string_view rest = message; !rest.empty();) {
      const int stage = unpack_from<int>(rest);
      lists[stage] = unpack_from<std::string>(rest);
    }
    apply_ties(partners_of(lists, grid.stage));
  }

  /// Replaces a counter's shared name, such as "step", by one for each parameter, such as "w.adamw.optimizer.step". It
  /// uses only the names that `is_wanted` accepts, and leaves the counter as it is if there are none.
  void expand_counters(FunctionRef<bool(const Item&, const std::string& own_name)> is_wanted) {
    const std::size_t count = items.size();
    for (std::size_t i = 0; i < count; ++i) {
      std::vector<std::string> names;
      for (const std::string& parameter : items[i].parameters) {
        std::string name = parameter + items[i].counter()->suffix;
        if (is_wanted(items[i], name)) names.push_back(std::move(name));
      }
      if (names.empty()) continue;
      items[i].parameters = {};
      items[i].name = names[0];
      items[i].same_as.clear();
      for (std::size_t k = 1; k < names.size(); ++k) {
        Item copy = items[i];
        copy.name = names[k];
        copy.is_repeat = true;
        items.push_back(std::move(copy));
      }
    }
  }

  static bool is_part_of_ragged(const Item& item) {
    return item.tensor != nullptr && item.tensor->view.ragged != 0 && item.tensor->view.slice.total < 0;
  }

 private:
  using Partners = std::map<std::string, std::string>;

  static void name_parameters(Item& item, const StateDict& dict, FunctionRef<std::string(const std::string&)> renamed) {
    const std::string& prefix = item.tensor->prefix;
    // `renamed` is given only names that the dict has.
    const auto name_of = [&](const std::string& name) {
      return dict.find(name) != nullptr ? renamed(name) : std::string();
    };
    for (const std::string& parameter : *item.counter()->parameters) {
      if (std::string name = name_of(prefix + parameter); !name.empty()) item.parameters.push_back(std::move(name));
    }
    for (const std::string& state : item.counter()->state) {
      if (std::string name = name_of(prefix + state); !name.empty()) item.state.push_back(std::move(name));
    }
    if (item.counter()->in_version_1 == Counter::InVersion1::takes_step) item.older_name = name_of(prefix + "step");
  }

  /// Counters and small values may be one rank's own, so ranks need not list the same ones.
  void check(CollectiveCall& call, Use use) const {
    std::uint64_t names = 0;
    int argument = 0;
    for (const Item& item : items) {
      const bool is_const =
          item.tensor != nullptr ? !item.tensor->writable || item.tensor->view.memory.read_only : !item.value->set;
      if (use == Use::load && is_const)
        call.problems().add({quoted_text(item.name), " is const, so it cannot be loaded into"});
      if (item.tensor == nullptr) continue;
      const ViewData& view = item.tensor->view;
      if (item.counter() != nullptr) {
        if (view.owner.expired()) call.problems().add({quoted_text(view.name), " ", owner_is_gone});
        continue;
      }
      if (use == Use::load && item.tensor->before_load) item.tensor->before_load();
      use == Use::load ? call.add_target(view, argument++) : call.add(view, argument++);
      if (view.ragged == 0) names = mix(names, hash_of_text(item.name));
    }
    call.share("names from rename", names, 0, call.grid);
    call.check(use == Use::load);
  }

  static void describe_tensor(Item& item) {
    const ViewData& view = item.tensor->view;
    if (item.tensor->before_use) item.tensor->before_use();
    item.type = item.stored_type = stored_type_of(view.memory.type);
    item.shape.assign(view.global_shape().begin(), view.global_shape().end());
    Box box = box_of(view.local_shape(), view.offset);
    if (view.slice.total >= 0) {
      item.shape[0] = view.slice.total;
      box.offset[0] += view.slice.offset;
    }
    item.place(box);
    if (!view.strided && !view.memory.on_cuda) item.dense = static_cast<std::byte*>(view.memory.data);
  }

  static void describe_value(Item& item, Problems& problems) {
    item.value_bytes = std::make_shared<std::string>(item.value->get());
    if (std::ssize(*item.value_bytes) > most_value_bytes)
      problems.add({quoted_text(item.name), " has more than the ", most_value_bytes, " bytes of a small value"});
    item.type = item.stored_type = find_stored_type(item.value->type);
    if (!item.value->is_scalar) item.shape = {std::ssize(*item.value_bytes) / item.type->bytes()};
    item.place(box_of(item.shape));
    item.dense = reinterpret_cast<std::byte*>(item.value_bytes->data());
  }

  /// Parameters of one group show one seed. Each stores it, since another layout may put them on different stages.
  void find_repeats(Use use, CollectiveCall& call) {
    std::unordered_map<const void*, const Item*> first_at;
    for (const auto& [order, index] : added_order_) {
      Item& item = items[index];
      const ViewData& view = item.tensor->view;
      if (view.count == 0 || (use == Use::save && item.counter() != nullptr)) continue;
      const Item& first = *first_at.emplace(view.memory.data, &item).first->second;
      if (&first == &item) continue;
      item.is_repeat = first.type == item.type && first.shape == item.shape && first.block == item.block &&
                       first.tensor->view.local == view.local;
      if (item.is_repeat && first.name != item.name) item.same_as = first.name;
      if (!item.is_repeat && use == Use::load)
        call.problems().add({quoted_text(first.name), " and ", quoted_text(item.name),
                             " are different views of the same memory; load only one of them"});
    }
  }

  /// Maps this stage's names to those of the first stage of each tie, where the two differ.
  static Partners partners_of(const std::map<int, std::string>& lists, int own_stage) {
    const auto names_of = [](std::string_view list, const StageSet& tie) {
      std::vector<std::string> names;
      while (!list.empty()) {
        const bool is_wanted = unpack_from<StageSet>(list) == tie;
        if (auto name = unpack_from<std::string>(list); is_wanted) names.push_back(std::move(name));
      }
      return names;
    };
    Partners partners;
    std::vector<StageSet> ties;
    for (std::string_view rest = lists.at(own_stage); !rest.empty(); unpack_from<std::string>(rest)) {
      const auto tie = unpack_from<StageSet>(rest);
      if (std::ranges::count(ties, tie) > 0) continue;
      ties.push_back(tie);
      const auto first = std::ranges::find_if(lists, [&](const auto& list) { return tie.contains(list.first); });
      const std::vector<std::string> all_mine = names_of(lists.at(own_stage), tie);
      std::vector<std::string> mine = all_mine;
      std::vector<std::string> theirs = names_of(first->second, tie);
      std::erase_if(mine, [&](const std::string& name) { return std::ranges::count(theirs, name) > 0; });
      std::erase_if(theirs, [&](const std::string& name) { return std::ranges::count(all_mine, name) > 0; });
      for (std::size_t i = 0; mine.size() == theirs.size() && i < mine.size(); ++i) partners[mine[i]] = theirs[i];
    }
    return partners;
  }

  void apply_ties(const Partners& partners) {
    for (Item& item : items) {
      if (partners.contains(item.name) && item.same_as.empty()) item.same_as = partners.at(item.name);
      for (std::vector<std::string>* names : {&item.parameters, &item.state}) {
        for (std::string& name : *names) {
          if (partners.contains(name)) name = partners.at(name);
        }
      }
    }
  }

  std::vector<std::pair<std::size_t, std::size_t>> added_order_;  // of the tensors: a key, and an index in `items`
};

}  // namespace shardwise::detail

// Statistics of each gradient, found in the norm's own pass.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../norm/grad_norm.hpp"
#include "piece_sums.hpp"

namespace shardwise {

/// The statistics of one whole tensor over the ranks of its stage, before clipping and without the loss scale.
struct TensorStats {
  /// A `GradSet`'s name for it, a view's own, or its place among the arguments.
  std::string name;
  /// The 2-norm, within 1e-12.
  double norm = 0;
  /// The largest absolute value of an element.
  double max_magnitude = 0;
  /// How many elements are zero.
  std::int64_t zeros = 0;
  /// False if any copy has an element that is NaN or infinite.
  bool finite = true;
};

/// Receives the `TensorStats` of each gradient in a norm, a clip or a step. Pass its address as
/// `NormOptions::statistics`. There is one entry for each argument, or each `add` to a set, so a list that is passed or
/// added as one gives a group's statistics. Entries with no tensors on a rank are left out there, and the ranks of a
/// stage must end up with the same names. It takes further small collectives.
class GradStats final : public GradStatsBase {
 public:
  /// Returns the latest call's entries, in the order of its arguments.
  [[nodiscard]] std::span<const TensorStats> tensors() const { return tensors_; }

  /// Returns the entry of this name. Throws `Error` if there is none.
  [[nodiscard]] const TensorStats& operator[](std::string_view name) const {
    const auto found =
        std::ranges::lower_bound(by_name_, name, {}, [this](int i) { return std::string_view(tensors_[i].name); });
    if (found != by_name_.end() && tensors_[*found].name == name) return tensors_[*found];
    detail::fail({"there are no statistics for \"", name, "\""});
  }

  friend const detail::PieceSums& piece_sums_of(const GradStats& stats) { return stats.pieces_; }

 private:
  using TensorSums = detail::TensorSums;

  /// An entry of the table that counts towards a group.
  struct Member {
    int entry;
    int group;
    bool is_first_in_stage;
  };

  detail::Measurement measure(const detail::NormContext& context, const detail::MeasureTask& plain) override {
    detail::MeasureTask task = plain;
    task.tensor_sums = true;
    detail::StatisticsTable kernels;
    for (int type = 0; type < detail::dtype_count; ++type) {
      kernels[type] = detail::with_number(static_cast<DType>(type), [](auto number) {
        return &SHARDWISE_DISPATCH(statistics_kernels<decltype(number)>);
      });
    }
    return pieces_.measure(context.table, task, kernels);
  }

  void after_agreement(const detail::NormContext& context) override {
    if (table_version_ != context.table.version) list_groups(context.table);
    add_up_groups(context.table);
    if (context.channel != nullptr) {
      require_same_names(context, names_);
      fold_groups(context.mesh->within_stage ? *context.mesh->within_stage : *context.channel);
    }
    const auto loss_scale = detail::Wide::of(context.call.options.loss_scale);
    const bool is_unscaled = context.call.options.loss_scale == 1;
    const auto unscaled = [&](detail::Wide value) { return detail::bit_cast<double>(double_bits(value / loss_scale)); };
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const TensorSums& tensor_sums = groups_[i];
      TensorStats& stats = tensors_[i];
      stats.finite = tensor_sums.peak < detail::infinity_bits;
      stats.zeros = tensor_sums.zeros;
      stats.norm = stats.max_magnitude = detail::bit_cast<double>(tensor_sums.peak);
      if (!stats.finite) continue;
      if (is_unscaled && tensor_sums.squares.unit == 1) {
        stats.norm = __builtin_sqrt(detail::opaque(tensor_sums.squares.high));
      } else {
        stats.norm = unscaled(two_norm(tensor_sums.squares));
        stats.max_magnitude = unscaled(detail::Wide::of(stats.max_magnitude));
      }
    }
  }

  /// Works out the groups, their names and their members, which change only with the table.
  void list_groups(const detail::GradTable& table) {
    members_.clear();
    std::uint64_t names = 0;
    int groups = 0;
    int group_start = 0;
    for (int i = 0; i < table.states.size(); ++i) {
      const detail::Entry& entry = table.list.entries[i];
      if (entry.position.item <= 0) {
        group_start = i;
        names = detail::mix(names, detail::hash_of_text(name_group(groups++, entry)));
      }
      const detail::EntryState& entry_state = table.states[i];
      const int original = table.original_of(i);
      if (entry_state.piece < 0 || (original != i && original >= group_start)) continue;
      const int sharing = entry_state.list_position.sharing;
      members_.push_back({i, groups - 1, sharing < 0 || table.sharings.kinds[sharing].copies.is_first_in_stage()});
    }
    tensors_.resize(groups);
    if (names != names_ || by_name_.size() != tensors_.size()) {
      by_name_.resize(tensors_.size());
      std::iota(by_name_.begin(), by_name_.end(), 0);
      std::ranges::sort(by_name_, {}, [this](int i) { return std::pair(std::string_view(tensors_[i].name), i); });
      names_ = names;
    }
    table_version_ = table.version;
  }

  void add_up_groups(const detail::GradTable& table) {
    groups_.assign(tensors_.size(), {});
    for (const Member& member : members_) {
      const TensorSums& sums = pieces_.of(table.states[member.entry]);
      groups_[member.group].add(
          member.is_first_in_stage ? sums : TensorSums{{}, sums.peak >= detail::infinity_bits ? sums.peak : 0});
    }
  }

  const std::string& name_group(std::size_t group, const detail::Entry& entry) {
    if (tensors_.size() <= group) tensors_.resize(group + 1);
    std::string& name = tensors_[group].name;
    if (entry.position.name != nullptr) return name = entry.position.name;
    return name = entry.view != nullptr && !entry.view->name.empty() ? entry.view->name
                                                                     : std::to_string(entry.position.argument);
  }

  /// Every stage hears of a mismatch in any, so that none goes on to write.
  void require_same_names(const detail::NormContext& context, std::uint64_t names) const {
    struct Check {
      std::uint64_t names;
      std::uint64_t differ;
    } check{names, 0};
    fold(context.mesh->within_stage ? context.mesh->within_stage.get() : context.channel, check,
         [](Check& all, const Check& next) { all.differ |= next.differ | (all.names ^ next.names); });
    if (context.mesh->within_stage)
      fold(context.channel, check, [](Check& all, const Check& next) { all.differ |= next.differ; });
    if (check.differ == 0) return;
    detail::fail_together(
        *context.channel,
        detail::text(
            {context.call.operation,
             ": statistics need the same names on all ranks of a stage; list a tensor that a rank lacks as empty:"}),
        detail::text({"has ", tensors_.size(), " names"}));
  }

  void fold_groups(detail::Channel& channel) {
    for (int first = 0; first < groups_.size(); first += 1024) {
      const int count = detail::smaller(1024, groups_.size() - first);
      const auto add = [count](void* total, const std::byte* bytes) {
        for (int i = 0; i < count; ++i) {
          TensorSums next;
          std::memcpy(&next, bytes + i * sizeof next, sizeof next);
          static_cast<TensorSums*>(total)[i].add(next);
        }
      };
      detail::fold_bytes(channel, &groups_[first], count * sizeof(TensorSums), add);
    }
  }

  std::vector<TensorStats> tensors_;
  std::vector<int> by_name_;  // indices into `tensors_`
  std::uint64_t names_ = 0;   // a hash of them
  std::uint64_t table_version_ = 0;
  detail::Array<Member> members_;
  detail::PieceSums pieces_;
  detail::Array<TensorSums> groups_;
};

}  // namespace shardwise

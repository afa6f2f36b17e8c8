// The part of an optimizer's core that knows the type of its options.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <type_traits>
#include <utility>

#include "optimizer_core.hpp"

namespace shardwise::detail {

/// An `OptimizerCore` with the options of its parameter groups.
template <class Options>
class CoreWithOptions final : public OptimizerCore {
 public:
  CoreWithOptions(std::shared_ptr<MeshState> mesh_state, const Grid& ranks, const Options& options)
      : OptimizerCore(std::move(mesh_state), ranks), groups{options} {}

  std::deque<Options> groups;
  /// The groups that have parameters with no state for momentum.
  Array<int> stateless_groups;

  void check_groups(Problems& found) const override {
    for (const UpdateBatch& batch : parameters.batches) check_options(found, groups[batch.key.group]);
    if constexpr (std::is_same_v<Options, SgdOptions>) {
      for (const int group : stateless_groups) {
        if (groups[group].momentum != 0)
          found.add({"group ", group, " has no state for momentum; set it before adding parameters"});
      }
    }
  }

  [[nodiscard]] SkipRule skip_rule(const double& skip_above, const double& p) const override {
    return SkipRule::of<Options>(skip_above, p);
  }

  void hash_groups(Array<std::uint64_t>& hashes) const override {
    hashes.clear();
    for (const Options& options : groups) hashes.push_back(hash_of_options(options));
  }

  [[nodiscard]] UpdateSettings settings_of(int group, double step) const override {
    return settings_for(groups[group], step);
  }
};

}  // namespace shardwise::detail

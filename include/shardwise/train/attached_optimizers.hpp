// The optimizers that a `ShardedParams` gives its parameters to.
#pragma once

#include <functional>
#include <memory>
#include <tuple>
#include <vector>

#include "optimizer.hpp"

namespace shardwise::detail {

/// It keeps no optimizer alive.
class AttachedOptimizers {
 public:
  /// `add(core)` adds one parameter. It is called for each optimizer, attached now or later.
  template <class Add>
  void add_parameter(const Add& add) {
    const auto extend = [&](auto& kind) {
      kind.parameters.emplace_back(add);
      kind.for_each(add);
    };
    std::apply([&](auto&... kind) { (extend(kind), ...); }, kinds_);
  }

  template <class Options>
  void attach(const std::shared_ptr<CoreWithOptions<Options>>& core) {
    auto& kind = std::get<Kind<Options>>(kinds_);
    for (const auto& add : kind.parameters) add(core);
    kind.cores.emplace_back(core);
  }

  /// Values that were set from outside may differ between replicas.
  void note_load() const {
    const auto note = [](const auto& core) { core->replicas.note_load(); };
    std::apply([&](const auto&... kind) { (kind.for_each(note), ...); }, kinds_);
  }

  [[nodiscard]] bool any_was_captured() const {
    bool any = false;
    const auto look = [&](const auto& core) { any |= core->was_captured; };
    std::apply([&](const auto&... kind) { (kind.for_each(look), ...); }, kinds_);
    return any;
  }

 private:
  template <class Options>
  struct Kind {
    std::vector<std::weak_ptr<CoreWithOptions<Options>>> cores;
    std::vector<std::function<void(const std::shared_ptr<CoreWithOptions<Options>>&)>> parameters;

    template <class Visit>
    void for_each(const Visit& visit) const {
      for (const auto& weak : cores) {
        if (const auto core = weak.lock()) visit(core);
      }
    }
  };

  std::tuple<Kind<AdamWOptions>, Kind<SgdOptions>> kinds_;
};

}  // namespace shardwise::detail

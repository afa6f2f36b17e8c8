// What a `ShardedParams` keeps between a prefetch and the gather that takes it.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "../collectives/plan_state.hpp"

namespace shardwise::detail {

/// What the parameters of one `prefetch` share. Calls on the mesh refuse to write their shards until they are released,
/// since nothing would tell the set of an optimizer's step.
class Prefetch {
 public:
  /// `shards` has each parameter's master weights and what is gathered of them, one after the other.
  Prefetch(MeshState& mesh, std::unique_ptr<PlanState> plan, std::span<const ViewData* const> shards)
      : in_flight_(PlansInFlight::of(mesh)), plan_(std::move(plan)) {
    for (const ViewData* shard : shards) shards_.add({shard->memory, shards_.keep(*shard), {.is_gradient = false}});
    is_released_.assign(shards_.entries.size() / 2, false);
    update();
    plan_->start();
    in_flight_.add(read_);
  }

  Prefetch(const Prefetch&) = delete;
  Prefetch& operator=(const Prefetch&) = delete;
  ~Prefetch() { in_flight_.remove(read_); }

  /// On CUDA this only makes the tensors' streams wait.
  void wait() {
    if (const std::unique_ptr<PlanState> plan = std::move(plan_)) plan->wait();
  }

  /// It takes effect at the next `update`, so that a list is sorted once.
  void release(int parameter) { is_released_[parameter] = needs_update_ = true; }

  void update() {
    if (!std::exchange(needs_update_, false)) return;
    Array<Entry> held;
    for (int i = 0; i < shards_.entries.size(); ++i) {
      if (!is_released_[i / 2]) held.push_back(shards_.entries[i]);
    }
    read_ = {};
    read_.sequence = this;
    read_.set(held);
  }

 private:
  PlansInFlight& in_flight_;
  std::unique_ptr<PlanState> plan_;
  TensorList shards_;
  Array<bool> is_released_;
  bool needs_update_ = true;
  PlanMemory read_;
};

/// Compares two f32 or f64 shards on a GPU, and waits for the answer.
using ShardsDiffer = bool (*)(const ViewData&, const ViewData&);

/// One parameter of a prefetch. The plan gathers within `whole`, so the shard may be written while it runs.
struct Prefetched {
  NewTensor whole;
  /// What this rank sent. It is a block of `whole`, unless an offloaded shard needs a copy on the host to compare with.
  NewTensor sent;
  ShardsDiffer differ_on_gpu = nullptr;
  bool changed = false;
  std::shared_ptr<Prefetch> run{};
  int place = 0;  // among the run's parameters

  /// Local math leaves a mark only on weights that have a 16-bit copy, so the others are compared. Wait for the run
  /// first.
  [[nodiscard]] bool is_outdated(const ViewData& shard) const {
    if (changed || shard.is_stale != nullptr || shard.count == 0) return changed;
    if (shard.memory.on_cuda) return differ_on_gpu(shard, sent.data);
    return std::memcmp(shard.memory.data, sent.data.memory.data, shard.count * size_of(shard.memory.type)) != 0;
  }
};

/// A parameter's identity in its set, and its prefetch if it has one.
struct ShardSlot {
  const void* gradient = nullptr;
  std::unique_ptr<Prefetched> prefetched{};
  /// The number of the latest list that had it, to find a repeat.
  std::uint64_t latest_list = 0;

  void note_change() const {
    if (prefetched) prefetched->changed = true;
  }

  std::unique_ptr<Prefetched> take_prefetched() {
    if (!prefetched) return nullptr;
    prefetched->run->wait();
    prefetched->run->release(prefetched->place);
    return std::move(prefetched);
  }
};

}  // namespace shardwise::detail

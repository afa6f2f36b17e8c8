// A regular subset of a grid's ranks that includes this one, such as the holders of one tensor's copies.
#pragma once

#include <array>
#include <cstdint>

#include "bits.hpp"
#include "grid.hpp"

namespace shardwise::detail {

/// Bit `a` stands for mesh axis `a`.
using AxisMask = unsigned;

class StageSet {
 public:
  void insert(int stage) { words_[stage / 64] |= std::uint64_t{1} << (stage % 64); }
  [[nodiscard]] bool contains(int stage) const { return ((words_[stage / 64] >> (stage % 64)) & 1) != 0; }
  bool operator==(const StageSet&) const = default;

 private:
  std::array<std::uint64_t, max_stages / 64> words_{};
};

/// The ranks on `stages` that share this rank's coordinates on the `fixed` axes, stage by stage in rank order.
class RankGroup {
 public:
  RankGroup(const Grid& grid, AxisMask fixed, const StageSet& stages)
      : grid_(grid), stages_(stages), first_in_stage_(grid.rank_in_stage()) {
    int stride = 1;
    for (int axis = grid.axes - 1; axis >= 0; --axis) {
      const int extent = grid.extent[axis];
      if (axis == grid.stage_axis || extent == 1) continue;
      if (((fixed >> axis) & 1) == 0) add_axis(stride, extent, grid.coord[axis]);
      stride *= extent;
    }
    id_ = hash_of(first_in_stage_, runs_);
    for (int run = 0; run < runs_; ++run) id_ = mix(id_, hash_of(stride_[run], extent_[run]));
    for (int stage = 0; stage < grid.stages; ++stage) {
      if (!stages.contains(stage)) continue;
      id_ = mix(id_, stage);
      size_ += ranks_per_stage_;
      if (stage < grid.stage) index_ += ranks_per_stage_;
    }
  }

  static RankGroup in_own_stage(const Grid& grid, AxisMask fixed) {
    StageSet stage;
    stage.insert(grid.stage);
    return {grid, fixed, stage};
  }

  /// Equal for equal sets of ranks, whichever reshape of the mesh described them.
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] int size() const { return size_; }
  /// This rank's place in the group.
  [[nodiscard]] int index() const { return index_; }

  [[nodiscard]] bool is_first_in_stage() const { return index_ % ranks_per_stage_ == 0; }

  [[nodiscard, gnu::noinline]] int rank_of(int member) const {
    int in_stage = first_in_stage_;
    for (int run = 0; run < runs_; ++run) {
      in_stage += member % extent_[run] * stride_[run];
      member /= extent_[run];
    }
    int stage = 0;
    while (!stages_.contains(stage) || member-- > 0) ++stage;
    return grid_.rank_at(stage, in_stage);
  }

 private:
  // Neighbouring free axes merge into one run, which makes the description unique.
  void add_axis(int stride, int extent, int coord) {
    if (runs_ > 0 && stride_[runs_ - 1] * extent_[runs_ - 1] == stride) {
      extent_[runs_ - 1] *= extent;
    } else {
      stride_[runs_] = stride;
      extent_[runs_++] = extent;
    }
    first_in_stage_ -= coord * stride;
    index_ += coord * ranks_per_stage_;
    ranks_per_stage_ *= extent;
  }

  Grid grid_;
  StageSet stages_;
  std::array<int, max_axes> stride_{};
  std::array<int, max_axes> extent_{};
  int runs_ = 0;
  int first_in_stage_;
  int ranks_per_stage_ = 1;
  int size_ = 0;
  int index_ = 0;
  std::uint64_t id_ = 0;
};

}  // namespace shardwise::detail

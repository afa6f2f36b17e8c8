// Which ranks exchange which blocks of a tensor.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../core/view_data.hpp"

namespace shardwise::detail {

struct Move {
  const ViewData* from;
  const ViewData* to;
};

/// Which block of a tensor a rank has, or is to get.
struct Holders {
  int root = -1;            // if set, that rank alone holds anything
  AxisMask split_axes = 0;  // the ranks along these axes, which hold one block, take a part of it each
};

/// One exchange of blocks. A rank deals with those that differ from it only along `peers` and `reduced`.
struct Phase {
  AxisMask peers = 0;
  AxisMask reduced = 0;
  Holders from{};
  Holders to{};
};

inline int ranks_along(const Grid& grid, AxisMask axes) {
  int count = 1;
  for (int axis = 0; axis < grid.axes; ++axis) count *= ((axes >> axis) & 1) != 0 ? grid.extent[axis] : 1;
  return count;
}

/// A place in row-major order along some axes.
inline int index_along(const Grid& grid, AxisMask axes, const Coords& at) {
  int index = 0;
  for (int axis = 0; axis < grid.axes; ++axis)
    index = ((axes >> axis) & 1) != 0 ? index * grid.extent[axis] + at[axis] : index;
  return index;
}

/// The rank of this stage that has these coordinates.
inline int rank_with_coords(const Grid& grid, const Coords& at) {
  return grid.rank_at(grid.stage, index_along(grid, grid.within_stage(), at));
}

struct Peer {
  Coords at;
  int rank;

  /// This rank.
  explicit Peer(const Grid& grid) : at(grid.coord), rank(grid.rank) {}

  /// Peers are numbered so that those whose values are reduced together are neighbours, in rank order.
  Peer(const Grid& grid, const Phase& phase, int number) : at(grid.coord) {
    for (const AxisMask axes : {phase.reduced, phase.peers}) {
      for (int axis = grid.axes - 1; axis >= 0; --axis) {
        if (((axes >> axis) & 1) == 0) continue;
        at[axis] = number % grid.extent[axis];
        number /= grid.extent[axis];
      }
    }
    rank = rank_with_coords(grid, at);
  }
};

/// The part of a block that the rank `at` takes, if the ranks along `split_axes` share the work on it.
inline Box part_of_block(const ViewData& view, Box box, AxisMask split_axes, const Coords& at) {
  if (box.dims == 0) box = {.dims = 1, .extent = {1}};
  if (split_axes == 0) return box;
  // The outermost dimension that gives each rank a few rows keeps the parts dense and near equal. All blocks are cut
  // along the same one, so that the first part of the largest block is the largest part.
  const int parts = ranks_along(view.grid, split_axes);
  const Box largest = view.largest_block();
  int dim = 0;
  for (int next = 1; next < largest.dims && largest.extent[dim] < std::int64_t{4} * parts; ++next) {
    if (largest.extent[next] > largest.extent[dim]) dim = next;
  }
  box.split(dim, index_along(view.grid, split_axes, at), parts);
  return box;
}

inline Box held_by(const ViewData& view, const Holders& holders, const Coords& at, int rank) {
  Box box = part_of_block(view, view.block_at(at), holders.split_axes, at);
  if (holders.root >= 0 && rank != holders.root) box.extent[0] = 0;
  return box;
}

/// The elements that one rank sends to another in a phase.
inline Box block_between(const Move& move, const Phase& phase, const Peer& sender, const Peer& receiver) {
  const Grid& grid = move.to->grid;
  Box box = held_by(*move.from, phase.from, sender.at, sender.rank);
  const Box wanted =
      held_by(*move.to, phase.to, grid == move.from->grid ? receiver.at : grid.coords_of(receiver.rank), receiver.rank);
  for (int dim = 0; dim < wanted.dims; ++dim) {
    const std::int64_t end = smaller(box.offset[dim] + box.extent[dim], wanted.offset[dim] + wanted.extent[dim]);
    box.offset[dim] = larger(box.offset[dim], wanted.offset[dim]);
    box.extent[dim] = larger<std::int64_t>(0, end - box.offset[dim]);
  }
  return box;
}

/// A bound on the length of those blocks that all ranks arrive at.
inline std::int64_t longest_block(const Move& move, const Phase& phase) {
  const Box from = part_of_block(*move.from, move.from->largest_block(), phase.from.split_axes, {});
  const Box to = part_of_block(*move.to, move.to->largest_block(), phase.to.split_axes, {});
  std::int64_t count = 1;
  for (int dim = 0; dim < from.dims; ++dim) count *= smaller(from.extent[dim], to.extent[dim]);
  return count;
}

/// Where a block of a tensor lies in this rank's memory.
struct BlockInMemory {
  std::byte* data = nullptr;  // null for a missing buffer, which reads as zeros
  Strides strides;

  BlockInMemory(const ViewData& view, const Box& box) {
    std::int64_t offset = 0;
    strides.dims = view.local.dims;
    for (int dim = 0; dim < strides.dims; ++dim) {
      strides.extent[dim] = box.extent[dim];
      strides.stride[dim] = view.local.stride[dim];
      offset += (box.offset[dim] - view.offset[dim]) * view.local.stride[dim];
    }
    strides = strides.merged();
    if (view.count > 0) data = static_cast<std::byte*>(view.memory.data) + offset * size_of(view.memory.type);
  }

  [[nodiscard]] bool dense() const { return data != nullptr && strides.dense(); }
  bool operator==(const BlockInMemory&) const = default;
};

}  // namespace shardwise::detail

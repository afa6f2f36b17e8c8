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
struct Holding {
  int root = -1;        // if set, that rank alone holds anything
  AxisMask shared = 0;  // the ranks along these axes, which hold one block, take a part of it each
};

/// One exchange of blocks. A rank deals with those that differ from it only along `peers` and `reduced`.
struct Leg {
  AxisMask peers = 0;
  AxisMask reduced = 0;
  Holding from{};
  Holding to{};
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

struct Peer {
  Coords at;
  int rank;

  /// Peers are numbered so that those whose values are reduced together are neighbours, in rank order.
  Peer(const Grid& grid, const Leg& leg, int number) : at(grid.coord) {
    for (const AxisMask axes : {leg.reduced, leg.peers}) {
      for (int axis = grid.axes - 1; axis >= 0; --axis) {
        if (((axes >> axis) & 1) == 0) continue;
        at[axis] = number % grid.extent[axis];
        number /= grid.extent[axis];
      }
    }
    rank = grid.rank_at(grid.stage, index_along(grid, grid.within_stage(), at));
  }
};

inline Box held_by(const ViewData& view, const Holding& holding, const Coords& at, int rank) {
  Box box = view.block_at(at);
  if (box.dims == 0) box = {.dims = 1, .extent = {1}};
  if (holding.root >= 0 && rank != holding.root) box.extent[0] = 0;
  if (holding.shared == 0) return box;
  // The outermost dimension that gives each rank a few rows keeps the parts dense and near equal.
  const int parts = ranks_along(view.grid, holding.shared);
  int dim = 0;
  for (int next = 1; next < box.dims && box.extent[dim] < std::int64_t{4} * parts; ++next) {
    if (box.extent[next] > box.extent[dim]) dim = next;
  }
  box.split(dim, index_along(view.grid, holding.shared, at), parts);
  return box;
}

/// The elements of one round of one message: a range of a box, counted row-major.
struct Parcel {
  Box box;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// A parcel's place in this rank's memory.
struct Spot {
  std::byte* data = nullptr;  // null for a missing buffer, which reads as zeros
  Strides strides;

  Spot(const ViewData& view, const Box& box) {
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
};

}  // namespace shardwise::detail

// How ranks are arranged along axes, without the axes' types.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "error.hpp"

namespace shardwise {

inline constexpr int max_axes = 8;
inline constexpr int max_stages = 256;

namespace detail {

/// A rank is a stage and a seat within that stage. Ordinary axes divide the seats, row-major.
/// A mesh with no `Stages` axis has one stage.
struct Grid {
  int rank = 0;
  int size = 1;
  int axes = 0;
  int stage_axis = -1;
  int stages = 1;
  int stage = 0;
  int stage_stride = 1;  // in ranks
  std::array<int, max_axes> extent{};
  std::array<int, max_axes> coord{};

  [[nodiscard]] int seat() const { return rank / (stage_stride * stages) * stage_stride + rank % stage_stride; }

  [[nodiscard]] int rank_at(int at_stage, int at_seat) const {
    return (at_seat / stage_stride * stages + at_stage) * stage_stride + at_seat % stage_stride;
  }

  /// Whether both arrange the same ranks into the same stages, as a mesh and its reshapes do.
  [[nodiscard]] bool has_ranks_of(const Grid& other) const {
    return rank == other.rank && size == other.size && stages == other.stages && stage_stride == other.stage_stride;
  }

  bool operator==(const Grid&) const = default;
};

/// `kept_stage_stride` places the stages as another grid does; 0 places them row-major.
SHARDWISE_COLD inline Grid make_grid(int rank, int size, std::span<const std::int64_t> extents, int stage_axis,
                                     int kept_stage_stride = 0) {
  Grid grid{.rank = rank, .size = size, .axes = static_cast<int>(extents.size()), .stage_axis = stage_axis};
  std::int64_t product = 1;
  for (int axis = grid.axes - 1; axis >= 0; --axis) {
    const std::int64_t extent = extents[axis];
    if (extent < 1) fail({"mesh extents must be positive, but they are ", extents});
    if (axis == stage_axis) {
      if (extent > max_stages) fail({"a mesh has at most ", max_stages, " stages, but this one has ", extent});
      grid.stages = static_cast<int>(extent);
      if (extent > 1) grid.stage_stride = kept_stage_stride != 0 ? kept_stage_stride : static_cast<int>(product);
    }
    product = extent > size || product > size ? std::int64_t{size} + 1 : product * extent;
    grid.extent[axis] = static_cast<int>(extent);
  }
  if (product != size) fail({"mesh extents ", extents, " must multiply to the number of ranks, which is ", size});

  grid.stage = rank / grid.stage_stride % grid.stages;
  int seat = grid.seat();
  for (int axis = grid.axes - 1; axis >= 0; --axis) {
    grid.coord[axis] = axis == stage_axis ? grid.stage : seat % grid.extent[axis];
    if (axis != stage_axis) seat /= grid.extent[axis];
  }
  return grid;
}

}  // namespace detail
}  // namespace shardwise

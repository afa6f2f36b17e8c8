// How ranks are arranged along axes, without the axes' types.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "error.hpp"

namespace shardwise {

/// The most axes that a mesh can have.
inline constexpr int max_axes = 8;
/// The most pipeline stages that a mesh can have.
inline constexpr int max_stages = 256;
/// The most ranks that a mesh can have.
inline constexpr int max_ranks = 1 << 20;

namespace detail {

/// The host threads that a rank may use.
struct Cores {
  int chosen = 0;  // by the user; 0 for the default
  int share = INT32_MAX;

  /// It says nothing of how ranks are arranged.
  bool operator==(const Cores& /*other*/) const { return true; }
};

using Coords = std::array<int, max_axes>;

/// A rank has a stage and a number within that stage. Ordinary axes divide those numbers, row-major.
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
  Coords coord{};
  Cores cores{};  // so that views know it, for operations that take no mesh

  [[nodiscard]] int rank_in_stage_of(int any) const {
    return any / (stage_stride * stages) * stage_stride + any % stage_stride;
  }
  [[nodiscard]] int stage_of(int any) const { return any / stage_stride % stages; }
  [[nodiscard]] int rank_in_stage() const { return rank_in_stage_of(rank); }

  /// A mask of all axes but that of the stages.
  [[nodiscard]] unsigned within_stage() const { return stage_axis < 0 ? ~0U : ~(1U << stage_axis); }

  [[nodiscard]] Coords coords_of(int any) const {
    Coords at{};
    for (int axis = axes - 1, rest = rank_in_stage_of(any); axis >= 0; --axis) {
      at[axis] = axis == stage_axis ? stage_of(any) : rest % extent[axis];
      if (axis != stage_axis) rest /= extent[axis];
    }
    return at;
  }

  [[nodiscard]] int rank_at(int at_stage, int in_stage) const {
    return (in_stage / stage_stride * stages + at_stage) * stage_stride + in_stage % stage_stride;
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

  grid.stage = grid.stage_of(rank);
  grid.coord = grid.coords_of(rank);
  return grid;
}

}  // namespace detail
}  // namespace shardwise

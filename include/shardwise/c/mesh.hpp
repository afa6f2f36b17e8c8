// The C interface's meshes, whose axes only run time knows.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "../interop/any_view.hpp"
#include "status.hpp"

struct shardwise_backend {
  bool on_cuda;
  std::function<void(shardwise::detail::MeshState&)> attach;
};

struct shardwise_mesh {
  std::shared_ptr<shardwise::detail::MeshState> state;
  shardwise::detail::Grid grid;
  std::span<const std::string_view> axes;  // `state` owns them

  [[nodiscard]] shardwise::detail::AnyMeshInfo info() const {
    return {grid, axes, state->host != nullptr, state->cuda != nullptr};
  }
};

namespace shardwise::detail::c {

/// The mesh's state keeps them, since views refer to them for as long as any object of that mesh exists.
struct AxisNames {
  std::vector<std::string> owned;
  std::vector<std::string_view> views;
};

/// Returns the first of `Topology`'s rules that the axes break, or nothing.
inline const char* fault_of(std::span<const shardwise_axis> axes) {
  if (axes.empty() || axes.size() > max_axes) return "a mesh has 1 to 8 axes";
  if (std::ranges::count(axes, true, &shardwise_axis::is_stages) > 1) return "a mesh has one axis of stages at most";
  const auto name_of = [](const shardwise_axis& axis) { return text_or_empty(axis.name); };
  for (const shardwise_axis& axis : axes) {
    if (name_of(axis).empty()) return "each axis needs a name";
    if (std::ranges::count(axes, name_of(axis), name_of) > 1) return "each axis needs a name of its own";
  }
  return nullptr;
}

inline shardwise_mesh* make_mesh(std::span<const shardwise_axis> axes, const shardwise_backend* host,
                                 const shardwise_backend* cuda) {
  if (host == nullptr && cuda == nullptr) fail({"a mesh needs a back end; for one rank, use shardwise_backend_solo"});
  if ((host != nullptr && host->on_cuda) || (cuda != nullptr && !cuda->on_cuda))
    fail({"a mesh takes its host back end first, and NCCL second"});
  const auto state = std::make_shared<MeshState>();
  if (host != nullptr) host->attach(*state);
  if (cuda != nullptr) cuda->attach(*state);

  AxisNames& names = state->scratch.get<AxisNames>();
  std::vector<std::int64_t> extents;
  std::string list = " named";
  int stage_axis = -1;
  for (const shardwise_axis& axis : axes) {
    if (axis.is_stages) stage_axis = static_cast<int>(extents.size());
    extents.push_back(axis.extent);
    append(list, {" \"", names.owned.emplace_back(text_or_empty(axis.name)), axis.is_stages ? "\" (stages)" : "\""});
  }
  names.views.assign(names.owned.begin(), names.owned.end());
  // The ranks agree first, so that all of them find the same fault.
  state->agree_on_mesh(extents, stage_axis, list);
  if (const char* fault = fault_of(axes)) fail({fault, ", but the axes are", list});
  return new shardwise_mesh{state, state->arrange_ranks(extents, stage_axis), names.views};
}

}  // namespace shardwise::detail::c

shardwise_status shardwise_mesh_create(const shardwise_axis* axes, size_t axis_count, const shardwise_backend* host,
                                       const shardwise_backend* cuda, shardwise_mesh** mesh) {
  using namespace shardwise::detail::c;
  return create(mesh, [&] { return make_mesh(list_or_empty(axes, axis_count), host, cuda); });
}

shardwise_status shardwise_mesh_coord(const shardwise_mesh* mesh, const char* axis, int* coord) {
  using namespace shardwise::detail::c;
  return status_of([&] {
    const auto axes = not_null(mesh, "mesh").axes;
    const auto found = std::ranges::find(axes, text_or_empty(axis));
    if (found == axes.end()) shardwise::detail::fail({"the mesh has no axis \"", text_or_empty(axis), "\""});
    give(coord, mesh->grid.coord[static_cast<std::size_t>(found - axes.begin())]);
  });
}

shardwise_status shardwise_mesh_set_threads(shardwise_mesh* mesh, int threads) {
  using namespace shardwise::detail::c;
  return status_of([&] {
    not_null(mesh, "mesh").state->choose_threads(threads);
    mesh->grid.cores.chosen = threads;
  });
}

void shardwise_mesh_destroy(shardwise_mesh* mesh) { delete mesh; }
